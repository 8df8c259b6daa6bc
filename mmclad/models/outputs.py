"""What a detector's parts give in one forward pass, as distillation needs it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from mmdet.models import AnchorHead, BaseDetector, BBoxHead, CascadeRoIHead, DIIHead, StandardRoIHead
from torch import Tensor, nn
from torch.nn import functional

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


def roi_stages(detector: BaseDetector) -> list[tuple[nn.Module, BBoxHead]]:
    """The extractor and box head of each stage: one for Faster R-CNN, several for Cascade, none without a RoI head."""
    head = getattr(detector, 'roi_head', None)
    extractors = getattr(head, 'bbox_roi_extractor', None)
    box_heads = getattr(head, 'bbox_head', None)
    if extractors is None or box_heads is None:
        return []
    return (
        list(zip(extractors, box_heads, strict=True))
        if isinstance(box_heads, nn.ModuleList)
        else [(extractors, box_heads)]
    )


def parts_of(detector: BaseDetector) -> set[Part]:
    """The parts of a detector that can be distilled."""
    present: dict[Part, Any] = dict(
        backbone=getattr(detector, 'backbone', None) is not None,
        neck=getattr(detector, 'neck', None) is not None,
        rpn=isinstance(getattr(detector, 'rpn_head', None), AnchorHead),
        roi=_has_plain_stages(detector),
    )
    return {part for part, has in present.items() if has}


def _has_plain_stages(detector: BaseDetector) -> bool:
    """Whether each box head gives one row of scores and of deltas for the pooled features of a RoI."""
    stages = roi_stages(detector)
    if not stages or all(isinstance(head, DIIHead) for _, head in stages):
        return bool(stages)
    forward = type(detector.roi_head)._bbox_forward if hasattr(detector.roi_head, '_bbox_forward') else None
    is_plain = forward in (StandardRoIHead._bbox_forward, CascadeRoIHead._bbox_forward)
    return is_plain and all(isinstance(head, BBoxHead) for _, head in stages)


def _stage_outputs(box_head: nn.Module, rois: Tensor, given: Sequence[Tensor]) -> StageOutputs:
    logits, deltas = given[:2]
    if isinstance(box_head, DIIHead):  # Sparse R-CNN's has a row for each image, and a sigmoid for each class
        logits = functional.pad(logits.flatten(0, 1), (0, 1))
        deltas = deltas.flatten(0, 1)
    return StageOutputs(rois, logits, deltas).without_padding()


@contextmanager
def recording(detector: BaseDetector, parts: set[Part]) -> Iterator[Outputs]:
    """Fills the outputs, always with the backbone's, while the detector makes a forward pass."""
    outputs = Outputs()
    rois = []
    with ExitStack() as hooks:

        def after(module: nn.Module, note: Any) -> None:
            hooks.enter_context(module.register_forward_hook(lambda module, inputs, output: note(inputs, output)))

        after(detector.backbone, lambda _, maps: vars(outputs).update(backbone=maps))
        if 'neck' in parts:
            after(detector.neck, lambda _, maps: vars(outputs).update(neck=maps))
        if 'rpn' in parts:
            after(detector.rpn_head, lambda _, maps: vars(outputs).update(objectness=maps[0], rpn_deltas=maps[1]))
        for extractor, box_head in roi_stages(detector) if 'roi' in parts else ():
            after(extractor, lambda inputs, _: rois.append(inputs[1]))
            after(
                box_head, lambda _, given, head=box_head: outputs.stages.append(_stage_outputs(head, rois[-1], given))
            )
        yield outputs


@torch.no_grad()
def outputs_on(detector: BaseDetector, inputs: Tensor, rois: Sequence[Tensor], parts: set[Part]) -> Outputs:
    """Run only as much of a detector as ``parts`` needs, with the given RoIs for each stage."""
    with recording(detector, parts) as outputs:
        features = detector.backbone(inputs) if parts == {'backbone'} else detector.extract_feat(inputs)
        if 'rpn' in parts:
            detector.rpn_head(features)
        queries = None
        for (extractor, box_head), boxes in zip(roi_stages(detector), rois, strict=False):
            pooled = extractor(features[: extractor.num_inputs], boxes)
            if isinstance(box_head, DIIHead):  # each of its RoIs comes with a vector, which the stages hand on
                if queries is None:
                    queries = detector.rpn_head.init_proposal_features.weight.repeat(len(inputs), 1, 1)
                queries = box_head(pooled, queries)[2]
            else:
                box_head(detector.roi_head.shared_head(pooled) if detector.roi_head.with_shared_head else pooled)
    return outputs
