"""The fast paths around the layers, each against the plain one."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.dataset import Compose
from mmengine.registry import init_default_scope
from support import assert_near, small_detector, toy_batch, train_arguments, weights

from benchmarks.workload import write_images
from mmclad.config.schema import TuningSpec
from mmclad.datasets.loading import tune_pipeline
from mmclad.detection.learner import DetectionLearner
from mmclad.methods.distillation import Distillation
from mmclad.seeding import reseed
from mmclad.speedups.switches import tune_model, tune_optimizer

CPU = torch.device('cpu')


@pytest.mark.parametrize(
    ('scale', 'keeps_pixels', 'mean_gap'), [((500, 300), False, 0), ((320, 200), True, 0), ((320, 200), False, 1)]
)
@pytest.mark.parametrize('flip', [0.0, 1.0])
def test_a_pipeline_gives_the_same_boxes_and_pixels(tmp_path, scale, keeps_pixels, mean_gap, flip):
    init_default_scope('mmdet')
    write_images(tmp_path, 'image', 1, (640, 360))
    steps = [
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations'),
        dict(type='Resize', scale=scale, keep_ratio=True),
        dict(type='RandomFlip', prob=flip),
        dict(type='PackDetInputs'),
    ]
    quick, box = Compose(steps), dict(bbox=[10, 20, 300, 200], bbox_label=0, ignore_flag=0)
    tune_pipeline(quick, keeps_pixels)
    ours, plain = (
        pipeline(dict(img_path=str(tmp_path / 'image-0.jpg'), instances=[box])) for pipeline in (quick, Compose(steps))
    )
    gaps = (ours['inputs'].float() - plain['inputs']).abs()
    assert (gaps.mean() <= mean_gap, gaps.any()) == (True, bool(mean_gap))
    assert ours['data_samples'].metainfo == plain['data_samples'].metainfo
    assert np.array_equal(*(packed['data_samples'].gt_instances.bboxes.numpy() for packed in (ours, plain)))


def test_a_step_with_a_teacher_that_shares_the_frozen_stages():
    results, plain = [], small_detector('faster-rcnn_r50', frozen_stages=2)
    for detector in (tune_model(copy.deepcopy(plain), TuningSpec(), CPU), plain):
        method = Distillation([dict(type=loss) for loss in ('FeatureLoss', 'RPNLoss', 'RoILoss')])
        method.run = SimpleNamespace(detector=detector)
        method.start_task(SimpleNamespace(index=1, old_classes=80, labelled=range(80)))
        if detector is not plain:
            method.distiller.teacher.backbone.conv1.weight.fill_(float('nan'))  # it must never run that stage
        detector.backbone.layer3[0].conv1.weight.data *= 1.5
        reseed(0)
        loss, terms = detector.parse_losses(DetectionLearner(detector, [method]).train()(*toy_batch([False, True])))
        results.append(
            (terms, torch.autograd.grad(loss, [weight for weight in detector.parameters() if weight.requires_grad]))
        )
    assert_near(*results, tolerance=1e-3)


@torch.no_grad()
def test_suppressing_by_level_gives_the_same_proposals():
    plain, (images, samples) = small_detector('faster-rcnn_r50').eval(), toy_batch([False])
    quick, maps = tune_model(copy.deepcopy(plain), TuningSpec(), CPU), plain.extract_feat(images)
    ours, theirs = (model.rpn_head.predict(maps, samples)[0] for model in (quick, plain))
    assert [model.rpn_head.test_cfg.nms.get('split_thr') for model in (quick, plain)] == [0, None]
    assert len(ours) > 1
    assert torch.equal(ours.bboxes, theirs.bboxes)


@pytest.mark.parametrize('config', [dict(type='Adam'), dict(type='AdamW')])
def test_a_fused_optimizer_takes_the_same_steps(config):
    fused, moved = dict(optimizer=dict(config)), []
    tune_optimizer(fused, TuningSpec(), CPU)
    assert fused['optimizer']['fused']
    for arguments in (fused['optimizer'], dict(config)):
        weight = torch.linspace(-1, 1, 99).requires_grad_()
        optimizer = getattr(torch.optim, arguments.pop('type'))([weight], lr=0.1, weight_decay=0.1, **arguments)
        for _ in range(3):
            weight.grad = weight.detach().sin()
            optimizer.step()
        moved.append(weight)
    assert_near(*moved, tolerance=1e-6)


@pytest.mark.parametrize('asked', [{}, dict(fused=True)])
def test_sgd_gives_a_weight_whose_first_gradient_comes_late_its_plain_momentum(asked):
    wrapper = dict(optimizer=dict(type='SGD', lr=1, momentum=0.5, **asked))
    tune_optimizer(wrapper, TuningSpec(), CPU)
    early, late = (torch.zeros(1, requires_grad=True) for _ in range(2))
    optimizer = getattr(torch.optim, wrapper['optimizer'].pop('type'))([early, late], **wrapper['optimizer'])
    for weight in (early, late, late):
        weight.grad = torch.ones(1)
        optimizer.step()
    assert late.item() == -1 - 1.5


def test_a_run_without_tuning_learns_the_same(mmclad, scenes, tmp_path):
    for switch in ('True', 'False'):
        options = [f'tuning.cpu={switch}', 'scenario.order=city', 'optim_wrapper.optimizer.type=SGD']
        assert mmclad(*train_arguments(scenes, tmp_path / switch, '--limit', 4, '--cfg-options', *options)).status == 0
    torch.testing.assert_close(weights(tmp_path / 'True'), weights(tmp_path / 'False'), atol=1e-5, rtol=1e-4)
