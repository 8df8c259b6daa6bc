"""Whole runs with adapters, and the methods on detectors other than R-CNN."""

import json

import pytest
from footage import export_footage
from forked import Forked, without_supervisor
from support import finish, read, same_weights, small_config, train_arguments, weights

from mmclad.cli import main

KINDS = [dict(type=kind) for kind in ('Bottleneck', 'RepCali', 'LoRA', 'BiasAndScale')]
ADAPTERS = dict(type='Adapters', adapters=KINDS)


def with_adapters(scenes, run, *flags, methods=(ADAPTERS,)):
    options = [f'methods={list(methods)}', 'scenario.order=[city,night,rain]']
    return train_arguments(scenes, run, '--resume', *flags, '--cfg-options', *options)


@pytest.fixture(scope='module')
def adapted(scenes, tmp_path_factory):
    run = tmp_path_factory.mktemp('adapted')
    assert main(with_adapters(scenes, run)) == 0
    return run


def test_the_base_stays_and_the_router_is_reported(mmclad, scenes, adapted):
    results, first, last = read(adapted / 'results.json'), weights(adapted / 'models/after-0.pth'), weights(adapted)
    assert all(value.equal(last[name]) for name, value in first.items() if not name.startswith('router.'))
    assert results['extra_rows']['with a perfect router'] == [row[at] for at, row in enumerate(results['matrix'])]
    assert results['extra_rows']['router accuracy'][1] == 100  # generated nights are plain to see
    assert '(router accuracy)' in mmclad(*with_adapters(scenes, adapted)).out
    assert 'with a perfect router' in (adapted / 'report.html').read_text()
    assert json.loads(mmclad('test', adapted, '--json').out)['matrix'] == results['matrix'][-1:]


@pytest.mark.slow
def test_a_borrowed_first_task_and_a_kill_change_nothing(mmclad, scenes, adapted, finished_run, tmp_path):
    train = with_adapters(scenes, tmp_path, '--first-task-from', finished_run)
    assert finish(Forked(train, PROBE_AT='step 2 2', PROBE_DO='SIGKILL')).returncode == -9
    assert mmclad(*train).status == 0
    assert same_weights(tmp_path, adapted)


@pytest.mark.slow
def test_two_ranks_agree(scenes, tmp_path):
    ranks = without_supervisor(with_adapters(scenes, tmp_path / 'run'), PROBE_DIR=tmp_path)
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    assert same_weights(tmp_path / 'after-2-rank0.pth', tmp_path / 'after-2-rank1.pth')


def test_an_update_adds_a_domain_without_any_stored_training_image(mmclad, refused, adapted, finished_run, tmp_path):
    flags = ['--data', export_footage(tmp_path / 'more', 'night', 10, seed=1), '--name', 'Night', '--max-drop', 100]
    assert mmclad('update', adapted, *flags, '--work-dir', tmp_path / 'new').status == 0
    before, after = weights(adapted), weights(tmp_path / 'new')
    assert all(value.equal(after[name]) for name, value in before.items() if not name.startswith('router.'))
    assert len(after['router.means']) == 4
    assert read(tmp_path / 'new' / 'results.json')['extra_rows']['router accuracy'][1] == 100
    assert 'needs AdaptedDetector' in refused('export', adapted, '--out', tmp_path / 'out')
    late = ['--work-dir', tmp_path / 'late', '--cfg-options', f'methods={[ADAPTERS]}']
    assert 'has no router' in refused('update', finished_run, *flags, *late)


@pytest.mark.parametrize('order', [1, -1])
def test_two_routers_are_refused(refused, scenes, tmp_path, order):
    methods = [ADAPTERS, dict(type='HeadExpansion')][::order]
    assert 'cannot run' in refused(*with_adapters(scenes, tmp_path, methods=methods))


@pytest.mark.parametrize('adapters', [[], [ADAPTERS]])
@pytest.mark.parametrize('name', ['retinanet_r50', 'detr_r50'])
def test_other_detectors(mmclad, scenes, tmp_path, name, adapters):
    methods = [
        dict(type='Replay', capacity=4, per_batch=2),
        dict(type='Distillation', losses=[dict(type='FeatureLoss')]),
        dict(type='WeightAveraging'),
        dict(type='WeightMerging'),
        dict(type='EWC', images=1),
        *adapters,
    ]
    train = with_adapters(scenes, tmp_path, '--limit', 4, methods=methods)
    done = mmclad(*train, f'model={small_config(name).to_dict()}', 'optim_wrapper.accumulative_counts=1')
    assert done.status == 0, done.err
    last = json.loads((tmp_path / 'logs/vis_data/scalars.json').read_text().splitlines()[-2])
    assert last['loss_distill_neck_replayed'] > 0
    assert not same_weights(tmp_path / 'models/after-1.pth', tmp_path)
    assert (
        json.loads(mmclad('test', tmp_path, '--json').out)['scores'] == read(tmp_path / 'results.json')['scores'][-1:]
    )
