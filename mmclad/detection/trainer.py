"""Trains a detector through the stages of a plan, with a new Runner for each."""

import gc
from typing import Any

from mmengine.dataset import DefaultSampler
from mmengine.dist import broadcast
from torch.utils.data import DataLoader

from mmclad.config.experiment import Experiment
from mmclad.datasets.loading import Transforms, build_loader, build_pipeline
from mmclad.detection.first_task import borrow_first_task
from mmclad.detection.hooks import detection_hooks
from mmclad.detection.learner import YOLOXStateHook
from mmclad.detection.method_tasks import detection_methods
from mmclad.detection.plans import DetectionPlan, Stage
from mmclad.detection.scoring import Inference, Scorer
from mmclad.detection.update_plans import plan_kind
from mmclad.engine.distributed import Ranks
from mmclad.engine.hooks import TRAINING_COST, TrainerHook
from mmclad.engine.method_set import set_up_methods
from mmclad.engine.trainer import Trainer
from mmclad.errors import InputError
from mmclad.methods import RunContext
from mmclad.methods.pixels import loss_can_ignore
from mmclad.models.building import grown_model
from mmclad.models.weights import locate
from mmclad.registry import DATA_SAMPLERS, DATASETS, MODELS
from mmclad.runs.checkpoints import Checkpoint
from mmclad.runs.frame_store import check_stored_images
from mmclad.seeding import derive_seed


