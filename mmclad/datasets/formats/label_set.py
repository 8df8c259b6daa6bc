"""The labels of one split, and how files are sorted into splits."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmclad.config.names import SplitName, normalize_name
from mmclad.datasets.formats.finder import SPLIT_WORDS, ImageFinder, split_named
from mmclad.datasets.frames import Frame, FrameTable, ImageId

# The frames, and the files that they were read from.
Reading = tuple[FrameTable, Sequence[Path]]

# What tools and data sets put beside a split's word, as in instances_train2017 or obj_test_data.
_FILLERS = frozenset(
    (
        *('instance', 'instances', 'annotation', 'annotations', 'label', 'labels', 'image', 'images', 'det', 'obj'),
        *('data', 'dataset', 'set', 'split', 'coco', 'bdd', 'k', 'dev', 'mot', 'json', 'xml', 'txt'),
    )
)


@dataclass(frozen=True)
class LabelSet:
    """The labels of one split, found but not yet read."""

    path: Path
    split: SplitName | None  # as its name says
    read: Callable[[ImageFinder], Reading]
    others: Sequence['LabelSet'] = ()  # further labels of the split, such as a project's other subsets


def splits_named(names: Iterable[str]) -> dict[str, SplitName | None]:
    """The split that each of a data set's paths or subsets stands for. A clip may also be called ``train_station``.

    A split's word is sure if it stands alone, or if another name differs in only that word. Other such words count
    if any word is sure, or if every name has one.
    """
    parts = {name: list(filter(split_named, Path(name).parts)) for name in names}
    splits_of_rest = defaultdict(set)
    for part in {part for found in parts.values() for part in found}:
        splits_of_rest[_other_words(part)].add(split_named(part))

    def is_sure(part: str) -> bool:
        return split_named(part) == 'val' or not _other_words(part) or len(splits_of_rest[_other_words(part)]) > 1

    sure = {name: list(filter(is_sure, found)) for name, found in parts.items()}
    if not any(sure.values()) and not all(parts.values()):
        return dict.fromkeys(parts)
    return {name: split_named('/'.join(sure[name] or found)) for name, found in parts.items()}


def by_split(files: Iterable[Path], folder: Path) -> dict[SplitName | None, list[Path]]:
    """Group files by the split that their folders name."""
    by_folder = defaultdict(list)
    for file in files:
        by_folder[str(file).removesuffix(file.name)].append(file)
    names = {parent: os.path.relpath(parent or '.', folder) for parent in by_folder}
    splits = splits_named(names.values())
    groups: dict[SplitName | None, list[Path]] = defaultdict(list)
    for parent, members in by_folder.items():
        groups[splits[names[parent]]] += members
    return groups


def one_set_a_split(sets: Sequence[LabelSet]) -> list[LabelSet]:
    """Gather the sets of each split. Beside a named split, those without such a name are for training."""
    is_named = any(labels.split for labels in sets)
    groups: dict[SplitName | None, list[LabelSet]] = defaultdict(list)
    for labels in sorted(sets, key=lambda labels: labels.split is None):
        groups[labels.split or ('train' if is_named else None)].append(labels)
    return [replace(first, split=split, others=others) for split, (first, *others) in groups.items()]


def joined(tables: Sequence[FrameTable]) -> FrameTable:
    """One table of several, whose classes match by name. Ids are given anew, since each file has its own."""
    if len(tables) == 1:
        return tables[0]
    names: dict[str, str] = {}
    frames: list[Frame] = []
    for table in tables:
        for name in table.classes:
            names.setdefault(normalize_name(name), name)
        labels = np.array([list(names).index(normalize_name(name)) for name in table.classes], np.int64)
        for frame in table.frames:
            frames.append(replace(frame, id=len(frames) + 1, labels=labels[frame.labels]))
    ids: Sequence[ImageId] = range(1, len(names) + 1)
    return FrameTable(
        classes=list(names.values()),
        category_ids=tables[0].category_ids if list(names.values()) == tables[0].classes else ids,
        frames=frames,
        scored_boxes=sum(table.scored_boxes for table in tables),
        warnings=[warning for table in tables for warning in table.warnings],
        doubts=[doubt for table in tables for doubt in table.doubts],
        sources=[source for table in tables for source in table.sources],
    )


def _other_words(part: str) -> tuple[str, ...]:
    return tuple(
        word for word in re.findall('[a-z]+', part.lower()) if word not in SPLIT_WORDS and word not in _FILLERS
    )
