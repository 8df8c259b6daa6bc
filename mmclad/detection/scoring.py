"""Runs a detector over held-out images, shared among the ranks, and scores it."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from mmdet.models import BaseDetector
from mmengine.dataset import Compose, pseudo_collate
from mmengine.evaluator import Evaluator
from torch import Tensor
from torch.utils.data import Dataset

from mmclad.boxes import Boxes
from mmclad.config.experiment import Experiment
from mmclad.config.schema import EvaluationSpec, LoaderSpec
from mmclad.datasets.frame_dataset import FrameDataset
from mmclad.datasets.frames import Frame, distinct_frames
from mmclad.datasets.loading import Transforms, build_loader, build_pipeline, iterate
from mmclad.datasets.samplers import SampleKey
from mmclad.datasets.scenario import Split
from mmclad.detection.stock_runner import DomainMAP, boxes_of
from mmclad.engine.distributed import Ranks
from mmclad.errors import as_input_error
from mmclad.files import write_json
from mmclad.registry import METRICS
from mmclad.runs.folder import RunFolder
from mmclad.runs.frame_store import originals
from mmclad.runs.results import write_truth

logger = logging.getLogger(__name__)
# Called on all ranks after each round of batches, with the number of images in it.
OnImages = Callable[[int], None]
# Images on disk, or decoded ones in RGB.
Images = Sequence[Frame] | Sequence[np.ndarray]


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
        self, detector: BaseDetector, frames: Images, use: Callable[[range, Any], None], on_images: OnImages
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

    def detect(self, detector: BaseDetector, frames: Images, on_images: OnImages) -> list[Boxes]:
        """The detections on each frame, the same on all ranks."""

        def detections(data: Any) -> list[Boxes]:
            return [boxes_of(sample.get('pred_instances')) for sample in detector.test_step(data)]

        return self.per_image(detector, frames, detections, on_images)

    def describe(
        self, detector: BaseDetector, frames: Images, vectors: Callable[[Tensor], Tensor], on_images: OnImages
    ) -> np.ndarray:
        """A row for each frame, the same on all ranks. ``vectors`` makes them of preprocessed images."""

        def rows(data: Any) -> np.ndarray:
            return vectors(detector.data_preprocessor(data, False)['inputs']).float().cpu().numpy()

        return np.stack(self.per_image(detector, frames, rows, on_images))

    def per_image(
        self, detector: BaseDetector, frames: Images, of_batch: Callable[[Any], Any], on_images: OnImages
    ) -> list[Any]:
        """A value for each image, the same on all ranks. ``of_batch`` makes those of a batch's data."""
        share: dict[int, Any] = {}
        self.run(detector, frames, lambda at, data: share.update(zip(at, of_batch(data), strict=True)), on_images)
        whole = {index: value for part in self.ranks.gather(share) for index, value in part.items()}
        return [whole[index] for index in range(len(frames))]

    def _batches(self, frames: Any, batches: Sequence[range], workers: int) -> Any:
        if len(frames) and isinstance(frames[0], np.ndarray):
            return iterate(build_loader(_DecodedImages(frames, self.pipeline), batches, workers=0))
        dataset = FrameDataset(frames, self.classes, self.pipeline, test_mode=True)
        keys = [[SampleKey(index, index) if self.is_seeded else index for index in batch] for batch in batches]
        return iterate(build_loader(dataset, keys, workers))


class _DecodedImages(Dataset[Any]):
    """Sends RGB arrays through a pipeline, in the place of the files that its first step would load."""

    def __init__(self, images: Sequence[np.ndarray], pipeline: Transforms) -> None:
        self._images = images
        self._load = pipeline[0]
        self._rest = Compose(pipeline[1:])

    def __getitem__(self, index: int) -> Any:
        is_grey = getattr(self._load, 'color_type', '').startswith('grayscale')
        image = cv2.cvtColor(self._images[index], cv2.COLOR_RGB2GRAY if is_grey else cv2.COLOR_RGB2BGR)
        if getattr(self._load, 'to_float32', False):
            image = image.astype(np.float32)
        shape = image.shape[:2]
        return self._rest(dict(img=image, img_id=index, img_path=None, img_shape=shape, ori_shape=shape, instances=[]))


class Scorer:
    """Feeds one pass over the images of all splits to the metric, which keeps the predictions until the next."""

    def __init__(self, inference: Inference, splits: Sequence[Split], spec: EvaluationSpec) -> None:
        self.inference = inference
        self.splits = splits
        self.spec = spec
        frames = distinct_frames(frame for split in splits for frame in split.frames)
        # A check set holds copies, and their sources may be scored beside them.
        copies = originals(frame.path for frame in frames)
        self.frames = [frame for frame in frames if frame.path not in copies]
        self.metric: DomainMAP = METRICS.build(
            dict(type='mmclad.DomainMAP', splits=splits, classes=inference.classes, spec=spec, copies=copies)
        )

    def score(self, detector: BaseDetector, on_images: OnImages) -> dict[str, float]:
        """The metric's flat scores. Those by domain are then in ``metric.scores``."""
        evaluator = Evaluator(self.metric)
        self.inference.run(
            detector, self.frames, lambda _, data: evaluator.process(detector.test_step(data)), on_images
        )
        return evaluator.evaluate(len(self.frames))

    def score_found(self, found: Sequence[Boxes]) -> dict[str, float]:
        """As ``score``, where the detections on each of ``frames`` are known."""
        return self.metric.evaluate_found(self.frames, found)

    def detect(self, detector: BaseDetector, frames: Sequence[Frame], on_images: OnImages) -> list[Boxes]:
        """The detections of the detector that was scored last. Those that scoring made are used again."""
        if self.metric.has(frames):
            return self.metric.per_image(frames)
        return self.inference.detect(detector, frames, on_images)

    def save_predictions(self, folder: RunFolder, row: int) -> None:
        """Store the predictions behind a row of the matrix, and with the first row what they are scored against."""
        for column, split in enumerate(self.splits):
            if row == 0:
                write_truth(folder, column, split.as_table(list(self.inference.classes)))
            predictions = self.metric.detections(split.frames).to_coco(split.frames, split.category_ids)
            write_json(folder.predictions_file(row, column), predictions)
