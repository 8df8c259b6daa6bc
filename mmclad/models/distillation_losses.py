"""How far a student's outputs are from its teacher's. docs/methods.md has the formulas."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from mmdet.models import BaseDetector
from mmdet.structures.bbox import bbox_overlaps
from mmengine.structures import InstanceData
from pydantic import NonNegativeFloat, PositiveInt, validate_call
from torch import Tensor
from torch.nn import functional

from mmclad.datasets.samplers import Images
from mmclad.models.outputs import Outputs, Part, StageOutputs
from mmclad.registry import DISTILLATION_LOSSES

# A box is on an object from the first IoU, and on none below the second. In between, either answer stands.
_ON = 0.5
_OFF = 0.3
_TEMPERATURE = 10  # of the distributions over a box's sides


class DistillationLoss:
    """Compares one part of a student with that of its teacher, on the images that ``on`` names."""

    part: Part

    @validate_call
    def __init__(self, weight: NonNegativeFloat = 1.0, on: Images | None = None) -> None:
        self.weight = weight
        self.on = on

    @property
    def name(self) -> str:
        """What the loss is called in the log."""
        return self.part

    def __call__(self, student: Outputs, teacher: Outputs) -> Tensor:
        """A value for each image, so that the result does not depend on how ranks share a batch."""
        raise NotImplementedError


@DISTILLATION_LOSSES.register_module()
class FeatureLoss(DistillationLoss):
    """Penalises only features that are weaker than the teacher's, as Faster ILOD does (Peng et al., 2020)."""

    @validate_call
    def __init__(
        self, source: Literal['backbone', 'neck'] = 'neck', weight: NonNegativeFloat = 1.0, on: Images | None = None
    ) -> None:
        super().__init__(weight, on)
        self.part = source

    def __call__(self, student: Outputs, teacher: Outputs) -> Tensor:
        levels = zip(getattr(student, self.part), getattr(teacher, self.part), strict=True)
        gaps = ((theirs.float() - ours.float()).flatten(1) for ours, theirs in levels)
        return torch.stack([_centred(gap).relu().mean(1) for gap in gaps]).mean(0)


@DISTILLATION_LOSSES.register_module()
class RPNLoss(DistillationLoss):
    """Distils anchors that the teacher scores higher, and boxes where it leads by ``margin`` (Peng et al., 2020)."""

    part = 'rpn'

    @validate_call
    def __init__(self, margin: float = 0.1, weight: NonNegativeFloat = 1.0, on: Images | None = None) -> None:
        super().__init__(weight, on)
        self.margin = margin

    def __call__(self, student: Outputs, teacher: Outputs) -> Tensor:
        terms = []
        for level, objectness in enumerate(student.objectness):
            lead = teacher.objectness[level] - objectness
            shifts = (teacher.rpn_deltas[level] - student.rpn_deltas[level]).unflatten(1, (-1, 4)).square().sum(2)
            terms.append((lead.relu().square() + (lead > self.margin) * shifts).flatten(1).mean(1))
        return torch.stack(terms).mean(0)


@DISTILLATION_LOSSES.register_module()
class RoILoss(DistillationLoss):
    """Distils ``drawn`` of the ``pool`` RoIs that the teacher least takes for background (Shmelkov et al., 2017)."""

    part = 'roi'

    @validate_call
    def __init__(
        self, pool: PositiveInt = 128, drawn: PositiveInt = 64, weight: NonNegativeFloat = 1.0, on: Images | None = None
    ) -> None:
        super().__init__(weight, on)
        self.pool = pool
        self.drawn = drawn

    def __call__(self, student: Outputs, teacher: Outputs) -> Tensor:
        stages = list(zip(student.stages, teacher.stages, strict=True))
        terms = [[self._term(ours, theirs, image) for ours, theirs in stages] for image in range(len(student))]
        return torch.stack([torch.stack(of_image).mean() for of_image in terms])

    def _term(self, student: StageOutputs, teacher: StageOutputs, image: int) -> Tensor:
        of_image = (student.rois[:, 0] == image).nonzero()[:, 0]
        if not len(of_image):
            return student.logits.new_zeros(())
        pool = of_image[teacher.logits[of_image].softmax(1)[:, -1].argsort(stable=True)[: self.pool]]
        rows = pool[torch.randperm(len(pool))[: self.drawn]]
        classes = _centred(student.logits[rows] - teacher.logits[rows]).square().mean()
        return classes + functional.mse_loss(student.deltas[rows], teacher.deltas[rows])


