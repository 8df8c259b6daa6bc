import os
import random
import shutil
import signal
import time

import pytest
import torch
from forked import Forked
from support import (
    LABELED,
    annotations,
    checkpoints,
    edit,
    finish,
    read,
    same_weights,
    train_arguments,
    wait_for,
)

from mmclad.errors import MmcladError
from mmclad.runs.checkpoints import Checkpoint, CheckpointStore

SCORING = 'score generated_test_00009.jpg'
WORKERS = ['--cfg-options', 'train_dataloader.num_workers=2', 'test_dataloader.num_workers=1']


def assert_undisturbed(run, finished_run):
    assert same_weights(run, finished_run)
    assert read(run / 'results.json')['scores'] == read(finished_run / 'results.json')['scores']
    for kept in (finished_run / 'predictions').iterdir():
        assert (run / 'predictions' / kept.name).read_bytes() == kept.read_bytes()


@pytest.fixture
def stopped(mmclad, scenes, tmp_path):
    """A run that was stopped after 5 steps of its first task."""
    done = mmclad(*train_arguments(scenes, tmp_path / 'run'), PROBE_AT='step 0 4', PROBE_DO='SIGTERM')
    assert (done.status, checkpoints(tmp_path / 'run')) == (143, [(0, 4), (0, 5)])
    assert '--resume' in done.err
    return tmp_path / 'run'


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_bit_equal(mmclad, scenes, finished_run, tmp_path):
    train = train_arguments(scenes, tmp_path, '--resume')
    for place in ('step 0 1', 'step 0 5', SCORING, 'step 2 1'):
        assert finish(Forked(train, PROBE_AT=place, PROBE_DO='SIGKILL')).returncode == -9
    assert mmclad(*train).status == 0
    assert_undisturbed(tmp_path, finished_run)
    assert read(tmp_path / 'results.json')['run']['resumed_from'] == [[0, 4], [0, 7], [2, 0]]


@pytest.mark.slow
def test_kills_at_random_moments(mmclad, scenes, finished_run, tmp_path):
    train, draw = (
        train_arguments(scenes, tmp_path, '--resume', '--cfg-options', 'checkpoint.every_steps=1'),
        random.Random(0),
    )
    for task in range(3):
        process = Forked(train)
        wait_for(
            lambda task=task: (
                (tmp_path / 'results.json').exists() or max(checkpoints(tmp_path), default=(0, 0)) > (task, 0)
            ),
            process,
        )
        time.sleep(draw.uniform(0, 0.3))
        process.kill()
        finish(process)
    assert mmclad(*train).status == 0
    assert read(tmp_path / 'results.json')['run']['resumed_from']
    assert_undisturbed(tmp_path, finished_run)


def test_a_stop_after_any_step_resumes_bit_equal(mmclad, scenes, finished_run, tmp_path):
    train = train_arguments(scenes, tmp_path, '--resume')
    for task, step in [(0, 0), (0, 2), (0, 3), (1, 0), (1, 2), (3, 1), (3, 2)]:
        assert mmclad(*train, PROBE_AT=f'step {task} {step}', PROBE_DO='SIGINT').status == 130
        assert checkpoints(tmp_path)[-1] == (task, step + 1)
    assert mmclad(*train).status == 0
    assert_undisturbed(tmp_path, finished_run)


@pytest.mark.slow
@pytest.mark.parametrize(('place', 'name', 'saved'), [('step 1 0', 'SIGTERM', (1, 1)), (SCORING, 'SIGINT', (0, 7))])
def test_a_signal_to_the_whole_group_saves_and_exits(mmclad, scenes, finished_run, tmp_path, place, name, saved):
    done = finish(Forked(train_arguments(scenes, tmp_path, *WORKERS), PROBE_AT=place, PROBE_DO=f'group-{name}'))
    assert done.returncode == 128 + signal.Signals[name], done.stderr
    assert 'Traceback' not in done.stderr
    assert checkpoints(tmp_path)[-1] == saved
    assert mmclad(*train_arguments(scenes, tmp_path, '--resume')).status == 0
    assert_undisturbed(tmp_path, finished_run)


