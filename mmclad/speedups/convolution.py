"""Convolutions that are quicker on a CPU as matrix products."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmclad.speedups import winograd

# On larger maps, copying the patches costs more than the product saves.
_MOST_POSITIONS = 16


class MatrixConv2d(nn.Conv2d):
    """A convolution that uses Winograd's algorithm on large maps, and a matrix product on the tiny ones of a crop."""

    def forward(self, input: Tensor) -> Tensor:
        if winograd.suits(self, input, fewest_tiles=100):  # with fewer, transforming the weights eats the gain
            maps = winograd.Convolution.apply(input, self.weight)
            return maps if self.bias is None else maps + self.bias[:, None, None]
        is_dense = self.groups == 1 and self.padding_mode == 'zeros' and self.dilation == (1, 1) and input.ndim == 4
        if not (is_dense and isinstance(self.padding, tuple) and torch.is_grad_enabled() and self.weight.requires_grad):
            return super().forward(input)
        height, width = (
            (side + 2 * padding - kernel) // stride + 1
            for side, padding, kernel, stride in zip(
                input.shape[2:], self.padding, self.kernel_size, self.stride, strict=True
            )
        )
        if height * width > _MOST_POSITIONS or not input.is_contiguous():  # channels last is quick as it is
            return super().forward(input)
        patches = functional.unfold(input, self.kernel_size, padding=self.padding, stride=self.stride)
        maps = functional.linear(patches.mT.contiguous(), self.weight.flatten(1), self.bias).mT.contiguous()
        return maps.unflatten(2, (height, width))
