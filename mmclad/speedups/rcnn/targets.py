"""Assigns, samples and suppresses the boxes of all images at once, without waiting for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmdet.models.task_modules import MaxIoUAssigner, RandomSampler
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# In place of an object's index, for a candidate that has none.
BACKGROUND = -1
NEITHER = -2

_TINY_AREA = 1e-6
_MOST_GROWTH = math.log(1000 / 16)  # of a side, in one regression
# An image's objects are taken so many at a time, so that a crowded one does not raise the peak memory.
_AT_ONCE = 16
_POSITIVE, _NEGATIVE, _PADDING = range(3)
_FIRST_ROUNDS = 32
_GROUPS_AT_ONCE = 8  # bounds the memory that working out the IoUs takes


@dataclass(frozen=True)
class PaddedBoxes:
    """As many boxes for each image, of which some only fill the row."""

    corners: Tensor  # by image and box: x1, y1, x2, y2
    is_real: Tensor


def send(values: Any, device: torch.device) -> Tensor:
    """Numbers as floats on the device. The host goes on while they travel."""
    tensor = torch.as_tensor(values, dtype=torch.float32)
    return (tensor.pin_memory() if device.type == 'cuda' else tensor).to(device, non_blocking=True)


def pick(rows: Tensor, indices: Tensor) -> Tensor:
    """For each image, the vectors at its indices."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))


def sides(boxes: Tensor) -> Tensor:
    """Widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def intersections(first: Tensor, second: Tensor) -> Tensor:
    """The area that each of an image's first boxes shares with each of its second."""
    ours = first[:, :, None]
    theirs = second[:, None]
    width, height = (
        ours[..., axis + 2].minimum(theirs[..., axis + 2]).sub_(ours[..., axis].maximum(theirs[..., axis])).relu_()
        for axis in (0, 1)
    )
    return width.mul_(height)


