"""Joins the boxes of several detectors, and settles which become labels."""

from collections.abc import Sequence

import numpy as np

from mmclad.boxes import Boxes

_SAME_OBJECT = 0.55  # the IoU from which two boxes of one class are joined
_SAME_PLACE = 0.7  # and from which two of different classes are one object, of the surer class
# From this fraction of its class's threshold, a box is ignored, and not taught as background.
DOUBTFUL = 0.5
_PART_OF = 0.3  # a box that shares this much with a label is a part or a copy of that object


def fuse(opinions: Sequence[Boxes], speakers: np.ndarray) -> Boxes:
    """Weighted boxes fusion (Solovyev et al., 2021) of several detectors' boxes in one image, the surest first.

    ``speakers`` says whether each detector (rows) has a say on each class (columns). A box's score is the mean over
    those that have, and its corners are weighted by their scores.
    """
    parts = [found[speaks[found.labels]] for found, speaks in zip(opinions, speakers, strict=True)]
    found = Boxes.join(parts)
    authors = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    is_same = (overlaps(found.xyxy, found.xyxy) >= _SAME_OBJECT) & (found.labels[:, None] == found.labels)
    order = np.argsort(-found.scores, kind='stable')
    is_free = (found.xyxy[:, 2:] > found.xyxy[:, :2]).all(1) & (found.scores > 0)
    voices = speakers.sum(0)
    rows = []
    for first in order:
        if not is_free[first]:
            continue
        members = order[is_same[first, order] & is_free[order]]
        is_free[members] = False
        # A detector's second box on an object adds nothing to its first.
        votes = members[np.unique(authors[members], return_index=True)[1]]
        scores = found.scores[votes]
        label = found.labels[first]
        rows.append((scores @ found.xyxy[votes] / scores.sum(), scores.sum() / voices[label], label))
    return Boxes(*zip(*rows, strict=True)).surest_first()


def one_class_each(found: Boxes) -> Boxes:
    """Without the boxes that give an object another class than a surer box does."""
    found = found.surest_first()
    is_same = overlaps(found.xyxy, found.xyxy) >= _SAME_PLACE
    is_kept = np.ones(len(found), bool)
    for row in range(len(found)):
        if is_kept[row]:
            is_kept[row + 1 :] &= ~is_same[row, row + 1 :]
    return found[is_kept]


def sure_and_doubtful(found: Boxes, thresholds: np.ndarray, drawn: np.ndarray | None = None) -> tuple[Boxes, Boxes]:
    """The boxes to teach, and those to ignore. ``drawn`` has the corners of a person's boxes, which come first."""
    drawn = np.empty((0, 4)) if drawn is None else drawn
    found = found[overlaps(found.xyxy, drawn).max(1, initial=0) < _SAME_PLACE]
    is_sure = found.scores >= thresholds[found.labels]
    labels = np.r_[found.xyxy[is_sure], drawn]
    # Ignoring such a box would cancel the label within it, or let parts of objects pass for objects.
    smaller = np.minimum(_areas(found.xyxy)[:, None], _areas(labels))
    is_part = (_shared_areas(found.xyxy, labels) > _PART_OF * smaller).any(1)
    is_doubtful = (found.scores >= DOUBTFUL * thresholds[found.labels]) & ~is_sure & ~is_part
    return found[is_sure], found[is_doubtful]


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of each pair of boxes, which are rows of corners."""
    shared = _shared_areas(first, second)
    return shared / np.maximum(_areas(first)[:, None] + _areas(second) - shared, 1e-12)


def _shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    starts = np.maximum(first[:, None, :2], second[:, :2])
    ends = np.minimum(first[:, None, 2:], second[:, 2:])
    return (ends - starts).clip(0).prod(2)


def _areas(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2:] - corners[:, :2]).prod(1)
