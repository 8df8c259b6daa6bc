"""Applies the fast paths that a config's ``tuning`` turns on for a device."""

import ctypes
import platform
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from mmdet.models import BaseDetector, RPNHead
from torch import Tensor, nn

from mmclad.compat.ops import is_compiled_op
from mmclad.config.schema import TuningSpec
from mmclad.speedups.layers import (
    FoldingDetrBackbone,
    FoldingResNet,
    FusedWindowMSA,
    SummedRoIAlign,
    compile_training,
    mix_in,
    send_images_ahead,
    swap_forward,
)
from mmclad.speedups.rcnn.detector import batch_training_step

Label = TypeVar('Label')
_Reading = Callable[[], dict[str, float]]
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
    elif is_tuned_gpu:
        tune_features_for_gpu(model, 'inductor' if spec.compile else None)
    return model


def tune_features_for_gpu(model: nn.Module, compiler: str | None) -> None:
    """The GPU's fast paths for the backbone and neck. ``compiler`` is a back end of ``torch.compile``."""
    swap_forward(model, FusedWindowMSA)
    for part in filter(None, (getattr(model, name, None) for name in ('backbone', 'neck'))):
        if not any(map(is_compiled_op, part.modules())):  # such as DCN, whose kernel reads plain memory
            part.to(memory_format=torch.channels_last)
        if compiler:
            compile_training(part, compiler)
    if isinstance(model, BaseDetector):  # mmcv's RoIAlign reads plain memory too
        last = model.neck if model.with_neck else model.backbone
        last.register_forward_hook(lambda _, __, maps: tuple(level.contiguous() for level in maps))


def tune_optimizer(optim_wrapper: dict[str, Any], spec: TuningSpec, device: torch.device) -> None:
    """Ask for the fused optimizer, unless the config chooses an implementation itself."""
    optimizer = optim_wrapper['optimizer']
    if optimizer.get('type') == 'SGD':
        # Fused, it fails if a weight's first gradient comes late, and after an overflow its momentum is stray memory.
        optimizer.pop('fused', None)
    elif spec.is_on(device.type) and optimizer.get('type') in _FUSABLE and 'foreach' not in optimizer:
        optimizer.setdefault('fused', True)


def cpu_has_bfloat16() -> bool:
    """Whether the processor has instructions for bfloat16. Without them torch emulates it, which is slow."""
    if platform.machine() in ('aarch64', 'arm64'):
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.cpu._is_avx512_bf16_supported()  # which all with AMX have too


def gains_from_amp(device: torch.device) -> bool:
    """Whether mixed precision is quicker on this device."""
    return device.type != 'cpu' or cpu_has_bfloat16()


class LossReader(Generic[Label]):
    """Turns loss tensors into numbers, at once or one step late."""

    def __init__(self, is_late: bool) -> None:
        self._is_late = is_late
        self._waiting: tuple[Label, _Reading] | None = None

    def read(self, label: Label, losses: dict[str, Tensor]) -> tuple[Label, dict[str, float]]:
        """Hand in labelled losses, and get back those of this call or, if reading late, of the one before.

        The first call has none before it, so it gives back what it was handed.
        """
        current = label, _start_copying(losses)
        label, finish = self._waiting or current
        self._waiting = current if self._is_late else None
        return label, finish()


def _start_copying(losses: dict[str, Tensor]) -> _Reading:
    values = torch.stack([value.detach().float() for value in losses.values()])
    names = list(losses)
    copied = values.to('cpu', non_blocking=True)
    arrival = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def finish() -> dict[str, float]:
        if arrival:
            arrival.synchronize()
        return dict(zip(names, copied.tolist(), strict=True))

    return finish


def _suppress_by_level(*proposal_configs: Any) -> None:
    """In one call, NMS would also compare boxes of different levels, which never suppress each other."""
    for config in filter(None, proposal_configs):
        config.get('nms', {}).setdefault('split_thr', 0)
