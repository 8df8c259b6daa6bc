"""The shipped config in MMEngine's own Runner, with a tiny detector in place of its large one."""

import json
import multiprocessing
import os
import socket
from pathlib import Path

import pytest
import torch
from footage import export_footage
from mmdet.registry import DATASETS, HOOKS, METRICS, MODELS
from mmengine.config import Config
from mmengine.dist import get_rank
from mmengine.hooks import Hook
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from support import PATIENCE, REPOSITORY, packaged_model, read, same_weights, write

from mmclad import registry
from mmclad.errors import InputError
from mmclad.models.weights import read_weights

SHIPPED = REPOSITORY / 'configs' / 'stock_runner' / 'night.py'


@HOOKS.register_module()
class StepRecorder(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        images = [(sample.img_path, sample.replayed) for sample in data_batch['data_samples']]
        with Path(runner.work_dir, f'steps-{get_rank()}.jsonl').open('a') as file:
            print(json.dumps(dict(images=images, losses={key: float(outputs[key]) for key in outputs})), file=file)


def tiny_detector():
    model = packaged_model('faster-rcnn_tiny')
    model.roi_head.bbox_head.num_classes, model.test_cfg.rcnn.score_thr = 2, 0
    return model


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp('stock')
    for seed, (place, count) in enumerate({'day/train': 6, 'day/test': 3, 'night/train': 6, 'night/test': 4}.items()):
        export_footage(root / 'data' / place, 'city' if 'day' in place else 'night', count, seed)
    init_default_scope('mmdet')
    torch.save(MODELS.build(tiny_detector()).state_dict(), root / 'day.pth')
    return root


@pytest.fixture
def config(folder, monkeypatch, tmp_path):
    monkeypatch.chdir(folder)
    init_default_scope('mmdet')
    config = Config.fromfile(SHIPPED)
    config.model.detector = tiny_detector()
    replay = config.train_dataloader.dataset
    for dataset in (replay.dataset, replay.memory, config.val_dataloader.dataset, config.test_dataloader.dataset):
        next(step for step in dataset.pipeline if step.type == 'Resize').scale = (160, 96)
    replay.memory.capacity = 2
    for loader in (config.train_dataloader, config.val_dataloader, config.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
    config.update(work_dir=str(tmp_path), log_level='ERROR', custom_hooks=[dict(type='StepRecorder')])
    config.update(param_scheduler=None, randomness=dict(seed=0))
    config.train_cfg.update(max_epochs=2, val_interval=2)
    return config


def steps_of(work_dir, rank=0):
    return [json.loads(line) for line in Path(work_dir, f'steps-{rank}.jsonl').read_text().splitlines()]


def test_one_rank_replays_distils_and_scores(config, tmp_path):
    runner = Runner.from_cfg(config)
    runner.train()
    steps = steps_of(tmp_path)
    assert [[(Path(path).parts[1], is_replayed) for path, is_replayed in step['images']] for step in steps] == [
        [('night', False), ('day', True)]
    ] * 12
    new, replayed = ([step['images'][slot][0] for step in steps] for slot in (0, 1))
    assert (len(set(new[:6])), len(set(new[6:])), len(set(replayed))) == (6, 6, 2)
    assert new[:6] != new[6:]
    assert all(steps[-1]['losses'][f'loss_distill_{part}_replayed'] > 0 for part in ('backbone', 'rpn', 'roi'))

    scores = runner.test()
    assert scores['continual/day/forgetting'] == scores['continual/forgetting'] == 50 - scores['continual/day/mAP50']

    trained = read_weights(tmp_path / 'epoch_2.pth').tensors
    MODELS.build(tiny_detector()).load_state_dict(trained)  # strictly, into the plain detector
    torch.save(trained, tmp_path / 'night.pth')
    config.model.teacher, config.load_from = 'gone.pth', str(tmp_path / 'night.pth')
    (stored,) = tmp_path.glob(f'*/{runner.timestamp}.json')
    stored = write(tmp_path / 'earlier.json', read(stored) | {'continual/day/mAP50': 9.0, 'continual/night/mAP50': 7.0})
    config.test_evaluator.earlier = str(stored)
    again = Runner.from_cfg(config).test()
    assert again['continual/day/forgetting'] == 9 - scores['continual/day/mAP50']
    assert again['continual/night/forgetting'] == 7 - scores['continual/night/mAP50']


def train_as_rank(config, rank, port):
    os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    torch.distributed.init_process_group('gloo', rank=rank, world_size=2)  # MMEngine's own start needs GPUs
    config.update(launcher='pytorch', model_wrapper_cfg=dict(device_ids=None, broadcast_buffers=False))
    runner = Runner.from_cfg(config)
    runner.train()
    torch.save(dict(state_dict=dict(runner.model.module.named_parameters())), Path(config.work_dir, f'{rank}.pth'))
    write(Path(config.work_dir, f'scores-{rank}.json'), runner.test())


@pytest.mark.slow
def test_two_ranks_share_each_step_and_agree(config, tmp_path):
    with socket.create_server(('127.0.0.1', 0)) as free:
        port = free.getsockname()[1]
    fork = multiprocessing.get_context('fork')
    ranks = [fork.Process(target=train_as_rank, args=(config, rank, port), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(PATIENCE)
    assert [rank.exitcode for rank in ranks] == [0, 0]
    steps = [
        first['images'] + second['images']
        for first, second in zip(*(steps_of(tmp_path, rank) for rank in (0, 1)), strict=True)
    ]
    assert [sum(is_replayed for _, is_replayed in images) for images in steps] == [1] * 4
    assert len({path for images in steps[:2] for path, is_replayed in images if not is_replayed}) == 6
    assert same_weights(tmp_path / '0.pth', tmp_path / '1.pth')
    assert read(tmp_path / 'scores-0.json') == read(tmp_path / 'scores-1.json')
    assert 'continual/day/forgetting' in read(tmp_path / 'scores-0.json')


def test_the_memory_mixes_in_with_stock_samplers_and_iterations(config, tmp_path):
    config.train_dataloader.batch_sampler = dict(type='AspectRatioBatchSampler')
    config.train_cfg = dict(type='IterBasedTrainLoop', max_iters=4, val_interval=9)
    config.log_processor.by_epoch = False
    Runner.from_cfg(config).train()
    assert sum(is_replayed for step in steps_of(tmp_path) for _, is_replayed in step['images']) == 2


def test_distilling_replayed_images_without_any_is_refused(config):
    config.train_dataloader.dataset = config.train_dataloader.dataset.dataset
    config.train_dataloader.batch_sampler = None
    with pytest.raises(InputError, match='Train on a ReplayDataset'):
        Runner.from_cfg(config).train()


def test_a_domain_takes_integer_indices_and_stock_wrappers(config):
    night = config.train_dataloader.dataset.dataset
    labels = read('data/night/train/annotations/instances_default.json')
    names = {category['id']: category['name'].lower() for category in labels['categories']}
    wanted = sum(names[box['category_id']] in config.scenario.classes for box in labels['annotations'])
    twice = DATASETS.build(dict(type='RepeatDataset', times=2, dataset=night))
    assert sum(len(twice[index]['data_samples'].gt_instances) for index in range(len(twice))) == 2 * wanted
    with pytest.raises(InputError, match='Did you mean "night"'):
        DATASETS.build(dict(night, domains='nihgt'))


def test_forgetting_is_measured_against_a_run_folder(finished_run):
    scenario, results = Config.fromfile(finished_run / 'config.py').scenario, read(finished_run / 'results.json')
    metric = METRICS.build(dict(type='ContinualMAP', scenario=scenario, earlier=str(finished_run), learned=['night']))
    nothing = dict(bboxes=torch.zeros(0, 4), scores=torch.zeros(0), labels=torch.zeros(0, dtype=torch.long))
    frames = [frame for split in metric.splits for frame in split.frames]
    metric.process(None, [dict(img_path=frame.path, pred_instances=nothing) for frame in frames])
    falls = {key: value for key, value in metric.evaluate(len(frames)).items() if 'forgetting' in key}
    assert results['matrix'][-1][2] > 0  # or a metric that always says 0 would pass
    assert falls == dict.fromkeys(['continual/night/forgetting', 'continual/forgetting'], results['matrix'][-1][2])
    with pytest.raises(InputError, match='cannot measure forgetting for dusk'):
        METRICS.build(dict(type='ContinualMAP', scenario=scenario, earlier=dict(dusk=1.0)))


@pytest.mark.parametrize('name', ['DATASETS', 'DATA_SAMPLERS', 'HOOKS', 'LOOPS', 'MODELS', 'METRICS'])
def test_each_registry_is_a_child_of_mmengines_and_is_found_from_mmdetections(name):
    import mmdet.registry
    import mmengine.registry

    ours, theirs = getattr(registry, name), getattr(mmdet.registry, name)
    assert ours.parent is getattr(mmengine.registry, name)
    ours.register_module(f'UsersOwn{name}', force=True, module=type('UsersOwn', (), {}))
    assert all(theirs.get(key) is theirs.get(f'mmclad.{key}') is part for key, part in ours.module_dict.items())


def test_mmclad_train_points_to_its_own_way_to_distil(refused, folder, tmp_path):
    message = refused('train', SHIPPED, '--data-root', folder / 'data', '--work-dir', tmp_path / 'run')
    assert 'is for a stock Runner' in message


def test_a_perfect_day_and_a_blind_night_give_the_figures_on_paper(config):
    metric = METRICS.build(dict(config.test_evaluator, earlier=dict(day=90.0, night=30.0)))
    for split in metric.splits:
        for frame in split.frames:
            count = len(frame.boxes) if split.task == 'day' else 0
            corners = torch.tensor(frame.boxes[:count]).reshape(-1, 2, 2).cumsum(1).flatten(1)
            found = dict(bboxes=corners, scores=torch.ones(count), labels=torch.tensor(frame.labels[:count]))
            metric.process(None, [dict(img_path=frame.path, pred_instances=found)])
    scores = metric.evaluate(7)
    keys = ['day/mAP50', 'night/mAP50', 'average', 'day/forgetting', 'night/forgetting', 'forgetting']
    assert [scores[f'continual/{key}'] for key in keys] == pytest.approx([100, 0, 50, -10, 30, 10])
