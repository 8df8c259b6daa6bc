"""What a detector's parts give in one forward pass, as distillation needs it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from mmdet.models import AnchorHead, BaseDetector, BBoxHead, CascadeRoIHead, DIIHead, StandardRoIHead
from mmdet.structures import DetDataSample
from torch import Tensor, nn
from torch.nn import functional

from mmclad.speedups.layers import given_frozen_maps, keeping_frozen_maps
from mmclad.speedups.rcnn.heads import NO_IMAGE

Part = Literal['backbone', 'neck', 'rpn', 'roi']


@dataclass(frozen=True)
class StageOutputs:
    """What one stage of the RoI head gave. A RoI is its image's index and four corners."""

    rois: Tensor
    logits: Tensor
    deltas: Tensor

    def only(self, rows: Tensor) -> 'StageOutputs':
        """The outputs for these RoIs."""
        return StageOutputs(self.rois[rows], self.logits[rows], self.deltas[rows])

    def without_padding(self) -> 'StageOutputs':
        """The outputs for the RoIs that are of an image, since the batched step fills its rows with others."""
        return self.only((self.rois[:, 0] != NO_IMAGE).nonzero()[:, 0])


@dataclass
class Outputs:
    """What a detector's parts gave for a batch. Maps are listed by level, and have a row for each image."""

    backbone: Sequence[Tensor] = ()
    neck: Sequence[Tensor] = ()
    objectness: Sequence[Tensor] = ()
    rpn_deltas: Sequence[Tensor] = ()
    stages: list[StageOutputs] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.backbone[0])

    def of_images(self, indices: Sequence[int]) -> 'Outputs':
        """The outputs for these images of the batch."""
        if list(indices) == list(range(len(self))):
            return self
        renumbered = self.backbone[0].new_full((len(self),), -1, dtype=torch.float32)
        renumbered[indices] = torch.arange(len(indices)).to(renumbered)
        stages = []
        for stage in self.stages:
            images = renumbered[stage.rois[:, 0].long()]
            stages.append(replace(stage, rois=torch.cat([images[:, None], stage.rois[:, 1:]], dim=1)).only(images >= 0))
        maps = (self.backbone, self.neck, self.objectness, self.rpn_deltas)
        backbone, neck, objectness, rpn_deltas = ([level[indices] for level in levels] for levels in maps)
        return Outputs(backbone, neck, objectness, rpn_deltas, stages)

    def of_classes(self, count: int) -> 'Outputs':
        """The outputs for the first ``count`` classes and the background."""
        stages = [
            StageOutputs(
                stage.rois, torch.cat([stage.logits[:, :count], stage.logits[:, -1:]], 1), stage.deltas[:, : 4 * count]
            )
            for stage in self.stages
        ]
        return replace(self, stages=stages)


class Recorder:
    """Gets the outputs of some parts of a student, and those of its teacher for the same images and RoIs.

    This one knows MMDetection's detectors. A wrapper of other ones names a subclass as its ``recorder_type``.
    """

    why_absent = 'lacks'  # what a message says of a part that cannot be distilled

    def __init__(self, student: BaseDetector, parts: set[Part]) -> None:
        self.student = student
        self._parts = parts
        self._frozen_maps: list[Tensor] = []  # which the teacher would only work out again

    @classmethod
    def of(cls, student: BaseDetector, parts: set[Part]) -> 'Recorder':
        """The recorder that suits this detector."""
        return getattr(student, 'recorder_type', cls)(student, parts)

    def distillable_parts(self) -> set[Part]:
        """The parts of the student that can be distilled."""
        student = self.student
        present: dict[Part, bool] = dict(
            backbone=getattr(student, 'backbone', None) is not None,
            neck=getattr(student, 'neck', None) is not None,
            rpn=isinstance(getattr(student, 'rpn_head', None), AnchorHead),
            roi=_has_plain_stages(student),
        )
        return {part for part, is_present in present.items() if is_present}

    @contextmanager
    def recording(self) -> Iterator[Outputs]:
        """Fills the outputs, always with the backbone's, while the student makes a forward pass."""
        with (
            _recording(self.student, self._parts) as outputs,
            keeping_frozen_maps(self.student.backbone) as self._frozen_maps,
        ):
            yield outputs

    @torch.no_grad()
    def teacher_outputs(
        self,
        teacher: BaseDetector,
        inputs: Tensor,
        samples: Sequence[DetDataSample],
        images: list[int],
        rois: Sequence[Tensor],
    ) -> Outputs:
        """Run only as much of the teacher as is needed, on these images of the last pass, with each stage's RoIs."""
        inputs = inputs[images]
        frozen_maps = [level[images] for level in self._frozen_maps]
        self._frozen_maps = []
        with given_frozen_maps(teacher.backbone, frozen_maps), _recording(teacher, self._parts) as outputs:
            features = teacher.backbone(inputs) if self._parts == {'backbone'} else teacher.extract_feat(inputs)
            if 'rpn' in self._parts:
                teacher.rpn_head(features)
            _run_box_heads(teacher, features, rois)
        return outputs


