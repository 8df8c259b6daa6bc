"""Turns a detector's scores into chances of being right, and measures its boxes on labelled images.

A score alone says little: for the same precision, DETR needs 0.9 where OWL-ViT needs 0.25.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from mmclad.boxes import Boxes
from mmclad.datasets.frames import Frame
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.matching import ClassMatches, match
from mmclad.evaluation.operating_points import OperatingPoints, f1_score, precision_and_recall
from mmclad.evaluation.precision import average_precision

FEWEST_OBJECTS = 5  # with fewer, a class counts as unmeasured
_SCORES = 1e-4, 1 - 1e-4
_LEAST_SLOPE = 0.2  # so that a higher score always stays the surer one
_PULL = 1.0  # how firmly a curve is held to the one that it starts from, in boxes' worth of evidence
# A student gains more from a rare class's recall than it loses by its wrong boxes, down to about this chance.
_LEAST_THRESHOLD = 0.15
UNMEASURED_THRESHOLD = 0.5


@dataclass(frozen=True)
class Trial:
    """How some boxes fared on labelled images, at an IoU of 0.5."""

    matches: Sequence[ClassMatches]

    @classmethod
    def of(cls, frames: Sequence[Frame], found: Sequence[Boxes], classes: int) -> 'Trial':
        """That of what was found on each frame. There may be no frames."""
        if not frames:
            return cls.of([Frame.unlabelled(0, Path())], [Boxes()], classes)
        return cls(match(frames, Detections.join(found), np.full((1, classes), 0.5)))

    @property
    def objects(self) -> np.ndarray:
        """How many the images have of each class."""
        return np.array([found.objects.sum() for found in self.matches])

    @property
    def is_measured(self) -> np.ndarray:
        """Which classes have enough objects to judge by."""
        return self.objects >= FEWEST_OBJECTS

    @property
    def average_precision(self) -> np.ndarray:
        """Each class's, in percent. It is 0 without objects."""
        return np.nan_to_num(np.concatenate([average_precision(found, 'coco') for found in self.matches]))

    @property
    def thresholds(self) -> np.ndarray:
        """For calibrated scores, each class's threshold with the best F1.

        That is half of the best F1 (Lipton et al., 2014), which a few boxes tell better than they tell the best cut.
        """
        points = map(OperatingPoints.of, self.matches)
        best = np.array([f1_score(point.precision, point.recall).max(initial=0) for point in points])
        return np.where(self.is_measured, np.maximum(best / 2, _LEAST_THRESHOLD).round(2), UNMEASURED_THRESHOLD)

    def precision_and_recall(self, label: int, threshold: float) -> tuple[float | None, float | None]:
        """Both in percent, or None where the class is unmeasured."""
        if not self.is_measured[label]:
            return None, None
        found = self.matches[label]
        precision, recall = precision_and_recall(found, threshold, np.ones((1, len(found.objects)), np.int64))
        return round(100 * precision.item(), 1), round(100 * recall.item(), 1)


@dataclass(frozen=True)
class ScoreCurves:
    """For each class, the slope and offset that turn the log odds of a score into those of being right (Platt)."""

    lines: np.ndarray

    @classmethod
    def fit(cls, trial: Trial, even_odds_at: float = 0.5) -> 'ScoreCurves':
        """A curve for all classes, from which each then moves as far as its own boxes bear out.

        Without labelled images, a box with the score ``even_odds_at`` is taken to be as often right as wrong.
        """
        by_class = list(map(_outcomes, trial.matches))
        measured = [outcomes for outcomes, counts in zip(by_class, trial.is_measured, strict=True) if counts]
        assumed = np.array([1, -logit(even_odds_at)])
        shared = _fitted(np.concatenate([np.empty((0, 2)), *measured]), assumed)
        return cls(np.array([_fitted(outcomes, shared) for outcomes in by_class]))

    def __call__(self, found: Boxes) -> Boxes:
        """The boxes with calibrated scores."""
        slopes, offsets = self.lines[found.labels].T
        return Boxes(found.xyxy, expit(slopes * logit(found.scores.clip(*_SCORES)) + offsets), found.labels)


def _outcomes(found: ClassMatches) -> np.ndarray:
    """A row for each box that could be judged: the log odds of its score, and whether it was right."""
    is_judged = found.hit[0] | found.miss[0]
    return np.c_[logit(found.scores.clip(*_SCORES)), found.hit[0]][is_judged]


def _fitted(outcomes: np.ndarray, start: np.ndarray) -> np.ndarray:
    inputs = np.c_[outcomes[:, 0], np.ones(len(outcomes))]
    is_right = outcomes[:, 1]

    def loss_and_gradient(line: np.ndarray) -> tuple[float, np.ndarray]:
        odds = inputs @ line
        loss = (np.logaddexp(0, odds) - is_right * odds).sum() + _PULL * np.square(line - start).sum() / 2
        return loss, inputs.T @ (expit(odds) - is_right) + _PULL * (line - start)

    return minimize(loss_and_gradient, start, jac=True, bounds=[(_LEAST_SLOPE, None), (None, None)]).x
