"""The GPU's fast paths. Those that are plain torch are checked on the CPU too."""

import copy

import pytest
import torch
from mmdet.models import SwinTransformer
from support import assert_near, python, with_gpus
from torch import nn

from mmclad.speedups.layers import FusedWindowMSA, compile_training, swap_forward
from mmclad.speedups.switches import LossReader


def maps_and_gradients(part, images):
    maps = part(images)
    return maps, torch.autograd.grad(sum(level.sin().sum() for level in maps), list(part.parameters()))


def test_fused_attention_equals_swins_own():
    torch.manual_seed(0)
    sizes = dict(embed_dims=8, depths=(2, 2), num_heads=(1, 2), strides=(4, 2), out_indices=(0, 1), window_size=3)
    plain, images = SwinTransformer(**sizes, drop_path_rate=0), torch.randn(2, 3, 40, 56)
    swap_forward(fused := copy.deepcopy(plain), FusedWindowMSA)
    assert isinstance(fused.stages[0].blocks[1].attn.w_msa, FusedWindowMSA)
    assert_near(maps_and_gradients(fused, images), maps_and_gradients(plain, images))


def test_a_compiled_part_follows_its_own_weights_and_later_hooks():
    plain, images = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), torch.randn(2, 3, 8, 8)
    compile_training(first := copy.deepcopy(plain), backend='aot_eager')
    assert_near(maps_and_gradients(first, images), maps_and_gradients(plain, images))
    second = copy.deepcopy(first)
    for change in (
        lambda part: part[0].bias.data.add_(1),
        lambda part: part[0].register_forward_hook(lambda *call: -call[2]),
    ):
        change(plain), change(second)
        assert_near(second(images), plain(images))


@pytest.mark.parametrize(('is_late', 'steps'), [(False, [0, 1, 2]), (True, [0, 0, 1])])
def test_losses_are_read_with_their_own_step(is_late, steps):
    reader = LossReader(is_late)
    read = [reader.read(step, dict(loss=torch.tensor(step / 2))) for step in range(3)]
    assert read == [(step, dict(loss=step / 2)) for step in steps]


ON_A_GPU = """
import copy, mmclad, torch
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope
from support import assert_near, small_config
from mmclad.config.schema import TuningSpec
from mmclad.models.necks import fit_neck
from mmclad.speedups.switches import tune_model

init_default_scope('mmdet')
torch.backends.cudnn.allow_tf32 = False
config, results = small_config('faster-rcnn_r50'), []
config.backbone = {backbone}
fit_neck(config)
plain, images = MODELS.build(config).cuda().train(), torch.randn(2, 3, 96, 128).cuda()
for detector in (tune_model(copy.deepcopy(plain), TuningSpec(gpu=True), images.device), plain):
    maps, parameters = detector.extract_feat(images), [*detector.backbone.parameters(), *detector.neck.parameters()]
    results.append((maps, torch.autograd.grad(sum(level.sin().sum() for level in maps), parameters)))
assert_near(*results, tolerance=1e-3)
print('equal')
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    'backbone',
    [
        dict(type='ResNet', depth=18, base_channels=8),
        dict(type='SwinTransformer', embed_dims=16, depths=(2, 2, 1, 1), num_heads=(1, 1, 2, 2), drop_path_rate=0),
    ],
)
def test_on_a_gpu_the_tuned_maps_and_gradients_are_the_plain_ones(backbone):
    assert python(ON_A_GPU.format(backbone=backbone), **with_gpus(1)).endswith('equal')
