"""A close look at each domain of a detection run, before and after: slices, kinds of error, curves and calibration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmclad.config.schema import EvaluationSpec
from mmclad.datasets.attributes import lost_attributes
from mmclad.evaluation.calibration import Calibration
from mmclad.evaluation.error_kinds import ERROR_KINDS, lost_precision
from mmclad.evaluation.matching import ClassMatches
from mmclad.evaluation.operating_points import OperatingPoints
from mmclad.evaluation.precision import class_precision, iou_thresholds
from mmclad.evaluation.slices import SIZE, AttributeIndex, Slice, SliceMatcher
from mmclad.evaluation.summary import first_rows, mean_of_defined, to_json
from mmclad.report.charts import Points, percent_chart
from mmclad.runs.folder import RunFolder
from mmclad.runs.stored_predictions import evaluation_spec, read_predicted, read_truth

# An attribute with more values is a timestamp or an id, and is left to `mmclad test --by`.
_MOST_VALUES, _MOST_KEYS, _MOST_CURVES = 12, 6, 8
_RECALLS = np.linspace(0, 1, 51)


@dataclass(frozen=True)
class Change:
    """A figure before and after. A run of one row has no before."""

    before: float | None
    after: float | None
    boxes: int | None = None  # that it rests on

    @classmethod
    def of(cls, figures: Sequence[float | None], boxes: int | None = None) -> 'Change':
        """The change from the first of one or two figures to the last."""
        return cls(figures[0] if len(figures) > 1 else None, figures[-1], boxes)


@dataclass(frozen=True)
class _Look:
    """What one model's predictions on a domain come to. It is small, so that the predictions need not be kept."""

    slices: list[np.ndarray]  # for each slice, the mean AP and then each class's
    boxes: list[np.ndarray]  # shaped alike
    errors: dict[str, float]
    curves: list[Points]
    calibration: Calibration

    @classmethod
    def of(cls, matcher: SliceMatcher, parts: Sequence[Slice], spec: EvaluationSpec) -> '_Look':
        slices, boxes, whole = [], [], matcher.match(Slice())
        for matches in map(matcher.match, parts):
            by_class = class_precision(matches, spec.interpolation).mean(axis=0)
            counts = [found.objects.sum() for found in matches]
            slices.append(np.r_[mean_of_defined(by_class), by_class])
            boxes.append(np.r_[sum(counts), counts])
        errors = lost_precision(matcher.matcher, len(whole), spec.interpolation)
        # As in the mean AP, a class without objects does not count: it may be unlabelled in this domain.
        calibration = Calibration.of([found for found in whole if found.objects.any()])
        return cls(slices, boxes, errors, list(map(_precision_by_recall, whole)), calibration)


def domain_sections(folder: RunFolder, results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The values that the template ``domain.html`` shows, for each domain whose predictions the folder has."""
    last, sections = len(results['rows']) - 1, []
    for column, learned_in in enumerate(first_rows(len(results['columns']), results['known']).tolist()):
        # Before is when the domain was learned, or for the newest domain the row before that.
        rows = [min(learned_in, last - 1), last] if last else [last]
        is_labelled = results['matrix'][last][column] is not None
        if is_labelled and all(folder.predictions_file(row, column).is_file() for row in rows):
            sections.append(_section(folder, results, column, rows))
    return sections


def _section(folder: RunFolder, results: Mapping[str, Any], column: int, rows: Sequence[int]) -> dict[str, Any]:
    classes, spec, truth = results['classes'], evaluation_spec(results), read_truth(folder, column)
    index, thresholds = AttributeIndex(truth.frames), iou_thresholds(spec.metric, classes, spec)
    keys = [key for key in index.keys if 1 < len(index.values(key)) <= _MOST_VALUES][:_MOST_KEYS]
    parts = [Slice(), *(part for key in (SIZE, *keys) for part in index.slices([key]))]
    looks = [
        _Look.of(SliceMatcher(read_predicted(folder, row, column, truth), index, thresholds), parts, spec)
        for row in rows
    ]
    before, after = looks[0] if len(looks) > 1 else None, looks[-1]
    boxes = after.boxes[0][1:]
    labels = np.flatnonzero(boxes).tolist()
    drawn = sorted(sorted(labels, key=lambda label: -boxes[label])[:_MOST_CURVES])

    def slice_row(at: int) -> list[Change]:
        return [
            Change.of([to_json(look.slices[at][cell]) for look in looks], int(after.boxes[at][cell]))
            for cell in (0, *(label + 1 for label in labels))
        ]

    curves = {classes[label]: (before.curves[label] if before else [], after.curves[label]) for label in drawn}
    reliability = [list(zip(look.calibration.scores, look.calibration.precision, strict=True)) for look in looks]
    return dict(
        name=results['columns'][column],
        before=results['rows'][rows[0]] if before else None,
        after=results['rows'][rows[-1]],
        classes=[classes[label] for label in labels],
        slices=[(*(part.conditions or [('', 'all')])[0], slice_row(at)) for at, part in enumerate(parts)],
        lost_attributes=lost_attributes(truth.frames),
        errors={kind: Change.of([look.errors[kind] for look in looks]) for kind in ERROR_KINDS},
        curves=percent_chart(curves),
        calibration=percent_chart({'all classes': (reliability[0] if before else [], reliability[-1])}),
        calibration_error=Change.of([look.calibration.expected_error for look in looks]),
    )


def _precision_by_recall(matches: ClassMatches) -> Points:
    """The best precision at each recall or beyond, as far as the class is recalled at all."""
    points = OperatingPoints.of(matches)
    if not points.recall.any():
        return []
    envelope = np.maximum.accumulate(points.precision[::-1])[::-1]
    recalls = np.r_[_RECALLS[points.recall[-1] > _RECALLS], points.recall[-1]]
    return list(zip(recalls.tolist(), envelope[points.recall.searchsorted(recalls)].tolist(), strict=True))
