"""Trains a classifier on a stream, with one Runner from end to end, and tests it on the way."""

import copy
import io
import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mmclad.classification.classifier import Classifier
from mmclad.classification.crops import Crop, CropImages, check_frames
from mmclad.classification.learner import Arrivals, Rules, Segment, StreamLearner, evaluating
from mmclad.classification.methods import StreamMethod
from mmclad.classification.methods.base import SampleTracker
from mmclad.classification.stream import Stream, check_no_shared_crop
from mmclad.config.experiment import Experiment
from mmclad.config.names import SplitName
from mmclad.config.schema import Rule, ScenarioSpec, Settings
from mmclad.datasets.checks import check_no_leak
from mmclad.engine.distributed import Ranks
from mmclad.engine.hooks import TRAINING_COST, TrainerHook
from mmclad.engine.method_set import build_methods, configure_model
from mmclad.engine.runner import ManagedRunner
from mmclad.engine.trainer import JOINT, Plan, Trainer
from mmclad.errors import InputError
from mmclad.evaluation.summary import CropLabels, accuracy_scores, summarise_stream, to_json
from mmclad.files import write_json
from mmclad.logs import ProgressBar
from mmclad.models.pretrained import pretraining_of
from mmclad.runs.checkpoints import Checkpoint
from mmclad.runs.folder import RunFolder, RunRecord
from mmclad.runs.frame_store import FrameStore, Record
from mmclad.runs.results import matrix_results
from mmclad.seeding import derive_seed, reseed

logger = logging.getLogger(__name__)


class Tester:
    """Holds a stream's val or test crops. It takes val if the test set has no labels."""

    def __init__(self, stream: Stream, split: SplitName, batch_size: int) -> None:
        self.split = split
        self.crops = stream.held_out(self.split)
        if not self.crops and self.split == 'test':
            logger.warning('The test set has no labelled samples, so scores are on val.')
            self.split = 'val'
            self.crops = stream.held_out('val')
        if not self.crops:
            raise InputError('The stream has no val sample to score. Give the scenario a val split, with labels.')
        check_frames(self.crops)
        self.truth = CropLabels(
            files=[crop.image.name for crop in self.crops],
            labels=[crop.label for crop in self.crops],
            domains=[crop.domain for crop in self.crops],
            crops=[list(crop.square) for crop in self.crops],
        )
        self._batch_size = batch_size
        self._frozen_features: Tensor | None = None

    def predict(
        self, model: Classifier, head: nn.Module, images: CropImages, on_crops: Callable[[int], None]
    ) -> list[int]:
        """The label for each crop. A frozen backbone is run only the first time."""
        with evaluating(model):
            if (features := self._frozen_features) is None:
                features = torch.cat([self._features(model, images, start, on_crops) for start in self._starts()])
                self._frozen_features = features if model.frozen else None
            return head(features).argmax(1).tolist()

    def results(
        self, scenario: ScenarioSpec, rows: list[str], scores: list[dict[str, Any]], curve: list[dict[str, Any]]
    ) -> dict[str, Any]:
        """The matrix of these scores, with a column for each class, as in ``results.json``."""
        matrix = [list(row['per_class'].values()) for row in scores]
        summary = {name: to_json(value) for name, value in summarise_stream(np.array(matrix, float)).items()}
        figures = dict(columns=scenario.classes, matrix=matrix, summary=summary, scores=scores, curve=curve)
        return matrix_results('classification', scenario, rows, metric='accuracy', split=self.split, **figures)

    def _starts(self) -> range:
        return range(0, len(self.crops), self._batch_size)

    def _features(self, model: Classifier, images: CropImages, start: int, on_crops: Callable[[int], None]) -> Tensor:
        pixels = np.stack([images[index] for index in range(start, min(start + self._batch_size, len(images)))])
        on_crops(len(pixels))
        return model.features(torch.from_numpy(pixels).permute(0, 3, 1, 2).to(model.mean.device))


