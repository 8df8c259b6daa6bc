"""Each fast path against the plain one. Gaps are measured against the largest plain value."""

import copy

import pytest
import torch
import torchvision
from mmcv.ops import RoIAlign
from mmdet.models import ResNet, ResNetV1d
from support import assert_near
from torch import nn

from mmclad.classification.classifier import Classifier
from mmclad.config.schema import TuningSpec
from mmclad.speedups.layers import SummedRoIAlign
from mmclad.speedups.switches import tune_model

CPU = torch.device('cpu')


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tuned(module):
    return tune_model(copy.deepcopy(module), TuningSpec(), CPU)


def outputs_and_gradients(module, maps, *others):
    maps = maps.clone().requires_grad_()
    outputs = module(maps, *others)
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    parameters = list(module.parameters()) if isinstance(module, nn.Module) else []
    return outputs, torch.autograd.grad(outputs, [maps, *parameters], weights)


@pytest.mark.parametrize('sampling_ratio', [0, 1, 2])
@pytest.mark.parametrize('seed', range(4))
def test_roi_align_equals_torchvisions(sampling_ratio, seed):
    torch.manual_seed(seed)
    maps, corners = torch.randn(2, 5, 13, 21), torch.rand(40, 2) * 120 - 25  # some lie partly or wholly outside
    sides = torch.rand(40, 2) ** 3 * 150
    sides[0] = 0
    rois = torch.cat([torch.randint(2, (40, 1)), corners, corners + sides], dim=1)
    layer = tuned(RoIAlign((3, 5), 0.25, sampling_ratio))
    assert type(layer) is SummedRoIAlign  # the plain layer is torchvision's, and would pass too
    assert_near(
        outputs_and_gradients(layer, maps, rois),
        outputs_and_gradients(
            lambda *inputs: torchvision.ops.roi_align(*inputs, (3, 5), 0.25, sampling_ratio, True), maps, rois
        ),
    )


def resnet(kind=ResNet, depth=18, **arguments):
    backbone = kind(depth=depth, num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1), out_indices=(0, 2), **arguments)
    for norm in backbone.modules():
        for tensor in (
            (norm.weight, norm.bias, norm.running_mean, norm.running_var) if hasattr(norm, 'running_var') else ()
        ):
            nn.init.uniform_(tensor, 0.5, 1.5)
    return backbone


@pytest.mark.parametrize(
    'arguments',
    [
        dict(frozen_stages=2),
        dict(frozen_stages=1, depth=50, base_channels=8),
        dict(kind=ResNetV1d, frozen_stages=1, base_channels=8),
        dict(norm_eval=False, base_channels=8),
    ],
)
def test_a_resnet_gives_the_same_maps_gradients_and_state(arguments):
    plain, images, results = resnet(**arguments), torch.randn(2, 3, 96, 128), []
    quick = tuned(plain)
    for backbone in (quick, plain):
        backbone.train()
        learning = backbone(images)
        sum(level.square().mean() for level in learning).backward()
        backbone.eval()
        with torch.no_grad():
            results.append((learning, backbone(images), backbone.layer3[0].conv1.weight.grad, backbone.state_dict()))
        assert all(level.is_contiguous() for level in (*learning, *results[-1][1]))  # mmcv's compiled ops assume it
    assert quick._folded  # or the plain path was set against itself
    assert_near(*results, tolerance=1e-3)


@torch.no_grad()
def test_a_folded_stage_follows_its_weights_and_hooks():
    images, plain = torch.randn(1, 3, 32, 32), resnet(base_channels=8)
    quick = tuned(plain)
    changes = [
        lambda backbone: backbone.eval(),
        lambda backbone: backbone.conv1.weight.mul_(2),
        lambda backbone: (backbone.layer1[0].bn1.bias.data.add_(1), backbone.eval()),
        lambda backbone: backbone.layer2[0].conv1.register_forward_hook(lambda _, __, maps: maps + 1),
    ]
    for change in changes:
        change(plain), change(quick)
        assert_near(quick(images), plain(images))


def test_the_switch_turns_it_all_off():
    backbone = tune_model(resnet(base_channels=8), TuningSpec(cpu=False), CPU)
    assert type(backbone) is ResNet


@pytest.mark.parametrize(('model_name', 'is_channels_last'), [('test_resnet', False), ('test_efficientnet', True)])
def test_a_classifier_trains_in_the_layout_that_suits_its_convolutions(model_name, is_channels_last):
    plain = Classifier(dict(type='TimmBackbone', model_name=model_name), num_classes=3, input_size=64)
    quick, crops = tuned(plain), torch.randint(256, (4, 3, 64, 64), dtype=torch.uint8)
    given = []
    quick.backbone.register_forward_pre_hook(lambda _, images: given.extend(images))
    quick(crops).square().sum().backward()
    maps = plain.backbone(((crops - plain.mean) / plain.std).contiguous())
    plain.head(torch.cat([level.mean((2, 3)) for level in maps], dim=1)).square().sum().backward()
    assert given[0].is_contiguous(memory_format=torch.channels_last) == is_channels_last
    assert_near(*([next(model.backbone.parameters()).grad, model.head.weight.grad] for model in (quick, plain)), 1e-3)
