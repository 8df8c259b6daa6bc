"""Relabels frames and repairs their boxes: it clips them to their image, and drops copies and empty ones."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap

import numpy as np

from mmclad.datasets.frames import Frame, relabelled_rows

# Exporters round coordinates, so a box may end this many pixels outside its frame and still be right.
_ROUNDING = 0.05
_FRAMES_AT_ONCE = 512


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
