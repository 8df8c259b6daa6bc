import pytest
from probes import steps_seen
from support import read, same_weights, train_arguments

from mmclad.config.experiment import load_experiment
from mmclad.detection.trainer import FirstTask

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
