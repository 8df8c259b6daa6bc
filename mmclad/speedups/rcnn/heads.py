"""The losses of the RPN and of the RoI head, for all images at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from mmdet.models import BaseRoIHead, CascadeRoIHead, RPNHead, SingleRoIExtractor
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mmclad.speedups.rcnn.targets import (
    NEITHER,
    BatchLabels,
    PaddedBoxes,
    assign,
    deltas_between,
    draw,
    moved,
    pick,
    send,
    sides,
    survivors,
)

NO_IMAGE = -1  # in place of the image's index, for a RoI that is padding
_FAR_OUTSIDE = -1e4


class MaskingRoIExtractor(SingleRoIExtractor):
    """Gives every level all the RoIs. Those of other levels become a point outside the image, which pools to zero."""

    def forward(self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None) -> Tensor:
        if roi_scale_factor is not None:
            return super().forward(feats, rois, roi_scale_factor)
        levels = self.map_roi_levels(rois, len(feats)).where(rois[:, 0] != NO_IMAGE, -1)
        nowhere = torch.cat([rois.new_zeros(1), rois.new_full((4,), _FAR_OUTSIDE)])
        first, *others = (
            torch.ops.torchvision.roi_align(  # mmcv's layer would clear and copy the whole output once more
                level.float(),
                rois.where(levels[:, None] == index, nowhere),
                layer.spatial_scale,
                *layer.output_size,
                layer.sampling_ratio,
                layer.aligned,
            )
            for index, (level, layer) in enumerate(zip(feats, self.roi_layers, strict=False))
        )
        return sum(others, first)


@dataclass(frozen=True)
class _AnchorOutputs:
    """What the head gave, by image and anchor, with one level after another."""

    logits: Tensor
    deltas: Tensor
    anchors: Tensor  # one row for all images
    cells: Tensor  # the top left corner of each anchor's cell
    level_sizes: list[int]


def rpn_step(
    head: RPNHead, features: Sequence[Tensor], labels: BatchLabels, proposal_config: Any
) -> tuple[dict[str, Tensor], PaddedBoxes]:
    """The head's losses, and its proposals with the best score first."""
    outputs = _run(head, features)
    # Suppression empties the device's queue. Assigning fills it again with few launches, so it comes second.
    proposals = _propose(head, outputs, labels, proposal_config)
    return _losses(head, outputs, labels), proposals


def _run(head: RPNHead, features: Sequence[Tensor]) -> _AnchorOutputs:
    score_maps, delta_maps = head(features)
    logits, deltas = (
        torch.cat([level.movedim(1, -1).reshape(len(level), -1, width) for level in maps], 1).float()
        for maps, width in ((score_maps, 1), (delta_maps, 4))
    )
    generator = head.prior_generator
    device = logits.device
    anchors = []
    cells = []
    for level, shapes, strides in zip(score_maps, generator.base_anchors, generator.strides, strict=True):
        steps = zip(level.shape[2:], reversed(strides), strict=True)
        grid = torch.cartesian_prod(*(torch.arange(count, device=device) * stride for count, stride in steps)).flip(1)
        anchors.append((grid.repeat(1, 2)[:, None] + send(shapes, device)).flatten(0, 1))
        cells.append(grid[:, None].expand(-1, len(shapes), -1).flatten(0, 1))
    return _AnchorOutputs(logits[..., 0], deltas, torch.cat(anchors), torch.cat(cells), list(map(len, anchors)))


@torch.no_grad()
def _propose(head: RPNHead, outputs: _AnchorOutputs, labels: BatchLabels, config: Any) -> PaddedBoxes:
    best = []
    start = 0
    all_scores = outputs.logits.sigmoid()
    for level in all_scores.split(outputs.level_sizes, 1):
        best.append((start + level.argsort(dim=1, descending=True, stable=True)[:, : config['nms_pre']]).T)
        start += level.shape[1]
    by_level = pad_sequence(best, padding_value=-1).permute(2, 1, 0)  # by image, level and rank
    indices = by_level.flatten(1).clamp(min=0)
    is_real = by_level.flatten(1) >= 0

    boxes = moved(outputs.anchors[indices], pick(outputs.deltas, indices), head.bbox_coder, labels.image_sizes)
    if (least_side := config.get('min_bbox_size', -1)) >= 0:
        is_real &= (sides(boxes) > least_side).all(2)
    ranks = by_level.shape[2]
    is_kept = survivors(boxes.reshape(-1, ranks, 4), is_real.reshape(-1, ranks), config['nms']['iou_threshold'])
    scores = all_scores.gather(1, indices).where(is_kept.view(is_real.shape), -1)
    order = scores.argsort(dim=1, descending=True, stable=True)[:, : config['max_per_img']]
    return PaddedBoxes(pick(boxes, order), scores.gather(1, order) >= 0)


