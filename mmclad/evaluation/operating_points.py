"""Precision and recall at a threshold on the score, as fractions. Also the rules that choose one, and calibration."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmclad.errors import InputError
from mmclad.evaluation.bootstrap import weighted_sums
from mmclad.evaluation.matching import ClassMatches

BEST_F1 = 'f1'
# The least score that counts where a class has no threshold.
DEFAULT_MIN_SCORE = 0.3
_RULE = re.compile(r'(precision|recall)\s*=\s*(\d*\.?\d+)')
_BINS = 10


@dataclass(frozen=True)
class OperatingPoints:
    """Every threshold at which one class's detections change, highest first, and what each gives."""

    thresholds: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @classmethod
    def of(cls, matches: ClassMatches) -> 'OperatingPoints':
        """The points at the first IoU threshold of the matches."""
        counted = matches.hit[0] | matches.miss[0]
        scores = matches.scores[counted]
        hits = matches.hit[0, counted].cumsum()
        last = np.flatnonzero(np.diff(scores, append=-np.inf))  # no threshold can part equal scores
        # Halfway to the next score, so that another runtime's rounding does not move a box across it.
        thresholds = (scores[last] + scores[np.minimum(last + 1, len(scores) - 1)]) / 2
        return cls(thresholds, hits[last] / (last + 1), hits[last] / max(matches.objects.sum(), 1))


@dataclass(frozen=True)
class ThresholdRule:
    """Picks the best F1, the most recall at a least precision, or the most precision at a least recall."""

    measure: str
    least: float = 0

    @classmethod
    def parse(cls, text: str) -> 'ThresholdRule':
        """The rule that ``f1``, ``precision=0.9`` or ``recall=0.8`` names."""
        if (tidy := text.strip().lower()) == BEST_F1:
            return cls(BEST_F1)
        if not (parts := _RULE.fullmatch(tidy)) or not 0 < float(parts[2]) <= 1:
            raise InputError(
                f'--thresholds takes f1, or a fraction to reach as in precision=0.9 or recall=0.8, and got "{text}".'
            )
        return cls(parts[1], float(parts[2]))

    def __str__(self) -> str:
        return self.measure if self.measure == BEST_F1 else f'{self.measure}={self.least:g}'

    def choose(self, points: OperatingPoints) -> float | None:
        """The highest of the best thresholds, or None if none meets the rule and finds an object."""
        precision = points.precision
        recall = points.recall
        if self.measure == BEST_F1:
            merit = f1_score(precision, recall).round(12)
        elif self.measure == 'precision':
            merit = recall * (precision >= self.least)
        else:
            merit = precision * (recall >= self.least)
        return float(points.thresholds[merit.argmax()]) if merit.any() else None


def f1_score(precision: np.ndarray, recall: np.ndarray) -> np.ndarray:
    """The harmonic mean of the two, which is 0 where both are."""
    return 2 * precision * recall / np.maximum(precision + recall, 1e-12)


def precision_and_recall(matches: ClassMatches, threshold: float, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both for each row of ``weights``, which says how often each image counts.

    They are NaN without objects. A class that has objects and no detection left has a precision of 0.
    """
    is_kept = matches.scores >= threshold
    counts = [
        np.bincount(matches.images[is_kept & kind[0]], minlength=weights.shape[1])
        for kind in (matches.hit, matches.miss)
    ]
    hits, misses, objects = weighted_sums(weights, np.stack([*counts, matches.objects], axis=1)).T
    undefined = np.where(objects > 0, 0, np.nan)
    return hits / np.maximum(hits + misses, 1) + undefined, hits / np.maximum(objects, 1) + undefined


@dataclass(frozen=True)
class Calibration:
    """For each tenth of the range of scores that has detections: their count, mean score and share of hits."""

    counts: np.ndarray
    scores: np.ndarray
    precision: np.ndarray

    @classmethod
    def of(cls, matches: Sequence[ClassMatches]) -> 'Calibration':
        """That of all these classes together, at their first IoU threshold."""
        scores = np.concatenate([found.scores[found.hit[0] | found.miss[0]] for found in matches])
        is_hit = np.concatenate([found.hit[0, found.hit[0] | found.miss[0]] for found in matches])
        bins = (scores * _BINS).astype(int).clip(0, _BINS - 1)
        counts = np.bincount(bins)
        means = (np.bincount(bins, values)[counts > 0] / counts[counts > 0] for values in (scores, is_hit))
        return cls(counts[counts > 0], *means)

    @property
    def expected_error(self) -> float | None:
        """The gap between score and precision in percent, averaged over the detections (Naeini et al., 2015)."""
        gaps = np.abs(self.scores - self.precision)
        return 100 * float(np.average(gaps, weights=self.counts)) if len(self.counts) else None
