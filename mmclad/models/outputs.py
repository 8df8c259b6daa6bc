"""What a detector's parts give in one forward pass, as distillation needs it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from mmdet.models import AnchorHead, BaseDetector, BBoxHead, CascadeRoIHead, DETRHead, DIIHead, StandardRoIHead
from mmdet.models.task_modules.coders.delta_xywh_bbox_coder import bbox2delta
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi, bbox_cxcywh_to_xyxy
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional

from mmclad.speedups.layers import given_frozen_maps, keeping_frozen_maps
from mmclad.speedups.rcnn.heads import NO_IMAGE

Part = Literal['backbone', 'neck', 'rpn', 'roi', 'dense']
# Their subclasses may give other maps, or the same ones in another order.
DENSE_HEADS = (
    'RetinaHead',
    'RetinaSepBNHead',
    'FCOSHead',
    'ATSSHead',
    'GFLHead',
    'RTMDetHead',
    'RTMDetSepBNHead',
    'YOLOXHead',
)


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


@dataclass(frozen=True)
class DenseOutputs:
    """What a dense head gave, by image, anchor of any level, and value."""

    logits: Tensor
    boxes: Tensor  # four numbers in the head's own coding, or for GFL a distribution for each side
    quality: Tensor  # the logit of an objectness or centerness that scales the scores, if it has one

    @classmethod
    def of(cls, maps: Sequence[Sequence[Tensor]], classes: int) -> 'DenseOutputs':
        """From the head's lists of maps."""
        counts = [level[0].numel() // classes for level in maps[0]]

        def by_anchor(level: Tensor, count: int) -> Tensor:
            return level.permute(0, 2, 3, 1).reshape(len(level), count, -1).float()

        logits, boxes, *quality = (torch.cat(list(map(by_anchor, levels, counts)), dim=1) for levels in maps)
        return cls(logits, boxes, quality[0] if quality else logits[..., :0])

    def of_images(self, indices: Sequence[int]) -> 'DenseOutputs':
        """Those of some images of the batch."""
        return DenseOutputs(self.logits[indices], self.boxes[indices], self.quality[indices])


@dataclass
class Outputs:
    """What a detector's parts gave for a batch. Maps are listed by level, and have a row for each image."""

    backbone: Sequence[Tensor] = ()
    neck: Sequence[Tensor] = ()
    objectness: Sequence[Tensor] = ()
    rpn_deltas: Sequence[Tensor] = ()
    stages: list[StageOutputs] = field(default_factory=list)
    dense: DenseOutputs | None = None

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
        return Outputs(backbone, neck, objectness, rpn_deltas, stages, self.dense and self.dense.of_images(indices))

    def of_classes(self, count: int) -> 'Outputs':
        """The outputs for the first ``count`` classes and the background."""
        stages = [
            StageOutputs(
                stage.rois, torch.cat([stage.logits[:, :count], stage.logits[:, -1:]], 1), stage.deltas[:, : 4 * count]
            )
            for stage in self.stages
        ]
        dense = self.dense and replace(self.dense, logits=self.dense.logits[..., :count])
        return replace(self, stages=stages, dense=dense)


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
        usual = DetrRecorder if isinstance(getattr(student, 'bbox_head', None), DETRHead) else cls
        return getattr(student, 'recorder_type', usual)(student, parts)

    def distillable_parts(self) -> set[Part]:
        """The parts of the student that can be distilled."""
        student = self.student
        present: dict[Part, bool] = dict(
            backbone=getattr(student, 'backbone', None) is not None,
            neck=getattr(student, 'neck', None) is not None,
            rpn=isinstance(getattr(student, 'rpn_head', None), AnchorHead),
            roi=_has_plain_stages(student),
            dense=type(getattr(student, 'bbox_head', None)).__name__ in DENSE_HEADS,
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
            if 'dense' in self._parts:
                _run_dense_head(teacher.bbox_head, features)
            _run_box_heads(teacher, features, rois)
        return outputs


class DetrRecorder(Recorder):
    """For MMDetection's DETRs, whose queries stand for an R-CNN's RoIs."""

    def distillable_parts(self) -> set[Part]:
        return super().distillable_parts() | {'roi'}

    @contextmanager
    def recording(self) -> Iterator[Outputs]:
        samples: list[DetDataSample] = []
        with (
            self.student.register_forward_pre_hook(lambda _, arguments: samples.extend(arguments[1])),
            _recording(self.student, self._parts) as outputs,
            self._recording_queries(self.student, samples, outputs),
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
        if 'roi' not in self._parts:
            return super().teacher_outputs(teacher, inputs, samples, images, rois)
        copies = [samples[index].new() for index in images]
        with _recording(teacher, self._parts) as outputs, self._recording_queries(teacher, copies, outputs, rois[0]):
            teacher.predict(inputs[images], copies, rescale=False)
        return outputs

    @contextmanager
    def _recording_queries(
        self, detector: Any, samples: Sequence[DetDataSample], outputs: Outputs, rois: Tensor | None = None
    ) -> Iterator[None]:
        def note_queries(head: Any, inputs: Any, by_layer: Any) -> None:
            # In training, DINO's queries that are made of noisy labels come before the real ones.
            logits, boxes = (part[-1][:, -detector.num_queries :] for part in by_layer[:2])
            units = boxes.new_tensor([sample.img_shape[1::-1] for sample in samples], dtype=torch.float32).repeat(1, 2)
            is_fixed = not getattr(detector, 'as_two_stage', False)
            outputs.stages = [query_outputs(logits, boxes, units, rois, head.loss_cls.use_sigmoid, is_fixed)]

        with detector.bbox_head.register_forward_hook(note_queries) if 'roi' in self._parts else nullcontext():
            yield


def query_outputs(
    logits: Tensor, fractions: Tensor, units: Tensor, rois: Tensor | None, has_sigmoids: bool, is_fixed: bool
) -> StageOutputs:
    """A DETR's outputs by image and query, as those of a RoI head. ``units`` turn its boxes into pixels.

    Its own boxes are the RoIs, unless a student's are given. Queries that are not fixed are then matched to those.
    """
    logits = logits.float()
    centres, sizes = (fractions.float() * units[:, None]).chunk(2, dim=2)
    boxes = bbox_cxcywh_to_xyxy(torch.cat([centres, sizes.clamp(min=1)], dim=2))
    if has_sigmoids:
        logits = functional.pad(logits, (0, 1))  # a sigmoid is a softmax against a logit of 0
    if rois is None:
        rois = bbox2roi(list(boxes.detach()))
    elif not is_fixed:
        distances = torch.cdist(rois[:, 1:].view_as(boxes), boxes, p=1).nan_to_num().cpu()
        for image, distance in enumerate(distances):
            order = torch.as_tensor(linear_sum_assignment(distance)[1])
            logits[image] = logits[image, order]
            boxes[image] = boxes[image, order]
    return StageOutputs(rois, logits.flatten(0, 1), bbox2delta(rois[:, 1:], boxes.flatten(0, 1)))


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

    def note_dense(head: Any, inputs: Any, maps: Any) -> None:
        outputs.dense = DenseOutputs.of(maps, head.cls_out_channels)

    with ExitStack() as hooks:
        hooks.enter_context(detector.backbone.register_forward_hook(note_backbone))
        if 'neck' in parts:
            hooks.enter_context(detector.neck.register_forward_hook(note_neck))
        if 'rpn' in parts:
            hooks.enter_context(detector.rpn_head.register_forward_hook(note_rpn))
        if 'dense' in parts:
            hooks.enter_context(detector.bbox_head.register_forward_hook(note_dense))
        if 'roi' in parts:
            for extractor, box_head in roi_stages(detector):
                hooks.enter_context(extractor.register_forward_hook(note_rois))
                hooks.enter_context(box_head.register_forward_hook(note_stage))
        yield outputs


def _run_dense_head(head: nn.Module, features: Sequence[Tensor]) -> None:
    head.training = True  # and not its layers. FCOS gives its boxes in other units when it predicts
    try:
        head(features)
    finally:
        head.training = False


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