def _losses(head: RPNHead, outputs: _AnchorOutputs, labels: BatchLabels) -> dict[str, Tensor]:
    """Only the drawn anchors count, so no other gets a target."""
    anchors = outputs.anchors
    is_inside = (outputs.cells < labels.padded_sizes[:, None]).all(2)
    if (border := head.train_cfg['allowed_border']) >= 0:
        is_inside &= ((anchors[:, :2] >= -border) & (anchors[:, 2:] < labels.image_sizes[:, None] + border)).all(2)
    drawn = draw(head.sampler, assign(head.assigner, PaddedBoxes(anchors[None], is_inside), labels))

    # MMDetection counts at least one anchor of each kind in every image.
    count = torch.stack([drawn.is_positive, drawn.is_real & ~drawn.is_positive]).sum(2).clamp(min=1).sum()
    logits = outputs.logits.gather(1, drawn.indices)
    deltas = pick(outputs.deltas, drawn.indices)
    goals = deltas_between(anchors[drawn.indices], pick(labels.objects.corners, drawn.objects), head.bbox_coder)
    is_positive = drawn.is_positive[..., None]
    return dict(
        loss_rpn_cls=head.loss_cls(logits, drawn.is_positive.long(), drawn.is_real, avg_factor=count),
        # Given weights, the loss would wait to learn whether all are zero.
        loss_rpn_bbox=head.loss_bbox(deltas.where(is_positive, 0), goals.where(is_positive, 0), avg_factor=count),
    )


class RoIStage(NamedTuple):
    """The parts and settings of one stage of a RoI head."""

    assigner: Any
    sampler: Any
    extractor: Any
    box_head: Any
    config: Any
    weight: float
    prefix: str  # of its losses' names


def stages_of(head: BaseRoIHead) -> list[RoIStage]:
    """One for Faster R-CNN, and several for Cascade."""
    parts = head.bbox_assigner, head.bbox_sampler, head.bbox_roi_extractor, head.bbox_head, head.train_cfg
    if not isinstance(head, CascadeRoIHead):
        return [RoIStage(*parts, 1, '')]
    return [
        RoIStage._make([*(part[index] for part in parts), head.stage_loss_weights[index], f's{index}.'])
        for index in range(head.num_stages)
    ]


def roi_losses(
    head: BaseRoIHead, features: Sequence[Tensor], proposals: PaddedBoxes, labels: BatchLabels
) -> dict[str, Tensor]:
    """The losses and accuracy of each stage, under MMDetection's names."""
    losses: dict[str, Tensor] = {}
    for stage in stages_of(head):
        terms, proposals = _run_stage(stage, features, proposals, labels)
        losses |= {stage.prefix + name: term for name, term in terms.items()}
    return losses


def _run_stage(
    stage: RoIStage, features: Sequence[Tensor], proposals: PaddedBoxes, labels: BatchLabels
) -> tuple[dict[str, Tensor], PaddedBoxes]:
    """A stage's losses, and its RoIs as it has moved them for the next one."""
    box_head = stage.box_head
    background = stage.box_head.num_classes
    candidates, owners, added = _candidates(stage, proposals, labels)
    drawn = draw(stage.sampler, owners)
    boxes = pick(candidates, drawn.indices)
    classes = labels.classes.gather(1, drawn.objects).where(drawn.is_positive, background)

    images = torch.arange(len(boxes), device=boxes.device)[:, None].where(drawn.is_real, NO_IMAGE)
    rois = torch.cat([images[..., None], boxes], 2).flatten(0, 1)
    outputs = box_head(stage.extractor(features[: stage.extractor.num_inputs], rois))
    logits, deltas = (output.float().unflatten(0, classes.shape) for output in outputs)
    if not box_head.reg_class_agnostic:  # a RoI on the background moves as its likeliest class would
        regressed = classes.where(drawn.is_positive, logits[..., :background].argmax(2))
        deltas = pick(deltas.reshape(-1, background, 4), regressed.view(-1, 1)).view_as(boxes)

    goals = deltas_between(boxes, pick(labels.objects.corners, drawn.objects), box_head.bbox_coder)
    count = drawn.is_real.sum().clamp(min=1)
    is_positive = drawn.is_positive[..., None]
    class_loss = box_head.loss_cls(logits.flatten(0, 1), classes.flatten(), drawn.is_real.flatten(), avg_factor=count)
    box_loss = box_head.loss_bbox(deltas.where(is_positive, 0), goals.where(is_positive, 0), avg_factor=count)
    accuracy = 100 * ((logits.argmax(2) == classes) & drawn.is_real).sum() / count
    refined = moved(boxes, deltas.detach(), box_head.bbox_coder, labels.image_sizes)
    return (
        dict(loss_cls=stage.weight * class_loss, acc=accuracy, loss_bbox=stage.weight * box_loss),
        PaddedBoxes(refined, drawn.is_real & (drawn.indices >= added)),  # the next stage adds the objects itself
    )


def _candidates(stage: RoIStage, proposals: PaddedBoxes, labels: BatchLabels) -> tuple[Tensor, Tensor, int]:
    """The boxes to draw from, their owners, and how many at the start of each row are the objects themselves."""
    objects = labels.objects
    owners = assign(stage.assigner, proposals, labels)
    if not stage.sampler.add_gt_as_proposals:
        return proposals.corners, owners, 0
    added = objects.corners.shape[1]
    themselves = torch.arange(added, device=owners.device).where(objects.is_real, NEITHER)
    return torch.cat([objects.corners, proposals.corners], 1), torch.cat([themselves, owners], 1), added
