"""Gives frames a scenario's classes, repairs their boxes, and says what was changed or left out."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import count, pairwise, starmap
from pathlib import Path

import numpy as np

from mmclad.config.schema import IGNORE, normalize_name
from mmclad.datasets.class_graph import ClassGraph
from mmclad.datasets.formats.records import id_key
from mmclad.datasets.frames import DONT_CARE, IGNORED, LEFT_OUT, Frame, FrameTable, ImageId, relabelled_rows
from mmclad.errors import InputError, listing

logger = logging.getLogger(__name__)
_packaged_graph = cache(ClassGraph.load)

# Exporters round coordinates, so a box may end this many pixels outside its frame and still be right.
_ROUNDING = 0.05
_FRAMES_AT_ONCE = 512


# MERGED: What reading a scenario repaired, left out or found odd. It is said once, when all splits are read.


@dataclass
class Findings:
    """Counts of what reading repaired, left out or found odd."""

    repairs: Counter[str] = field(default_factory=Counter)
    unknown_classes: Counter[str] = field(default_factory=Counter)
    empty_frames: int = 0
    count_mismatches: list[str] = field(default_factory=list)
    unreadable: dict[Path, None] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def note_unreadable(self, frames: Sequence[Frame]) -> None:
        """Note the frames whose image is there and could not be measured."""
        for frame in frames:
            if not (frame.is_measured and frame.size) and frame.path.is_file():
                self.unreadable[frame.path] = None

    def warn(self) -> None:
        """Log one warning for each kind of finding."""
        for remark in dict.fromkeys(self.remarks):
            logger.warning('%s', remark)
        if self.unreadable:
            logger.warning(
                '%d images cannot be read, and training would stop: %s.',
                len(self.unreadable),
                listing(self.unreadable, 3),
            )
        if self.repairs['clipped'] or self.repairs['dropped']:
            logger.warning(
                'Boxes repaired: %d clipped to their frame, and %d dropped as empty or outside it.',
                self.repairs['clipped'],
                self.repairs['dropped'],
            )
        if self.repairs['copies']:
            logger.warning('Left out %d copies of boxes that an image has more than once.', self.repairs['copies'])
        if unknown := +self.unknown_classes:
            logger.warning(
                'Left out %d boxes of classes that the model lacks: %s. To learn them as another class, use --map or '
                'scenario.class_map.',
                unknown.total(),
                listing(f'{name} ({count})' for name, count in unknown.most_common()),
            )
        if self.empty_frames:
            logger.warning(
                '%d images have no boxes, and count as having no objects. If they are unlabelled, use --drop-empty or '
                'scenario.drop_empty.',
                self.empty_frames,
            )
        if self.count_mismatches:
            logger.warning(
                'The image counts differ from the published ones, so scores do not compare with published scores: %s.',
                '; '.join(self.count_mismatches),
            )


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


def _has_boxes(table: FrameTable, label: int) -> bool:
    return any(label in frame.labels for frame in table.frames)


def repaired(frames: Sequence[Frame], new_labels: np.ndarray, classes: int, repairs: Counter[str]) -> list[Frame]:
    """Relabel the frames as ``relabel`` does, and keep what each box covers of its frame. Counts what it repairs."""
    parts = (frames[start : start + _FRAMES_AT_ONCE] for start in range(0, len(frames), _FRAMES_AT_ONCE))
    return [frame for part in parts for frame in _repaired(part, new_labels, classes, repairs)]


def _repaired(frames: Sequence[Frame], new_labels: np.ndarray, classes: int, repairs: Counter[str]) -> Iterator[Frame]:
    boxes, labels, crowd = (
        np.concatenate([getattr(frame, key) for frame in frames]) for key in ('boxes', 'labels', 'crowd')
    )
    rows, labels, crowd = relabelled_rows(new_labels[labels], crowd, classes)
    owners = np.arange(len(frames)).repeat([len(frame.labels) for frame in frames])[rows]
    sizes = np.array([frame.size or (np.inf, np.inf) for frame in frames], float)
    boxes, has_area = _clipped(boxes.take(rows, axis=0), sizes.take(owners, axis=0), repairs)
    is_copy = has_area & _are_copies(owners, boxes, labels, crowd)
    if copies := np.count_nonzero(is_copy & ~crowd):
        repairs['copies'] += int(copies)

    kept = np.flatnonzero(has_area & ~is_copy)
    kept = kept[owners[kept].argsort(kind='stable')]
    boxes = boxes.take(kept, axis=0)
    labels = labels[kept]
    crowd = crowd[kept]
    has_areas = any(frame.stated_areas is not None for frame in frames)
    areas = np.concatenate([frame.areas for frame in frames])[rows[kept]] if has_areas else np.empty(0)
    bounds = owners[kept].searchsorted(np.arange(len(frames) + 1)).tolist()
    for frame, own in zip(frames, starmap(slice, pairwise(bounds)), strict=True):
        yield Frame(
            frame.id,
            frame.path,
            frame.size,
            frame.attributes,
            boxes[own],
            labels[own],
            crowd[own],
            frame.tracks,
            frame.is_measured,
            None if frame.stated_areas is None else areas[own],
        )


def without_copies(frames: Sequence[Frame]) -> tuple[list[Frame], int]:
    """The frames with each box once, and how many copies are gone."""
    counts = [len(frame.labels) for frame in frames]
    columns = (np.concatenate([getattr(frame, key) for frame in frames]) for key in ('boxes', 'labels', 'crowd'))
    owners = np.arange(len(frames)).repeat(counts)
    is_copy = _are_copies(owners, *columns)
    kept = list(frames)
    for owner in np.unique(owners[is_copy]).tolist():
        start = owners.searchsorted(owner)
        kept[owner] = frames[owner].only(~is_copy[start : start + counts[owner]])
    return kept, int(is_copy.sum())


def _are_copies(owners: np.ndarray, boxes: np.ndarray, labels: np.ndarray, crowd: np.ndarray) -> np.ndarray:
    """Which rows repeat an earlier one of their frame. No detector could find both, so one would count as missed."""
    # Sorting whole rows is slow. So only those are compared that share this mix of their numbers with another.
    mixed = owners + boxes @ np.array([0.618, 0.414, 0.732, 0.236])
    order = mixed.argsort()
    ties = np.flatnonzero(np.diff(mixed[order]) < 1e-7)
    rows = np.union1d(order[ties], order[ties + 1])
    _, firsts = np.unique(np.c_[owners[rows], boxes[rows], labels[rows], crowd[rows]], axis=0, return_index=True)
    is_copy = np.zeros(len(owners), bool)
    is_copy[np.delete(rows, firsts)] = True
    return is_copy


def _clipped(boxes: np.ndarray, sizes: np.ndarray, repairs: Counter[str]) -> tuple[np.ndarray, np.ndarray]:
    """The boxes within frames of these sizes, and which of them have any area left."""
    # Numpy is slow along an axis of four.
    rows = boxes.T.copy()
    limits = np.tile(sizes.T, (2, 1))
    corners = np.vstack([rows[:2], rows[:2] + rows[2:]])
    inside = np.minimum(np.maximum(corners, 0), limits)
    sides = inside[2:] - inside[:2]
    has_area = (sides > 0).all(axis=0)
    sticks_out = has_area & (np.abs(inside - corners) > _ROUNDING).any(axis=0)
    repairs.update(clipped=int(sticks_out.sum()), dropped=int((~has_area).sum()))
    boxes[sticks_out] = np.vstack([inside[:2, sticks_out], sides[:, sticks_out]]).T
    return boxes, has_area
