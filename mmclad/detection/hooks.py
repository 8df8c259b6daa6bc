"""The hooks of a detection run: they grow heads, call the methods, score, and keep what later runs need."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from mmdet.evaluation import coco_classes
from torch import nn

from mmclad.config.schema import ContinuousEvaluationSpec
from mmclad.datasets.class_graph import ClassGraph
from mmclad.datasets.frames import distinct_frames
from mmclad.datasets.holdout import covering_sample
from mmclad.detection.first_task import borrow_predictions
from mmclad.detection.method_tasks import TaskMaker
from mmclad.detection.scoring import Scorer
from mmclad.engine.hooks import TrainerHook
from mmclad.engine.method_set import check_loadable, restore_state, seeded, stored_state
from mmclad.engine.runner import ManagedRunner
from mmclad.errors import InputError, listing
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.summary import Point, stability_summary
from mmclad.files import write_json
from mmclad.methods import Method, Task
from mmclad.models.building import grown_model
from mmclad.models.pretrained import pretraining_of
from mmclad.models.weights import cpu_state
from mmclad.runs.checkpoints import read_method_states, write_method_states, write_model
from mmclad.runs.results import detection_results, read_points, rules_verdict, write_gallery, write_points
from mmclad.runs.run import FinishedRun

if TYPE_CHECKING:
    from mmclad.detection.trainer import DetectionTrainer

logger = logging.getLogger(__name__)
_MOST_MEMORY = 250
_ALLOWED_PRETRAINING = ('none', 'imagenet-1k', 'coco')

DetectionHook = TrainerHook['DetectionTrainer']


def detection_hooks(trainer: 'DetectionTrainer') -> list[TrainerHook]:
    """Those that the run's settings ask for, in the order in which they are called."""
    settings = trainer.settings
    hooks: list[TrainerHook] = [HeadGrowthHook(trainer), MethodsHook(trainer)]
    if settings.public_model or settings.parent:
        hooks.append(PlanHook(trainer))
    hooks.append(DomainScoresHook(trainer))
    if settings.continuous_evaluation:
        hooks.append(ContinuousEvaluationHook(trainer, settings.continuous_evaluation))
    hooks.append(CheckSetHook(trainer))
    if settings.keep_images:
        hooks.append(GalleryHook(trainer))
    return [*hooks, ChallengeHook(trainer)]


class HeadGrowthHook(DetectionHook):
    """Replaces the detector by one with more rows, and hands that to the methods."""

    def before_task(self) -> None:
        trainer = self.trainer
        known = trainer.plan.classes_at(trainer.task, trainer.first_step)
        if known < (wanted := trainer.plan.class_counts[trainer.task]):
            trainer.model = trainer.to_device(grown_model(trainer.builder.with_classes(wanted), trainer.model, known))
            for method in trainer.methods:
                method.run = replace(method.run, detector=trainer.model)


