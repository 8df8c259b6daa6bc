"""Average precision from matches, in percent."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from mmclad.config.names import METRIC_NAMES, Interpolation, MetricName, normalize_name
from mmclad.datasets.frames import Frame
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.matching import ClassMatches, match
from mmclad.evaluation.summary import mean_of_defined, to_json

_COCO_IOUS = np.linspace(0.5, 0.95, 10)
# Pascal VOC's are made as its tools make them, whose 0.3 is a little more than 3 / 10.
_RECALLS = dict(coco=np.linspace(0, 1, 101), voc07=np.arange(0, 1.01, 0.1))


class ScoringRules(Protocol):
    """What scoring needs of the config's ``evaluation``."""

    interpolation: Interpolation
    class_iou: dict[str, float]


def iou_thresholds(metric: MetricName, classes: Sequence[str], spec: ScoringRules) -> np.ndarray:
    """The thresholds that a metric averages over, with a column for each class."""
    if metric == 'challenge':
        class_iou = {normalize_name(name): iou for name, iou in spec.class_iou.items()}
        return np.array([[class_iou.get(normalize_name(name), 0.5) for name in classes]])
    return np.tile(_COCO_IOUS[: None if metric == 'mAP' else 1, None], len(classes))


def all_thresholds(classes: Sequence[str], spec: ScoringRules) -> np.ndarray:
    """The thresholds of every metric: COCO's ten, and then the challenge's."""
    return np.vstack([iou_thresholds('mAP', classes, spec), iou_thresholds('challenge', classes, spec)])


def average_precision(matches: ClassMatches, interpolation: Interpolation) -> np.ndarray:
    """One class's AP at each IoU threshold, or NaN if it has no objects."""
    objects = matches.objects.sum(keepdims=True)
    result = []
    for hit, miss in zip(matches.hit, matches.miss, strict=True):
        # Only hits can raise the precision envelope, so the curve is needed at them alone.
        judged = np.flatnonzero(hit[hit | miss]) + 1
        result.append(area_under_curves(np.arange(1, len(judged) + 1)[None], judged[None], objects, interpolation))
    return np.concatenate(result)


def area_under_curves(
    hits: np.ndarray, judged: np.ndarray, objects: np.ndarray, interpolation: Interpolation
) -> np.ndarray:
    """The AP of each row, which counts the hits and all judged detections so far, at each point of its curve."""
    recall = hits / np.maximum(objects, 1)[:, None]
    envelope = np.maximum.accumulate((hits / np.maximum(judged, 1))[:, ::-1], axis=1)[:, ::-1]
    if interpolation == 'voc':
        area = (np.diff(recall, axis=1, prepend=0) * envelope).sum(axis=1)
    else:
        reached = np.array([curve.searchsorted(_RECALLS[interpolation]) for curve in recall])
        area = np.take_along_axis(np.pad(envelope, ((0, 0), (0, 1))), reached, axis=1).mean(axis=1)
    return np.where(objects > 0, 100 * area, np.nan)


def class_precision(matches: Sequence[ClassMatches], interpolation: Interpolation) -> np.ndarray:
    """The AP at each IoU threshold (rows) of each class (columns)."""
    return np.stack([average_precision(found, interpolation) for found in matches], axis=1)


def score(
    frames: Sequence[Frame], detections: Detections, classes: Sequence[str], spec: ScoringRules
) -> dict[str, Any]:
    """Score detections by every metric, overall and by class. A class without objects is None, and not in the mean."""
    return scores_of(match(frames, detections, all_thresholds(classes, spec), spec.interpolation), classes, spec)


def scores_of(matches: Sequence[ClassMatches], classes: Sequence[str], spec: ScoringRules) -> dict[str, Any]:
    """As ``score``, from matches at ``all_thresholds``."""
    by_threshold = class_precision(matches, spec.interpolation)
    by_class = dict(mAP50=by_threshold[0], mAP=by_threshold[:-1].mean(axis=0), challenge=by_threshold[-1])
    return {
        **{metric: to_json(mean_of_defined(by_class[metric])) for metric in METRIC_NAMES},
        'per_class': {
            name: {metric: to_json(by_class[metric][label]) for metric in METRIC_NAMES}
            for label, name in enumerate(classes)
        },
    }
