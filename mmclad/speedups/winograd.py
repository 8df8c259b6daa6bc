"""Winograd's 3x3 convolution (Lavin and Gray, 2016): 36 products for each 4x4 tile of outputs, in place of 144."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Along one axis, these transform a 6x6 patch and a 3x3 kernel, and turn their elementwise product into 4x4 outputs.
_PATCH = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_PRODUCT = torch.tensor([[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
# With fewer, the transforms cost more than the products save.
_FEWEST_CHANNELS = 128


def suits(conv: nn.Conv2d, maps: Tensor, fewest_tiles: int) -> bool:
    """Whether Winograd's algorithm applies to this convolution and input, and is quicker."""
    is_plain = (conv.kernel_size, conv.stride, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
    is_wide = conv.groups == 1 and min(conv.in_channels, conv.out_channels) >= _FEWEST_CHANNELS
    is_exact = maps.dtype == torch.float32 and not torch.is_autocast_enabled('cpu')  # bfloat16 has too few digits
    is_large = maps.ndim == 4 and maps.shape[2:].numel() >= 16 * fewest_tiles
    return is_plain and conv.padding_mode == 'zeros' and is_wide and is_exact and is_large and maps.is_cpu


def transformed(weight: Tensor) -> Tensor:
    """Transform 3x3 kernels. The result is indexed by place in a tile, input channel and output channel."""
    return (torch.kron(_KERNEL, _KERNEL) @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, weight.shape[1], -1)


def convolve(maps: Tensor, kernels: Tensor) -> Tensor:
    """Convolve maps with transformed kernels. The result has its channels last."""
    images, _, height, width = maps.shape
    products = _tiles(maps, _PATCH, margin=1) @ kernels
    tiles = _both_axes(_PRODUCT, products).view(4, 4, images, math.ceil(height / 4), -1, kernels.shape[2])
    whole = tiles.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2)
    return whole[:, :height, :width].permute(0, 3, 1, 2)


def _tiles(maps: Tensor, matrix: Tensor, margin: int) -> Tensor:
    """The 4x4 tiles with their margins, transformed: by place in a tile, tile and channel."""
    _, channels, height, width = maps.shape
    padding = 0, 0, margin, margin + -width % 4, margin, margin + -height % 4
    padded = functional.pad(maps.permute(0, 2, 3, 1), padding).contiguous()
    side = 4 + 2 * margin
    tiles = padded.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    return _both_axes(matrix, tiles).view(36, -1, channels)


def _both_axes(matrix: Tensor, tiles: Tensor) -> Tensor:
    after, before = matrix.shape
    return matrix @ (matrix @ tiles.reshape(before, -1)).view(after, before, -1)


class Convolution(torch.autograd.Function):
    """Winograd's convolution with gradients. To save memory, the backward pass transforms the input again."""

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(maps, weight)
        return _image_by_image(maps, transformed(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        maps, weight = context.saved_tensors
        of_maps = of_weight = None
        if context.needs_input_grad[0]:
            of_maps = _image_by_image(gradient, transformed(weight.transpose(0, 1).flip(2, 3)))
        if context.needs_input_grad[1]:
            of_kernels = weight.new_zeros(36, *weight.shape[:2])
            for image, of_image in zip(maps.split(1), gradient.split(1), strict=True):
                of_kernels.baddbmm_(_tiles(of_image, _PRODUCT.T, margin=0).mT, _tiles(image, _PATCH, margin=1))
            of_weight = (torch.kron(_KERNEL, _KERNEL).T @ of_kernels.view(36, -1)).T.reshape(weight.shape)
        return of_maps, of_weight


def _image_by_image(maps: Tensor, kernels: Tensor) -> Tensor:
    results = maps.new_empty(len(maps), kernels.shape[2], *maps.shape[2:])
    for index, image in enumerate(maps.split(1)):
        results[index] = convolve(image, kernels)[0]
    return results


class FixedConv2d(nn.Conv2d):
    """Winograd's convolution for weights that never change, which are transformed only once."""

    _kernels: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if not suits(self, input, fewest_tiles=12):
            return super().forward(input)
        if self._kernels is None:
            self._kernels = transformed(self.weight)
        maps = convolve(input, self._kernels)
        return maps if self.bias is None else maps + self.bias[:, None, None]
