"""Trains a detector through the stages of a plan, with a new Runner for each. The first may be another run's."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmengine.dataset import DefaultSampler
from mmengine.dist import broadcast
from torch.utils.data import DataLoader

from mmclad.config.experiment import Experiment
from mmclad.config.options import import_components
from mmclad.datasets.loading import Transforms, build_loader, build_pipeline
from mmclad.detection.hooks import detection_hooks
from mmclad.detection.learner import YOLOXStateHook
from mmclad.detection.method_tasks import detection_methods
from mmclad.detection.plans import DetectionPlan, Stage
from mmclad.detection.scoring import Inference, Scorer
from mmclad.detection.update_plans import plan_kind
from mmclad.engine.distributed import Ranks
from mmclad.engine.hooks import TRAINING_COST, TrainerHook
from mmclad.engine.method_set import build_methods, configure_model, set_up_methods
from mmclad.engine.trainer import Trainer
from mmclad.errors import InputError
from mmclad.methods import Method, RunContext
from mmclad.methods.pixels import loss_can_ignore
from mmclad.models.building import grown_model
from mmclad.models.weights import locate, read_weights
from mmclad.registry import DATA_SAMPLERS, DATASETS, MODELS
from mmclad.runs.checkpoints import Checkpoint
from mmclad.runs.folder import RunFolder, RunRecord
from mmclad.runs.frame_store import check_stored_images
from mmclad.seeding import derive_seed

# What does not shape the first task's weights, or is compared in another way.
_IGNORED = (
    'methods',
    'evaluation',
    'continuous_evaluation',
    'check',
    'keep_images',
    'test_dataloader',
    'test_pipeline',
    'custom_imports',
    'pretraining',
    'train_cfg',
    'scenario.tasks',
    'scenario.order',
)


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


@dataclass(frozen=True)
class FirstTask:
    """What decides a first task's weights, as far as a config tells. ``borrow_first_task`` checks the rest."""

    key: str
    changed_model: str | None  # the model's config, if the methods change it

    @classmethod
    def of(cls, experiment: Experiment, methods: Sequence[Method]) -> 'FirstTask | None':
        """That of an experiment whose methods have not shaped its model yet. None if it cannot share one."""
        settings = experiment.settings
        model = experiment.section('model')
        is_special = settings.joint or settings.parent or settings.imported or settings.first_task_from
        task = settings.scenario.ordered_tasks[0]
        if is_special or task.unlabelled or not all(method.idle_in_first_task for method in methods):
            return None
        configure_model(methods, model, settings.seed)
        lengths = {name: by_task[0] for name, by_task in settings.train_cfg if by_task}
        key = sorted(experiment.decisive_keys(_ignored(experiment)).items()), task, lengths
        return cls(repr(key), None if model == experiment.config.model else repr(model))

    def serves(self, other: 'FirstTask') -> bool:
        """Whether a run with the other can borrow this one. Methods can change its model, but not change it back."""
        return self.key == other.key and self.changed_model in (None, other.changed_model)


def borrow_first_task(experiment: Experiment, methods: Sequence[Method], record: RunRecord) -> Checkpoint:
    """The checkpoint at the end of the first task's steps, with the weights of the run in ``first_task_from``."""
    folder = RunFolder(experiment.settings.first_task_from or '')
    if not folder.task_model(0).is_file():
        raise InputError(f'first_task_from: {folder.path} is no run that has finished its first task.')
    other = folder.read_experiment()
    earlier = folder.read_record()
    import_components(other.config)

    both = [*methods, *build_methods(other.section('methods'), Method, 'detection')]
    reasons = [
        f'{type(method).__name__} acts during the first task' for method in both if not method.idle_in_first_task
    ]
    configure_model(methods, other.config.model, experiment.settings.seed)
    reasons += other.differences(experiment, _ignored(experiment, other))
    theirs, ours = (each.settings.scenario.ordered_tasks[0] for each in (other, experiment))
    reasons += ['it learns from unlabelled footage'] if ours.unlabelled else []
    compared: dict[str, tuple[object, object]] = {
        'the first task': (theirs, ours),
        'its steps': (earlier.steps[0], record.steps[0]),
        'the number of ranks': (earlier.first_world_size, record.first_world_size),
    }
    for name in earlier.annotation_hashes.keys() & record.annotation_hashes.keys():
        compared[f'the hash of {name}'] = earlier.annotation_hashes[name], record.annotation_hashes[name]
    reasons += [f'{name}: {before} -> {now}' for name, (before, now) in compared.items() if before != now]
    if reasons:
        lines = ''.join(f'\n  {reason}' for reason in reasons)
        raise InputError(f'The first task of {folder.path} is not the one that this run would train:{lines}')
    return Checkpoint(0, record.steps[0], state_dict=read_weights(folder.task_model(0)).tensors)


def _ignored(*experiments: Experiment) -> list[str]:
    """A config's helper variables count only through the keys that they fill."""
    return [*_IGNORED, *(key for experiment in experiments for key in experiment.config if key.startswith('_'))]