class StreamPlan(Plan):
    """The crops that are still to come, and the held-out ones. The files of finished segments are not even opened."""

    scenario: Stream

    def __init__(self, settings: Settings, resumed: Checkpoint | None) -> None:
        stream = Stream(settings)
        self.scenario = stream
        self.rows = [JOINT] if settings.joint else [task.name for task in stream.tasks]
        first = resumed.task if resumed else 0
        self.coming = [stream.segment(task) for task in stream.tasks[first:]] if first < len(self.rows) else []
        self.shuffle_seed: int | None = None
        self.broken_rules: dict[Rule, str] = {}
        if settings.joint:
            self.coming = [[crop for segment in self.coming for crop in segment]] if self.coming else []
            self.shuffle_seed = derive_seed(settings.seed, 'joint')
            self.broken_rules['order'] = 'it shuffles the whole stream'
        passes = settings.train_cfg.max_epochs or [1]
        if max(passes) > 1:
            self.broken_rules['one_pass'] = f'it takes {max(passes)} passes over a segment'
        self.passes = [1 if settings.limit else passes[min(row, len(passes) - 1)] for row in range(len(self.rows))]

        self.tester = Tester(stream, settings.evaluation.split, settings.test_dataloader.batch_size)
        for crops in self.coming:
            check_frames(crops)
        if resumed is None:
            check_no_leak(stream.all_splits())
            check_no_shared_crop(self.coming, self.tester.crops)

    @staticmethod
    def check_settings(settings: Settings, accumulation: int) -> None:
        """Refuse the keys that only a detection run can have."""
        if settings.train_cfg.max_iters or accumulation > 1 or settings.first_task_from:
            raise InputError(
                'A stream sets its own steps: it takes no max_iters, accumulative_counts or first_task_from.'
            )
        if 0 in settings.train_cfg.lengths:
            raise InputError('A stream trains on every segment, so train_cfg.max_epochs cannot have a 0.')
        if not settings.keep_images or settings.parent or settings.imported:
            raise InputError(
                'A stream keeps its crops on disk and starts afresh: it takes no keep_images, parent or imported.'
            )

    def new_record(self, world_size: int) -> RunRecord:
        return RunRecord([], self.scenario.annotation_hashes, samples=list(map(len, self.coming)))


