"""The batched training step, against MMDetection's own."""

import copy
import logging
from types import SimpleNamespace

import pytest
import torch
from mmdet.models.task_modules import MaxIoUAssigner, RandomSampler
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from support import assert_near, small_config, small_detector
from torchvision.ops import nms

from benchmarks.wait_counter import counting_waits
from mmclad.config.schema import TuningSpec, as_list
from mmclad.detection.learner import DetectionLearner
from mmclad.methods.distillation import Distillation
from mmclad.methods.new_classes import ParentLoss
from mmclad.models.outputs import Recorder
from mmclad.seeding import reseed
from mmclad.selftest import random_batch, same_draws
from mmclad.speedups.rcnn.detector import BatchedRCNN
from mmclad.speedups.rcnn.targets import BACKGROUND, NEITHER, BatchLabels, PaddedBoxes, assign, draw, survivors
from mmclad.speedups.switches import tune_model

CPU, BATCHED = torch.device('cpu'), TuningSpec(cpu=False, batched=True)
# Sizes, objects and crowds: a crowded image, one with crowds alone, an empty one, and a small one.
MIXED = [((128, 96), 19, 2), ((70, 96), 0, 2), ((128, 60), 0, 0), ((50, 40), 2, 0)]


def build(name, **options):
    """Its RoIs reach several levels, its boxes move, and it has more candidates than it draws."""
    config = Config(dict(model=small_config(name)))
    model, train = config.model, config.model.train_cfg
    model.roi_head.bbox_roi_extractor.finest_scale = 12
    train.rpn_proposal.update(nms_pre=60, max_per_img=50)
    for stage, count in [(train.rpn, 32), *((stage, 24) for stage in as_list(train.rcnn))]:
        stage.assigner.ignore_iof_thr, stage.sampler.num = 0.5, count
    for head in as_list(model.roi_head.bbox_head):
        head.num_classes = 3
    config.merge_from_dict({f'model.{key}': value for key, value in options.items()})
    init_default_scope('mmdet')
    torch.manual_seed(0)
    return MODELS.build(config.model).train()


