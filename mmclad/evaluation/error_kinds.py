"""What a detector gets wrong: the AP that each kind of error costs, and the objects that it has lost."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmclad.config.names import Interpolation
from mmclad.datasets.frames import Frame
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.matching import Assignment, Matcher, best_scores, overlaps
from mmclad.evaluation.precision import class_precision

MISSED, WRONG_CLASS, LOOSE_BOX, BOTH, DUPLICATE, BACKGROUND = ERROR_KINDS = (
    'missed',
    'wrong class',
    'loose box',
    'wrong class and loose',
    'duplicate',
    'background',
)
# A detection is on an object from the first IoU, and near it from the second.
FOREGROUND_IOU = 0.5
BACKGROUND_IOU = 0.1

# The gap between the two scores keeps out objects that only hover around a threshold.
FOUND_SCORE = 0.5
LOST_SCORE = 0.2


def lost_precision(matcher: Matcher, classes: int, interpolation: Interpolation) -> dict[str, float]:
    """The points of mAP50 that would be gained if one kind of error, and no other, were put right."""
    assignment = matcher.assign(np.full((1, classes), FOREGROUND_IOU))
    hit, miss, is_found, is_counted = assignment
    errors, targets = _errors(matcher, assignment)

    # An object that is not found can be won by the surest detection that has only its box or only its class wrong.
    fixable = np.flatnonzero(errors[LOOSE_BOX] | errors[WRONG_CLASS])
    fixable = fixable[~is_found[0, targets[fixable]]]
    winnable, first = np.unique(targets[fixable], return_index=True)
    is_winner = np.zeros(len(targets), bool)
    is_missed = is_counted & ~is_found[0]
    is_winner[fixable[first]] = True
    is_missed[winnable] = False

    def precision(labels: np.ndarray, hit: np.ndarray, miss: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
        return class_precision(matcher.by_class(labels, hit, miss, is_counted), interpolation)[0]

    labels = matcher.found.labels
    base = precision(labels, hit, miss, is_counted)
    # A class whose objects were all missed has none left to score. All of its AP was lost to that.
    fixed = {MISSED: np.nan_to_num(precision(labels, hit, miss, is_counted & ~is_missed), nan=100)}
    for kind in ERROR_KINDS[1:]:
        wins = errors[kind] & is_winner
        corrected = labels.copy()
        corrected[wins] = matcher.true_labels[targets[wins]]
        fixed[kind] = precision(corrected, hit | wins, miss & ~errors[kind], is_counted)
    return {kind: max(float(np.nanmean(scores - base)), 0.0) for kind, scores in fixed.items()}


class LostObject(NamedTuple):
    """A box of a frame, with its best earlier score and its score now."""

    row: int  # that saw it best
    frame: Frame
    box: int
    then: float
    now: float


def lost_objects(frames: Sequence[Frame], rows: Sequence[Detections]) -> list[LostObject]:
    """The objects that an earlier row found and the last row misses, the largest fall first."""
    scores = np.stack([best_scores(frames, found) for found in rows])
    places = [(frame, box) for frame in frames for box in range(len(frame.boxes))]
    then = scores[:-1].max(axis=0)
    now = scores[-1]
    lost = np.flatnonzero(
        (then >= FOUND_SCORE) & (now < LOST_SCORE) & ~np.concatenate([frame.crowd for frame in frames])
    )
    return [
        LostObject(int(scores[:-1, at].argmax()), *places[at], float(then[at]), float(now[at]))
        for at in map(int, lost[np.argsort(now[lost] - then[lost], kind='stable')])
    ]


def _errors(matcher: Matcher, assignment: Assignment) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Which detections are errors of each kind, and for each detection the object that it was meant for."""
    found = matcher.found
    objects = np.flatnonzero(assignment.is_counted)
    wrong = np.flatnonzero(assignment.miss[0])
    true_boxes = matcher.true_boxes[objects]
    true_images = matcher.true_images[objects]
    detection, target, iou = overlaps(found.boxes[wrong], found.images[wrong], true_boxes, true_images, BACKGROUND_IOU)
    detection = wrong[detection]
    target = objects[target]
    is_same_class = found.labels[detection] == matcher.true_labels[target]

    def nearest(among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        best = np.zeros(len(found.scores))
        chosen = np.full(len(found.scores), len(matcher.true_labels))
        np.maximum.at(best, detection[among], iou[among])
        is_best = among & (iou == best[detection])
        np.minimum.at(chosen, detection[is_best], target[is_best])
        return best, chosen

    same_iou, same_target = nearest(is_same_class)
    other_iou, other_target = nearest(~is_same_class)
    tests = {  # the first that fits counts
        LOOSE_BOX: (same_iou >= BACKGROUND_IOU) & (same_iou <= FOREGROUND_IOU),
        WRONG_CLASS: other_iou >= FOREGROUND_IOU,
        DUPLICATE: same_iou >= FOREGROUND_IOU,
        BOTH: other_iou > BACKGROUND_IOU,
        BACKGROUND: np.ones(len(found.scores), bool),
    }
    first_fit = np.argmax(list(tests.values()), axis=0)
    errors = {kind: assignment.miss[0] & (first_fit == number) for number, kind in enumerate(tests)}
    return errors, np.where(errors[LOOSE_BOX], same_target, other_target)
