import json
import math

import numpy as np
import pytest
import torch
from probes import steps_seen
from reference import pycocotools_scores
from support import (
    LABELED,
    QUICK,
    TASKS,
    annotations,
    edit,
    python,
    read,
    same_weights,
    train_arguments,
    weights,
    write,
)

from mmclad.evaluation.summary import summary_of


def test_the_run_folder_keeps_its_contract(finished_run):
    results = read(finished_run / 'results.json')
    assert (results['format'], results['metric'], results['split']) == (1, 'mAP50', 'test')
    assert results['rows'] == results['columns'] == TASKS
    assert np.shape(results['matrix']) == (4, 4)
    assert results['summary'] == summary_of(results['matrix'])
    run = results['run']
    assert (run['seed'], run['world_size'], run['steps'], run['resumed_from'], run['limit']) == (
        0,
        1,
        [7, 3, 3, 3],
        [],
        None,
    )
    assert run['versions']['torch'] == torch.__version__
    assert len(run['annotation_hashes']) == 3

    model = torch.load(finished_run / 'model.pth', weights_only=True)
    assert list(model) == ['state_dict', 'meta']
    assert model['meta']['dataset_meta']['classes'] == results['classes']
    assert 'loss_rpn_cls' in (finished_run / 'logs' / 'train.log').read_text()


def test_each_task_goes_on_from_the_weights_of_the_last(finished_run):
    probed = finished_run.parent
    for task in range(1, 4):
        assert same_weights(probed / f'after-{task - 1}-rank0.pth', probed / f'before-{task}-rank0.pth')
        assert not same_weights(probed / f'before-{task}-rank0.pth', probed / f'after-{task}-rank0.pth')


def test_the_schedule_restarts_and_counts_optimizer_steps(finished_run):
    rates = [step['lr'] / 3e-3 for step in steps_seen(finished_run.parent)]
    # One step of warm-up, then halved after the first epoch: three steps in the first task, two in the others.
    assert rates == pytest.approx([0.5, 1, 1, 0.5, 0.5, 0.5, 0.5] + [0.5, 1, 0.5] * 3)


def test_a_task_trains_on_its_own_images_alone(finished_run, scenes, mmclad):
    tasks = json.loads(mmclad('inspect', QUICK, '--data-root', scenes, '--json').out)['tasks']
    steps = steps_seen(finished_run.parent)
    assert [len(task['train']) for task in tasks] == [12, 7, 7, 7]
    for index, task in enumerate(tasks):
        seen = {name for step in steps if step['task'] == index for name in step['files']}
        assert seen == {sample['file'] for sample in task['train']}


def test_kept_predictions_give_the_matrix_in_pycocotools(finished_run):
    results, folder = read(finished_run / 'results.json'), finished_run / 'predictions'
    assert np.max(results['matrix']) > 0
    for row, column in np.ndindex(4, 4):
        files = folder / f'truth-{column}.json', folder / f'after-{row}-on-{column}.json'
        expected, _ = pycocotools_scores(*map(read, files))
        assert {name: results['scores'][row][column][name] for name in expected} == pytest.approx(expected)
        assert results['matrix'][row][column] == pytest.approx(expected['mAP50'])


def test_the_terminal_has_the_bar_and_the_matrix_alone(mmclad, scenes, tmp_path):
    done = mmclad(*train_arguments(scenes, tmp_path / 'run', '--limit', 5, '--seed', 3))
    assert done.out.startswith('mAP50 on test (generated scenes; a trial on 5 images a split)\nafter ')
    assert len(done.out.splitlines()) == 11
    assert done.status == 0
    assert {' left' in line for line in done.err.splitlines() if line.strip()} == {True}
    run = read(tmp_path / 'run' / 'results.json')['run']
    assert (run['steps'], run['limit'], run['seed']) == ([2, 2, 2, 2], 5, 3)