def step(detector, batch):
    data = detector.data_preprocessor(batch, True)
    with Recorder(detector, {'roi'}).recording() as outputs:
        loss, terms = detector.parse_losses(detector(data['inputs'], data['data_samples'], mode='loss'))
    weights = [weight for weight in detector.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return data['inputs'], dict(sorted(terms.items())), [stage.rois for stage in outputs.stages], gradients


@pytest.mark.parametrize(
    ('name', 'images', 'options'),
    [
        ('faster-rcnn_r50', MIXED, {}),
        ('cascade-rcnn_r50', MIXED, {}),
        ('faster-rcnn_r50', [((64, 64), 0, 0)] * 2, {}),
        (
            'faster-rcnn_r50',
            MIXED,
            {
                'train_cfg.rcnn.sampler': dict(num=512, add_gt_as_proposals=False),  # most of a row is padding
                'train_cfg.rcnn.assigner': dict(match_low_quality=True, min_pos_iou=0.1),
                'train_cfg.rpn_proposal.min_bbox_size': 20,
                'roi_head.bbox_roi_extractor.roi_layer.sampling_ratio': 2,
                'roi_head.bbox_head.loss_cls.class_weight': [1, 2, 3, 0.5],
            },
        ),
        (
            'cascade-rcnn_r50',
            MIXED,
            {
                'train_cfg.rpn_proposal.max_per_img': 9,
                **{f'roi_head.bbox_head.{stage}.reg_class_agnostic': False for stage in range(3)},
            },
        ),
    ],
)
def test_the_step_has_mmdetections_rois_losses_and_gradients(name, images, options):
    plain, batch = build(name, **options), random_batch(images)
    fast = tune_model(copy.deepcopy(plain), BATCHED, CPU)
    assert isinstance(fast, BatchedRCNN)
    assert list(fast.state_dict()) == list(plain.state_dict())
    with same_draws(CPU):
        ours, theirs = step(fast, batch), step(plain, batch)
    assert list(ours[1]) == list(theirs[1])
    assert_near(ours, theirs)


@torch.no_grad()
def test_it_predicts_as_before():
    plain, batch = build('cascade-rcnn_r50').eval(), random_batch(MIXED[:2])
    found = [model.test_step(batch) for model in (tune_model(copy.deepcopy(plain), BATCHED, CPU), plain)]
    assert len(found[0][0].pred_instances)
    assert_near(*([sample.pred_instances.bboxes for sample in samples] for samples in found))


def test_methods_that_watch_the_box_head_do_not_see_the_padding():
    results, plain = [], build('cascade-rcnn_r50', **{'train_cfg.rpn_proposal.max_per_img': 9})
    data = plain.data_preprocessor(random_batch(MIXED), True)
    for sample, replayed in zip(data['data_samples'], (False, True, False, True), strict=True):
        sample.set_metainfo(dict(replayed=replayed))
    for detector in (tune_model(copy.deepcopy(plain), BATCHED, CPU), plain):
        losses = [dict(type='RPNLoss'), dict(type='RoILoss'), dict(type='RoILoss', on='all')]
        methods = [Distillation(losses, guarded=True), ParentLoss()]
        for method in methods:
            method.run = SimpleNamespace(detector=detector, classes=['car', 'bus', 'truck'], methods=methods)
            methods[0].memory_size = 1
            method.setup()
            method.start_task(SimpleNamespace(index=1, old_classes=3, new_classes=0, labelled=range(3)))
        detector.neck.lateral_convs[0].conv.weight.data *= 1.5
        reseed(0)
        inputs = data['inputs'].clone()  # the learner paints over crowds in place
        with same_draws(CPU):
            loss, terms = detector.parse_losses(DetectionLearner(detector, methods)(inputs, data['data_samples']))
        assert all(terms[name] > 0 for name in ('loss_distill_roi_all', 'loss_distill_rpn_replayed', 'loss_parent'))
        results.append((dict(sorted(terms.items())), torch.autograd.grad(loss, list(detector.neck.parameters()))))
    assert_near(*results)


@pytest.mark.parametrize(
    ('key', 'value', 'part'),
    [
        ('train_cfg.rcnn.sampler.type', 'OHEMSampler', 'sampler'),
        ('train_cfg.rpn.sampler.neg_pos_ub', 5, 'sampler'),
        ('train_cfg.rpn_proposal.nms.type', 'soft_nms', 'nms'),
        ('train_cfg.rpn_proposal.nms_pre', 12000, 'nms_pre'),
        ('roi_head.bbox_head.loss_bbox.type', 'GIoULoss', 'loss_bbox'),
        ('roi_head.type', 'PISARoIHead', 'roi_head'),
    ],
)
def test_what_it_does_not_cover_keeps_the_stock_path_and_says_why(key, value, part, caplog):
    detector = build('faster-rcnn_r50', **{key: value})
    kinds = [type(module) for module in (detector, *detector.roi_head.modules())]
    with caplog.at_level(logging.INFO, 'mmclad'):
        tune_model(detector, BATCHED, CPU)
    assert [type(module) for module in (detector, *detector.roi_head.modules())] == kinds
    assert f"detector's {part}," in caplog.text


def test_it_is_off_by_default_and_for_other_detectors():
    assert not isinstance(tune_model(build('faster-rcnn_r50'), TuningSpec(gpu=True), CPU), BatchedRCNN)
    assert not isinstance(tune_model(small_detector('retinanet_r50'), BATCHED, CPU), BatchedRCNN)


@pytest.mark.parametrize('seed', range(8))
def test_boxes_on_a_coarse_grid_with_many_ties_get_mmdetections_objects(seed):
    torch.manual_seed(seed)

    def boxes(count):
        corners = torch.randint(6, (count, 2)).float()
        return torch.cat([corners, corners + torch.randint(4, (count, 2))], 1)  # some have no area

    samples = random_batch([((10, 10), count, crowds) for count, crowds in ((40, 1), (0, 1), (1, 0), (17, 18))])
    for sample in (samples := samples['data_samples']):
        sample.set_metainfo(dict(pad_shape=(10, 10)))
        for found in (sample.gt_instances, sample.ignored_instances):
            found.bboxes = boxes(len(found))
    candidates = PaddedBoxes(torch.stack([boxes(60) for _ in samples]), torch.rand(len(samples), 60) < 0.8)
    assigner = MaxIoUAssigner(0.5, 0.3, seed % 4 / 10, ignore_iof_thr=0.5 if seed else -1, match_low_quality=seed < 7)
    owners = assign(assigner, candidates, BatchLabels.of(samples, CPU))
    for ours, corners, is_real, sample in zip(owners, candidates.corners, candidates.is_real, samples, strict=True):
        theirs = assigner.assign(InstanceData(priors=corners[is_real]), sample.gt_instances, sample.ignored_instances)
        assert torch.equal(ours[is_real] + 1, theirs.gt_inds)
        assert (ours[~is_real] == NEITHER).all()


def test_each_candidate_of_a_kind_is_drawn_as_often():
    torch.manual_seed(0)
    owners = torch.tensor([0, BACKGROUND, NEITHER, 1, *[BACKGROUND] * 5, 0, 2]).expand(4000, -1)
    drawn = draw(RandomSampler(num=4, pos_fraction=0.25), owners)
    expected = torch.tensor([1 / 4, 1 / 2, 0, 1 / 4, *[1 / 2] * 5, 1 / 4, 1 / 4])
    torch.testing.assert_close(drawn.indices.flatten().bincount() / 4000, expected, atol=0.03, rtol=0)


def test_suppression_is_greedy_even_along_one_long_chain():
    torch.manual_seed(0)
    corners = torch.rand(10, 300, 2) * 60
    boxes, is_real = torch.cat([corners, corners + 10 + 20 * torch.rand(10, 300, 2)], 2), torch.rand(10, 300) < 0.9
    boxes[9], is_real[9] = torch.tensor([0, 0, 4, 4]) + torch.arange(300)[:, None] * torch.tensor([1, 0, 1, 0]), True
    model = torch.nn.ParameterList([boxes, is_real.float()])
    with counting_waits(model) as waits:
        kept = survivors(model[0], model[1] > 0, 0.5)
    assert waits == dict(equal=4)  # 32 + 64 + 128 rounds are too few for 300 links
    assert kept[9].tolist() == [True, False] * 150
    for ours, group, rows in zip(kept, boxes, is_real, strict=True):
        assert torch.equal(
            ours.nonzero()[:, 0], rows.nonzero()[nms(group[rows], -torch.arange(rows.sum()).float(), 0.5), 0]
        )
