"""Builds a detection run's methods, and the ``Task`` and ``HeldOut`` objects that they are given."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from mmdet.models import BaseDetector
from mmengine.dataset import pseudo_collate

from mmclad.config.experiment import Experiment
from mmclad.config.options import entries
from mmclad.datasets.frame_dataset import FrameDataset
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import spread
from mmclad.datasets.loading import Transforms, build_loader, iterate
from mmclad.datasets.samplers import SampleKey
from mmclad.detection.plans import DetectionPlan, Stage
from mmclad.detection.scoring import OnImages, Scorer
from mmclad.engine.method_set import build_methods, configure_model
from mmclad.engine.process import mmdetection_process
from mmclad.errors import InputError, as_input_error
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.precision import score
from mmclad.methods import Batch, HeldOut, Method, Task
from mmclad.methods.pixels import hide_ignored
from mmclad.models.necks import fit_neck
from mmclad.seeding import derive_seed

_DESCRIBED = 200  # frames that stand for a task without labels


def detection_methods(experiment: Experiment) -> tuple[list[Method], Experiment]:
    """The experiment's methods, and the experiment with the model as it will be built and saved."""
    if experiment.config.model.get('type') == 'DistilledDetector':
        raise InputError(
            "DistilledDetector is for a stock Runner. Here, name the detector and add 'Distillation' to methods."
        )
    for keys, value in entries(experiment.config.model):
        if keys[-1] == 'mask_head' and value:
            raise InputError(f'mmclad learns boxes only. Set model.{".".join(map(str, keys))} to None in the config.')
    methods = build_methods(experiment.section('methods'), Method, 'detection')
    for method in methods:
        if method.memory_size and not experiment.settings.keep_images:
            raise InputError(f'{type(method).__name__} stores images, which --no-images forbids. Leave one out.')
    config = copy.deepcopy(experiment.config)
    configure_model(methods, config.model, experiment.settings.seed)
    with as_input_error('Cannot build the backbone'):
        fit_neck(config.model)
    return methods, Experiment(config, experiment.settings)


def with_configured_model(experiment: Experiment) -> Experiment:
    """A stored experiment after its keys were changed, which may concern what a method does to the model."""
    with mmdetection_process(experiment.config, torch.device('cpu')):
        return detection_methods(experiment)[1]


@dataclass(frozen=True)
class TaskMaker:
    """Binds the passes that a method may ask for to the detector as it stands."""

    detector: BaseDetector
    scorer: Scorer
    train_pipeline: Callable[[], Transforms]
    seed: int
    on_images: OnImages

    def task(self, stage: Stage, plan: DetectionPlan, random: np.random.Generator) -> Task:
        """The task of a stage, with the generator of the method that it is for."""
        old_classes = plan.class_counts[stage.index - 1] if stage.index else 0
        data = stage.data
        seed = derive_seed(self.seed, 'methods', stage.index)
        domain = self._domain(stage.name, data.frames or spread(data.unlabelled, _DESCRIBED))
        domain['frames'] = data.frames
        return Task(
            **domain,
            index=stage.index,
            random=random,
            old_classes=old_classes,
            new_classes=plan.class_counts[stage.index] - old_classes,
            labelled=plan.labelled[stage.index],
            batches=partial(self._labelled_batches, data.frames, seed),
            unlabelled=data.unlabelled,
            unlabelled_batches=partial(self._batches, data.unlabelled, seed),
            steps=stage.steps,
        )

    def held_out(self) -> list[HeldOut]:
        """The scored images of each domain."""
        return [
            HeldOut(**self._domain(split.task, split.frames), score=partial(self._score, split.frames))
            for split in self.scorer.splits
        ]

    def _domain(self, name: str, frames: Sequence[Frame]) -> dict[str, Any]:
        inference = self.scorer.inference
        return dict(
            name=name,
            frames=frames,
            describe=partial(inference.describe, self.detector, frames, on_images=self.on_images),
            detect=partial(inference.detect, self.detector, on_images=self.on_images),
        )

    def _score(self, frames: Sequence[Frame]) -> float | None:
        inference = self.scorer.inference
        spec = self.scorer.spec
        found = Detections.join(inference.detect(self.detector, frames, self.on_images))
        return score(frames, found, inference.classes, spec)[spec.metric]

    def _labelled_batches(self, frames: Sequence[Frame], seed: int, count: int) -> Iterator[Batch]:
        for batch in self._batches(frames, seed, count):
            hide_ignored(self.detector, batch)
            yield batch

    def _batches(self, frames: Sequence[Frame], seed: int, count: int) -> Iterator[Batch]:
        dataset = FrameDataset(frames, self.scorer.inference.classes, self.train_pipeline())
        positions = np.random.default_rng(seed).permutation(len(frames))[:count].tolist()
        keys = [[SampleKey(position, derive_seed(seed, position))] for position in positions]
        with iterate(build_loader(dataset, keys, workers=0)) as batches:
            for batch in batches:
                # Augmentations of whole batches, such as YOLOX's, work only within a Runner's loop.
                data = self.detector.data_preprocessor(pseudo_collate(batch), training=False)
                data['data_samples'][0].set_metainfo(dict(replayed=False))
                yield Batch.of_samples(data['inputs'], data['data_samples'])
                self.on_images(1)