class MethodsHook(DetectionHook):
    """Drives the methods around each task and step. Their losses go through ``DetectionLearner``."""

    _tidied_before = 0  # the index of a task

    def inherit(self, parent: FinishedRun) -> None:
        """The n-th method of a type takes over from the parent's n-th. One that the parent lacked starts empty."""
        states = read_method_states(parent.folder.methods, parent.folder.model)
        for method in self._seeded('inherit'):
            names = [name for name, _ in states]
            name = type(method).__name__
            stored = states.pop(names.index(name))[1] if name in names else {}
            restore_state(method, stored, partial(method.inherit, parent=parent.path))

    def before_task(self) -> None:
        trainer = self.trainer
        if trainer.first_step == 0:
            for method, task in self._with_tasks('start', 'preparing'):
                method.start_task(task)
        data = trainer.stage.data
        with trainer.ranks.sharing_errors():
            for method in self._seeded('data'):
                data = method.training_data(data)
            if not (data.frames or data.replayed):
                if not data.unlabelled_per_batch:
                    raise InputError(f'"{trainer.stage.name}" has no labelled image, and no MeanTeacher to label any.')
                logger.warning('No labelled image holds the model to what it knew, so the gate may well fail.')
                data = replace(data, unlabelled_per_batch=trainer.settings.train_dataloader.batch_size, burn_in=0)
        trainer.stage = trainer.plan.schedule.with_data(trainer.stage, data)
        sizes = len(data.frames), len(data.replayed), len(data.unlabelled), trainer.first_step + 1
        logger.debug('%s: %d images and %d to replay, %d unlabelled, from step %d', trainer.title, *sizes)

    def after_step(self, runner: ManagedRunner) -> None:
        for method in self._seeded('step', runner.iter):
            method.after_step(runner.iter, runner.max_iters)

    def after_task(self) -> None:
        for method, task in self._with_tasks('end', 'remembering'):
            method.end_task(task)

    def after_checkpoint(self) -> None:
        self.trainer.ranks.on_main(self._tidy_if_safe)

    def after_last_task(self) -> None:
        trainer = self.trainer
        held_out = self._task_maker('finishing').held_out()
        rows = {name: row for method in self._seeded('rows') for name, row in method.extra_rows(held_out).items()}
        trainer.results['extra_rows'] = rows
        bequests = [stored_state(method, method.bequest()) for method in self._seeded('bequest')]
        trainer.ranks.on_main(lambda: check_loadable(trainer.methods, bequests))
        states = [(type(method).__name__, state) for method, state in zip(trainer.methods, bequests, strict=True)]
        trainer.ranks.on_main(lambda: write_method_states(trainer.folder.methods, states, cpu_state(trainer.model)))
        trainer.ranks.on_main(self._tidy)

    def _tidy_if_safe(self) -> None:
        """A resume may fall back to any kept checkpoint, and would need the files that its state lists."""
        if self._tidied_before < self.trainer.task == self.trainer.checkpoints.oldest_task():
            self._tidy()

    def _tidy(self) -> None:
        self._tidied_before = self.trainer.task
        for method in self.trainer.methods:
            method.tidy()

    def _with_tasks(self, call: str, status: str) -> Iterator[tuple[Method, Task]]:
        trainer = self.trainer
        maker = self._task_maker(f'{self.trainer.title}: {status}')
        for method, seed in seeded(trainer.methods, trainer.settings.seed, call, trainer.task):
            yield method, maker.task(trainer.stage, trainer.plan, np.random.default_rng(seed))

    def _seeded(self, *place: int | str) -> Iterator[Method]:
        trainer = self.trainer
        return (method for method, _ in seeded(trainer.methods, trainer.settings.seed, *place, trainer.task))

    def _task_maker(self, status: str) -> TaskMaker:
        trainer = self.trainer
        on_images = trainer.on_images(status, is_counted=False)
        return TaskMaker(trainer.model, trainer.scorer, trainer.train_pipeline, trainer.settings.seed, on_images)


class PlanHook(DetectionHook):
    """Says what a run will do whose settings nobody wrote down, before its first step."""

    def before_task(self) -> None:
        trainer = self.trainer
        if trainer.first_step:
            return
        config = trainer.experiment.config
        stage = trainer.stage
        data = stage.data
        scale = next((step.scale for step in config.test_pipeline if step.get('scale')), None)
        logger.info('Input size: %s', 'x'.join(map(str, scale)) if scale else 'as the images are')
        if frozen := config.model.get('frozen') or (config.model.get('backbone', {}).get('frozen_stages') == 4):
            logger.info('Frozen: the backbone%s', ' and the encoder' if frozen == 'encoder' else '')
        rate = config.optim_wrapper.optimizer.get('lr')
        if config.model.get('branches'):
            logger.info('Frozen: the backbone, and all that finds only classes which are not taught here')
            factor = config.optim_wrapper.get('paramwise_cfg', {}).get('custom_keys', {}).get('branches', {})
            rate = f'{rate}, and {factor.get("lr_mult", 1)} times that in branches'
        if trainer.plan.parent:
            taught = sum(frame.is_model_labelled for frame in data.frames)
            labelled = f'{len(data.frames) - taught} labelled' + f', {taught} labelled by a teacher' * bool(taught)
            counts = labelled, len(data.unlabelled), len(data.replayed), len(trainer.scorer.frames)
            logger.info('Images: %s, %d unlabelled, %d remembered, and %d held out to check on', *counts)
            logger.info('Methods: %s', listing(method.type for method in config.methods))
        logger.info(
            'Schedule: %d steps (%.3g epochs of %d images), batch size %d, learning rate %s',
            stage.steps,
            stage.steps / stage.epoch_length,
            len(data.frames or data.unlabelled),
            trainer.settings.train_dataloader.batch_size,
            rate,
        )
        if data.unlabelled:
            logger.info('%s', _teacher_advice(trainer.settings.scenario.classes))


