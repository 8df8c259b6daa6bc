"""``--amp``: bfloat16 on a recent CPU or GPU, float16 with loss scaling on an older GPU, float32 on an older CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from mmdet.models import BaseRoIExtractor, BBoxHead, TOODHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from mmclad.compat.ops import is_compiled_op
from mmclad.speedups.bfloat16 import gains_from_amp


class Bfloat16OptimWrapper(OptimWrapper):
    """Trains in bfloat16, which needs no loss scaling. Unlike MMEngine's AmpOptimWrapper, it works on a CPU."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast(next(model.parameters()).device.type, torch.bfloat16):
            yield


def with_amp(optim_wrapper: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The config of an optimizer wrapper that trains in mixed precision on this device, if that is quicker."""
    if device.type == 'cuda' and (
        optim_wrapper['type'] == 'AmpOptimWrapper' or not torch.cuda.is_bf16_supported(including_emulation=False)
    ):
        return {**optim_wrapper, 'type': 'AmpOptimWrapper'}
    plain = {key: value for key, value in optim_wrapper.items() if key not in ('loss_scale', 'dtype')}
    return {**plain, 'type': Bfloat16OptimWrapper if gains_from_amp(device) else OptimWrapper}


def keep_boxes_in_float32(detector: nn.Module) -> None:
    """Keep anchors and RoIs out of the features' type, since in bfloat16 1101 to 1107 are all 1104.

    mmcv's ops run in float32 too: their kernels have no bfloat16, and most of them take positions.
    """
    for name, module in detector.named_modules():
        is_hub_box_layer = isinstance(module, nn.Linear) and name.startswith('network.') and 'bbox' in name
        if isinstance(module, TOODHead):  # it calls an op as a function
            module.deform_sampling = partial(_in_float32, module, 'deform_sampling')
        if is_hub_box_layer or is_compiled_op(module):
            module.forward = partial(_in_float32, module, 'forward')
        elif isinstance(module, BaseRoIExtractor):
            module.register_forward_pre_hook(lambda module, inputs: _to_float32(inputs))
        elif isinstance(module, BaseDenseHead | BBoxHead):
            module.register_forward_hook(lambda module, inputs, outputs: _to_float32(outputs))


def _in_float32(module: nn.Module, method: str, *args: Any, **kwargs: Any) -> Any:
    device = next(leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
    with torch.autocast(device.type, enabled=False):
        return getattr(type(module), method)(module, *_to_float32(args), **_to_float32(kwargs))


def _to_float32(nested: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, nested)
