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
# A box that overlaps a surer one of its own model by this much is nearly always a second box on that one's object.
# Seen alone it may look right, so a person could not tell that it is a false alarm.
_REPEAT = 0.4
# These three are fitted to BDD100K's night val frames.
_REPEATS_RIGHT = 0.1  # the share of repeats that are objects after all
_ONE_OF_A_PAIR_RIGHT = 1.2  # the chance that only one box of a pair fits its object, per square of 1 less their IoU
_ONE_SIDED = 0.3  # the deviation of the net share of such pairs that go to one model, since its boxes are tighter
_SAME_TRACK = 0.3  # the IoU from which boxes of two frames in turn are of the same object
_LONGEST_STEP = 0.5  # in seconds. Over a longer one, boxes move too far to follow
_LONGEST_GAP = 3  # in frames


@dataclass(frozen=True)
class Disagreements:
    """The boxes that only one of two models has, but for repeats. Their ``images`` are indices into the stills."""

    boxes: Detections
    is_gained: np.ndarray  # the new model has it, and otherwise the old one
    # Its score and the other model's best score on it, added. The higher that is, the likelier is an object there.
    support: np.ndarray
    tracks: np.ndarray  # numbers from 0. In a video, the boxes that follow one object share theirs
    repeats: tuple[int, int] = (0, 0)  # how many only the old model has, and only the new one
    # Of the change in objects found, from the pairs and repeats that nobody is asked about.
    unasked_variance: float = 0.0

    @classmethod
    def of(
        cls, stills: Sequence[Still], found: Sequence[Detections], thresholds: Sequence[np.ndarray]
    ) -> 'Disagreements':
        """From all that the old and the new model ``found``, and the threshold that each has for each class."""
        kept = [part.above(least) for part, least in zip(found, thresholds, strict=True)]
        *pairs, iou = _pairs(kept[0], kept[1], SAME_BOX)
        unpaired = [~np.isin(np.arange(part.size), rows) for part, rows in zip(kept, pairs, strict=True)]
        is_repeat = [_repeats(part, is_alone) for part, is_alone in zip(kept, unpaired, strict=True)]
        alone = [
            part.only(is_alone & ~repeats) for part, is_alone, repeats in zip(kept, unpaired, is_repeat, strict=True)
        ]
        support = [part.scores + _best_scores(part, other) for part, other in zip(alone, found[::-1], strict=True)]
        lost_tracks, gained_tracks = (_tracks(part, stills) for part in alone)
        tracks = np.unique(np.r_[lost_tracks, gained_tracks + alone[0].size], return_inverse=True)[1]
        is_gained = np.repeat([False, True], [part.size for part in alone])
        repeats = int(is_repeat[0].sum()), int(is_repeat[1].sum())
        uneven_pairs = _ONE_OF_A_PAIR_RIGHT * float(np.square(1 - iou).sum())
        variance = uneven_pairs + (_ONE_SIDED * uneven_pairs) ** 2
        variance += _REPEATS_RIGHT * sum(repeats) + (_REPEATS_RIGHT * (repeats[1] - repeats[0])) ** 2
        return cls(Detections.concatenate(alone), is_gained, np.concatenate(support), tracks, repeats, variance)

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


def _pairs(first: Detections, second: Detections, least_iou: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that belong together, and their IoU: one to one, within an image and a class, the closest first."""
    rows, others, iou = _overlaps(first, second, least_iou)
    is_free = [np.ones(part.size, bool) for part in (first, second)]
    taken = []
    for at in np.argsort(-iou, kind='stable').tolist():
        if is_free[0][rows[at]] and is_free[1][others[at]]:
            is_free[0][rows[at]] = is_free[1][others[at]] = False
            taken.append(at)
    return rows[taken], others[taken], iou[taken]


def _repeats(boxes: Detections, is_unpaired: np.ndarray) -> np.ndarray:
    """Which of a model's unpaired boxes lie on another of its boxes that is surer, or that both models have."""
    rows, others, _ = _overlaps(boxes, boxes, _REPEAT)
    ranks = np.argsort(np.argsort(-boxes.scores, kind='stable'))
    is_second = (ranks[others] < ranks[rows]) | ~is_unpaired[others]
    return is_unpaired & np.isin(np.arange(boxes.size), rows[is_second])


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
    rows, others, _ = _pairs(moved, boxes.only(ends), _SAME_TRACK)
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