@pytest.mark.parametrize(
    'damage', [lambda data: data[:-100], lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:]]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(mmclad, scenes, finished_run, stopped, damage):
    newest = max((stopped / 'checkpoints').iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    (stopped / 'checkpoints' / '.half-written.pth.1.partial').touch()
    done = mmclad(*train_arguments(scenes, stopped, '--resume'))
    assert (done.status, f'warning: The checkpoint {newest} is damaged' in done.err) == (0, True)
    assert read(stopped / 'results.json')['run']['resumed_from'] == [[0, 4]]
    assert_undisturbed(stopped, finished_run)
    assert not list(stopped.rglob('*.partial'))


def test_a_run_with_only_damaged_checkpoints_does_not_quietly_start_again(refused, scenes, stopped):
    for path in (stopped / 'checkpoints').iterdir():
        path.write_bytes(b'')
    assert 'Every checkpoint' in refused(*train_arguments(scenes, stopped, '--resume'))


def test_a_changed_config_is_refused_with_its_keys(refused, scenes, stopped):
    flags = ['--resume', '--seed', 1, '--amp', '--cfg-options', 'optim_wrapper.optimizer.lr=0.5']
    message = refused(*train_arguments(scenes, stopped, *flags))
    assert all(
        line in message for line in ('optim_wrapper.optimizer.lr: 0.003 -> 0.5', 'seed: 0 -> 1', 'amp: False -> True')
    )
    assert checkpoints(stopped) == [(0, 4), (0, 5)]


def test_changed_annotations_are_refused(refused, own_scenes, stopped):
    edit(annotations(own_scenes, 'val'), lambda content: content['annotations'].pop())
    assert 'instance_val.json changed' in refused(*train_arguments(own_scenes, stopped, '--resume'))


def test_data_and_run_may_move_and_earlier_training_files_may_go(mmclad, scenes, own_scenes, finished_run, tmp_path):
    assert mmclad(*train_arguments(scenes, tmp_path / 'run'), PROBE_AT='step 1 0', PROBE_DO='SIGTERM').status == 143
    shutil.rmtree(own_scenes / LABELED / 'train')
    annotations(own_scenes, 'train').unlink()
    moved = (tmp_path / 'run').rename(tmp_path / 'moved')
    assert mmclad(*train_arguments(own_scenes, moved, '--resume')).status == 0
    assert_undisturbed(moved, finished_run)


def test_a_run_is_not_overwritten(refused, scenes, stopped):
    assert '--resume' in refused(*train_arguments(scenes, stopped))
    assert checkpoints(stopped) == [(0, 4), (0, 5)]


@pytest.mark.parametrize('flags', [[], ['--resume']])
def test_a_folder_with_the_users_own_files_is_not_overwritten(refused, scenes, tmp_path, flags):
    (tmp_path / 'config.py').write_text('mine')
    assert 'no mmclad run' in refused(*train_arguments(scenes, tmp_path, *flags))
    assert (tmp_path / 'config.py').read_text() == 'mine'


def test_resuming_a_finished_run_shows_it_again_without_the_data(mmclad, finished_run):
    before = (finished_run / 'results.json').stat().st_mtime_ns
    done = mmclad(*train_arguments('/nowhere', finished_run, '--resume'))
    assert (done.status, 'worst_drop' in done.out) == (0, True)
    assert (finished_run / 'results.json').stat().st_mtime_ns == before


@pytest.mark.slow
def test_a_second_job_is_refused_and_a_killed_ones_workers_hold_no_lock(
    mmclad, refused, scenes, finished_run, tmp_path
):
    run = tmp_path / 'run'
    first = Forked(train_arguments(scenes, run, *WORKERS), PROBE_AT='step 0 3', PROBE_DO='wait', PROBE_DIR=tmp_path)
    try:
        wait_for((tmp_path / 'waiting').exists, first)
        assert f'Another job (process {first.pid}' in refused(*train_arguments(scenes, run, '--resume'))
        os.killpg(first.pid, signal.SIGSTOP)  # so that the workers outlive it for sure
        first.kill()
        first.wait()
        assert mmclad(*train_arguments(scenes, run, '--resume')).status == 0
    finally:
        os.killpg(first.pid, signal.SIGKILL)
        finish(first)
    assert_undisturbed(run, finished_run)


def test_checkpoints_by_the_clock(mmclad, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr('mmclad.runs.checkpoints.CheckpointStore.clear', lambda _: None)  # as a finished run would
    options = [
        'checkpoint.every_steps=None',
        'checkpoint.every_minutes=1e-9',
        'checkpoint.keep=99',
        'scenario.order=[city]',
    ]
    assert mmclad(*train_arguments(scenes, tmp_path, '--cfg-options', *options)).status == 0
    assert checkpoints(tmp_path) == [*((0, step) for step in range(1, 8)), (1, 0)]


def test_a_nan_loss_stops_the_run_with_its_checkpoints_whole(mmclad, scenes, finished_run, tmp_path):
    done = mmclad(*train_arguments(scenes, tmp_path), PROBE_AT='step 0 5', PROBE_DO='nan')
    assert (done.status, checkpoints(tmp_path)) == (1, [(0, 2), (0, 4)])
    assert 'NaN or infinite at step 6 of task "city"' in done.err
    assert mmclad(*train_arguments(scenes, tmp_path, '--resume')).status == 0
    assert_undisturbed(tmp_path, finished_run)


def test_nan_weights_never_push_out_a_good_checkpoint(tmp_path):
    with pytest.raises(MmcladError, match='after step 9'):
        CheckpointStore(tmp_path, keep=2).save(Checkpoint(0, 9, state_dict=dict(weight=torch.tensor(float('nan')))))
    assert not list(tmp_path.iterdir())


def test_a_newer_format_is_refused(refused, scenes, stopped):
    edit(stopped / 'run.json', lambda content: content.update(format=99))
    assert 'Upgrade mmclad' in refused(*train_arguments(scenes, stopped, '--resume'))
