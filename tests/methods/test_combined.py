"""All methods at once: on every architecture, killed and resumed, and on two ranks."""

import json
import shutil

import pytest
from forked import Forked, without_supervisor
from probes import steps_seen
from support import (
    ALL_METHODS,
    LABELED,
    annotations,
    finish,
    packaged_model,
    read,
    same_weights,
    shrunk,
    train_arguments,
    weights,
)

from mmclad.config.experiment import load_experiment
from mmclad.models.building import ModelBuilder

BACKBONES = dict(
    resnet=dict(type='ResNet', depth=18, base_channels=8, frozen_stages=1),
    swin=dict(type='SwinTransformer', embed_dims=8, depths=(2, 1, 1, 1), num_heads=(1, 1, 2, 2), window_size=3),
    timm=dict(type='TimmBackbone', model_name='test_efficientnet', pretrained=False),
)


def with_methods(scenes, run, *flags):
    return train_arguments(scenes, run, '--resume', *flags, config=ALL_METHODS)


@pytest.fixture(scope='module')
def undisturbed(scenes, tmp_path_factory):
    from mmclad.cli import main

    run = tmp_path_factory.mktemp('methods')
    assert main(with_methods(scenes, run)) == 0
    return run


@pytest.mark.parametrize('backbone', BACKBONES)
@pytest.mark.parametrize('detector', ['faster-rcnn_r50', 'cascade-rcnn_r50'])
def test_every_detector_and_backbone(mmclad, scenes, tmp_path, detector, backbone):
    model = dict(shrunk(packaged_model(detector)).to_dict(), backbone=BACKBONES[backbone])
    options = [f'model={model}', 'scenario.order=[city,night,rain]', 'optim_wrapper.accumulative_counts=1']
    done = mmclad(*with_methods(scenes, tmp_path, '--limit', 3, '--cfg-options', *options))
    assert done.status == 0, done.err
    last = [json.loads(line) for line in (tmp_path / 'logs/vis_data/scalars.json').read_text().splitlines()][-2]
    assert {name for name in last if 'distill' in name} == {
        'loss_distill_neck_all',
        'loss_distill_rpn_replayed',
        'loss_distill_roi_replayed',
    }
    assert (
        json.loads(mmclad('test', tmp_path, '--json').out)['scores'] == read(tmp_path / 'results.json')['scores'][-1:]
    )


def test_the_saved_model_has_its_extra_heads_and_no_teacher(undisturbed):
    saved = weights(undisturbed)
    assert saved['domain_heads'].tolist()[:3] == [0, 0, 1]  # night alone looks unlike the days before it
    plain = ModelBuilder.of(load_experiment(undisturbed / 'config.py')).architecture().state_dict()
    assert {key.partition('.')[0] for key in saved.keys() - plain.keys()} == {'extra_heads'}


@pytest.mark.slow
def test_killed_again_and_again_with_earlier_files_deleted(mmclad, own_scenes, undisturbed, tmp_path):
    train = with_methods(own_scenes, tmp_path / 'run')
    for place in ('score generated_test_00009.jpg', 'step 1 2', 'step 2 2'):
        assert finish(Forked(train, PROBE_AT=place, PROBE_DO='SIGKILL')).returncode == -9
    shutil.rmtree(own_scenes / LABELED / 'train')
    annotations(own_scenes, 'train').unlink()
    for highway in range(1, 9):
        (own_scenes / LABELED / 'val' / f'generated_val_{highway:05}.jpg').unlink()
    assert mmclad(*train, PROBE_AT='step 3 0', PROBE_DO='SIGTERM').status == 143
    assert mmclad(*train).status == 0
    assert same_weights(tmp_path / 'run', undisturbed)
    assert read(tmp_path / 'run' / 'memory' / 'memory.json') == read(undisturbed / 'memory' / 'memory.json')


@pytest.mark.slow
def test_two_ranks_agree_and_resume_bit_equal(scenes, tmp_path):
    ranks = without_supervisor(with_methods(scenes, tmp_path / 'run'), PROBE_DIR=tmp_path)
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    assert same_weights(tmp_path / 'after-3-rank0.pth', tmp_path / 'after-3-rank1.pth')
    for first, second in list(zip(steps_seen(tmp_path, 0), steps_seen(tmp_path, 1), strict=True))[7:]:
        assert sum(not name.startswith('generated') for name in first['files'] + second['files']) == 1

    without_supervisor(with_methods(scenes, tmp_path / 'killed'), PROBE_AT='step 2 2', PROBE_DO='SIGKILL')
    assert without_supervisor(with_methods(scenes, tmp_path / 'killed'))[0].returncode == 0
    assert read(tmp_path / 'killed' / 'results.json')['run']['resumed_from'] == [[2, 2]]
    assert same_weights(tmp_path / 'killed', tmp_path / 'run')
