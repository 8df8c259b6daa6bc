"""Applies the fast paths that a config's ``tuning`` turns on for a device."""

import ctypes
import platform
from typing import Any

import torch
from mmdet.models import RPNHead

from mmclad.config.schema import TuningSpec
from mmclad.speedups.layers import (
    FoldingDetrBackbone,
    FoldingResNet,
    SummedRoIAlign,
    mix_in,
    send_images_ahead,
    swap_forward,
)
from mmclad.speedups.rcnn.detector import batch_training_step

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_FUSABLE = ('Adam', 'AdamW')


def tune_process(spec: TuningSpec) -> None:
    """Make the process's memory allocator keep the blocks that it frees."""
    # glibc hands large blocks back to the system, so each step would fault its images and activations in again.
    if spec.cpu and platform.libc_ver()[0] == 'glibc':
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def tune_model(model: Any, spec: TuningSpec, device: torch.device) -> Any:
    """Switch a built model's modules to the device's fast paths, in place."""
    is_tuned_gpu = device.type == 'cuda' and spec.gpu
    if is_tuned_gpu if spec.batched is None else spec.batched:
        batch_training_step(model)
        send_images_ahead(model)
    if device.type == 'cpu' and spec.cpu:
        for tuned in (FoldingResNet, SummedRoIAlign):
            swap_forward(model, tuned)
        if (backbone := getattr(model, 'timm_resnet', None)) and torch.backends.mkldnn.is_available():
            mix_in(backbone, FoldingDetrBackbone)
        if isinstance(rpn := getattr(model, 'rpn_head', None), RPNHead):
            _suppress_by_level(rpn.test_cfg, (model.train_cfg or {}).get('rpn_proposal'))
    return model


def tune_optimizer(optim_wrapper: dict[str, Any], spec: TuningSpec, device: torch.device) -> None:
    """On a CPU, ask for the fused optimizer, unless the config chooses an implementation itself."""
    optimizer = optim_wrapper['optimizer']
    if optimizer.get('type') == 'SGD':
        # Fused, it fails if a weight's first gradient comes late, and after an overflow its momentum is stray memory.
        optimizer.pop('fused', None)
    elif device.type == 'cpu' and spec.cpu and optimizer.get('type') in _FUSABLE and 'foreach' not in optimizer:
        optimizer.setdefault('fused', True)


def cpu_has_bfloat16() -> bool:
    """Whether the processor has instructions for bfloat16. Without them torch emulates it, which is slow."""
    if platform.machine() in ('aarch64', 'arm64'):
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.cpu._is_avx512_bf16_supported()  # which all with AMX have too


def has_bfloat16(device: torch.device) -> bool:
    """Whether a device has instructions for bfloat16."""
    if device.type == 'cuda':
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bfloat16()


def gains_from_amp(device: torch.device) -> bool:
    """Whether mixed precision is quicker on this device."""
    return device.type != 'cpu' or cpu_has_bfloat16()


def _suppress_by_level(*proposal_configs: Any) -> None:
    """In one call, NMS would also compare boxes of different levels, which never suppress each other."""
    for config in filter(None, proposal_configs):
        config.get('nms', {}).setdefault('split_thr', 0)
