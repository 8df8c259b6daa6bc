"""A user's extensions, as the docs of format 1 had them. Only the changelog's upgrade steps may change them."""

import os
import signal
from contextlib import contextmanager
from dataclasses import replace

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook

from mmclad.classification.methods import Sample, Step, StreamBatch, StreamMethod, StreamRun
from mmclad.errors import InputError
from mmclad.memory.policies import Policy
from mmclad.methods import Batch, HeldOut, Method, RunContext, Task, TrainingData
from mmclad.models.distillation_losses import DistillationLoss
from mmclad.registry import AUGMENTATIONS, DISTILLATION_LOSSES, METHODS, POLICIES


@METHODS.register_module()
class UsesEveryCall(Method):
    idle_in_first_task = False

    def __init__(self):
        self.draws, self.steps, self.anchor = [], 0, None

    def configure_model(self, model):
        model['test_cfg']['rcnn']['max_per_img'] = 3

    def setup(self):
        if not isinstance(self.run, RunContext) or self not in self.run.methods or not self.run.batch_size:
            raise InputError('The run is not as documented.')

    def start_task(self, task):
        assert isinstance(task, Task)
        assert task.old_classes + task.new_classes == len(task.labelled) == len(self.run.classes)
        assert task.describe(lambda inputs: inputs.mean((2, 3))).shape == (len(task.frames), 3)
        assert len(task.detect(task.frames[:1])) == len(list(task.batches(1))) == 1
        self.draws.append(int(task.random.integers(2**30)))
        self.anchor = self.run.detector.rpn_head.rpn_cls.bias.detach().clone()

    def training_data(self, data):
        assert isinstance(data, TrainingData)
        frame = data.frames[0]
        assert frame.path.is_file() and len(frame.boxes) == len(frame.labels) == len(frame.crowd)
        return replace(data, frames=data.frames[::-1])

    @contextmanager
    def watch(self):
        yield

    def losses(self, batch):
        assert isinstance(batch, Batch) and len(batch.inputs) == len(batch.samples)
        gap = (self.run.detector.rpn_head.rpn_cls.bias - self.anchor).square().sum()
        return dict(anchor=batch.mean(gap.expand(len(batch.indices('new'))), 'new'))

    def after_step(self, step, steps):
        self.steps += 1

    def end_task(self, task):
        self.run.on_main((self.run.folder / f'ended-{task.name}').touch)

    def extra_rows(self, held_out):
        assert all(isinstance(domain, HeldOut) for domain in held_out)
        return {
            'steps': [self.steps] * len(held_out),
            'draws': self.draws[-len(held_out) :],
            'score': [domain.score() for domain in held_out],
        }

    def state_dict(self):
        return dict(draws=self.draws, steps=self.steps, anchor=self.anchor)

    def load_state_dict(self, state):
        self.draws, self.steps, self.anchor = state['draws'], state['steps'], state['anchor']


@POLICIES.register_module()
class Brightest(Policy):
    def select(self, candidates, count, random):
        assert candidates.counts.shape[1] == len(candidates.classes)
        return candidates.features().sum(1).argsort()[::-1][:count].tolist()


@DISTILLATION_LOSSES.register_module()
class LogitGap(DistillationLoss):
    part = 'roi'

    def __call__(self, student, teacher):
        ours, theirs = student.stages[0], teacher.stages[0]
        gaps = (ours.logits - theirs.logits).square().mean(1) + (ours.deltas - theirs.deltas).square().mean(1)
        return torch.stack([gaps[ours.rois[:, 0] == image].sum() for image in range(len(student.backbone[0]))])


@METHODS.register_module()
class ReplayLast(StreamMethod):
    memory_size = 1

    def __init__(self):
        self.held = []

    def plan(self, steps):
        assert isinstance(self.run, StreamRun)
        return [Step(step.new, [*step.replayed, *self.held]) for step in steps]

    def losses(self, batch):
        assert isinstance(batch, StreamBatch) and len(batch.logits) == len(batch.features) == len(batch.labels)
        return dict(small=0.01 * batch.logits.square().mean())

    def remember(self, arrived):
        assert isinstance(arrived[-1], Sample)
        self.held = arrived[-1:]

    def state_dict(self):
        return dict(held=self.held)

    def load_state_dict(self, state):
        self.held = state['held']


@AUGMENTATIONS.register_module()
class Darken:
    def __call__(self, crop):
        return crop // 2


@HOOKS.register_module()
class StopAfter(Hook):
    """Sends SIGTERM when the process has made STOP_AFTER steps."""

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if 'STOP_AFTER' in os.environ:
            os.environ['STOP_AFTER'] = str(int(os.environ['STOP_AFTER']) - 1)
            if os.environ['STOP_AFTER'] == '0':
                os.kill(os.getpid(), signal.SIGTERM)
