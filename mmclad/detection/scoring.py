"""Runs a detector over held-out images, shared among the ranks, and scores it."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from mmdet.models import BaseDetector
from mmengine.dataset import pseudo_collate
from mmengine.evaluator import Evaluator
from torch import Tensor

from mmclad.boxes import Boxes
from mmclad.config.experiment import Experiment
from mmclad.config.schema import EvaluationSpec, LoaderSpec, ScenarioSpec, Settings
from mmclad.datasets.checks import check_empty_frames
from mmclad.datasets.frame_dataset import FrameDataset
from mmclad.datasets.frames import Frame, distinct_frames, lost_attributes
from mmclad.datasets.loading import Transforms, build_loader, build_pipeline, iterate
from mmclad.datasets.near_duplicates import Fingerprints, unseen_frames
from mmclad.datasets.samplers import SampleKey
from mmclad.datasets.scenario import Scenario, Split
from mmclad.detection.plans import scored_splits
from mmclad.detection.stock_runner import DomainMAP, boxes_of
from mmclad.engine.distributed import Ranks
from mmclad.errors import as_input_error, listing
from mmclad.evaluation.detections import Predicted, pool_distinct
from mmclad.evaluation.slices import NOT_STORED_NOTE, SIZE, UNSET, AttributeIndex, parse_keys, slice_scores
from mmclad.evaluation.summary import summary_of
from mmclad.files import write_json
from mmclad.registry import METRICS
from mmclad.runs.check_sets import Provenance, read_provenance
from mmclad.runs.folder import RunFolder
from mmclad.runs.results import matrix_results, write_truth
from mmclad.runs.trained import read_trained

logger = logging.getLogger(__name__)
# Called on all ranks after each round of batches, with the number of images in it.
OnImages = Callable[[int], None]


@dataclass(frozen=True)
class Inference:
    """Runs a detector over frames without training it."""

    classes: Sequence[str]
    pipeline: Transforms
    loader: LoaderSpec
    ranks: Ranks
    is_seeded: bool = True  # a pipeline that draws at random then gives the same after a resume

    @classmethod
    def of(cls, experiment: Experiment, ranks: Ranks, is_seeded: bool = True) -> 'Inference':
        """Inference with an experiment's test pipeline and loader."""
        settings = experiment.settings
        pipeline = build_pipeline(experiment.section('test_pipeline'), is_training=False, is_fast=settings.tuning.cpu)
        return cls(settings.scenario.classes, pipeline, settings.test_dataloader, ranks, is_seeded)

    @torch.no_grad()
    def try_out(self, detector: BaseDetector, frame: Frame) -> None:
        """Predict one image, so that a model or pipeline that cannot does not fail after a task of training."""
        detector.eval()
        with self._batches([frame], [range(1)], workers=0) as batches, as_input_error('The model cannot predict'):
            detector.test_step(pseudo_collate(next(batches)))

    @torch.no_grad()
    def run(
        self, detector: BaseDetector, frames: Sequence[Frame], use: Callable[[range, Any], None], on_images: OnImages
    ) -> None:
        """Call ``use`` with the indices and the data of each of this rank's batches."""
        # Ranks share out whole batches, so each image is padded as it would be in a single process.
        size = self.loader.batch_size
        world_size = self.ranks.world_size
        indices = range(len(frames))
        share = [indices[start : start + size] for start in indices[::size]][self.ranks.rank :: world_size]
        detector.eval()
        with self._batches(frames, share, self.loader.num_workers) as batches:
            for round_ in range(math.ceil(len(frames) / (size * world_size))):
                with self.ranks.sharing_errors():
                    if round_ < len(share):
                        use(share[round_], pseudo_collate(next(batches)))
                on_images(min(size * world_size, len(frames) - round_ * size * world_size))

    def detect(self, detector: BaseDetector, frames: Sequence[Frame], on_images: OnImages) -> list[Boxes]:
        """The detections on each frame, the same on all ranks."""

        def detections(data: Any) -> list[Boxes]:
            return [boxes_of(sample.get('pred_instances')) for sample in detector.test_step(data)]

        return self._per_frame(detector, frames, detections, on_images)

    def describe(
        self, detector: BaseDetector, frames: Sequence[Frame], vectors: Callable[[Tensor], Tensor], on_images: OnImages
    ) -> np.ndarray:
        """A row for each frame, the same on all ranks. ``vectors`` makes them of preprocessed images."""

        def rows(data: Any) -> np.ndarray:
            return vectors(detector.data_preprocessor(data, False)['inputs']).float().cpu().numpy()

        return np.stack(self._per_frame(detector, frames, rows, on_images))

    def _per_frame(
        self, detector: BaseDetector, frames: Sequence[Frame], of_batch: Callable[[Any], Any], on_images: OnImages
    ) -> list[Any]:
        share: dict[int, Any] = {}
        self.run(detector, frames, lambda at, data: share.update(zip(at, of_batch(data), strict=True)), on_images)
        whole = {index: value for part in self.ranks.gather(share) for index, value in part.items()}
        return [whole[index] for index in range(len(frames))]

    def _batches(self, frames: Sequence[Frame], batches: Sequence[range], workers: int) -> Any:
        dataset = FrameDataset(frames, self.classes, self.pipeline, test_mode=True)
        keys = [[SampleKey(index, index) if self.is_seeded else index for index in batch] for batch in batches]
        return iterate(build_loader(dataset, keys, workers))