def _teacher_advice(classes: Sequence[str]) -> str:
    """Names a public model for those of the classes that COCO has, and an open-vocabulary one for the others."""
    known = ClassGraph.load().match(classes, coco_classes())
    teachers = ['hf://facebook/detr-resnet-50'] if known else []
    teachers += ['hf://google/owlvit-base-patch32'] if len(known) < len(classes) else []
    return f'A stronger model can teach more than this one teaches itself. Try: --teacher {" ".join(teachers)}'


class DomainScoresHook(DetectionHook):
    """Scores every domain, and stores the model and the predictions behind each row."""

    def score_task(self) -> None:
        trainer = self.trainer
        scorer = trainer.scorer
        on_images = trainer.on_images(f'{trainer.title}: scoring')
        # A resumed run may have borrowed from a folder that has changed since.
        is_borrowed = trainer.settings.first_task_from and trainer.task == 0 and not trainer.record.resumed_from
        if is_borrowed and (found := borrow_predictions(trainer.experiment, scorer, trainer.model)):
            flat = scorer.score_found(found)
            on_images(len(found))
        else:
            flat = scorer.score(trainer.model, on_images)
        trainer.scores.append(scorer.metric.scores)
        row = [score and round(score, 2) for score in (cell[scorer.spec.metric] for cell in scorer.metric.scores)]
        logger.debug('%s after %s: %s', scorer.spec.metric, trainer.plan.rows[trainer.task], row)
        trainer.call_hook('after_scores', flat, trainer.record.steps[trainer.task])
        trainer.ranks.on_main(self._write_row)

    def after_last_task(self) -> None:
        trainer = self.trainer
        plan = trainer.plan
        columns = [split.task for split in plan.scored]
        scenario = trainer.settings.scenario
        trainer.results |= detection_results(scenario, plan.spec, plan.rows, columns, plan.known, trainer.scores)

    def _write_row(self) -> None:
        trainer = self.trainer
        plan = trainer.plan
        row = trainer.task
        trainer.scorer.save_predictions(trainer.folder, row)
        if row or not plan.parent:
            classes = trainer.settings.scenario.classes[: plan.class_counts[row]]
            write_model(trainer.folder.task_model(row), trainer.model, classes, plan.learned[: plan.known + row])


