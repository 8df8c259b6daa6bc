"""A ``HubDetector``'s outputs as distillation needs them. Its queries stand for an R-CNN's RoIs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from torch import Tensor

from mmclad.config.schema import as_list
from mmclad.models.outputs import Outputs, Part, Recorder, StageOutputs, query_outputs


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
    family = detector.family
    logits, boxes = (part[:, -count:] for part in (result.logits, result.pred_boxes))
    return query_outputs(logits, boxes, units, rois, not family.has_background, family.has_fixed_queries)
