"""The checks of `doctor --gpu`, on a CPU and at a tiny size."""

import re
from functools import partial

import pytest
import torch
from support import small_config, start_mmclad, with_gpus

from mmclad import selftest
from mmclad.cli import doctor
from mmclad.errors import MmcladError
from mmclad.speedups import switches
from mmclad.speedups.rcnn import heads

CPU = torch.device('cpu')
SIZE = (160, 128)


@pytest.fixture
def cascade():
    model = small_config('cascade-rcnn_r50')
    model.backbone = dict(type='SwinTransformer', embed_dims=8, depths=(2, 1, 1, 1), num_heads=(1, 1, 2, 2))
    return model


def test_the_fast_paths_equal_the_plain_ones(cascade):
    assert float(selftest.check_fast_paths(cascade, CPU, SIZE).split()[-1]) < 1e-4


@pytest.mark.parametrize(
    ('function', 'complaint'), [('moved', 'Only 0 of 20 proposals'), ('deltas_between', 'off by .* in loss')]
)
def test_a_wrong_fast_path_is_found(cascade, monkeypatch, function, complaint):
    right = getattr(heads, function)
    monkeypatch.setattr(heads, function, lambda *arguments: right(*arguments) + 3)
    with pytest.raises(MmcladError, match=complaint):
        selftest.check_fast_paths(cascade, CPU, SIZE)


@pytest.mark.slow
def test_doctor_prints_a_line_for_each_check(mmclad, monkeypatch):
    monkeypatch.setattr(doctor, '_gpu', lambda: 'a CPU stands in')
    monkeypatch.setattr(switches, 'cpu_has_bfloat16', lambda: True)  # or AMP would be float32 on an older CPU
    monkeypatch.setattr(selftest, '_MODELS', ['faster-rcnn_tiny'])
    smaller = dict(check_fast_paths=dict(size=SIZE), check_speed=dict(size=SIZE, steps=1))
    for name, settings in smaller.items():
        monkeypatch.setattr(selftest, name, partial(getattr(selftest, name), **settings))
    checks = selftest.self_test(CPU)
    monkeypatch.setattr(selftest, 'self_test', lambda device: checks)

    done = mmclad('doctor', '--gpu')
    assert done.status == 0, done.out
    lines = {line[:12].strip(): line[13:] for line in done.out.splitlines()}
    assert float(lines['fast paths'].split()[-1]) < 1e-4
    assert re.match(r'faster-rcnn_tiny is \d+\.\d\d times as fast', lines['speed'])


def test_without_a_gpu_it_says_so(mmclad):
    done = mmclad('doctor', '--gpu')
    assert done.status == 2
    assert 'FIX: torch finds no GPU, so the self-test did not run.' in done.out


@pytest.mark.slow
def test_on_a_gpu_it_passes():
    done = start_mmclad(['doctor', '--gpu'], **with_gpus(1))
    assert 'All is well.' in done.communicate(timeout=900)[0]
