"""Matches the categories of a set of labels to a scenario's classes, by name."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from itertools import count

import numpy as np

from mmclad.config.schema import IGNORE, normalize_name
from mmclad.datasets.class_graph import ClassGraph
from mmclad.datasets.formats.records import id_key
from mmclad.datasets.frames import DONT_CARE, IGNORED, LEFT_OUT, FrameTable, ImageId
from mmclad.errors import InputError


def new_labels(table: FrameTable, classes: Sequence[str], class_map: Mapping[str, str | None]) -> np.ndarray:
    """For each of the table's categories, its label among ``classes``, or LEFT_OUT or IGNORED.

    Another name for one of the classes is refused, since only the user knows whether a "bike" is a bicycle.
    """
    by_name = {normalize_name(name): label for label, name in enumerate(classes)}
    targets = {IGNORE: IGNORED} | by_name
    mapped = {normalize_name(old): targets.get(normalize_name(new or ''), LEFT_OUT) for old, new in class_map.items()}
    known = {DONT_CARE: IGNORED} | by_name | mapped
    for label, name in enumerate(table.classes):
        meant = None if normalize_name(name) in known else _meant(name, tuple(classes))
        if meant and _has_boxes(table, label):
            raise InputError(
                f'The labels have boxes of "{name}", which seems to be the class "{meant}". Left out, its objects '
                f'would count as background. If it is that class, add --map "{name}={meant}". If not, drop it with '
                f'--map "{name}=". In a config, use scenario.class_map.'
            )
    return np.array([known.get(normalize_name(name), LEFT_OUT) for name in table.classes], np.int64)


def category_ids(table: FrameTable, labels: np.ndarray, classes: int) -> list[ImageId]:
    """The table's id for each class, given its ``new_labels``. A class that it lacks gets an unused id."""
    known: dict[int, ImageId] = {}
    for index, label in enumerate(labels.tolist()):
        # Roboflow lists an unused category first, which may have the name of a class.
        if label >= 0 and (label not in known or not _has_boxes(table, table.category_ids.index(known[label]))):
            known[label] = table.category_ids[index]
    taken = set(map(id_key, table.category_ids))
    unused = (id_ for id_ in count(1) if str(id_) not in taken)
    return [known[label] if label in known else next(unused) for label in range(classes)]


@lru_cache(maxsize=4096)
def _meant(name: str, classes: tuple[str, ...]) -> str | None:
    return _packaged_graph().meant(name, classes)


_packaged_graph = cache(ClassGraph.load)


def _has_boxes(table: FrameTable, label: int) -> bool:
    return any(label in frame.labels for frame in table.frames)
