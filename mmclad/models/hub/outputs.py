"""A ``HubDetector``'s outputs as distillation needs them. Its queries stand for an R-CNN's RoIs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.models import BaseDetector
from mmdet.models.task_modules.coders.delta_xywh_bbox_coder import bbox2delta
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi, bbox_cxcywh_to_xyxy
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from mmclad.config.schema import as_list
from mmclad.models.outputs import Outputs, Part, Recorder, StageOutputs


class QueryRecorder(Recorder):
    """For a ``HubDetector``. Its neck is all that lies between the backbone and the heads."""

    why_absent = 'lacks or has frozen'

    def distillable_parts(self) -> set[Part]:
        student = self.student
        learns: dict[Part, bool] = dict(
            backbone=not student.frozen, neck=student.frozen != 'encoder' or student.family.has_fixed_queries, roi=True
        )
        return {part for part, is_learning in learns.items() if is_learning}

    @contextmanager
    def recording(self) -> Iterator[Outputs]:
        with _recording(self.student) as outputs:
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
        with _recording(teacher, rois[0]) as outputs:
            teacher(inputs[images], [samples[index] for index in images], mode='tensor')
        return outputs


@contextmanager
def _recording(detector: BaseDetector, rois: Tensor | None = None) -> Iterator[Outputs]:
    """Fills the outputs during a forward pass. With ``rois``, each of those gets the query that stands for it."""
    outputs = Outputs()

    def note_backbone(module: Any, inputs: Any, result: Any) -> None:
        outputs.backbone = [result] if isinstance(result, Tensor) else [level for level, _ in result]

    def note_heads(module: Any, inputs: Any, arguments: dict[str, Any], result: Any) -> None:
        encoded = None if detector.frozen == 'encoder' else result.get('encoder_last_hidden_state')
        decoded = [result.last_hidden_state] if detector.family.has_fixed_queries else []
        outputs.neck = [*([] if encoded is None else as_list(encoded)), *decoded]
        units = detector.box_units(arguments['pixel_values'], arguments.get('pixel_mask'))
        outputs.stages = [_queries(detector, result, units, rois)]

    with (
        detector.network.get_submodule(detector.family.backbone).register_forward_hook(note_backbone),
        detector.network.register_forward_hook(note_heads, with_kwargs=True),
    ):
        yield outputs


def _queries(detector: BaseDetector, result: Any, units: Tensor, rois: Tensor | None) -> StageOutputs:
    # In training, queries that are made of noisy labels come before the real ones.
    count = getattr(detector.network.config, 'num_queries', result.logits.shape[1])
    logits = result.logits[:, -count:].float()
    fractions = result.pred_boxes[:, -count:].float()
    centres, sizes = (fractions * units[:, None]).chunk(2, dim=2)
    boxes = bbox_cxcywh_to_xyxy(torch.cat([centres, sizes.clamp(min=1)], dim=2))
    if not detector.family.has_background:
        logits = functional.pad(logits, (0, 1))  # a sigmoid is a softmax against a logit of 0
    if rois is None:
        rois = bbox2roi(list(boxes.detach()))
    elif not detector.family.has_fixed_queries:
        distances = torch.cdist(rois[:, 1:].view_as(boxes), boxes, p=1).nan_to_num().cpu()
        for image, distance in enumerate(distances):
            order = torch.as_tensor(linear_sum_assignment(distance)[1])
            logits[image] = logits[image, order]
            boxes[image] = boxes[image, order]
    return StageOutputs(rois, logits.flatten(0, 1), bbox2delta(rois[:, 1:], boxes.flatten(0, 1)))
