"""The ops that common detectors need, with the signatures of ``mmcv._ext``, and ``with_cp`` under DDP."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.functional import one_hot
from torch.utils import checkpoint

from mmclad.compat.extension import MissingOpError

__all__ = [
    'ms_deform_attn_backward',
    'ms_deform_attn_forward',
    'nms',
    'roi_align_backward',
    'roi_align_forward',
    'sigmoid_focal_loss_backward',
    'sigmoid_focal_loss_forward',
    'softnms',
]
_AVERAGE_POOLING = 1
_LINEAR_DECAY = 1
_GAUSSIAN_DECAY = 2


def is_compiled_op(module: nn.Module) -> bool:
    """Whether a module is one of ``mmcv.ops``, whose kernels take no bfloat16."""
    return any(kind.__module__.startswith('mmcv.ops.') for kind in type(module).__mro__)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """The indices of the boxes that non-maximum suppression keeps, the best score first."""
    return torchvision.ops.nms(_widen(boxes, offset), scores.float(), iou_threshold)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Write the kept boxes and their decayed scores to the first rows of ``dets``, and return their indices."""
    widened = _widen(boxes, offset)
    remaining = torch.arange(len(boxes))
    scores = scores.float()
    kept: list[int] = []
    while len(remaining):
        top = int(scores.argmax())
        best = int(remaining[top])
        dets[len(kept), :4] = boxes[best]
        dets[len(kept), 4] = scores[top]
        kept.append(best)
        iou = torchvision.ops.box_iou(widened[best, None], widened[remaining])[0]
        if method == _GAUSSIAN_DECAY:
            scores = scores * torch.exp(-iou.square() / sigma)
        else:
            scores = scores * torch.where(iou >= iou_threshold, 1 - iou if method == _LINEAR_DECAY else 0, 1)
        alive = (scores >= min_score) & (remaining != best)
        remaining = remaining[alive]
        scores = scores[alive]
    return torch.tensor(kept, dtype=torch.long)


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """Write the average-pooled features of each RoI to ``output``."""
    if pool_mode != _AVERAGE_POOLING:
        raise MissingOpError("roi_align with pool_mode='max'")
    output.copy_(
        torch.ops.torchvision.roi_align(
            features, rois, spatial_scale, aligned_height, aligned_width, sampling_ratio, aligned
        )
    )


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    """Write the gradient of the feature maps to ``grad_input``."""
    grad_input.copy_(
        torch.ops.torchvision._roi_align_backward(
            grad_output, rois, spatial_scale, aligned_height, aligned_width, *grad_input.shape, sampling_ratio, aligned
        )
    )


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, class_weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """Write the focal loss of each logit to ``output``."""
    output.copy_(_focal_loss(logits, labels, class_weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, class_weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """Write the focal loss's gradient for each logit to ``grad_input``."""
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        loss = _focal_loss(logits, labels, class_weight, gamma, alpha)
        grad_input.copy_(torch.autograd.grad(loss.sum(), logits)[0])


def ms_deform_attn_forward(
    value: Tensor, shapes: Tensor, level_starts: Tensor, locations: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    """Deformable attention. mmcv has it in plain torch, and uses that only on a CPU."""
    from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch  # which imports this module

    return multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_locations: Tensor,
    grad_weights: Tensor,
    im2col_step: int,
) -> None:
    """Write the gradients of deformable attention's three inputs."""
    with torch.enable_grad():
        value, locations, weights = (tensor.detach().requires_grad_() for tensor in (value, locations, weights))
        output = ms_deform_attn_forward(value, shapes, level_starts, locations, weights, im2col_step)
        gradients = torch.autograd.grad(output, (value, locations, weights), grad_output)
    for target, gradient in zip((grad_value, grad_locations, grad_weights), gradients, strict=True):
        target.copy_(gradient)


@contextmanager
def non_reentrant_checkpoints() -> Iterator[None]:
    """MMDetection takes torch's old kind, which fails if DDP looks for unused parameters, and in ``autograd.grad``."""
    stock = checkpoint.checkpoint
    checkpoint.checkpoint = partial(stock, use_reentrant=False)
    try:
        yield
    finally:
        checkpoint.checkpoint = stock


def _widen(boxes: Tensor, offset: int) -> Tensor:
    return boxes.float() + boxes.new_tensor([0, 0, offset, offset], dtype=torch.float32)


def _focal_loss(logits: Tensor, labels: Tensor, class_weight: Tensor, gamma: float, alpha: float) -> Tensor:
    classes = logits.shape[1]
    targets = one_hot(labels, classes + 1)[:, :classes].to(logits)  # the label `classes` is background
    loss = torchvision.ops.sigmoid_focal_loss(logits, targets, alpha, gamma)
    return loss * class_weight[labels, None] if class_weight.numel() else loss
