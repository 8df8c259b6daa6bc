import json
import os
import shutil

import pytest
from probes import steps_seen
from support import read, same_weights, train_arguments

from mmclad.config.experiment import load_experiment
from mmclad.detection.first_task import FirstTask
from mmclad.detection.scoring import Scorer

IDLE_AT_FIRST = [
    dict(type='Replay', capacity=4, per_batch=2),
    dict(type='Distillation', losses=[dict(type='RoILoss')]),
    dict(type='Temperature'),
]
METHODS = f'methods={IDLE_AT_FIRST}'


def test_helper_variables_do_not_keep_configs_from_sharing(tmp_path):
    (tmp_path / 'other.py').write_text("_base_ = 'mmclad::demo/finetune.py'\n_helper = dict(size=3)\n")
    ours, theirs = (FirstTask.of(load_experiment(name), []) for name in ('demo/finetune', tmp_path / 'other.py'))
    assert ours.serves(theirs)


def test_a_borrowed_first_task_gives_what_training_it_would(mmclad, scenes, finished_run, tmp_path):
    options = ['--cfg-options', METHODS, 'scenario.order=[city,night]']
    assert mmclad(*train_arguments(scenes, tmp_path / 'trained', *options)).status == 0
    borrowed = train_arguments(scenes, tmp_path / 'borrowed', '--first-task-from', finished_run, *options)
    assert mmclad(*borrowed, PROBE_DIR=tmp_path).status == 0
    assert {step['task'] for step in steps_seen(tmp_path)} == {1}
    assert same_weights(tmp_path / 'trained', tmp_path / 'borrowed')
    trained, borrowed = (read(tmp_path / name / 'results.json') for name in ('trained', 'borrowed'))
    assert (trained['scores'], trained['run']['steps']) == (borrowed['scores'], borrowed['run']['steps'])


def first_row(run):
    return [read(file) for file in sorted((run / 'predictions').glob('after-0-on-*.json'))]


def borrowing(scenes, lender, run, *options):
    untrained = 'train_cfg.max_iters=[7,0]'
    return train_arguments(scenes, run, '--first-task-from', lender, '--cfg-options', untrained, *options)


@pytest.fixture
def passes(monkeypatch):
    """Gets an entry for each pass over the scored images."""
    made = []
    score = Scorer.score
    monkeypatch.setattr(Scorer, 'score', lambda *arguments: made.append(1) or score(*arguments))
    return made


def test_the_borrowed_weights_are_not_run_over_the_same_images_again(mmclad, scenes, finished_run, tmp_path, passes):
    assert mmclad(*borrowing(scenes, finished_run, tmp_path)).status == 0
    assert len(passes) == 3
    assert first_row(tmp_path) == first_row(finished_run)
    # The later tasks have no steps, so their rows are fresh scores of the same weights.
    first, *later = read(tmp_path / 'results.json')['scores']
    assert later == [first] * 3


@pytest.mark.parametrize('option', ['evaluation.split=val', 'test_dataloader.batch_size=3'])
def test_another_way_of_scoring_borrows_no_predictions(mmclad, scenes, finished_run, tmp_path, passes, option):
    assert mmclad(*borrowing(scenes, finished_run, tmp_path, option)).status == 0
    assert len(passes) == 4


def test_predictions_that_are_older_than_an_image_are_made_again(mmclad, scenes, finished_run, tmp_path, passes):
    lender = shutil.copytree(finished_run, tmp_path / 'lender')
    os.utime(lender / 'predictions' / 'after-0-on-0.json', (0, 0))
    assert mmclad(*borrowing(scenes, lender, tmp_path / 'run')).status == 0
    assert len(passes) == 4


def test_predictions_of_other_images_are_made_again(mmclad, scenes, finished_run, tmp_path, passes):
    lender = shutil.copytree(finished_run, tmp_path / 'lender')
    truth = read(file := lender / 'predictions' / 'truth-3.json')
    truth['images'][-1]['file_name'] = 'since-removed.jpg'
    file.write_text(json.dumps(truth))
    assert mmclad(*borrowing(scenes, lender, tmp_path / 'run')).status == 0
    assert len(passes) == 4


@pytest.mark.parametrize('fault', ['stale', 'deleted'])
def test_predictions_that_cannot_be_trusted_are_made_again(mmclad, scenes, finished_run, tmp_path, fault):
    lender = shutil.copytree(finished_run, tmp_path / 'lender')
    file = lender / 'predictions' / 'after-0-on-0.json'
    file.write_text(json.dumps([dict(box, score=box['score'] / 2) for box in read(file)]))
    if fault == 'deleted':
        file.unlink()
    assert mmclad(*borrowing(scenes, lender, tmp_path / 'run')).status == 0
    assert first_row(tmp_path / 'run') == first_row(finished_run)


@pytest.mark.parametrize(
    ('option', 'cause'),
    [
        ('seed=1', 'seed: 0 -> 1'),
        ('optim_wrapper.optimizer.lr=0.1', 'lr: 0.003 -> 0.1'),
        ('train_cfg.max_iters=[8,3]', 'its steps: 7 -> 8'),
        ('scenario.order=[night,city]', 'the first task'),
        ("methods=[{'type':'HeadExpansion'}]", 'HeadExpansion acts during the first task'),
        ('joint=True', 'joint'),
    ],
)
def test_another_first_task_is_refused(refused, scenes, finished_run, tmp_path, option, cause):
    train = train_arguments(scenes, tmp_path, '--first-task-from', finished_run, '--cfg-options', option)
    assert cause in refused(*train)


def test_a_folder_that_is_no_run(refused, scenes, tmp_path):
    assert 'is no run' in refused(*train_arguments(scenes, tmp_path / 'run', '--first-task-from', tmp_path))
