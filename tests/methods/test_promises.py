"""What the docs promise every method: a fall back to an older checkpoint, seeded calls, and all ranks."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from forked import without_supervisor
from mmengine.dist import all_gather_object, get_rank
from probes import steps_seen
from support import ALL_METHODS, KEEP_EMPTY, annotations, checkpoints, edit, read, same_weights, train_arguments

from mmclad.methods import Method
from mmclad.registry import METHODS

THREE_TASKS = ['scenario.order=[city,night,rain]', 'train_cfg.max_iters=2', 'limit=4']
NEW_CLASSES = [
    'scenario.tasks.0.classes=[Pedestrian,Cyclist,Car]',
    'scenario.tasks.2.classes=[Truck,Tram,Tricycle]',
    "methods=[{'type':'PseudoLabels','min_score':0.1}]",
]


def draw():
    return [random.random(), float(np.random.random()), torch.rand(()).item()]


@METHODS.register_module()
class Gambler(Method):
    """Draws in every call, and gathers its state from all ranks."""

    def __init__(self):
        self.draws = dict(built=draw())

    def setup(self):
        self.draws['setup'] = self.fresh = draw()

    def training_data(self, data):
        return replace(data, frames=[data.frames[index] for index in np.random.permutation(len(data.frames))])

    def after_step(self, step, steps):
        self.run.detector.rpn_head.rpn_cls.bias.data += 0.01 * sum(draw() + self.fresh)

    def extra_rows(self, held_out):
        return dict(drawn=draw())

    def state_dict(self):
        return dict(ranks=all_gather_object(get_rank()))


@pytest.mark.slow
def test_a_method_may_draw_in_any_call_and_gather_in_its_state(scenes, tmp_path):
    def train(run, **probe):
        flags = ['--resume', '--cfg-options', *THREE_TASKS[:2], "methods=[{'type':'Gambler'}]"]
        return [
            rank.returncode for rank in without_supervisor(train_arguments(scenes, tmp_path / run, *flags), **probe)
        ]

    assert train('whole', PROBE_DIR=tmp_path) == [0, 0]
    assert same_weights(tmp_path / 'after-2-rank0.pth', tmp_path / 'after-2-rank1.pth')
    assert train('resumed', PROBE_AT='step 1 0', PROBE_DO='SIGTERM') == [143, 143]
    assert train('resumed') == [0, 0]
    assert same_weights(tmp_path / 'whole', tmp_path / 'resumed')
    assert read(tmp_path / 'whole/results.json')['extra_rows'] == read(tmp_path / 'resumed/results.json')['extra_rows']
    assert torch.load(tmp_path / 'whole/methods.pth')['methods'][0]['state'] == dict(ranks=[0, 1])


def damage_newest(run, count):
    for path in sorted((run / 'checkpoints').glob('*.pth'))[-count:]:
        os.truncate(path, 100)


@pytest.mark.slow
@pytest.mark.parametrize(
    'options', [[], ["methods=[{'type':'Adapters'}]"], NEW_CLASSES], ids=['most', 'adapters', 'pseudo-labels']
)
def test_every_method_falls_back_past_the_end_of_a_task(mmclad, scenes, tmp_path, monkeypatch, options):
    """The memory shrinks when a task ends, and the checkpoints from before that list what it had."""

    def train(run, **probe):
        flags = ['--resume', '--cfg-options', *THREE_TASKS[:2], 'checkpoint.every_steps=1', 'checkpoint.keep=4']
        return mmclad(*train_arguments(scenes, tmp_path / run, *flags, *options, config=ALL_METHODS), **probe).status

    assert train('whole') == 0
    assert train('damaged', PROBE_AT='step 2 0', PROBE_DO='SIGTERM') == 143
    assert checkpoints(tmp_path / 'damaged') == [(1, 1), (1, 2), (2, 0), (2, 1)]
    damage_newest(tmp_path / 'damaged', 3)
    # As if it had been killed just before its results were written.
    with monkeypatch.context() as patch:
        patch.setattr('mmclad.runs.checkpoints.CheckpointStore.clear', lambda _: None)
        assert train('damaged') == 0
    (tmp_path / 'damaged' / 'results.json').unlink()
    damage_newest(tmp_path / 'damaged', 1)
    assert train('damaged') == 0
    assert read(tmp_path / 'damaged' / 'results.json')['run']['resumed_from'] == [[1, 1], [2, 2]]
    assert same_weights(tmp_path / 'damaged', tmp_path / 'whole')
    kept = [sorted(path.name for path in (tmp_path / run).glob('memory/images/*')) for run in ('damaged', 'whole')]
    assert (kept[0], len(kept[0])) == (kept[1], 0 if options else 5)


def test_images_that_no_checkpoint_lists_are_deleted_while_the_run_goes_on(mmclad, scenes, tmp_path):
    flags = ['--cfg-options', *THREE_TASKS[:2], "methods=[{'type':'Replay','capacity':4}]"]
    assert mmclad(*train_arguments(scenes, tmp_path, *flags), PROBE_AT='step 2 0', PROBE_DO='SIGTERM').status == 143
    assert len(list((tmp_path / 'memory' / 'images').iterdir())) == 4


def test_a_task_smaller_than_its_share_leaves_the_rest_to_the_others(mmclad, own_scenes, tmp_path):
    def shorten_city(content):
        content['images'] = content['images'][:3]
        content['annotations'] = [box for box in content['annotations'] if box['image_id'] <= 3]

    edit(annotations(own_scenes, 'train'), shorten_city)
    flags = ['--cfg-options', *THREE_TASKS[:2], "methods=[{'type':'Replay','capacity':12,'per_batch':3}]"]
    assert mmclad(*train_arguments(own_scenes, tmp_path / 'run', *flags), PROBE_DIR=tmp_path).status == 0
    memory = read(tmp_path / 'run' / 'memory' / 'memory.json')['tasks']
    assert {task: len(held) for task, held in memory.items()} == dict(city=2, night=5, rain=5)
    replayed = [sum(not name.startswith('generated') for name in step['files']) for step in steps_seen(tmp_path)]
    assert replayed == [0, 0, 3, 3, 3, 3]


@pytest.mark.slow
def test_two_ranks_with_empty_images_a_teacher_in_the_third_task_and_checkpointed_layers(own_scenes, tmp_path):
    def keep_few_labelled(content):
        content['annotations'] = [box for box in content['annotations'] if box['image_id'] % 8 == 1]

    for split in ('train', 'val'):
        edit(annotations(own_scenes, split), keep_few_labelled)
    options = [*THREE_TASKS[:2], *KEEP_EMPTY, 'model.backbone.with_cp=True']
    train = train_arguments(own_scenes, tmp_path / 'run', '--cfg-options', *options, config=ALL_METHODS)
    ranks = without_supervisor(train, PROBE_DIR=tmp_path)
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    assert any(step['boxes'] == 0 for rank in (0, 1) for step in steps_seen(tmp_path, rank) if step['task'] == 2)
    assert same_weights(tmp_path / 'after-2-rank0.pth', tmp_path / 'after-2-rank1.pth')
    assert 'loss_distill_neck_all' in (tmp_path / 'run/logs/train.log').read_text().partition('rain (3/3)')[2]