class Scorer:
    """Feeds one pass over the images of all splits to the metric, which keeps the predictions until the next."""

    def __init__(self, inference: Inference, splits: Sequence[Split], spec: EvaluationSpec) -> None:
        self.inference = inference
        self.splits = splits
        self.spec = spec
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

    def detect(self, detector: BaseDetector, frames: Sequence[Frame], on_images: OnImages) -> list[Boxes]:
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


def given_splits(settings: Settings, data: ScenarioSpec, folder: RunFolder) -> tuple[EvaluationSpec, list[Split]]:
    """The images of labels that the user named, and how they are scored.

    Those that the model trained on are left out, unless there are no others. Then the split is named ``train``.
    """
    scenario = Scenario(data)
    spec, splits, _ = scored_splits(scenario, settings.evaluation)
    check_empty_frames(scenario, splits)
    scenario.note_unused_files()
    scenario.warn_of_findings()
    trained = read_trained(folder, data.classes).prints
    return spec, [_unseen(split, trained) for split in splits]


def _unseen(split: Split, trained: Fingerprints) -> Split:
    frames = unseen_frames(split.frames, trained)
    if all(frame.crowd.all() for frame in frames):
        logger.info('The model was trained on these images, so its scores say nothing of other footage.')
        return replace(split, name='train')
    if left_out := len(split.frames) - len(frames):
        logger.info('Left out %d images that the model was trained on, or on near-duplicates of them.', left_out)
    return replace(split, frames=frames)


def check_slice_keys(splits: Sequence[Split], by: Sequence[str]) -> None:
    """Refuse a key that no image has, before any image is scored."""
    if not (crossed := parse_keys(by).values()):
        return
    index = AttributeIndex([frame for split in splits for frame in split.frames])
    for keys in crossed:
        index.slices(keys)
    lost = [split.task for split in splits if lost_attributes(split.frames)]
    if lost and any(keys != [SIZE] for keys in crossed):
        logger.warning('Images of %s %s, so they count under %s.', listing(lost), NOT_STORED_NOTE, UNSET)


def labels_of_splits(splits: Sequence[Split], scenario: ScenarioSpec, folder: RunFolder) -> list[list[int]]:
    """The classes that are labelled in each split. A check set states them, and otherwise the scenario does."""
    provenances = [
        read_provenance(folder, column) if split.ann_file == folder.check else Provenance.of_task(scenario, split.task)
        for column, split in enumerate(splits)
    ]
    return [provenance.labels(scenario.classes) for provenance in provenances]
