"""Crowds, ignored regions and unlabelled pixels are never taught as background."""

import numpy as np
import pytest
import torch
from hub_models import ARCHITECTURES
from mmdet.registry import DATASETS, MODELS
from mmengine.config import ConfigDict
from mmengine.dataset import Compose
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from PIL import Image
from support import KEEP_EMPTY, annotations, edit, same_weights, small_config, toy_batch, train_arguments
from zoo import stock_model

from mmclad.config.experiment import _heed_ignored_boxes
from mmclad.datasets.frames import Frame
from mmclad.detection.learner import DetectionLearner
from mmclad.methods.pixels import loss_can_ignore
from mmclad.speedups.rcnn.detector import batch_training_step

IGNORING = ['faster-rcnn_r50', 'cascade-rcnn_r50', 'batched', 'retinanet_r50', 'gfl', 'atss']
PAINTED = [*ARCHITECTURES, 'detr_r50', 'rtmdet', 'yolox', 'fcos', 'dino', 'sparse_rcnn']
CROWD = [24, 16, 64, 64]  # it overlaps the object, which lies from 8 to 40


def config_of(name):
    if name in ARCHITECTURES:
        return ConfigDict(type='HubDetector', architecture=dict(ARCHITECTURES[name], model_type=name), num_classes=2)
    if name == 'batched':
        return small_config('faster-rcnn_r50')
    return small_config(name) if name.endswith('_r50') else stock_model(name)


def build(name):
    init_default_scope('mmdet')
    torch.manual_seed(0)
    config = config_of(name)
    _heed_ignored_boxes(config)
    detector = MODELS.build(config)
    if name == 'batched':
        batch_training_step(detector)
    return detector.train()


def batch_with(crowds, has_object=True):
    inputs, samples = toy_batch([False, False])
    samples[0].ignored_instances = InstanceData(
        bboxes=torch.tensor(crowds).float().reshape(-1, 4), labels=torch.zeros(len(crowds), dtype=torch.long)
    )
    samples[0].gt_instances = samples[0].gt_instances[: int(has_object)]
    return inputs, samples


def loss_of(detector, inputs, samples):
    torch.manual_seed(0)
    return detector.parse_losses(DetectionLearner(detector, [])(inputs, samples))[0]


@pytest.mark.parametrize(
    ('name', 'has_object'), [*((name, True) for name in PAINTED), *((name, False) for name in [*IGNORING, 'detr'])]
)
@torch.no_grad()
def test_where_the_loss_cannot_ignore_a_crowd_it_does_not_depend_on_what_the_crowd_shows(name, has_object):
    detector = build(name)
    inputs, samples = batch_with([CROWD], has_object)
    before = inputs.clone()
    loss = loss_of(detector, inputs, samples)
    painted = torch.zeros(2, 64, 64, dtype=torch.bool)
    painted[0, 16:, 24:] = True
    painted[0, 8:40, 8:40] &= not has_object
    assert (inputs != before).any(1).equal(painted)

    inputs, samples = batch_with([CROWD], has_object)
    inputs[0, :, 40:, 24:] = inputs[0, :, 40:, 24:].flip(1, 2)
    assert loss_of(detector, inputs, samples).item() == pytest.approx(loss.item(), rel=1e-5)
    assert loss_of(detector, *batch_with([], has_object)) != loss


@pytest.mark.parametrize('name', IGNORING)
def test_where_the_loss_can_ignore_a_crowd_no_score_in_it_is_lowered_and_no_pixel_changes(name):
    detector = build(name)
    head = detector.rpn_head if hasattr(detector, 'rpn_head') else detector.bbox_head
    if hasattr(detector, 'rpn_head'):
        head.sampler.num = 10_000
        head.train_cfg['allowed_border'] = -1
    maps = []
    head.register_forward_hook(lambda module, inputs, outputs: maps.append(outputs[0][0]))

    def push_at_the_corner(crowds):
        inputs, samples = batch_with(crowds)
        (gradient,) = torch.autograd.grad(loss_of(detector, inputs, samples), maps.pop())
        assert inputs.equal(batch_with([])[0])
        return gradient[0, :, -1, -1]

    assert not push_at_the_corner([[28, 28, 200, 200]]).any()
    assert (push_at_the_corner([]) > 0).any()


@pytest.mark.parametrize('name', ['vfnet', 'tood'])
def test_an_assigner_that_can_ignore_does_not_vouch_for_a_head_that_drops_its_word(name):
    assert not loss_can_ignore(build(name))


@pytest.mark.parametrize('name', ['faster-rcnn_r50', 'detr'])
def test_a_run_with_crowds_learns_otherwise_than_with_them_deleted(mmclad, own_scenes, tmp_path, name):
    def only_crowds(content):
        for box in content['annotations']:
            box['iscrowd'] = box['image_id'] % 2

    def without_crowds(content):
        content['annotations'] = [box for box in content['annotations'] if not box['iscrowd']]

    options = ['--cfg-options', 'scenario.order=[city]', 'train_cfg.max_iters=2', f'model={config_of(name).to_dict()}']
    for change in (only_crowds, without_crowds):
        edit(annotations(own_scenes, 'train'), change)
        done = mmclad(*train_arguments(own_scenes, tmp_path / change.__name__, *options, *KEEP_EMPTY))
        assert done.status == 0, done.err
    assert not same_weights(tmp_path / 'only_crowds', tmp_path / 'without_crowds')


@pytest.mark.parametrize('mixing', ['CachedMosaic', 'CachedMixUp'])
@pytest.mark.parametrize('is_switched', [False, True])
def test_an_image_is_mixed_only_with_others_of_its_source(tmp_path, mixing, is_switched):
    init_default_scope('mmdet')
    steps = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
    steps += [dict(type=mixing, img_scale=(32, 32), pad_val=0), dict(type='PackDetInputs')]
    shared = Compose(steps)
    sources = {}
    for channel, name in enumerate(('dataset', 'memory', 'unlabelled')):
        path = tmp_path / f'{name}.png'
        Image.new('RGB', (32, 32), tuple(200 * (place == channel) for place in (2, 1, 0))).save(path)
        frame = Frame(1, path, (32, 32), {}, np.array([[4.0, 4, 20, 20]]), np.zeros(1, int), np.zeros(1, bool))
        pipeline = steps if is_switched else shared.transforms
        sources[name] = dict(type='FrameDataset', frames=[frame], classes=['car'], pipeline=pipeline)
    dataset = DATASETS.build(dict(type='ReplayDataset', **sources))
    if is_switched:
        dataset.pipeline = shared  # as PipelineSwitchHook does
    for index in [0, 1, 2] * 10:
        assert dataset[index]['inputs'].flatten(1).any(1).nonzero().flatten().tolist() == [index]