@DISTILLATION_LOSSES.register_module()
class ResponseLoss(DistillationLoss):
    """Distils a dense head at the anchors where the teacher is confident, as ERD does (Feng et al., 2022).

    Those are the ones whose best score is ``deviations`` standard deviations above the image's mean.
    """

    part = 'dense'

    @validate_call
    def __init__(
        self, deviations: NonNegativeFloat = 2, weight: NonNegativeFloat = 1.0, on: Images | None = None
    ) -> None:
        super().__init__(weight, on)
        self.deviations = deviations

    def __call__(self, student: Outputs, teacher: Outputs) -> Tensor:
        ours = student.dense
        theirs = teacher.dense
        assert ours and theirs
        scores = theirs.logits.sigmoid().amax(2) * theirs.quality.sigmoid().prod(2)
        is_chosen = scores > scores.mean(1, keepdim=True) + self.deviations * scores.std(1, keepdim=True)
        classes = (ours.logits - theirs.logits).square().mean(2) + (ours.quality - theirs.quality).square().sum(2)
        gaps = classes + _box_gaps(ours.boxes, theirs.boxes)
        return (gaps * is_chosen).sum(1) / is_chosen.sum(1).clamp(min=1)


def _box_gaps(ours: Tensor, theirs: Tensor) -> Tensor:
    """For each anchor, the mean over a box's four numbers, or over the divergences of GFL's four distributions."""
    if theirs.shape[2] > 4:
        ours, theirs = ((sides.unflatten(2, (4, -1)) / _TEMPERATURE).log_softmax(3) for sides in (ours, theirs))
        return _TEMPERATURE**2 * functional.kl_div(ours, theirs, reduction='none', log_target=True).sum(3).mean(2)
    # Some heads give distances in pixels, and others offsets near 0.
    unit = theirs.abs().mean(2, keepdim=True).clamp(min=1)
    return ((ours - theirs) / unit).abs().mean(2)


@dataclass(frozen=True)
class ImageLabels:
    """One image's labels."""

    objects: InstanceData
    is_complete: bool  # for the teacher's classes. Otherwise a box without a label may be on an object all the same

    def judge(self, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each box: whether it is on an object, that object's label, and whether it is surely on none."""
        overlaps = torch.cat([boxes.new_zeros(1, len(boxes)), bbox_overlaps(self.objects.bboxes, boxes)])
        iou, nearest = overlaps.max(0)
        labels = torch.cat([self.objects.labels.new_zeros(1), self.objects.labels])
        return iou >= _ON, labels[nearest], (iou < _OFF) & self.is_complete


def without_mistakes(
    detector: BaseDetector, student: Outputs, teacher: Outputs, truths: Sequence[ImageLabels]
) -> tuple[Outputs, Outputs]:
    """Drop the RoIs that the teacher gets wrong. At a wrong anchor it takes the student's values, which costs 0."""
    right = [~_wrong_rois(stage, truths) for stage in teacher.stages]
    student, teacher = (
        replace(outputs, stages=list(map(StageOutputs.only, outputs.stages, right))) for outputs in (student, teacher)
    )
    if not teacher.objectness:
        return student, teacher
    sizes = [level.shape[2:] for level in teacher.objectness]
    device = teacher.objectness[0].device
    objectness = []
    deltas = []
    for level, anchors in enumerate(detector.rpn_head.prior_generator.grid_priors(sizes, device=device)):
        wrong = _wrong_anchors(anchors, teacher.objectness[level], truths)
        objectness.append(student.objectness[level].detach().where(wrong, teacher.objectness[level]))
        deltas.append(
            student.rpn_deltas[level].detach().where(wrong.repeat_interleave(4, 1), teacher.rpn_deltas[level])
        )
    return student, replace(teacher, objectness=objectness, rpn_deltas=deltas)


def _wrong_rois(teacher: StageOutputs, truths: Sequence[ImageLabels]) -> Tensor:
    said = teacher.logits.argmax(1)
    background = teacher.logits.shape[1] - 1
    wrong = torch.zeros_like(said, dtype=torch.bool)
    for image, truth in enumerate(truths):
        rows = teacher.rois[:, 0] == image
        is_on, labels, is_off = truth.judge(teacher.rois[rows, 1:])
        # To the teacher, a new class is rightly background.
        wrong[rows] = (is_on & (said[rows] != labels.clamp(max=background))) | (is_off & (said[rows] != background))
    return wrong


def _wrong_anchors(anchors: Tensor, objectness: Tensor, truths: Sequence[ImageLabels]) -> Tensor:
    wrong = []
    for says_object, truth in zip(objectness.permute(0, 2, 3, 1) > 0, truths, strict=True):
        is_on, _, is_off = truth.judge(anchors)
        wrong.append(is_off.where(says_object.flatten(), is_on).view_as(says_object))
    return torch.stack(wrong).permute(0, 3, 1, 2)


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.mean(1, keepdim=True)
