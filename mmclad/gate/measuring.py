"""Measures what the gate judges: AP, and precision and recall at the parent's thresholds, each with its interval."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmclad.config.schema import EvaluationSpec
from mmclad.datasets.frames import Frame
from mmclad.evaluation.bootstrap import RESAMPLES, Difference, draws, resampled_precision
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.matching import ClassMatches
from mmclad.evaluation.operating_points import DEFAULT_MIN_SCORE, precision_and_recall
from mmclad.evaluation.pooling import Predicted
from mmclad.evaluation.precision import iou_thresholds
from mmclad.evaluation.slices import AttributeIndex, Slice, SliceMatcher
from mmclad.evaluation.summary import mean_of_defined
from mmclad.gate.limits import AP, PRECISION, RECALL, Limits
from mmclad.gate.verdict import GateLine


@dataclass(frozen=True)
class Evidence:
    """The check images of one domain's old or new footage, and what each model found on them."""

    domain: str
    footage: str
    frames: Sequence[Frame]
    now: Detections
    parent: Detections
    learned: Detections | None = None  # by the model that had just learned this footage, if it is old


class Measurer:
    """Makes the gate's lines for one piece of evidence."""

    def __init__(self, evidence: Evidence, classes: Sequence[str], spec: EvaluationSpec, limits: Limits) -> None:
        self._evidence, self._classes, self._spec, self._limits = evidence, classes, spec, limits
        self._index, self._weights = AttributeIndex(evidence.frames), draws('gate', len(evidence.frames), RESAMPLES)
        thresholds = iou_thresholds(spec.metric, classes, spec)
        self._matchers = [
            SliceMatcher(Predicted(evidence.frames, found), self._index, thresholds)
            for found in (evidence.now, evidence.parent, evidence.learned)
            if found
        ]

    def whole_lines(self) -> list[GateLine]:
        """The mean AP, and then each class's."""
        return self._lines(AP, Slice(), [])

    def slice_lines(self) -> Iterator[GateLine]:
        """The AP of each guarded slice."""
        for part in self._guarded_slices(AP):
            yield from (line for line in self._lines(AP, part, []) if self._is_guarded(line, AP))

    def threshold_lines(self, thresholds: Mapping[str, float | None]) -> Iterator[GateLine]:
        """A line for precision and then one for recall: of all that has boxes, and of all that is guarded."""
        cuts = [thresholds.get(name) or DEFAULT_MIN_SCORE for name in self._classes]
        for part in [Slice(), *self._guarded_slices(PRECISION, RECALL)]:
            for pair in zip(*(self._lines(measure, part, cuts) for measure in (PRECISION, RECALL)), strict=True):
                if self._is_guarded(pair[0], PRECISION, RECALL) or (pair[0].boxes and not pair[0].slice):
                    yield from pair

    def _guarded_slices(self, *measures: str) -> list[Slice]:
        """A domain whose images are known to have other attributes has nothing of such a slice to lose."""
        parts = dict.fromkeys(guard.part for guard in self._limits.guards if guard.slice and guard.measure in measures)
        index = self._index
        return [part for part in parts if index.images_of(part).any() or not part.attributes.keys() <= set(index.keys)]

    def _is_guarded(self, line: GateLine, *measures: str) -> bool:
        return any(self._limits.of(measure, line.name, line.slice) is not None for measure in measures)

    def _lines(self, measure: str, part: Slice, cuts: Sequence[float]) -> list[GateLine]:
        # The thresholds are the parent's, so they say nothing of the model that learned the footage.
        matches = [matcher.match(part) for matcher in self._matchers[: None if measure == AP else 2]]
        now, parent, *learned = (self._scores(measure, of_model, cuts) for of_model in matches)
        boxes, evidence, text = [int(found.objects.sum()) for found in matches[0]], self._evidence, str(part) or None
        return [
            GateLine(
                evidence.domain,
                evidence.footage,
                name,
                images=int(self._index.images_of(part).sum()),
                boxes=count,
                since_parent=Difference.between(parent[at], now[at]),
                since_learned=Difference.between(learned[0][at], now[at]) if learned else None,
                max_drop=self._limits.of(measure, name, text) if name or evidence.learned else None,
                measure=measure,
                slice=text,
                threshold=cuts[at - 1] if name and cuts else None,
            )
            for at, (name, count) in enumerate(zip([None, *self._classes], [sum(boxes), *boxes], strict=True))
        ]

    def _scores(self, measure: str, matches: Sequence[ClassMatches], cuts: Sequence[float]) -> list[np.ndarray]:
        """The mean over classes on each draw of the images, and then each class's score."""
        if measure == AP:
            by_class = resampled_precision(matches, self._weights, self._spec.interpolation)
        else:
            pairs = (precision_and_recall(found, cut, self._weights) for found, cut in zip(matches, cuts, strict=True))
            by_class = 100 * np.stack([pair[measure == RECALL] for pair in pairs], axis=-1)
        return [mean_of_defined(by_class), *by_class.T]
