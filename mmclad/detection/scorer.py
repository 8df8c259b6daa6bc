"""Scores a detector on the held-out images of every domain."""

from collections.abc import Sequence
from typing import Any

from mmdet.models import BaseDetector
from mmengine.evaluator import Evaluator

from mmclad.config.schema import EvaluationSpec, ScenarioSpec
from mmclad.datasets.frames import Frame, distinct_frames
from mmclad.datasets.scenario import Split
from mmclad.detection.inference import Inference, OnImages
from mmclad.evaluation.detections import ImageDetections
from mmclad.evaluation.metric import DomainMAP
from mmclad.evaluation.pooling import Predicted, pool_distinct
from mmclad.evaluation.slices import slice_scores
from mmclad.evaluation.summary import summary_of
from mmclad.files import write_json
from mmclad.registry import METRICS
from mmclad.runs.folder import RunFolder
from mmclad.runs.results import matrix_results
from mmclad.runs.stored_predictions import write_truth


class Scorer:
    """Feeds one pass over the images of all splits to the metric, which keeps the predictions until the next."""

    def __init__(self, inference: Inference, splits: Sequence[Split], spec: EvaluationSpec) -> None:
        self.inference, self.splits, self.spec = inference, splits, spec
        self.frames = distinct_frames(frame for split in splits for frame in split.frames)
        self.metric: DomainMAP = METRICS.build(
            dict(type='mmclad.DomainMAP', splits=splits, classes=inference.classes, spec=spec)
        )

    def score(self, detector: BaseDetector, on_images: OnImages) -> dict[str, float]:
        """The metric's flat scores. Those by domain are then in ``metric.scores``."""
        evaluator = Evaluator(self.metric)
        self.inference.run(
            detector, self.frames, lambda _, data: evaluator.process(detector.test_step(data)), on_images
        )
        return evaluator.evaluate(len(self.frames))

    def detect(self, detector: BaseDetector, frames: Sequence[Frame], on_images: OnImages) -> list[ImageDetections]:
        """The detections of the detector that was scored last. Those that scoring made are used again."""
        if self.metric.has(frames):
            return self.metric.per_image(frames)
        return self.inference.detect(detector, frames, on_images)

    def slices(self, by: Sequence[str], labels: Sequence[Sequence[int]]) -> dict[str, Any]:
        """The latest pass's scores by slice, over the images of all splits. Each split has these ``labels``."""
        parts = [Predicted(split.frames, self.metric.detections(split.frames)) for split in self.splits]
        return slice_scores(pool_distinct(parts, labels), by, self.inference.classes, self.spec)

    def save_predictions(self, folder: RunFolder, row: int) -> None:
        """Store the predictions behind a row of the matrix, and with the first row what they are scored against."""
        for column, split in enumerate(self.splits):
            if row == 0:
                write_truth(folder, column, split.as_table(list(self.inference.classes)))
            predictions = self.metric.detections(split.frames).to_coco(split.frames, split.category_ids)
            write_json(folder.predictions_file(row, column), predictions)

    def results(
        self, scenario: ScenarioSpec, rows: Sequence[str], known: int, scores: Sequence[Sequence[dict[str, Any]]]
    ) -> dict[str, Any]:
        """The matrix of these scores, as in ``results.json``. The first row has learned ``known`` of the splits."""
        matrix = [[cell[self.spec.metric] for cell in row] for row in scores]
        columns = [split.task for split in self.splits]
        figures: dict[str, Any] = dict(
            columns=columns, known=known, matrix=matrix, summary=summary_of(matrix, known), scores=scores
        )
        if any(split.name == 'train' for split in self.splits):
            figures['trained_on'] = True
        return matrix_results('detection', scenario, rows, **self.spec.model_dump(), **figures)