class StreamTrainer(Trainer[StreamPlan]):
    """A task is a segment. The optimizer and the schedule run on across segments, as the stream has no boundaries."""

    def __init__(self, experiment: Experiment, ranks: Ranks) -> None:
        config = copy.deepcopy(experiment.config)
        settings = experiment.settings
        assert settings.stream
        if ranks.world_size > 1:
            raise InputError(
                f'Online classification runs in one process, and {ranks.world_size} were started. Each of its small '
                'batches must follow the one before, so there is nothing to share out. Use tools/train_continual.py.'
            )
        self.spec = settings.stream
        self.methods = build_methods(experiment.section('methods'), StreamMethod, 'classification')
        if (kind := config.model.get('type')) != 'Classifier':
            raise InputError(f"A stream needs model=dict(type='Classifier', ...), and this is {kind}.")
        StreamPlan.check_settings(settings, config.optim_wrapper.accumulative_counts)
        config.model.setdefault('input_size', self.spec.size)
        config.model.num_classes = len(settings.scenario.classes)
        configure_model(self.methods, config.model, settings.seed)
        super().__init__(Experiment(config, settings), ranks)

    def track_hooks(self) -> list[TrainerHook]:
        return [SegmentHook(self), AccuracyHook(self), StreamMemoryHook(self)]

    def make_plan(self, resumed: Checkpoint | None) -> StreamPlan:
        return StreamPlan(self.settings, resumed)

    def restore(self, start: Checkpoint) -> None:
        plan = self.plan
        builder = self.builder
        classes = self.settings.scenario.classes
        batch_size = self.settings.train_dataloader.batch_size
        self.model = self.to_device(builder.restored(start.state_dict) if start.state_dict else builder.initial())
        self.tracker = SampleTracker()
        self.learner = StreamLearner(self.model, self.methods, self.experiment.section('augmentations'))
        self.learner.set_up_methods(classes, batch_size, self.tracker.unpack(start.methods), self.settings.seed)
        pretraining = pretraining_of(builder.weight_sources(), self.settings.pretraining)
        self.rules = Rules(self.model, self.methods, batch_size, pretraining, plan.broken_rules, self.spec.lift)
        self.rules.note_held(start.training.get('most_held', 0))
        self.record.steps = start.training.get('steps', [0] * len(plan.rows))
        self.curve: list[dict[str, Any]] = start.training.get('curve', [])

        *images, self.test_images = self._cut([*plan.coming, plan.tester.crops])
        segments = [*[None] * start.task, *map(Segment, plan.coming, images)]
        self.arrivals = Arrivals(self.record.samples, segments, plan.passes, batch_size, classes, plan.shuffle_seed)
        self._first_batch = self.arrivals.starts[start.task] + start.step

    def train_tasks(self) -> None:
        loop = dict(type='mmclad.StreamLoop', first_step=self._first_batch, tracker=self.tracker, rules=self.rules)
        self.run_steps(self.learner, self.arrivals, loop)

    def training_state(self) -> tuple[int, dict[str, Any]]:
        assert self.runner
        counts = dict(steps=self.record.steps, curve=self.curve, most_held=self.rules.most_held)
        return self.runner.iter - self.arrivals.starts[self.task], self.runner.training_state() | counts

    def method_states(self) -> list[dict[str, Any]]:
        return self.tracker.pack(super().method_states())

    def progress(self) -> tuple[float, float]:
        return self._work_until(self._first_batch), self._work_until(len(self.arrivals))

    def final_model(self) -> nn.Module:
        model = copy.deepcopy(self.model)
        model.head = self.learner.test_head()
        return model

    def test(self, folder: RunFolder, earlier: dict[str, Any]) -> dict[str, Any]:
        settings = self.settings
        stream = Stream(self.settings)
        tester = Tester(stream, settings.evaluation.split, settings.test_dataloader.batch_size)
        stream.warn_if_changed(earlier['run']['annotation_hashes'])
        model = self.to_device(self.builder.trained(folder.model))
        (images,) = self._cut([tester.crops])
        with closing(ProgressBar(len(images))) as bar:
            predicted = tester.predict(model, model.head, images, partial(bar.advance, status='testing'))
        scores = accuracy_scores(tester.truth, predicted, settings.scenario.classes)
        return tester.results(settings.scenario, earlier['rows'][-1:], [scores], curve=[])

    def _cut(self, sets: Sequence[Sequence[Crop]]) -> list[CropImages]:
        with closing(ProgressBar(sum(len({crop.image for crop in crops}) for crops in sets))) as bar:
            return [CropImages(crops, self.spec, partial(bar.advance, status='cutting crops')) for crops in sets]

    def _work_until(self, batch: int) -> int:
        tests = self.arrivals.segment_of(batch) + (batch // self.spec.test_every if self.spec.test_every else 0)
        passes = min(tests, 1) if self.model.frozen else tests
        return batch * TRAINING_COST * self.settings.train_dataloader.batch_size + passes * len(self.test_images)


class SegmentHook(TrainerHook[StreamTrainer]):
    """Ends a segment after its last batch. It is tested first and saved next, so a resume never has to test it."""

    def after_step(self, runner: ManagedRunner) -> None:
        trainer = self.trainer
        trainer.record.steps[trainer.task] += runner.train_loop.steps_taken
        if runner.iter == trainer.arrivals.starts[trainer.task + 1]:
            trainer.end_task()

    def after_task(self) -> None:
        reseed(derive_seed(self.trainer.settings.seed, 'segment', self.trainer.task))
        for method in self.trainer.methods:
            if method.uses_boundaries:
                method.end_segment()
        self.trainer.rules.count_parameters()


class AccuracyHook(TrainerHook[StreamTrainer]):
    """Tests the classifier at each segment's end, and as often in between as ``stream.test_every`` says."""

    def after_step(self, runner: ManagedRunner) -> None:
        every = self.trainer.spec.test_every
        if every and runner.iter % every == 0 and runner.iter not in self.trainer.arrivals.starts:
            self._test(runner.iter)

    def score_task(self) -> None:
        trainer = self.trainer
        predicted, scores = self._test(trainer.arrivals.starts[trainer.task + 1])
        trainer.scores.append([scores])
        write_json(trainer.folder.labels_file(trainer.task), predicted)

    def after_last_task(self) -> None:
        trainer = self.trainer
        tester = trainer.plan.tester
        scores = [row for (row,) in trainer.scores]
        trainer.results |= tester.results(trainer.settings.scenario, trainer.plan.rows, scores, trainer.curve)
        trainer.results['rules'] = trainer.rules.verdict()
        write_json(trainer.folder.samples_file, asdict(tester.truth))

    def _test(self, batch: int) -> tuple[list[int], dict[str, Any]]:
        trainer = self.trainer
        tester = trainer.plan.tester
        on_crops = trainer.on_images(f'{trainer.title}: testing')
        predicted = tester.predict(trainer.model, trainer.learner.test_head(), trainer.test_images, on_crops)
        scores = accuracy_scores(tester.truth, predicted, trainer.settings.scenario.classes)
        figures = {name: scores[name] for name in ('mean_class_accuracy', 'accuracy')}
        trainer.curve.append(dict(batch=batch, **figures))
        trainer.call_hook('after_scores', {f'continual/{name}': value for name, value in figures.items()}, batch)
        logger.debug('After batch %d: %s', batch, scores['per_class'])
        return predicted, scores


class StreamMemoryHook(TrainerHook[StreamTrainer]):
    """Writes the samples that methods hold at the end, for the report."""

    def after_last_task(self) -> None:
        trainer = self.trainer
        rows = trainer.plan.rows
        classes = trainer.settings.scenario.classes
        if not (held := trainer.tracker.held()):
            return
        store = FrameStore(trainer.folder.memory, classes)
        ends = np.cumsum(trainer.record.samples)
        tasks: dict[str, list[Record]] = {name: [] for name in rows}
        for sample in held:
            picture = io.BytesIO()
            height, width = sample.image.shape[1:]
            Image.fromarray(sample.image.permute(1, 2, 0).numpy()).save(picture, 'PNG')
            record = dict(source=sample.source, size=[width, height], boxes=[[0, 0, width, height]], crowd=[False])
            record |= dict(file=store.put(picture.getvalue(), '.png'), classes=[classes[sample.label]])
            tasks[rows[ends.searchsorted(sample.position % ends[-1], side='right')]].append(record)
        store.keep_only(tasks)
