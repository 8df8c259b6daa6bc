"""Gives anchors and proposals to objects, by the rules of a ``MaxIoUAssigner``."""

import torch
from mmdet.models.task_modules import MaxIoUAssigner
from torch import Tensor

from mmclad.speedups.rcnn.boxes import PaddedBoxes, covered_share, ious
from mmclad.speedups.rcnn.labels import BatchLabels

BACKGROUND, NEITHER = -1, -2
# An image's objects are taken so many at a time, so that a crowded one does not raise the peak memory.
_AT_ONCE = 16


@torch.no_grad()
def assign(assigner: MaxIoUAssigner, candidates: PaddedBoxes, labels: BatchLabels) -> Tensor:
    """For each candidate, the index of its object in its image, or ``BACKGROUND`` or ``NEITHER``."""
    objects, is_out = labels.objects, ~candidates.is_real
    if assigner.ignore_iof_thr > 0 and labels.ignored is not None:
        for regions in labels.ignored.split(_AT_ONCE, 1):
            is_out |= covered_share(candidates.corners, regions) > assigner.ignore_iof_thr

    best_iou = torch.full_like(is_out, -1, dtype=torch.float32)
    nearest, claimed = torch.zeros_like(is_out, dtype=torch.long), torch.full_like(is_out, NEITHER, dtype=torch.long)
    for first in range(0, objects.corners.shape[1], _AT_ONCE):
        group = slice(first, first + _AT_ONCE)
        overlaps = ious(objects.corners[:, group], candidates.corners).masked_fill_(is_out[:, None], -1)
        iou, index = overlaps.max(1)
        nearest, best_iou = (first + index).where(iou > best_iou, nearest), best_iou.maximum(iou)
        if assigner.match_low_quality:
            number = _last_claim(overlaps, objects.is_real[:, group], assigner.min_pos_iou)
            claimed = (first + number - 1).where(number > 0, claimed)

    # As in MMDetection, an image without objects is all background. Its ignored regions have been painted over.
    is_empty = ~objects.is_real[:, :1]
    is_background = candidates.is_real.where(is_empty, ~is_out & (best_iou < assigner.neg_iou_thr))
    owners = torch.where(is_background, BACKGROUND, NEITHER)
    owners = nearest.where(~is_empty & (best_iou >= assigner.pos_iou_thr), owners)
    return claimed.where(claimed >= 0, owners)


def _last_claim(overlaps: Tensor, is_object: Tensor, least_iou: float) -> Tensor:
    """Each object claims the candidates that fit it best. This numbers each candidate's last claimant from 1."""
    best = overlaps.amax(2, keepdim=True)
    numbers = torch.arange(1, overlaps.shape[1] + 1, dtype=torch.uint8, device=overlaps.device)[:, None]
    may_claim = is_object[..., None] & (best >= max(least_iou, 0))
    return ((overlaps == best) * (numbers * may_claim)).amax(1).long()
