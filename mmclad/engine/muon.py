"""The Muon optimizer (Jordan et al., 2024), with steps of AdamW's size (Liu et al., 2025).

torch's takes no convolutions, and timm's always works in bfloat16, which many CPUs only emulate.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from mmclad.registry import OPTIMIZERS
from mmclad.speedups.switches import has_bfloat16

_LEAST_SIDE = 64  # narrower weights are mostly output layers, whose rows should learn each at its own pace
_ADAMW_RMS = 0.2  # of a usual step of AdamW, before the learning rate
_QUINTIC = (3.4445, -4.775, 2.0315)
# Five Newton-Schulz iterations, in rounds. A long round saves work, but bfloat16's errors would grow in it.
_ROUNDS = {torch.bfloat16: (1, 2, 2), torch.float32: (5,)}
_EPSILON = 1e-8


@OPTIMIZERS.register_module()
class MuonAdamW(Optimizer):
    """Moves each large matrix or convolution along its orthogonalized momentum, and all other weights by AdamW.

    Args:
        lr: The learning rate. One that suits AdamW suits both parts, as does its ``weight_decay``.
        momentum: That of the large weights, which is Nesterov's.
        betas: AdamW's, for the others.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        if lr < 0 or weight_decay < 0 or not all(0 <= decay < 1 for decay in (momentum, *betas)):
            raise ValueError('lr and weight_decay cannot be negative, and momentum and betas lie from 0 to below 1')
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=momentum, betas=betas))

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Move every weight that has a gradient."""
        loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group['params']:
                if weight.grad is not None:
                    self._move(weight.detach(), weight.grad, self.state[weight], group)
        return loss

    @staticmethod
    def _move(weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        is_large = weight.ndim > 1 and min(weight.flatten(1).shape) >= _LEAST_SIDE
        if is_large:
            direction = _muon_direction(gradient, state, group['momentum'])
        else:
            direction = _adam_direction(gradient, state, *group['betas'])
        weight.mul_(1 - group['lr'] * group['weight_decay'])
        weight.add_(direction, alpha=-group['lr'])


def orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with the same singular vectors, and singular values near 1. The smallest values stay small.

    Within a round it iterates on the Gram matrix, which for a convolution is about a ninth of the size.
    """
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    matrix = matrix / (matrix.norm() + _EPSILON)
    for iterations in _ROUNDS[matrix.dtype]:
        gram = matrix @ matrix.T
        factor = product = _factor(gram)
        for _ in range(iterations - 1):
            gram = factor @ gram @ factor
            factor = _factor(gram)
            product = factor @ product
        matrix = product @ matrix
    return matrix


def _factor(gram: Tensor) -> Tensor:
    """What one iteration multiplies the matrix by."""
    linear, cubic, quintic = _QUINTIC
    factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
    factor.diagonal().add_(linear)
    return factor


def _muon_direction(gradient: Tensor, state: dict[str, Any], momentum: float) -> Tensor:
    if not state:
        state.update(mean=torch.zeros_like(gradient))
    state['mean'].lerp_(gradient, 1 - momentum)
    ahead = gradient.lerp(state['mean'], momentum).flatten(1)
    direction = orthogonalized(ahead.to(torch.bfloat16 if has_bfloat16(ahead.device) else torch.float32))
    return direction.mul_(_ADAMW_RMS * max(ahead.shape) ** 0.5).reshape(gradient.shape)


def _adam_direction(gradient: Tensor, state: dict[str, Any], first_decay: float, second_decay: float) -> Tensor:
    if not state:
        state.update(mean=torch.zeros_like(gradient), mean_square=torch.zeros_like(gradient), step=0)
    state['step'] += 1
    mean = state['mean'].lerp_(gradient, 1 - first_decay) / (1 - first_decay ** state['step'])
    mean_square = state['mean_square'].lerp_(gradient.square(), 1 - second_decay) / (1 - second_decay ** state['step'])
    return mean / (mean_square.sqrt() + _EPSILON)
