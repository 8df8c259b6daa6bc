"""Averaging, merging and EWC, on a model small enough to follow on paper."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.model import BaseModel
from torch import nn

from mmclad.boxes import Boxes
from mmclad.datasets.frames import Frame
from mmclad.methods.ewc import EWC
from mmclad.methods.merging import WeightAveraging, WeightMerging


class Line(BaseModel):
    """Its loss is its weight times the input, which is therefore the gradient."""

    def __init__(self):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.zeros(())), nn.BatchNorm1d(1).requires_grad_(False)

    def forward(self, inputs, samples, mode):
        self.norm(inputs.expand(2, 1))
        return dict(loss=self.weight * inputs)


def attached(method):
    method.run = SimpleNamespace(detector=Line())
    return method, method.run.detector


def task(index, inputs=()):
    batches = [SimpleNamespace(inputs=torch.tensor(float(value)), samples=[]) for value in inputs]
    return SimpleNamespace(index=index, batches=lambda count: batches[:count])


@pytest.mark.parametrize(
    ('arguments', 'index', 'expected'),
    [
        (dict(power=0), 0, (6 + 12 + 36) / 3),
        (dict(power=1), 0, (6 + 2 * 12 + 3 * 36) / 6),
        (dict(power=2, first_task=False), 1, (2 * 6 + 6 * 12 + 12 * 36) / 20),
        (dict(first_task=False), 0, 36),
    ],
)
def test_the_average_replaces_the_weights_at_the_last_step_alone(arguments, index, expected):
    method, model = attached(WeightAveraging(**arguments))
    method.start_task(task(index))
    for step, value in enumerate([6, 12, 36], 1):
        model.weight.data.fill_(value), model.norm.running_var.fill_(value)
        method.after_step(step, 3)
        assert [model.weight.item(), model.norm.running_var.item()] == pytest.approx(
            [expected if step == 3 else value] * 2
        )


def ten_objects(model, index, new_classes=0, steps=100):
    """A task of which the model finds as many objects as its weight says."""
    boxes, labels = np.array([[20.0 * at, 0, 9, 9] for at in range(10)]), np.zeros(10, int)

    def detect(frames):
        count = int(model.weight)
        return [Boxes.from_xywh(boxes, np.ones(10), labels)[:count]]

    frame = Frame(1, Path('a.jpg'), None, {}, boxes, labels, np.zeros(10, bool))
    return SimpleNamespace(
        name='', index=index, old_classes=2, new_classes=new_classes, frames=[frame], detect=detect, steps=steps
    )


def merged(method, model, task, trained):
    method.start_task(task)
    model.weight.data.fill_(trained)
    method.end_task(task)
    return model.weight.item()


def test_merging_keeps_its_share_of_each_earlier_task_but_for_new_classes():
    method, model = attached(WeightMerging(keep=0.25, tolerance=1))
    tasks = enumerate([(8, 4), (16, 0), (2, 0), (40, 1)])
    weights = [merged(method, model, ten_objects(model, index, new), trained) for index, (trained, new) in tasks]
    assert weights == [8, 8 / 4 + 12, 14 / 4 + 1.5, 40]


@pytest.mark.parametrize(('steps', 'keep'), [(0, 0.5), (500, 0.5), (1000, 0.25), (2500, 0.1), (50_000, 0.1)])
def test_by_default_merging_takes_less_of_a_longer_task_back(steps, keep):
    method, model = attached(WeightMerging())
    model.weight.data.fill_(110)
    assert merged(method, model, ten_objects(model, 1, steps=steps), trained=10) == pytest.approx(10 + 100 * keep)


@pytest.mark.parametrize(('earlier', 'expected'), [(8, 9), (6, 9), (2, 9), (-6, 10)])
def test_merging_backs_off_until_the_task_keeps_its_score(earlier, expected):
    method, model = attached(WeightMerging(tolerance=0.15))  # so nine of the ten objects
    model.weight.data.fill_(earlier)
    assert merged(method, model, ten_objects(model, 1), trained=10) == expected


@pytest.mark.parametrize(('earlier', 'images', 'expected'), [(10, [10, 10], 10), (6, [10, 10, 40, 40, 40], 9)])
def test_merging_scores_all_its_images_only_if_a_few_leave_a_doubt(earlier, images, expected):
    method, model = attached(WeightMerging(tolerance=0.15))
    model.weight.data.fill_(earlier)
    task, scored = ten_objects(model, 1), []
    detect, task.frames = task.detect, task.frames * 40
    task.detect = lambda frames: scored.append(len(frames)) or detect(frames) * len(frames)
    assert (merged(method, model, task, trained=10), scored) == (expected, images)


@pytest.mark.parametrize(('score', 'expected'), [(0.1, 5), (0.3, 10)])
def test_merging_does_not_back_off_for_a_fall_that_is_noise(monkeypatch, score, expected):
    method, model = attached(WeightMerging())
    model.weight.data.fill_(0)
    monkeypatch.setattr('mmclad.methods.merging._training_score', lambda *_: score * (model.weight.item() == 10))
    assert merged(method, model, ten_objects(model, 1), trained=10) == expected


def test_ewc_on_paper_and_its_gradient():
    method, model = attached(EWC(weight=10, images=2))
    method.start_task(task(0))
    assert method.losses(None) == {}
    method.end_task(task(0, [1, 3, 100]))  # importance (1 + 9) / 2
    model.weight.data.fill_(1)
    method.end_task(task(1, [2]))  # and 4 more
    assert model.norm.running_mean.item() == 0

    method.start_task(task(2))
    model.weight.data.fill_(3)
    (term,) = method.losses(None).values()
    term.backward()
    assert (term.item(), model.weight.grad.item()) == (10 / 2 * 9 * 2**2, 10 * 9 * 2)
