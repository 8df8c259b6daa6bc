"""Where two models disagree on footage without labels, and the signs that this gives before anyone has looked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from mmclad.datasets.video import Still
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.matching import overlaps

SAME_BOX = 0.5  # the IoU from which two models mean the same object
_SAME_TRACK = 0.3  # the same, for two frames in turn
_LONGEST_STEP = 0.5  # in seconds. Over a longer one, boxes move too far to follow
_LONGEST_GAP = 3  # in frames


@dataclass(frozen=True)
class Disagreements:
    """The boxes that only one of two models has. Their ``images`` are indices into the stills."""

    boxes: Detections
    is_gained: np.ndarray  # the new model has it, and otherwise the old one
    # Its score and the other model's best score on it, added. The higher that is, the likelier is an object there.
    support: np.ndarray
    tracks: np.ndarray  # numbers from 0. In a video, the boxes that follow one object share theirs

    @classmethod
    def of(
        cls, stills: Sequence[Still], found: Sequence[Detections], thresholds: Sequence[np.ndarray]
    ) -> 'Disagreements':
        """From all that the old and the new model ``found``, and the threshold that each has for each class."""
        kept = [part.above(least) for part, least in zip(found, thresholds, strict=True)]
        pairs = _pairs(kept[0], kept[1], SAME_BOX)
        alone = [part.only(~np.isin(np.arange(part.size), rows)) for part, rows in zip(kept, pairs, strict=True)]
        support = [part.scores + _best_scores(part, other) for part, other in zip(alone, found[::-1], strict=True)]
        lost_tracks, gained_tracks = (_tracks(part, stills) for part in alone)
        tracks = np.unique(np.r_[lost_tracks, gained_tracks + alone[0].size], return_inverse=True)[1]
        is_gained = np.repeat([False, True], [part.size for part in alone])
        return cls(Detections.concatenate(alone), is_gained, np.concatenate(support), tracks)

    def counts(self, classes: Sequence[str]) -> dict[str, dict[str, int]]:
        """How many boxes of each class were gained and lost, for the classes that have any."""
        gained, lost = (
            np.bincount(self.boxes.labels[is_side], minlength=len(classes)).tolist()
            for is_side in (self.is_gained, ~self.is_gained)
        )
        return {
            name: dict(gained=gained[at], lost=lost[at]) for at, name in enumerate(classes) if gained[at] + lost[at]
        }


def flicker(kept: Detections, stills: Sequence[Still]) -> dict[str, Any] | None:
    """How often a model's box is missing for one frame, or is there for only one. None without frames in turn."""
    clips = _clips(stills)
    is_inner = np.r_[False, clips[:-2] == clips[2:], False][: len(clips)]
    if not is_inner.any():
        return None
    rows = np.arange(kept.size)
    earlier, later = _links(kept, clips, 1)
    has_next = np.isin(rows, earlier)
    has_last = np.isin(rows, later)
    before_gap, after_gap = _links(kept, clips, 2, ~has_next, ~has_last)
    is_lone = is_inner[kept.images] & ~has_next & ~has_last & ~np.isin(rows, np.r_[before_gap, after_gap])
    boxes = int(is_inner[kept.images].sum())
    percent = 100 * (len(before_gap) + int(is_lone.sum())) / boxes if boxes else None
    return dict(boxes=boxes, gaps=len(before_gap), lone=int(is_lone.sum()), percent=percent)


def _pairs(first: Detections, second: Detections, least_iou: float) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each side that belong together: one to one, within an image and a class, the closest first."""
    rows, others, iou = _overlaps(first, second, least_iou)
    order = np.argsort(-iou, kind='stable')
    paired: dict[int, int] = {}
    taken = set()
    for row, other in zip(rows[order].tolist(), others[order].tolist(), strict=True):
        if row not in paired and other not in taken:
            paired[row] = other
            taken.add(other)
    return np.array(list(paired), int), np.array(list(paired.values()), int)


def _best_scores(boxes: Detections, others: Detections) -> np.ndarray:
    rows, on_them, _ = _overlaps(boxes, others, SAME_BOX)
    best = np.zeros(boxes.size)
    np.maximum.at(best, rows, others.scores[on_them])
    return best


def _overlaps(first: Detections, second: Detections, least_iou: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    classes = 1 + max(first.labels.max(initial=0), second.labels.max(initial=0))
    groups, other_groups = (part.images * classes + part.labels for part in (first, second))
    return overlaps(first.boxes, groups, second.boxes, other_groups, least_iou)


def _tracks(boxes: Detections, stills: Sequence[Still]) -> np.ndarray:
    """For each box, the row of the first box of its track."""
    clips = _clips(stills)
    rows = np.arange(boxes.size)
    first = rows.copy()
    is_end = np.ones(boxes.size, bool)
    for step in range(1, _LONGEST_GAP + 2):
        earlier, later = _links(boxes, clips, step, is_end, first == rows)
        is_end[earlier] = False
        first[later] = earlier
    while not np.array_equal(first, first[first]):
        first = first[first]
    return first


def _links(
    boxes: Detections, clips: np.ndarray, step: int, may_start: Any = True, may_end: Any = True
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of boxes, and of those that they have become ``step`` frames later in the same clip."""
    goes_on = np.r_[clips[:-step] == clips[step:], np.zeros(step, bool)]
    starts = np.flatnonzero(goes_on[boxes.images] & may_start)
    ends = np.flatnonzero(np.broadcast_to(may_end, boxes.size))
    earlier = boxes.only(starts)
    moved = replace(earlier, images=earlier.images + step)
    rows, others = _pairs(moved, boxes.only(ends), _SAME_TRACK)
    return starts[rows], ends[others]


def _clips(stills: Sequence[Still]) -> np.ndarray:
    """A number for each still, which the frames that follow each other closely in one video share."""
    starts_clip = [
        this.seconds is None
        or last.seconds is None
        or this.source != last.source
        or this.seconds - last.seconds > _LONGEST_STEP
        for last, this in pairwise(stills)
    ]
    return np.cumsum([0, *starts_clip])