class DetectionTrainer(Trainer[DetectionPlan]):
    """Each stage gets a new optimizer and schedule, and starts from the weights that the last one left."""

    stage: Stage  # the one in progress
    first_step: int  # of that stage: more than 0 if it is resumed

    def __init__(self, experiment: Experiment, ranks: Ranks) -> None:
        self.methods, experiment = detection_methods(experiment)
        super().__init__(experiment, ranks)
        self._plan_kind = plan_kind(self.settings)
        self._plan_kind.check_methods(self.methods)

    def track_hooks(self) -> list[TrainerHook]:
        return detection_hooks(self)

    def make_plan(self, resumed: Checkpoint | None) -> DetectionPlan:
        batch_size = self.settings.train_dataloader.batch_size
        ranks = self.ranks.world_size
        passes = self.experiment.config.optim_wrapper.accumulative_counts
        if batch_size % (ranks * passes):
            raise InputError(
                f'train_dataloader.batch_size is {batch_size} in all, which cannot be shared among {ranks} '
                f'process(es) with accumulative_counts={passes}. Make it a multiple of {ranks * passes}.'
            )
        plan = self._plan_kind(self.settings, resumed)
        for stage in plan.stages:
            if stage.data.unlabelled and not any(method.uses_unlabelled for method in self.methods):
                raise InputError(f'No method learns from the unlabelled footage of "{stage.name}". Add MeanTeacher.')
        return plan

    def first_checkpoint(self) -> Checkpoint:
        if self.settings.first_task_from:
            return borrow_first_task(self.experiment, self.methods, self.record)
        for source in self.plan.weight_sources(self.builder) if self.ranks.is_main else ():
            locate(source)  # one download, not one for each rank
        return Checkpoint()

    def restore(self, start: Checkpoint) -> None:
        self.scorer = Scorer(Inference.of(self.experiment, self.ranks), self.plan.scored, self.plan.spec)
        count = self.plan.classes_at(start.task, start.step)
        builder = self.builder.with_classes(count)
        model = builder.restored(start.state_dict) if start.state_dict else self.plan.first_model(builder)
        self.model = self.to_device(model)
        if count < self.plan.class_counts[-1]:
            for method in self.methods:
                if not method.learns_new_classes:
                    raise InputError(f'The method {type(method).__name__} cannot learn new classes. Leave it out.')
            grown_model(self.builder, self.model, count)  # heads that cannot grow must not fail after a task
        run = RunContext(
            detector=self.model,
            classes=self.settings.scenario.classes,
            batch_size=self.settings.train_dataloader.batch_size,
            folder=self.folder.path,
            methods=self.methods,
            on_main=self.ranks.on_main,
            can_ignore=loss_can_ignore(self.model),
            keeps_images=self.settings.keep_images,
        )
        set_up_methods(self.methods, run, start.methods, self.settings.seed)
        self.scorer.inference.try_out(self.model, self.scorer.frames[0])

    def train_tasks(self) -> None:
        if self.plan.is_trained and self.task == 0:
            if self.plan.parent:
                self.call_hook('inherit', self.plan.parent)
            self.score_row()
        for stage in self.plan.stages:
            self.stage = stage
            self.first_step = self.start.step if stage.index == self.start.task else 0
            self.call_hook('before_task')
            if self.first_step < self.record.steps[self.task]:
                self._train_stage()
            self.start.training = {}
            # Each rank has its own BatchNorm statistics. The first rank's are the ones that are saved.
            for buffer in self.model.buffers() if self.ranks.world_size > 1 else ():
                broadcast(buffer)
            self.end_task()

    def training_state(self) -> tuple[int, dict[str, Any]]:
        return (self.runner.iter, self.runner.training_state()) if self.runner else (0, {})

    def progress(self) -> tuple[float, float]:
        step_cost = TRAINING_COST * self.settings.train_dataloader.batch_size
        rows = [steps * step_cost + len(self.scorer.frames) for steps in self.record.steps]
        predicted = {frame.path for split in self.plan.only_predicted for frame in split.frames}
        return sum(rows[: self.start.task]) + self.start.step * step_cost, sum(rows) + len(predicted)

    @property
    def earlier_steps(self) -> int:
        return sum(self.record.steps[: self.task])

    def train_pipeline(self) -> Transforms:
        """Built anew each time, since a transform may keep images of the task that it served."""
        steps = self.experiment.section('train_pipeline')
        return build_pipeline(steps, is_training=True, is_fast=self.settings.tuning.cpu)

    def _train_stage(self) -> None:
        self.record.steps[self.task] = self.stage.steps
        self.ranks.on_main(lambda: check_stored_images(self.stage.data.replayed))
        self.ranks.on_main(lambda: self.folder.write_record(self.record))
        loop = dict(
            type='mmclad.TaskLoop',
            stage=self.stage,
            first_step=self.first_step,
            accumulation=self.experiment.config.optim_wrapper.accumulative_counts,
            ranks=self.ranks,
        )
        learner = MODELS.build(dict(type='mmclad.DetectionLearner', detector=self.model, methods=self.methods))
        self.run_steps(learner, self._loader(), loop, [YOLOXStateHook(self.model)])
        gc.collect()  # a Runner is full of cycles, and its DDP wrapper must be gone before the next one is made

    def _loader(self) -> DataLoader:
        stage = self.stage
        spec = self.settings.train_dataloader
        part = dict(type='mmclad.FrameDataset', classes=self.settings.scenario.classes, pipeline=self.train_pipeline())
        data = stage.data
        sources = dict(dataset=data.frames, memory=data.replayed, unlabelled=data.unlabelled)
        parts = {name: dict(part, frames=frames) for name, frames in sources.items()}
        dataset = DATASETS.build(dict(type='mmclad.ReplayDataset', **parts))
        batches = dict(
            type='mmclad.ReplayBatchSampler',
            sampler=DefaultSampler(dataset, seed=derive_seed(self.settings.seed, 'batches', stage.index)),
            batch_size=spec.batch_size // self.ranks.world_size,
            per_batch=data.per_batch,
            unlabelled_per_batch=data.unlabelled_per_batch,
            unlabelled_from=int(data.burn_in * stage.steps),
            steps=range(stage.steps),
            epoch_length=stage.epoch_length,
            repeat_below=spec.repeat_below,
        )
        return build_loader(dataset, DATA_SAMPLERS.build(batches), spec.num_workers)
