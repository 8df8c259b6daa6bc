from dataclasses import replace
from math import exp, log, sqrt

import pytest
import torch
from streams import batch_of, samples, set_up

from mmclad.classification.methods import Step, StreamMethod
from mmclad.classification.methods.losses import (
    DERPP,
    ERACE,
    BalancedFocal,
    Contrastive,
    LabelSmoothing,
    LogitDistillation,
    LwF,
    SupervisedContrastive,
)
from mmclad.classification.methods.memories import ExperienceReplay
from mmclad.config.experiment import load_experiment
from mmclad.engine.method_set import build_methods

# The KL divergence from (1/2, 1/2) to (3/4, 1/4).
DIVERGENCE = 0.5 * log(2 / 3) + 0.5 * log(2)


def value_with_gradient(method, batch, source):
    (loss,) = method.losses(batch).values()
    (gradient,) = torch.autograd.grad(loss, source)
    assert gradient.isfinite().all()
    assert gradient.any()
    return loss.item()


@pytest.mark.parametrize(
    ('method', 'expected'),
    [
        (LabelSmoothing(0.2), (2 * (0.9 * log(4 / 3) + 0.1 * log(4)) + 0.1 * log(4 / 3) + 0.9 * log(4)) / 3),
        (BalancedFocal(), 0.5 * (2 * log(4 / 3) / 1.81 + log(4)) / 3),
        (BalancedFocal(alpha=1, gamma=2, beta=0), (2 * log(4 / 3) / 16 + log(4) * 9 / 16) / 3),
    ],
)
def test_the_class_losses_on_paper(method, expected):
    logits = torch.tensor([[log(3), 0]] * 3, requires_grad=True)
    assert value_with_gradient(method, batch_of(samples([0, 0, 1]), logits=logits), logits) == pytest.approx(expected)


@pytest.mark.parametrize(
    ('method', 'expected'),
    [
        # The pair of one class is sqrt(2) apart. The third sample is sqrt(0.4) from one and sqrt(0.8) from the other.
        (Contrastive(weight=1), sqrt(2) + 1 - (sqrt(0.4) + sqrt(0.8)) / 2),
        (SupervisedContrastive(weight=1, temperature=0.5), (log(1 + exp(1.6)) + log(1 + exp(1.2))) / 2),
    ],
)
def test_the_contrastive_losses_on_paper(method, expected):
    features = torch.tensor([[2.0, 0], [0, 1], [4, 3]], requires_grad=True)
    batch = batch_of(samples([0, 0, 1]), features=features)
    assert value_with_gradient(method, batch, features) == pytest.approx(expected)


@pytest.mark.parametrize('method', [Contrastive(), SupervisedContrastive()])
@pytest.mark.parametrize('labels', [[0], [0, 0], [0, 1]])
def test_equal_features_and_lone_samples_give_no_nan(method, labels):
    features = torch.ones(len(labels), 2, requires_grad=True)
    (loss,) = method.losses(batch_of(samples(labels), features=features)).values()
    assert torch.autograd.grad(loss, features)[0].isfinite().all()


def test_logit_distillation_uses_the_stored_logits_and_its_schedule():
    method, old = LogitDistillation(0.5, [(10, 0.5), (20, 0.8)]), samples([0])
    method.observe(batch_of(old, logits=torch.zeros(1, 2)))
    logits = torch.tensor([[9.0, -9], [0.5 * log(3), 0]], requires_grad=True)
    early, late = (batch_of(samples([1]), old, number, logits=logits) for number in (9, 20))
    assert method.losses(early)['distill_logits'] == 0
    assert value_with_gradient(method, late, logits) == pytest.approx(0.8 * 0.25 * DIVERGENCE)


def values(method, batch):
    return {name: loss.item() for name, loss in method.losses(batch).items()}


@pytest.mark.parametrize('mirrored', [False, True])
def test_er_ace_spares_the_seen_classes_that_are_not_among_the_new(mirrored):
    method = set_up(ERACE(), methods=[ExperienceReplay()])
    method.observe(batch_of(samples([0, 1])))
    step = Step(samples([0]), samples([1]), mirrored)
    logits = torch.tensor([[1.0, 4, 3]] * len(step.samples)).log().requires_grad_()
    labels = torch.tensor([sample.label for sample in step.samples])
    batch = replace(batch_of([], logits=logits), step=step, labels=labels)
    # The third class has not been seen, so it stays in the new sample's softmax: 1 / (1 + 3).
    assert values(method, batch) == pytest.approx(dict(new=log(4), replayed=log(2)))
    (gradient,) = torch.autograd.grad(sum(method.losses(batch).values()), logits)
    assert gradient[:2].sign().tolist() == [[-1, 0, 1], [1, -1, 1]]


def test_der_holds_half_to_their_logits_and_half_to_their_labels():
    method, old = DERPP(alpha=0.1, beta=0.5), samples([0, 1])
    method.observe(batch_of(old, logits=torch.tensor([[1.0, 2], [7, 7]])))
    logits = torch.tensor([[0, 0], [4, 1], [log(3), 0]], requires_grad=True)
    batch = batch_of(samples([0]), old, logits=logits)
    assert values(method, batch) == pytest.approx(dict(new=log(2), replayed=0.5 * log(4), distill_logits=0.1 * 10 / 2))
    assert torch.autograd.grad(sum(method.losses(batch).values()), logits)[0].all()


@pytest.mark.parametrize('kind', [ERACE, DERPP])
def test_with_nothing_to_replay_the_loss_is_the_cross_entropy(kind):
    batch = batch_of(samples([0]), logits=torch.zeros(1, 3))
    assert sum(values(set_up(kind(), methods=[ExperienceReplay()]), batch).values()) == pytest.approx(log(3))


@pytest.mark.parametrize(('number', 'weight'), [(1699, 0), (1700, 0.5), (2000, 0.8), (2100, 1)])
def test_the_c3_config_gives_the_published_loss(number, weight):
    methods, old = build_methods(load_experiment('clad_c/c3').section('methods'), StreamMethod, ''), samples([1])
    old[0].notes['logits'] = torch.zeros(2)
    logits = torch.tensor([[log(3), 0], [log(3), 0], [0.5 * log(3), 0]])
    batch = batch_of(samples([0, 0]), old, number, features=torch.tensor([[2.0, 0], [0, 1], [4, 3]]), logits=logits)
    assert {name: value for method in methods for name, value in values(method, batch).items()} == pytest.approx(
        dict(
            focal=0.5 * (2 * log(4 / 3) / 1.81 + log(1 + sqrt(3))) / 3,
            contrastive=0.3 * (sqrt(2) + 1 - (sqrt(0.4) + sqrt(0.8)) / 2),
            supervised_contrastive=0.1 * (log(1 + exp(8)) + log(1 + exp(6))) / 2,
            distill_logits=weight * 0.25 * DIVERGENCE,
        ),
        rel=1e-5,
    )


def test_lwf_follows_the_model_of_the_last_segment():
    model = torch.nn.Linear(2, 2, bias=False)
    method = set_up(LwF(weight=3, temperature=2), model=model)
    torch.nn.init.zeros_(model.weight)
    method.end_segment()
    model.weight.data[0, 0] = 2 * log(3)
    crops = torch.tensor([[1.0, 0]])
    batch = batch_of(samples([0]), crops=crops, logits=model(crops))
    assert value_with_gradient(method, batch, model.weight) == pytest.approx(3 * 4 * DIVERGENCE)
    assert (method.uses_boundaries, LwF(every=50).uses_boundaries) == (True, False)
