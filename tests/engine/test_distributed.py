"""Two real processes on gloo."""

import json
import signal

import pytest
from forked import without_supervisor
from probes import steps_seen
from support import (
    KEEP_EMPTY,
    LABELED,
    annotations,
    checkpoints,
    dist_train,
    edit,
    read,
    same_weights,
    train_arguments,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope='module')
def two_ranks(scenes, tmp_path_factory):
    run = tmp_path_factory.mktemp('two_ranks') / 'run'
    done = dist_train(train_arguments(scenes, run), PROBE_DIR=run.parent, cwd=run.parent)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count('worst_drop') == 1
    return run


def test_the_weights_agree_across_ranks(two_ranks):
    for task in range(4):
        assert same_weights(*(two_ranks.parent / f'after-{task}-rank{rank}.pth' for rank in range(2)))
    assert not same_weights(two_ranks.parent / 'before-0-rank0.pth', two_ranks.parent / 'after-0-rank0.pth')
    assert not list(two_ranks.parent.glob('.dist_test'))


def test_the_batch_size_is_global(two_ranks, finished_run):
    shares = zip(steps_seen(two_ranks.parent, 0), steps_seen(two_ranks.parent, 1), strict=True)
    together = [(first['lr'], sorted(first['files'] + second['files'])) for first, second in shares]
    assert together == [(step['lr'], sorted(step['files'])) for step in steps_seen(finished_run.parent)]
    assert read(two_ranks / 'results.json')['run']['world_size'] == 2


def test_one_process_scores_the_same(two_ranks, mmclad):
    assert (
        json.loads(mmclad('test', two_ranks, '--json').out)['scores'] == read(two_ranks / 'results.json')['scores'][-1:]
    )


@pytest.mark.parametrize('images', [5, 1])
def test_an_odd_image_count_scores_as_in_one_process(finished_run, mmclad, images):
    test = ['test', finished_run, '--json', '--cfg-options', 'scenario.order=[city]', f'limit={images}']
    first, second = without_supervisor(test)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, '')
    assert json.loads(first.stdout)['scores'] == json.loads(mmclad(*test).out)['scores']


def test_a_signal_to_one_rank_stops_both_and_resumes_bit_equal(two_ranks, scenes, tmp_path):
    train = train_arguments(scenes, tmp_path, '--resume')
    ranks = without_supervisor(train, PROBE_AT='step 1 0', PROBE_DO='SIGTERM', PROBE_RANK=1)
    assert [rank.returncode for rank in ranks] == [128 + signal.SIGTERM] * 2
    assert checkpoints(tmp_path)[-1] == (1, 1)
    assert [rank.returncode for rank in without_supervisor(train)] == [0, 0]
    assert same_weights(tmp_path, two_ranks)


def test_a_rank_with_only_empty_images(own_scenes, tmp_path):
    def keep_one_labelled(content):
        content['annotations'] = [box for box in content['annotations'] if box['image_id'] == 1]

    edit(annotations(own_scenes, 'train'), keep_one_labelled)
    options = [*KEEP_EMPTY, 'scenario.order=[city]']
    ranks = without_supervisor(
        train_arguments(own_scenes, tmp_path / 'run', '--amp', '--limit', 4, '--cfg-options', *options),
        PROBE_DIR=tmp_path,
    )
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    assert sorted(steps_seen(tmp_path, rank)[0]['boxes'] > 0 for rank in range(2)) == [False, True]
    assert same_weights(tmp_path / 'after-0-rank0.pth', tmp_path / 'after-0-rank1.pth')


@pytest.mark.parametrize('place', ['step 0 3', 'score generated_test_00003.jpg'])
def test_a_rank_that_raises_hangs_nothing(scenes, tmp_path, place):
    first, second = without_supervisor(
        train_arguments(scenes, tmp_path), PROBE_AT=place, PROBE_DO='raise', PROBE_RANK=1
    )
    assert first.returncode > 0
    assert second.returncode > 0
    assert 'a fault in one rank' in first.stderr + second.stderr


def test_one_ranks_unreadable_image_is_one_message(own_scenes, tmp_path):
    (own_scenes / LABELED / 'train' / 'generated_train_00002.jpg').write_text('no image')
    ranks = without_supervisor(train_arguments(own_scenes, tmp_path / 'run'))
    assert [rank.returncode for rank in ranks] == [2, 2]
    said = ranks[0].stderr + ranks[1].stderr
    assert said.count('error: ') == said.count('are damaged, or no images') == 1
    assert 'generated_train_00002.jpg' in said
    assert 'Traceback' not in said


def test_a_launcher_without_its_variables(refused, scenes, tmp_path):
    assert 'dist_train.sh' in refused(*train_arguments(scenes, tmp_path, '--launcher', 'pytorch'))
