"""Each term against a value worked out on paper."""

import math

import pytest
import torch
from mmengine.structures import InstanceData
from torch import tensor

from mmclad.methods.distillation import merged
from mmclad.models.distillation_losses import FeatureLoss, ResponseLoss, RoILoss, RPNLoss
from mmclad.models.outputs import DenseOutputs, Outputs, StageOutputs


def level(*channels):
    """One image's map, a row of values for each channel."""
    return tensor(channels, dtype=torch.float32)[None, :, None]


@pytest.mark.parametrize('source', ['backbone', 'neck'])
def test_features(source):
    # Centred, the teacher has (-2, 0, 2, 0) and the student (-1, -1, -1, 3): shortfalls 0, 1, 3, 0, whose mean is 1.
    # The second level differs by a constant, which counts for nothing.
    teacher = Outputs(**{source: [level([1, 3], [5, 3]), level([7, 9])]})
    student = Outputs(**{source: [level([0, 0], [0, 4]), level([1, 3])]})
    assert FeatureLoss(source)(student, teacher).tolist() == [(1 + 0) / 2]


def test_rpn():
    # The teacher leads by 2, 0.05, -3 and 0. Squared leads: 4 and 0.0025. Only the first anchor's box counts: 1 + 4.
    zeros = [0, 0, 0, 0]
    teacher = Outputs(
        objectness=[level([2, 0.05, -3, 0]), level([1])],
        rpn_deltas=[level([1, 9, 9, 9], [2, 9, 9, 9], zeros, zeros), level([0], [0], [0], [3])],
    )
    student = Outputs(objectness=[level(zeros), level([0])], rpn_deltas=[level(*[zeros] * 4), level(*[[0]] * 4)])
    assert RPNLoss()(student, teacher).item() == pytest.approx(((4 + 0.0025 + 5) / 4 + (1 + 9)) / 2)


def test_rpn_pairs_each_anchor_with_its_own_four_deltas():
    teacher = Outputs(objectness=[level([0], [1])], rpn_deltas=[level([5], [5], [5], [5], [1], [0], [0], [0])])
    student = Outputs(objectness=[level([0], [0])], rpn_deltas=[level(*[[0]] * 8)])
    assert RPNLoss()(student, teacher).item() == pytest.approx((0 + (1 + 1)) / 2)


def roi_outputs(*stages, images=(0, 0)):
    rois = tensor([[image, 0, 0, 9, 9] for image in images], dtype=torch.float32)
    stages = [StageOutputs(rois, tensor(logits).float(), tensor(deltas).float()) for logits, deltas in stages]
    return Outputs(backbone=[torch.zeros(max(images) + 1, 1)], stages=stages)


SAME = [[0, 0, 0], [0, 0, 9]], [[0] * 4] * 2
TEACHER = [[3, 0, 0], [0, 0, 9]], [[2, 0, 0, 0], [4, 0, 0, 0]]
STUDENT = [[5, 5, 5], [0, 0, 0]], [[0] * 4] * 2
# Centred logits differ by (2, -1, -1) and (-3, -3, 6): mean squares 2 and 18. The deltas' mean squares are 1 and 4.
OBJECT, BACKGROUND = 2 + 1, 18 + 4


def test_roi_head():
    assert RoILoss()(roi_outputs(STUDENT), roi_outputs(TEACHER)).item() == pytest.approx((OBJECT + BACKGROUND) / 2)


def test_the_pool_is_what_the_teacher_least_takes_for_background():
    assert RoILoss(pool=1)(roi_outputs(STUDENT), roi_outputs(TEACHER)).item() == pytest.approx(OBJECT)


def test_rois_are_drawn_from_the_pool():
    torch.manual_seed(0)
    drawn = {RoILoss(drawn=1)(roi_outputs(STUDENT), roi_outputs(TEACHER)).item() for _ in range(20)}
    assert drawn == {OBJECT, BACKGROUND}


def test_every_cascade_stage_counts_and_each_image_has_its_own_value():
    student, teacher = roi_outputs(SAME, SAME, STUDENT, images=(0, 2)), roi_outputs(SAME, SAME, TEACHER, images=(0, 2))
    assert RoILoss()(student, teacher).tolist() == pytest.approx([OBJECT / 3, 0, BACKGROUND / 3])


def dense(logits, boxes, quality=None):
    """One image of ten anchors, of which only the first has these values. The others are surely background."""
    rows = [[logits, *[[-9.0] * len(logits)] * 9], [boxes, *[[7.0] * len(boxes)] * 9], [quality or []] * 10]
    return Outputs(dense=DenseOutputs(*(tensor([row], dtype=torch.float32) for row in rows)))


def test_responses_count_only_where_the_teacher_is_confident():
    # Logits: (1 + 9) / 2. Centerness: 4. Distances: a mean gap of 2, in units of the teacher's mean of 10.
    teacher = dense([2, 0], [10, 10, 10, 10], [1])
    student = dense([1, 3], [18, 10, 10, 10], [3])
    student.dense.logits[0, 1:] = 5
    assert ResponseLoss()(student, teacher).item() == pytest.approx(5 + 4 + 0.2)


def test_gfls_sides_are_compared_as_distributions():
    # At a temperature of 10, the teacher's first side is (0.75, 0.25), and the student's (0.5, 0.5).
    teacher, student = dense([2], [10 * math.log(3), *[0] * 7]), dense([2], [0] * 8)
    divergence = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert ResponseLoss()(student, teacher).item() == pytest.approx(100 * divergence / 4, rel=1e-4)


def test_merged_labels_are_the_surest_other_objects_of_the_unlabelled_classes():
    boxes = tensor([[x, 0.0, x + 10, 10] for x in (0, 20, 40, 60, 80, 100)])
    found = InstanceData(
        bboxes=boxes, scores=tensor([0.9, 0.5, 0.8, 0.95, 0.2, 0.4]), labels=tensor([0, 0, 0, 1, 0, 0])
    )
    labels = merged(InstanceData(bboxes=boxes[:1], labels=tensor([2])), found, [0], most=2)
    assert (labels.bboxes[:, 0].tolist(), labels.labels.tolist()) == ([0, 40, 20], [2, 0, 0])
