"""The checks of `doctor --gpu`, on a CPU and at a tiny size."""

import re

import pytest
import torch
from support import small_config, start_mmclad, with_gpus

from mmclad.cli import doctor
from mmclad.engine.runner import ManagedRunner
from mmclad.errors import MmcladError
from mmclad.registry import METHODS
from mmclad.selftest import methods
from mmclad.selftest.fast_paths import check_fast_paths
from mmclad.selftest.short_runs import ShortRuns
from mmclad.selftest.training import MOST_WAITS, check_resume, waits_in_a_step
from mmclad.selftest.waits import counting_waits
from mmclad.selftest.workload import Workload
from mmclad.speedups import switches
from mmclad.speedups.rcnn import heads


@pytest.fixture(scope='module')
def runs(tmp_path_factory):
    return ShortRuns(tmp_path_factory.mktemp('selftest'))


@pytest.fixture(scope='module')
def tiny():
    model = small_config('cascade-rcnn_r50')
    model.backbone = dict(type='SwinTransformer', embed_dims=8, depths=(2, 1, 1, 1), num_heads=(1, 1, 2, 2))
    return Workload(dict(cascade=model), image_size=(160, 128), batch_size=1, timed_steps=1, compiler='eager')


def test_the_whole_self_test_passes(mmclad, monkeypatch, tiny):
    monkeypatch.setattr(doctor, '_gpu', lambda: 'a CPU stands in')
    monkeypatch.setattr(switches, 'cpu_has_bfloat16', lambda: True)  # or AMP would be float32 on an older CPU
    monkeypatch.setattr(Workload, 'full_size', lambda: tiny)
    done = mmclad('doctor', '--gpu')
    assert done.status == 0, done.out
    lines = {line[:12].strip(): line[13:] for line in done.out.splitlines()}
    assert lines['fp32'] == lines['amp']
    assert float(lines['fast paths'].split()[-1]) < 1e-4
    assert float(lines['compiling'].split()[-1]) < 1e-4
    assert lines['waits'] == '3 in a step of 2 images, 3 in a step of 8 images'  # suppression, clip_grad and the log
    assert lines['resume'].startswith('ends within 0.0e+00')
    assert lines['two ranks'].startswith('train together')
    assert re.match(r'cascade is \d+\.\d\d times as fast', lines['speed'])


def test_without_a_gpu_it_says_so(mmclad):
    done = mmclad('doctor', '--gpu')
    assert done.status == 2
    assert 'FIX: torch finds no GPU, so the self-test did not run.' in done.out


def test_on_a_gpu_it_passes():
    done = start_mmclad(['doctor', '--gpu'], **with_gpus(1))
    assert 'All is well.' in done.communicate(timeout=900)[0]


def test_no_method_is_left_out(runs):
    ours = {name for name, kind in METHODS.module_dict.items() if kind.__module__.startswith('mmclad.')}
    tried = {method['type'] for trial in methods.trials(runs, amp=False) for method in trial.config.methods}
    assert ours - tried == {'FeatureCache'}, 'Add the method to mmclad/selftest/methods.py.'


def test_a_cascades_whole_step_waits_a_few_times_where_the_stock_one_waits_a_hundred(runs, tiny):
    assert waits_in_a_step(runs, {'model': tiny.models['cascade']}).total() <= MOST_WAITS
    assert waits_in_a_step(runs, {'tuning.batched': False}).total() > 10 * MOST_WAITS


@pytest.mark.parametrize(
    ('code', 'count'),
    [
        ('x.sum().item(), bool(x[0]), torch.equal(x, x)', 3),
        ('x.tolist(), x.cpu().tolist()', 2),
        ('x.nonzero(), x.unique(), x.masked_select(x > 0), x.long().bincount(), torch.where(x > 0)', 5),
        ('x[x > 0].sum().backward()', 2),
        ('x[[0, 1]], x[host], x.new_tensor([1]), torch.tensor([1], device=x.device)', 4),
        ('host.to(x.device), host.to(x.device), host.to(x), x.detach().clone().copy_(host)', 4),
        ('host.to(x.device, non_blocking=True).tolist()', 1),
        ('torch.ops.torchvision.nms(x.expand(4, 4), x, 0.5)', 1),
        ('host.tolist(), host[host > 0], x[x.argsort()], x.where(x > 0, 0).to(x.device), x[1:] * 2', 0),
    ],
)
def test_the_counter_knows_what_would_wait_on_a_gpu(code, count):
    model, host = torch.nn.ParameterList([torch.arange(4.0)]), torch.arange(4)
    with counting_waits(model) as waits:
        exec(code, dict(torch=torch, x=model[0] * 1, host=host))
    assert waits.total() == count


def test_a_wrong_fast_path_is_found(runs, tiny, monkeypatch):
    monkeypatch.setattr(heads, 'moved', lambda boxes, *_: boxes + 3)
    with pytest.raises(MmcladError, match=r'off by .* in s1\.loss'):
        check_fast_paths(runs, tiny, 'cascade')


def test_a_resume_that_loses_the_optimizer_is_found(runs, monkeypatch):
    monkeypatch.setattr(ManagedRunner, 'load_or_resume', lambda runner: None)
    with pytest.raises(MmcladError, match='of a step away'):
        check_resume(runs)
