import copy

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from torch import nn

from mmclad.engine import muon
from mmclad.engine.muon import MuonAdamW, orthogonalized


@pytest.fixture(autouse=True)
def seeded_in_float32(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(muon, 'has_bfloat16', lambda device: False)


def by_svd(matrix):
    """What five iterations of the quintic make of each singular value."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


def walk(optimizer, weight, gradients):
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize(('dtype', 'error'), [(torch.float32, 1e-3), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize('shape', [(64, 576), (200, 64), (64, 64)])
@pytest.mark.parametrize('decades', [0, 2])
def test_orthogonalizing_changes_only_the_singular_values(shape, decades, dtype, error):
    matrix = torch.randn(shape[0], 64) * torch.logspace(0, -decades, 64) @ torch.randn(64, shape[1])
    wanted = by_svd(matrix)
    assert (orthogonalized(matrix.to(dtype)).float() - wanted).norm() < error * wanted.norm()


@pytest.mark.parametrize('dtype', [torch.float32, torch.bfloat16])
@pytest.mark.parametrize('rank', [0, 1, 3])
def test_a_gradient_of_low_rank_does_not_blow_up(rank, dtype):
    matrix = (torch.randn(64, rank) @ torch.randn(rank, 576)).to(dtype)
    assert torch.linalg.matrix_norm(orthogonalized(matrix).float(), 2) <= (1.3 if rank else 0)


def test_a_convolution_follows_nesterovs_momentum():
    start = torch.randn(64, 16, 3, 3)
    first, second = torch.randn(2, 64, 144)
    weight = nn.Parameter(start.clone())
    optimizer = MuonAdamW([weight], lr=0.1, weight_decay=0.5, momentum=0.5)
    walk(optimizer, weight, [first.view_as(start), second.view_as(start)])
    # The second step looks ahead to second / 2 + (first / 4 + second / 2) / 2. Each is scaled by 0.2 * sqrt(144).
    wanted = (start.flatten(1) * 0.95 - 0.24 * by_svd(first)) * 0.95 - 0.24 * by_svd(first + 6 * second)
    torch.testing.assert_close(weight.detach().flatten(1), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize('shape', [(), (256,), (5, 256), (128, 1, 3, 3)])
def test_narrow_weights_move_as_under_adamw(shape):
    start, *gradients = torch.randn(6, *shape)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    walk(MuonAdamW([ours], lr=0.1, weight_decay=0.05), ours, gradients)
    walk(torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.05), theirs, gradients)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize('shape', [(64,), (64, 64)])
def test_a_stored_state_goes_on_exactly(tmp_path, shape):
    start, *gradients = torch.randn(5, *shape)
    weight = nn.Parameter(start)
    optimizer = MuonAdamW([weight])
    walk(optimizer, weight, gradients[:2])
    torch.save(optimizer.state_dict(), tmp_path / 'state.pth')
    twin = copy.deepcopy(weight)
    resumed = MuonAdamW([twin])
    resumed.load_state_dict(torch.load(tmp_path / 'state.pth', weights_only=True))
    assert torch.equal(walk(resumed, twin, gradients[2:]), walk(optimizer, weight, gradients[2:]))


def test_a_config_builds_it_with_a_rate_for_each_part():
    model = nn.ModuleDict(dict(held=nn.Linear(64, 64), moving=nn.Linear(64, 64), unused=nn.Linear(64, 64)))
    before = copy.deepcopy(model.state_dict())
    config = dict(optimizer=dict(type='MuonAdamW', lr=0.1), paramwise_cfg=dict(custom_keys=dict(held=dict(lr_mult=0))))
    build_optim_wrapper(model, config).update_params(model['moving'](model['held'](torch.randn(2, 64))).sum())
    moved = {name for name, now in model.state_dict().items() if not torch.equal(now, before[name])}
    assert moved == {'moving.weight', 'moving.bias'}


@pytest.mark.parametrize('setting', [dict(lr=-1), dict(momentum=1), dict(betas=(0.9, 1))])
def test_impossible_settings_are_refused(setting):
    with pytest.raises(ValueError, match='cannot be negative'):
        MuonAdamW([nn.Parameter(torch.zeros(1))], **setting)