def test_the_seed_changes_the_run_and_workers_do_not(mmclad, scenes, finished_run, tmp_path):
    workers = ['train_dataloader.num_workers=2', 'test_dataloader.num_workers=1']
    assert mmclad(*train_arguments(scenes, tmp_path / 'workers', '--cfg-options', *workers)).status == 0
    assert same_weights(tmp_path / 'workers', finished_run)
    assert (
        mmclad(
            *train_arguments(scenes, tmp_path / 'seed', '--seed', 1, '--cfg-options', 'scenario.order=[city]')
        ).status
        == 0
    )
    assert not same_weights(tmp_path / 'seed', finished_run / 'models' / 'after-0.pth')


@pytest.mark.slow
def test_spawned_workers_get_the_ops(scenes, finished_run, tmp_path):
    options = ['scenario.order=[city]', 'train_dataloader.num_workers=1', 'env_cfg.mp_cfg.mp_start_method=spawn']
    python(
        f'from mmclad.cli import main; assert main({train_arguments(scenes, tmp_path, "--cfg-options", *options)}) == 0'
    )
    assert same_weights(tmp_path, finished_run / 'models' / 'after-0.pth')


def test_epochs_can_differ_by_task(mmclad, scenes, tmp_path):
    options = ['train_cfg.max_iters=None', 'train_cfg.max_epochs=[2,1]', 'scenario.order=[night,city]']
    assert mmclad(*train_arguments(scenes, tmp_path, '--cfg-options', *options)).status == 0
    results = read(tmp_path / 'results.json')
    assert (results['rows'], results['run']['steps']) == (['night', 'city'], [2 * math.ceil(7 / 4), 12 / 4])


def test_joint_training_takes_all_images_for_as_many_steps(mmclad, scenes, finished_run, tmp_path):
    assert (
        mmclad(*train_arguments(scenes, tmp_path / 'run', '--cfg-options', 'joint=True'), PROBE_DIR=tmp_path).status
        == 0
    )
    results = read(tmp_path / 'run' / 'results.json')
    assert (results['rows'], results['columns'], results['run']['steps']) == (['joint'], TASKS, [16])
    assert results['summary']['forgetting'] is None
    assert len({name for step in steps_seen(tmp_path) for name in step['files']}) == 12 + 3 * 7

    compared = json.loads(mmclad('compare', finished_run, tmp_path / 'run', '--json', '--resamples', 50).out)
    average, baseline = compared['summary']['average'], read(finished_run / 'results.json')['summary']
    assert average['difference'] == pytest.approx(results['summary']['average'] - baseline['average'])
    assert average['low'] < average['high']
    assert compared['summary']['worst_drop']['baseline'] == pytest.approx(baseline['worst_drop'])
    assert compared['summary']['worst_drop']['difference'] is None


def test_an_unlabelled_test_file_is_predicted_and_val_is_scored(mmclad, own_scenes, tmp_path):
    edit(annotations(own_scenes, 'test'), lambda content: content.pop('annotations'))
    done = mmclad(*train_arguments(own_scenes, tmp_path / 'run', '--cfg-options', 'train_cfg.max_iters=1'))
    assert (done.status, 'has no labels, so scores are on val' in done.err) == (0, True)
    assert read(tmp_path / 'run' / 'results.json')['split'] == 'val'
    predictions = read(tmp_path / 'run' / 'predictions' / 'unlabelled-test-0.json')
    assert {box['image_id'] for box in predictions} == set(range(1, 21))
    assert set(predictions[0]) == {'image_id', 'category_id', 'bbox', 'score'}


@pytest.mark.slow
def test_the_model_works_in_mmdetections_inferencer(finished_run, scenes):
    image = scenes / LABELED / 'test' / 'generated_test_00001.jpg'
    found = python(f"""
import json, mmclad
from mmdet.apis import DetInferencer
run = {str(finished_run)!r}
inferencer = DetInferencer(run + '/config.py', run + '/model.pth', show_progress=False)
print(json.dumps([inferencer.model.dataset_meta['classes'], inferencer({str(image)!r})['predictions'][0]]))
""")
    classes, found = json.loads(found.splitlines()[-1])
    kept = [box for box in read(finished_run / 'predictions' / 'after-3-on-0.json') if box['image_id'] == 1]
    assert classes == read(finished_run / 'results.json')['classes']
    assert found['scores'] == pytest.approx([box['score'] for box in kept], abs=1e-4)
    assert found['bboxes'][0][:2] == pytest.approx(kept[0]['bbox'][:2], abs=1e-2)
    assert found['labels'][0] + 1 == kept[0]['category_id']


