from types import SimpleNamespace

import pytest
import torch
from mmdet.models.task_modules import AnchorGenerator
from mmengine.structures import InstanceData

from mmclad.models.distillation_losses import ImageLabels, without_mistakes
from mmclad.models.outputs import Outputs, StageOutputs

CAR, NEW, HALF_ON, NOTHING = [0, 0, 10, 10], [20, 0, 30, 10], [0, 0, 10, 4], [50, 50, 60, 60]


def truth(is_complete):
    return ImageLabels(InstanceData(bboxes=torch.tensor([CAR, NEW]).float(), labels=torch.tensor([0, 3])), is_complete)


@pytest.mark.parametrize(('is_complete', 'kept'), [(True, [0, 3, 5, 6]), (False, [0, 3, 5, 6, 7])])
def test_the_rois_that_the_teacher_gets_wrong_are_dropped(is_complete, kept):
    # The teacher knows two classes, so 2 is its background.
    answers = [(CAR, 0), (CAR, 1), (CAR, 2), (NEW, 2), (NEW, 0), (HALF_ON, 1), (NOTHING, 2), (NOTHING, 0)]
    rois = torch.tensor([[0.0, *box] for box, _ in answers])
    stage = StageOutputs(rois, torch.eye(3)[[said for _, said in answers]], torch.arange(8))
    for outputs in without_mistakes(None, Outputs(stages=[stage]), Outputs(stages=[stage]), [truth(is_complete)]):
        assert outputs.stages[0].deltas.tolist() == kept


@pytest.mark.parametrize(('is_complete', 'objectness'), [(True, [1, 7, 7, -1]), (False, [1, 1, 7, -1])])
def test_at_a_wrong_anchor_the_teacher_takes_the_students_values(is_complete, objectness):
    # Four anchors of 10 px in a row. The first and third are on objects.
    anchors = AnchorGenerator(strides=[10], ratios=[1], scales=[1], center_offset=0.5)
    detector = SimpleNamespace(rpn_head=SimpleNamespace(prior_generator=anchors))
    said = torch.tensor([[[[1.0, 1, -1, -1]]]])
    teacher, student = (
        Outputs([], [], [level], [level.expand(1, 4, 1, 4)]) for level in (said, torch.full_like(said, 7))
    )
    _, guarded = without_mistakes(detector, student, teacher, [truth(is_complete)])
    assert guarded.objectness[0].flatten().tolist() == objectness
    assert guarded.rpn_deltas[0][0, :, 0].tolist() == [objectness] * 4