class ContinuousEvaluationHook(DetectionHook):
    """Scores a few fixed images of every domain, as often as ``continuous_evaluation`` says and at each task's end."""

    def __init__(self, trainer: 'DetectionTrainer', spec: ContinuousEvaluationSpec) -> None:
        super().__init__(trainer)
        self._every = spec.every
        classes = len(trainer.settings.scenario.classes)
        whole = trainer.scorer
        splits = [replace(split, frames=covering_sample(split.frames, spec.images, classes)) for split in whole.splits]
        self._scorer = Scorer(whole.inference, splits, whole.spec)
        # A point is stored before the checkpoint of its step, and those after that checkpoint are taken again.
        stored = read_points(trainer.folder) if trainer.record.resumed_from else []
        start = trainer.start.task, trainer.start.step, False
        self._points = [point for point in stored if (point.task, point.step, point.is_end) <= start]

    def after_step(self, runner: ManagedRunner) -> None:
        if runner.iter % self._every == 0:
            self.trainer.clock.lap(self.trainer.task, 'training')
            self._add_point(runner.iter, is_end=False)
            self.trainer.clock.lap(self.trainer.task, 'scoring')

    def score_task(self) -> None:
        self._add_point(self.trainer.record.steps[self.trainer.task], is_end=True)

    def after_last_task(self) -> None:
        trainer = self.trainer
        trainer.results['summary'] |= stability_summary(self._points, trainer.record.steps, trainer.plan.known)

    def _add_point(self, step: int, is_end: bool) -> None:
        trainer = self.trainer
        scorer = self._scorer
        with _keeping_modes(trainer.model):
            scorer.score(trainer.model, trainer.on_images(f'{trainer.title}: scoring', is_counted=False))
        scores = [cell[scorer.spec.metric] for cell in scorer.metric.scores]
        self._points.append(Point(trainer.task, step, is_end, scores))
        trainer.ranks.on_main(lambda: write_points(trainer.folder, self._points))
        named = zip(scorer.splits, scores, strict=True)
        logged = {f'continuous/{split.task}': score for split, score in named if score is not None}
        trainer.call_hook('after_scores', logged, step)


@contextmanager
def _keeping_modes(model: nn.Module) -> Iterator[None]:
    """Calling ``train`` afterwards would wake the layers that a method or hook has put in eval mode."""
    modes = {module: module.training for module in model.modules()}
    yield
    for module, is_training in modes.items():
        module.training = is_training


class CheckSetHook(DetectionHook):
    """Stores held-out images of a domain that has just been learned, with what the model finds on them."""

    def score_task(self) -> None:
        trainer = self.trainer
        on_images = trainer.on_images(f'{trainer.title}: scoring', is_counted=False)
        detect = partial(trainer.scorer.detect, trainer.model, on_images=on_images)
        trainer.plan.keep_check_sets(trainer.task, detect, trainer.ranks)


class GalleryHook(DetectionHook):
    """Writes ``gallery.json``."""

    def after_last_task(self) -> None:
        trainer = self.trainer
        trainer.ranks.on_main(lambda: write_gallery(trainer.folder, trainer.plan.scored, trainer.results))


class ChallengeHook(DetectionHook):
    """Says whether the run kept the rules, and predicts each test file that has no labels."""

    def after_last_task(self) -> None:
        trainer = self.trainer
        plan = trainer.plan
        pretraining = pretraining_of(plan.weight_sources(trainer.builder), trainer.settings.pretraining)
        trainer.results['rules'] = challenge_rules(trainer.methods, pretraining, plan.broken_rules)
        self._predict_unlabelled()

    def _predict_unlabelled(self) -> None:
        """One file of predictions for each annotation file, as a challenge server takes them."""
        trainer = self.trainer
        unlabelled = trainer.plan.only_predicted
        for number, ann_file in enumerate(dict.fromkeys(split.ann_file for split in unlabelled)):
            splits = [split for split in unlabelled if split.ann_file == ann_file]
            frames = distinct_frames(frame for split in splits for frame in split.frames)
            found = trainer.scorer.detect(trainer.model, frames, trainer.on_images('predicting test'))
            if trainer.ranks.is_main:
                path = trainer.folder.unlabelled_file(number)
                write_json(path, Detections.join(found).to_coco(frames, splits[0].category_ids))
                logger.info('The predictions for %s are in %s.', ann_file.name, path)


def challenge_rules(methods: Sequence[Method], pretraining: str | None, broken: Sequence[str]) -> dict[str, Any]:
    """The ``rules`` of the results. ``broken`` has those that the plan itself breaks."""
    memory = sum(method.memory_size for method in methods)
    if memory > _MOST_MEMORY:
        broken = [*broken, f'its memory of {memory} is over {_MOST_MEMORY}']
    return dict(rules_verdict(broken, pretraining, _ALLOWED_PRETRAINING), memory=memory)
