"""Trains a classifier on a stream, with one Runner from end to end."""

import copy
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

from torch import nn

from mmclad.classification.arrivals import Arrivals, Segment
from mmclad.classification.cache import CropImages
from mmclad.classification.crops import Crop
from mmclad.classification.learner import StreamLearner
from mmclad.classification.methods import StreamMethod
from mmclad.classification.plan import StreamPlan
from mmclad.classification.rules import Rules
from mmclad.classification.samples import Ledger
from mmclad.classification.stream import Stream
from mmclad.classification.tester import Tester
from mmclad.config.experiment import Experiment
from mmclad.engine.distributed import Ranks
from mmclad.engine.method_set import build_methods, configure_model
from mmclad.engine.progress import TRAINING_COST, ProgressBar
from mmclad.engine.trainer import Trainer
from mmclad.errors import InputError
from mmclad.evaluation.accuracy import accuracy_scores
from mmclad.models.weights.pretrained import pretraining_of
from mmclad.runs.checkpoints import Checkpoint
from mmclad.runs.folder import RunFolder


class StreamTrainer(Trainer[StreamPlan]):
    """A task is a segment. The optimizer and the schedule run on across segments, as the stream has no boundaries."""

    track_hooks = ('SegmentHook', 'AccuracyHook', 'StreamMemoryHook')

    def __init__(self, experiment: Experiment, ranks: Ranks) -> None:
        config, settings = copy.deepcopy(experiment.config), experiment.settings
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

    def make_plan(self, resumed: Checkpoint | None) -> StreamPlan:
        return StreamPlan(self.settings, resumed)

    def restore(self, start: Checkpoint) -> None:
        plan, builder = self.plan, self.builder
        classes, batch_size = self.settings.scenario.classes, self.settings.train_dataloader.batch_size
        self.model = self.to_device(builder.restored(start.state_dict) if start.state_dict else builder.initial())
        self.ledger = Ledger()
        self.learner = StreamLearner(self.model, self.methods, self.experiment.section('augmentations'))
        self.learner.set_up_methods(classes, batch_size, self.ledger.unpack(start.methods), self.settings.seed)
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
        loop = dict(type='mmclad.StreamLoop', first_step=self._first_batch, ledger=self.ledger, rules=self.rules)
        self.run_steps(self.learner, self.arrivals, loop)

    def training_state(self) -> tuple[int, dict[str, Any]]:
        assert self.runner
        counts = dict(steps=self.record.steps, curve=self.curve, most_held=self.rules.most_held)
        return self.runner.iter - self.arrivals.starts[self.task], self.runner.training_state() | counts

    def method_states(self) -> list[dict[str, Any]]:
        return self.ledger.pack(super().method_states())

    def progress(self) -> tuple[float, float]:
        return self._work_until(self._first_batch), self._work_until(len(self.arrivals))

    def final_model(self) -> nn.Module:
        model = copy.deepcopy(self.model)
        model.head = self.learner.test_head()
        return model

    def test(self, folder: RunFolder, earlier: dict[str, Any]) -> dict[str, Any]:
        settings, stream = self.settings, Stream(self.settings)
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