def test_the_metric_works_in_a_stock_runner(finished_run, scenes, tmp_path):
    from mmengine.config import Config
    from mmengine.runner import Runner

    config = Config.fromfile(finished_run / 'config.py')
    dataset = dict(config.test_dataloader.dataset, ann_file=str(annotations(scenes, 'test')), test_mode=True)
    dataset['data_prefix'] = dict(img=str(scenes / LABELED / 'test'))
    runner = Runner(
        model=config.model,
        work_dir=str(tmp_path),
        load_from=str(finished_run / 'model.pth'),
        default_scope='mmdet',
        test_cfg={},
        test_dataloader=dict(dataset=dataset, batch_size=2, sampler=dict(type='DefaultSampler', shuffle=False)),
        test_evaluator=dict(type='ContinualMAP', scenario=config.scenario),
    )
    found, final = runner.test(), read(finished_run / 'results.json')['scores'][-1]
    assert [found[f'continual/{task}/mAP50'] for task in TASKS] == [cell['mAP50'] for cell in final]
    assert found['continual/city/Car/mAP'] == final[0]['per_class']['Car']['mAP']


@pytest.mark.parametrize('base', ['cascade-rcnn_r50_fpn', 'retinanet_r50_fpn'])
@pytest.mark.slow
def test_another_mmdetection_model_drops_in(mmclad, scenes, tmp_path, base):
    (tmp_path / 'config.py').write_text(f"""
_base_ = [
    'mmclad::_base_/scenarios/clad_d.py', 'mmdet::_base_/models/{base}.py', 'mmdet::_base_/schedules/schedule_1x.py'
]
model = dict(backbone=dict(depth=18, base_channels=8, init_cfg=None), neck=dict(in_channels=[8, 16, 32, 64]))
train_dataloader = dict(batch_size=2)
""")
    small = ['scenario.order=[night]', 'train_pipeline.2.scale=(64,64)', 'test_pipeline.1.scale=(64,64)']
    done = mmclad(
        *train_arguments(scenes, tmp_path / 'run', '--limit', 2, '--cfg-options', *small, config=tmp_path / 'config.py')
    )
    assert done.status == 0, done.err
    heads = {
        len(value)
        for key, value in weights(tmp_path / 'run').items()
        if key.endswith(('fc_cls.bias', 'retina_cls.bias'))
    }
    assert heads == ({7} if 'cascade' in base else {9 * 6})


def test_names_stay_text(mmclad, scenes, tmp_path):
    name = '../夜 "x" \x1b[2J'
    options = [f'scenario.tasks.0.name={name!r}', f'scenario.order={[name]!r}']
    done = mmclad(*train_arguments(scenes, tmp_path / 'run', '--limit', 4, '--cfg-options', *options))
    assert (done.status, read(tmp_path / 'run' / 'results.json')['rows']) == (0, [name])
    assert '\x1b' not in done.out + done.err
    assert [path.name for path in tmp_path.iterdir()] == ['run']


def test_a_file_in_another_order_trains_the_same_model(mmclad, own_scenes, finished_run, tmp_path):
    content = read(annotations(own_scenes, 'train'))
    for record, key in [
        *((box, 'category_id') for box in content['annotations']),
        *((category, 'id') for category in content['categories']),
    ]:
        record[key] = 90 - record[key]
    content['categories'] = [dict(id=1, name='Kite'), *reversed(content['categories'])]
    write(annotations(own_scenes, 'train'), content)
    assert mmclad(*train_arguments(own_scenes, tmp_path / 'run', '--cfg-options', 'scenario.order=[city]')).status == 0
    assert same_weights(tmp_path / 'run', finished_run / 'models' / 'after-0.pth')