def ious(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of each of an image's first boxes with each of its second."""
    shared = intersections(first, second)
    unions = (_areas(first)[:, :, None] + _areas(second)[:, None]).sub_(shared)
    return shared.div_(unions.clamp_(min=_TINY_AREA))


def covered_share(boxes: Tensor, regions: Tensor) -> Tensor:
    """For each box, the most of its area that lies in one region."""
    return intersections(regions, boxes).amax(1) / _areas(boxes).clamp(min=_TINY_AREA)


def deltas_between(starts: Tensor, goals: Tensor, coder: Any) -> Tensor:
    """What a head must give to move boxes onto their goals."""
    means, deviations = send([coder.means, coder.stds], starts.device)
    size = sides(starts)
    deltas = torch.cat([(_centres(goals) - _centres(starts)) / size, (sides(goals) / size).log()], -1)
    return (deltas - means) / deviations


def moved(starts: Tensor, deltas: Tensor, coder: Any, image_sizes: Tensor) -> Tensor:
    """Boxes after a head's deltas, cut to each image's width and height."""
    means, deviations = send([coder.means, coder.stds], starts.device)
    shift, growth = (deltas * deviations + means).chunk(2, -1)
    size = sides(starts)
    centres = _centres(starts) + size * shift
    reach = size * growth.clamp(-_MOST_GROWTH, _MOST_GROWTH).exp() / 2
    return torch.cat([centres - reach, centres + reach], -1).relu_().minimum(image_sizes.repeat(1, 2)[:, None])


def _centres(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _areas(boxes: Tensor) -> Tensor:
    width, height = sides(boxes).unbind(-1)
    return width * height


@dataclass(frozen=True)
class BatchLabels:
    """Padding is an empty box, which overlaps nothing, and comes after an image's real boxes."""

    objects: PaddedBoxes
    classes: Tensor
    ignored: Tensor | None  # the corners of crowds and other regions that teach nothing, if the batch has any
    image_sizes: Tensor  # width and height
    padded_sizes: Tensor

    @classmethod
    def of(cls, samples: Sequence[DetDataSample], device: torch.device) -> 'BatchLabels':
        """Gather the labels of preprocessed samples."""
        objects = [sample.gt_instances for sample in samples]
        no_box = torch.zeros(0, 4, device=device)
        ignored = [get_box_tensor(sample.get('ignored_instances', {}).get('bboxes', no_box)) for sample in samples]
        corners = _rows([get_box_tensor(found.bboxes).float() for found in objects])
        counts = send([[len(found)] for found in objects], device)
        sizes = send([[sample.get(key)[1::-1] for sample in samples] for key in ('img_shape', 'pad_shape')], device)
        return cls(
            PaddedBoxes(corners, torch.arange(corners.shape[1], device=device) < counts),
            _rows([found.labels for found in objects]),
            _rows(ignored) if any(map(len, ignored)) else None,
            *sizes,
        )


def _rows(of_images: list[Tensor]) -> Tensor:
    """At least one long, so that a batch without boxes is no special case."""
    filler = of_images[0].new_zeros(1, *of_images[0].shape[1:])
    return pad_sequence([*of_images, filler], batch_first=True)[:-1]


@torch.no_grad()
def assign(assigner: MaxIoUAssigner, candidates: PaddedBoxes, labels: BatchLabels) -> Tensor:
    """For each candidate, the index of its object in its image, or ``BACKGROUND`` or ``NEITHER``."""
    objects = labels.objects
    is_out = ~candidates.is_real
    if assigner.ignore_iof_thr > 0 and labels.ignored is not None:
        for regions in labels.ignored.split(_AT_ONCE, 1):
            is_out |= covered_share(candidates.corners, regions) > assigner.ignore_iof_thr

    best_iou = torch.full_like(is_out, -1, dtype=torch.float32)
    nearest = torch.zeros_like(is_out, dtype=torch.long)
    claimed = torch.full_like(is_out, NEITHER, dtype=torch.long)
    for first in range(0, objects.corners.shape[1], _AT_ONCE):
        group = slice(first, first + _AT_ONCE)
        overlaps = ious(objects.corners[:, group], candidates.corners).masked_fill_(is_out[:, None], -1)
        iou, index = overlaps.max(1)
        nearest = (first + index).where(iou > best_iou, nearest)
        best_iou = best_iou.maximum(iou)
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


@dataclass(frozen=True)
class Drawn:
    """Each image's drawn candidates in MMDetection's order: the positive ones, the negative ones, then padding."""

    indices: Tensor
    objects: Tensor  # the index of a positive one's object, and otherwise 0
    is_positive: Tensor
    is_real: Tensor


def draw(sampler: RandomSampler, owners: Tensor) -> Drawn:
    """Draw from candidates that ``assign`` gave these owners."""
    candidates = owners.shape[1]
    positives, is_positive = _choose(owners >= 0, int(sampler.num * sampler.pos_fraction))
    negatives, is_negative = _choose(owners == BACKGROUND, sampler.num)
    is_negative &= is_negative.cumsum(1) + is_positive.sum(1, keepdim=True) <= sampler.num

    kinds = torch.cat([torch.where(is_positive, _POSITIVE, _PADDING), torch.where(is_negative, _NEGATIVE, _PADDING)], 1)
    ordered = (kinds * candidates + torch.cat([positives, negatives], 1)).sort(1).values[:, : negatives.shape[1]]
    kinds = ordered // candidates
    indices = ordered % candidates
    return Drawn(indices, owners.gather(1, indices).clamp(min=0), kinds == _POSITIVE, kinds != _PADDING)


def priorities(is_eligible: Tensor) -> Tensor:
    """A random number from 0 up for each candidate. The highest are drawn."""
    return torch.rand(is_eligible.shape, device=is_eligible.device)


def _choose(is_eligible: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The indices of so many candidates in random order, and which of them are eligible. Those come first."""
    highest = priorities(is_eligible).where(is_eligible, -1).topk(min(count, is_eligible.shape[1]))
    return highest.indices, highest.values >= 0


@torch.no_grad()
def survivors(boxes: Tensor, is_real: Tensor, iou_threshold: float) -> Tensor:
    """Which boxes greedy suppression keeps, given a row for each group with the best score first.

    A box is kept if no kept box before it overlaps it. As in Cluster-NMS (Zheng et al., 2020), each round applies that
    rule to the last round's answer, and settles one more link of every chain of overlapping boxes. So the first answer
    that repeats is the exact one.

    torchvision's kernel goes through its boxes one by one, and the host waits for each call. Given all images in one
    call, it would also compare every box with those of the other images.
    """
    dtype = torch.float16 if boxes.is_cuda else torch.float32  # only whether a count is zero matters
    suppresses = boxes.new_empty(*is_real.shape, is_real.shape[1], dtype=dtype)
    for group, rows in zip(boxes.split(_GROUPS_AT_ONCE), suppresses.split(_GROUPS_AT_ONCE), strict=True):
        rows.copy_((ious(group, group) > iou_threshold).triu_(1))

    candidates = is_real[:, None].to(dtype)
    kept = candidates
    rounds = _FIRST_ROUNDS
    with torch.autocast(boxes.device.type, enabled=False):
        while True:
            for _ in range(rounds):
                before = kept
                kept = torch.baddbmm(candidates, kept, suppresses, alpha=-1).relu_()
            if torch.equal(before, kept):  # the host waits here
                return kept[:, 0] > 0
            rounds *= 2  # so that even one chain through 2,000 boxes costs only six waits
