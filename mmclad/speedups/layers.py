"""Quicker ``forward`` functions for a built detector's modules, which leave its weights and names as they are."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import torch
from mmcv.cnn import fuse_conv_bn
from mmcv.ops import RoIAlign
from mmdet.models import DetDataPreprocessor, ResNet
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck
from mmdet.models.layers import ResLayer
from torch import Tensor, nn
from torch.nn import functional

_FOLDABLE = {nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.AvgPool2d}
_CONTAINERS = {nn.Sequential, ResLayer, BasicBlock, Bottleneck}


def swap_forward(model: nn.Module, tuned: Any) -> None:
    """Mix ``tuned`` into each module that runs the ``forward`` of the class that ``tuned`` extends."""
    for module in model.modules():
        if isinstance(module, tuned.__bases__[0]) and type(module).forward is tuned.__bases__[0].forward:
            mix_in(module, tuned)


def mix_in(module: nn.Module, tuned: type) -> None:
    """Put the methods of ``tuned`` before those of the module's own class."""
    module.__class__ = _mixed(tuned, cast(type, type(module)))


class FlippingPreprocessor(DetDataPreprocessor):
    """MMEngine swaps channels with a list of indices, and the host waits while that is copied for each image."""

    _channel_conversion: bool

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        if not self._channel_conversion:
            return super().forward(data, training)
        images = self.cast_data(data['inputs'])
        flipped = [image.flip(0) for image in images] if isinstance(images, list | tuple) else images.flip(1)
        self._channel_conversion = False
        try:
            return super().forward({**data, 'inputs': flipped}, training)
        finally:
            self._channel_conversion = True


def send_images_ahead(model: nn.Module) -> None:
    """Make a model's preprocessor, if it has one, work without waiting for the device."""
    if preprocessor := getattr(model, 'data_preprocessor', None):
        preprocessor._non_blocking = True
        swap_forward(preprocessor, FlippingPreprocessor)


class SummedRoIAlign(RoIAlign):
    """RoIAlign that works out the weight of each pixel once. The stock CPU kernel does so for each channel."""

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        if self.pool_mode != 'avg' or not self.aligned or not len(rois) or not rois.isfinite().all():
            return super().forward(input, rois)
        _, channels, height, width = input.shape
        left, top, right, bottom = (rois[:, 1:].detach() * self.spatial_scale - 0.5).unbind(1)
        rows, row_weights = _taps(top, bottom, height, self.output_size[0], self.sampling_ratio)
        columns, column_weights = _taps(left, right, width, self.output_size[1], self.sampling_ratio)
        rows = rows + height * rois[:, 0, None, None].long()

        # By RoI, bin row, bin column, pixel row and pixel column.
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
        pixels = width * rows[:, :, None, :, None] + columns[:, None, :, None, :]
        used = weights.flatten().nonzero()[:, 0]
        starts = torch.searchsorted(used, torch.arange(0, weights.numel(), weights.shape[3:].numel()))
        table = input.permute(0, 2, 3, 1).reshape(-1, channels).contiguous()
        bins = functional.embedding_bag(
            pixels.take(used), table, starts, mode='sum', per_sample_weights=weights.take(used).to(table)
        )
        return bins.view(len(rois), *self.output_size, channels).permute(0, 3, 1, 2).contiguous()


class FoldingResNet(ResNet):
    """A ResNet that runs a folded copy of each stage that is not learning."""

    _folded: dict[int, tuple[list[int], nn.Module]] | None = None  # by stage, with the versions that it was made of
    _kept: list[Tensor] | None = None
    _given: Sequence[Tensor] = ()

    def train(self, mode: bool = True) -> 'FoldingResNet':
        self._folded = None  # not every change of a weight shows in its version
        super().train(mode)
        return self

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        stem = [self.stem] if self.deep_stem else [self.conv1, self.norm1, self.relu]
        stages = [nn.Sequential(*stem, self.maxpool), *map(self.get_submodule, self.res_layers)]
        maps = []
        for index, stage in enumerate(stages):
            if index < len(self._given):
                x = self._given[index]
            elif folded := self._folded_stage(index, stage, x):
                x = folded(x.contiguous(memory_format=torch.channels_last))
                if self._kept is not None and len(self._kept) == index and not _has_trainable(stage):
                    self._kept.append(x)
            else:  # on a CPU, learning is slower with channels last
                x = stage(x.contiguous() if x.is_cpu else x)
            maps.append(x)
        wanted = (maps[index + 1] for index in sorted(self.out_indices))
        return tuple(level.contiguous() if level.is_cpu else level for level in wanted)

    def _folded_stage(self, index: int, stage: nn.Module, x: Tensor) -> nn.Module | None:
        self._folded = self._folded or {}
        learns = torch.is_grad_enabled() and (x.requires_grad or _has_trainable(stage))
        if learns:
            self._folded.pop(index, None)
        if learns or not all(map(_is_plain, stage.modules())):
            return None
        versions = _versions(stage)
        if index not in self._folded or self._folded[index][0] != versions:
            self._folded[index] = versions, folded_copy(stage)
        return self._folded[index][1]


