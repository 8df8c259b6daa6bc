"""Makes a neck follow its backbone, so that changing the backbone is one line."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS as MMDET_MODELS
from mmengine.model import BaseModule
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from mmclad.config.schema import as_list
from mmclad.errors import InputError
from mmclad.models.backbones import full_architecture
from mmclad.models.pretrained import without_pretrained
from mmclad.registry import MODELS

_PROBE_SIDE = 128


@MODELS.register_module()
class SimplePyramid(BaseModule):
    """ViTDet's simple feature pyramid (Li et al., 2022): each level is the last map, scaled up or down.

    Args:
        in_channels: The width of the backbone's last map.
        out_channels: The width of every level.
        in_stride: The stride of that map.
        strides: The stride of each level. All are ``in_stride`` times a power of two.
    """

    def __init__(
        self, in_channels: int, out_channels: int, in_stride: int = 16, strides: Sequence[int] = (4, 8, 16, 32, 64)
    ) -> None:
        super().__init__()
        self.levels = nn.ModuleList(_level(in_channels, out_channels, in_stride, stride) for stride in strides)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(level(maps[-1]).contiguous() for level in self.levels)


def fit_neck(model: dict[str, Any]) -> None:
    """Set the neck's ``in_channels`` from the backbone, and drop the first maps if the neck takes fewer.

    Where the backbone gives one map, a simple pyramid takes the place of an FPN.
    """
    if (config := model.get('backbone') or {}).get('type') == 'HubBackbone':
        # The config that a run saves must build its model without the backbone's files.
        config['architecture'] = full_architecture(config['model_name'], config.get('architecture'))
    neck = as_list(model.get('neck') or {})[0]
    if not isinstance(neck.get('in_channels'), list | tuple):
        return
    backbone = MMDET_MODELS.build(without_pretrained(model['backbone']))
    backbone.eval()
    with torch.no_grad():
        maps = backbone(torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE))
    levels = len(neck['in_channels'])
    anchors = (model.get('rpn_head') or model.get('bbox_head') or {}).get('anchor_generator')
    if neck['type'] == 'FPN' and len(maps) == 1 < levels and anchors:
        shape = dict(in_channels=maps[0].shape[1], in_stride=round(_PROBE_SIDE / maps[0].shape[-1]))
        pyramid = dict(type='SimplePyramid', **shape, out_channels=neck['out_channels'], strides=anchors['strides'])
        neck.clear()
        neck.update(pyramid)
        return
    if len(maps) > levels:
        maps = maps[-levels:]
        model['backbone']['out_indices'] = tuple(backbone.out_indices[-levels:])
    neck['in_channels'] = [level.shape[1] for level in maps]

    # A detector whose strides differ from its anchors' raises no error, but puts every box in the wrong place.
    strides = [round(_PROBE_SIDE / level.shape[-1]) for level in maps[neck.get('start_level', 0) :]]
    anchored = (model.get('rpn_head') or {}).get('anchor_generator', {}).get('strides', strides)
    if neck['type'] == 'FPN' and any(ours != theirs for ours, theirs in zip(strides, anchored, strict=False)):
        raise InputError(
            f'The backbone gives maps at strides {strides}, but the RPN expects {anchored}. Set its out_indices.'
        )


def _level(channels: int, out_channels: int, in_stride: int, stride: int) -> nn.Sequential:
    factor, remainder = divmod(max(in_stride, stride), min(in_stride, stride))
    if remainder or factor.bit_count() != 1:
        raise ValueError(f'a map of stride {in_stride} cannot be halved or doubled to stride {stride}')
    layers: list[nn.Module] = [nn.MaxPool2d(factor, ceil_mode=True)] if stride > in_stride else []
    while in_stride > stride:
        layers += [LayerNorm2d(channels), nn.GELU()] if layers else []
        layers.append(nn.ConvTranspose2d(channels, channels // 2, 2, stride=2))
        channels = channels // 2
        in_stride = in_stride // 2
    return nn.Sequential(
        *layers,
        nn.Conv2d(channels, out_channels, 1, bias=False),
        LayerNorm2d(out_channels),
        nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
        LayerNorm2d(out_channels),
    )