def roi_stages(detector: BaseDetector) -> list[tuple[nn.Module, BBoxHead]]:
    """The extractor and box head of each stage: one for Faster R-CNN, several for Cascade, none without a RoI head."""
    head = getattr(detector, 'roi_head', None)
    extractors = getattr(head, 'bbox_roi_extractor', None)
    box_heads = getattr(head, 'bbox_head', None)
    if extractors is None or box_heads is None:
        return []
    if isinstance(box_heads, nn.ModuleList):
        return list(zip(extractors, box_heads, strict=True))
    return [(extractors, box_heads)]


def _has_plain_stages(detector: BaseDetector) -> bool:
    """Whether each box head gives one row of scores and of deltas for the pooled features of a RoI."""
    stages = roi_stages(detector)
    if not stages or all(isinstance(head, DIIHead) for _, head in stages):
        return bool(stages)
    forward = getattr(type(detector.roi_head), '_bbox_forward', None)
    is_plain = forward in (StandardRoIHead._bbox_forward, CascadeRoIHead._bbox_forward)
    return is_plain and all(isinstance(head, BBoxHead) for _, head in stages)


@contextmanager
def _recording(detector: BaseDetector, parts: set[Part]) -> Iterator[Outputs]:
    outputs = Outputs()
    rois = []

    def note_backbone(module: nn.Module, inputs: Any, maps: Any) -> None:
        outputs.backbone = maps

    def note_neck(module: nn.Module, inputs: Any, maps: Any) -> None:
        outputs.neck = maps

    def note_rpn(module: nn.Module, inputs: Any, maps: Any) -> None:
        outputs.objectness, outputs.rpn_deltas = maps[:2]

    def note_rois(extractor: nn.Module, inputs: Any, pooled: Any) -> None:
        rois.append(inputs[1])

    def note_stage(box_head: nn.Module, inputs: Any, given: Any) -> None:
        logits, deltas = given[:2]
        if isinstance(box_head, DIIHead):  # Sparse R-CNN's has a row for each image, and a sigmoid for each class
            logits = functional.pad(logits.flatten(0, 1), (0, 1))
            deltas = deltas.flatten(0, 1)
        outputs.stages.append(StageOutputs(rois[-1], logits, deltas).without_padding())

    with ExitStack() as hooks:
        hooks.enter_context(detector.backbone.register_forward_hook(note_backbone))
        if 'neck' in parts:
            hooks.enter_context(detector.neck.register_forward_hook(note_neck))
        if 'rpn' in parts:
            hooks.enter_context(detector.rpn_head.register_forward_hook(note_rpn))
        if 'roi' in parts:
            for extractor, box_head in roi_stages(detector):
                hooks.enter_context(extractor.register_forward_hook(note_rois))
                hooks.enter_context(box_head.register_forward_hook(note_stage))
        yield outputs


def _run_box_heads(detector: BaseDetector, features: Sequence[Tensor], rois: Sequence[Tensor]) -> None:
    queries = None
    for (extractor, box_head), boxes in zip(roi_stages(detector), rois, strict=False):
        levels: Any = extractor.num_inputs
        pooled = extractor(features[:levels], boxes)
        if isinstance(box_head, DIIHead):  # each of its RoIs comes with a vector, which the stages hand on
            if queries is None:
                queries = detector.rpn_head.init_proposal_features.weight.repeat(len(features[0]), 1, 1)
            queries = box_head(pooled, queries)[2]
        else:
            box_head(detector.roi_head.shared_head(pooled) if detector.roi_head.with_shared_head else pooled)