class FoldingDetrBackbone(nn.Module):
    """The backbone of ``transformers``' DETR, which runs a folded copy of its ResNet while that is not learning."""

    model: Any
    _folded: tuple[list[int], nn.Module] | None = None

    def train(self, mode: bool = True) -> 'FoldingDetrBackbone':
        if mode or self.training:  # a fused optimizer's step does not show in a weight's version
            self._folded = None
        super().train(mode)
        return self

    def forward(self, pixel_values: Tensor, pixel_mask: Tensor) -> Any:
        is_watched = any(part._forward_hooks or part._forward_pre_hooks for part in self.model.modules())
        learns = torch.is_grad_enabled() and _has_trainable(self.model)
        if is_watched or learns or torch.is_autocast_enabled('cpu'):
            return super().forward(pixel_values, pixel_mask)
        if not self._folded or self._folded[0] != _versions(self.model):
            self._folded = _versions(self.model), folded_copy(self.model, torch.contiguous_format)
        # In oneDNN's own layout, the maps are not rearranged for each convolution.
        maps = [level.to_dense() for level in self._folded[1](pixel_values.to_mkldnn())]
        return [(level, shrunk_mask(pixel_mask, level)) for level in maps]


def shrunk_mask(mask: Tensor, maps: Tensor) -> Tensor:
    """The masks of a batch's images, at the size of these maps."""
    return functional.interpolate(mask[None].float(), size=maps.shape[-2:])[0].bool()


@torch.no_grad()
def folded_copy(module: nn.Module, layout: torch.memory_format = torch.channels_last) -> nn.Module:
    """A frozen copy in which each BatchNorm is folded into the convolution before it."""
    module = copy.deepcopy(module)
    for name, norm in list(module.named_modules()):
        # DETR has frozen norms of a type of its own, which folding would pass over.
        if hasattr(norm, 'running_var') and not isinstance(norm, nn.BatchNorm2d):
            state = norm.state_dict()
            plain = nn.BatchNorm2d(len(state['weight']), device=state['weight'].device)
            plain.load_state_dict(state, strict=False)  # they count no batches
            module.set_submodule(name, plain)
    return fuse_conv_bn(module).eval().requires_grad_(False).to(memory_format=layout)


@contextmanager
def keeping_frozen_maps(backbone: nn.Module) -> Iterator[list[Tensor]]:
    """Fills a list with the outputs of the leading stages that never learn, if the backbone can tell them."""
    maps: list[Tensor] = []
    vars(backbone)['_kept'] = maps
    try:
        yield maps
    finally:
        del vars(backbone)['_kept']


@contextmanager
def given_frozen_maps(backbone: nn.Module, maps: Sequence[Tensor]) -> Iterator[None]:
    """Make a copy of the backbone skip its frozen stages, and use the maps that ``keeping_frozen_maps`` collected."""
    vars(backbone)['_given'] = maps
    try:
        yield
    finally:
        del vars(backbone)['_given']


@cache
def _mixed(tuned: type, plain: type) -> type[nn.Module]:
    return tuned if issubclass(tuned, plain) else type(plain.__name__, (tuned, plain), {})


def _taps(start: Tensor, end: Tensor, size: int, bins: int, sampling_ratio: int) -> tuple[Tensor, Tensor]:
    """Along one axis, a run of pixels for each RoI and bin, and their weights in the mean of the bin's samples."""
    start, step = start[:, None, None], ((end - start) / bins)[:, None, None]
    samples = torch.full_like(step, sampling_ratio) if sampling_ratio else step.ceil()
    sample = torch.arange(max(int(samples.max()), 1))
    places = start + torch.arange(bins)[:, None] * step + (sample + 0.5) * step / samples.clamp(min=1)
    shares = ((sample < samples) & (places >= -1) & (places <= size)) / samples.clamp(min=1)

    places = places.clamp(0, size - 1)
    before = places.long()
    first = places.amin(2, keepdim=True).long()
    offsets = (before - first) * (shares > 0)
    past = places - before
    weights = places.new_zeros(len(start), bins, int(offsets.max()) + 2)
    weights.scatter_add_(2, offsets, shares * (1 - past)).scatter_add_(2, offsets + 1, shares * past)
    return first + torch.arange(weights.shape[2]), weights


def _versions(module: nn.Module) -> list[int]:
    tensors = module.state_dict(keep_vars=True).values()
    return [mark for tensor in tensors for mark in (tensor._version, tensor.data_ptr())]


def _has_trainable(stage: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in stage.parameters())


def _is_plain(module: nn.Module) -> bool:
    is_measuring = isinstance(module, nn.BatchNorm2d) and (module.training or not module.track_running_stats)
    is_watched = module._forward_hooks or module._forward_pre_hooks
    return type(module) in _FOLDABLE | _CONTAINERS and not is_measuring and not is_watched
