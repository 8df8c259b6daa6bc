import math

import pytest
import torch
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from support import python, with_gpus

from mmclad.compat.extension import MissingOpError, uses_stand_in
from mmclad.engine.runner import keep_boxes_in_float32

ops = pytest.importorskip('mmcv.ops')

# The first two overlap with IoU 50 / 150.
BOXES = torch.tensor([[0.0, 0, 10, 10], [5, 0, 15, 10], [50, 50, 60, 60]])
SCORES = torch.tensor([0.9, 0.8, 0.6])


@pytest.mark.parametrize(('threshold', 'offset', 'kept'), [(0.3, 0, [0, 2]), (0.35, 0, [0, 1, 2]), (0.35, 1, [0, 2])])
def test_nms(threshold, offset, kept):
    # With the offset, the IoU is 66 / 176.
    assert ops.nms(BOXES, SCORES, threshold, offset)[1].tolist() == kept


@pytest.mark.parametrize(
    ('method', 'kept', 'scores'),
    [
        ('naive', [0, 2], [0.9, 0.6]),
        ('linear', [0, 2, 1], [0.9, 0.6, 0.8 * 2 / 3]),
        ('gaussian', [0, 1, 2], [0.9, 0.8 * math.exp(-2 / 9), 0.6]),
    ],
)
def test_soft_nms(method, kept, scores):
    detections, indices = ops.soft_nms(BOXES, SCORES, iou_threshold=0.3, sigma=0.5, method=method)
    assert indices.tolist() == kept
    assert detections[:, 4].tolist() == pytest.approx(scores)
    assert torch.equal(detections[:, :4], BOXES[kept])


def test_roi_align_of_a_ramp_gives_the_centres_of_its_bins():
    ramp = torch.arange(8.0).expand(1, 1, 8, 8).contiguous()
    pooled = ops.RoIAlign(2, spatial_scale=0.5)(ramp, torch.tensor([[0.0, 2, 2, 10, 10]]))
    assert pooled[0, 0].tolist() == [[1.5, 3.5], [1.5, 3.5]]


def test_roi_align_gradient_equals_finite_differences():
    features = torch.rand(2, 2, 6, 6, dtype=torch.double, generator=torch.Generator().manual_seed(0)).requires_grad_()
    rois = torch.tensor([[0, 0.5, 1, 4, 5], [1, 2, 2, 5.5, 4]], dtype=torch.double)
    assert torch.autograd.gradcheck(lambda features: ops.roi_align(features, rois, (2, 3)), features)


def test_focal_loss_equals_mmdetections_python_version():
    logits = torch.randn(6, 3, generator=torch.Generator().manual_seed(0)).requires_grad_()
    labels = torch.tensor([0, 1, 2, 3, 3, 1])
    ours = ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, 'sum')
    theirs = py_sigmoid_focal_loss(logits, torch.eye(4)[labels, :3], gamma=2.0, alpha=0.25, reduction='sum')
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits))


@pytest.mark.skipif(not uses_stand_in(), reason='compiled mmcv has every op')
def test_another_op_is_named_when_it_is_called():
    layer = ops.DeformConv2dPack(2, 2, 3, padding=1)
    with pytest.raises(MissingOpError, match=r'deform_conv_forward.*compiled mmcv'):
        layer(torch.ones(1, 2, 4, 4))


def test_the_deformable_attention_that_mmcv_calls_on_a_gpu_reads_the_right_cells():
    from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

    value = torch.tensor([1.0, 2, 3, 4], dtype=torch.float64).view(1, 4, 1, 1).requires_grad_()  # a map of 2 x 2
    places = torch.tensor([[0.4, 0.3], [0.7, 0.6]], dtype=torch.float64).view(1, 1, 1, 1, 2, 2).requires_grad_()
    weights = torch.tensor([0.25, 0.75], dtype=torch.float64).view(1, 1, 1, 1, 2).requires_grad_()

    def attend(value, places, weights):
        shapes, starts = torch.tensor([[2, 2]]), torch.tensor([0])
        return MultiScaleDeformableAttnFunction.apply(value, shapes, starts, places, weights, 64)

    # Between the cells' centres, the map is 1 + 2 (x - 0.25) + 4 (y - 0.25).
    assert attend(value, places, weights).item() == pytest.approx(0.25 * 1.5 + 0.75 * 3.3)
    assert torch.autograd.gradcheck(attend, (value, places, weights))


def test_in_mixed_precision_mmcvs_ops_are_given_float32():
    attention = ops.MultiScaleDeformableAttention(8, num_heads=1, num_levels=1, dropout=0)
    query = torch.randn(4, 1, 8).bfloat16()
    places = dict(reference_points=torch.rand(1, 4, 1, 2), spatial_shapes=torch.tensor([[2, 2]]))
    plain = attention(query.float(), **places)
    keep_boxes_in_float32(attention)
    with torch.autocast('cpu', torch.bfloat16):
        assert attention(query, **places).equal(plain)


ON_BOTH_DEVICES = """
import mmclad, torch
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction
from support import assert_near

def results(device):
    torch.manual_seed(0)
    corners, scores, maps = (torch.rand(size).to(device) for size in ((20, 2), (20,), (1, 2, 4, 4)))
    boxes = torch.cat([corners, corners + 1], 1)
    maps.requires_grad_()
    places = corners[:2].view(1, 1, 1, 1, 2, 2)
    shapes, starts, labels = (torch.tensor(values, device=device) for values in ([[4, 4]], [0], [0, 1, 4, 2] * 2))
    outputs = [
        ops.roi_align(maps, torch.cat([0 * scores[:, None], boxes], 1), 2),
        ops.sigmoid_focal_loss(maps.view(8, 4), labels, 2.0, 0.25, None, 'none'),
        MultiScaleDeformableAttnFunction.apply(maps.view(1, 16, 1, 2), shapes, starts, places, places[..., 0], 64),
    ]
    gradients = [torch.autograd.grad(output.sin().sum(), maps)[0] for output in outputs]
    kept = [ops.nms(boxes, scores, 0.5)[0], ops.soft_nms(boxes, scores, 0.5)[0]]
    return [tensor.detach().cpu() for tensor in (*outputs, *gradients, *kept)]

assert_near(results('cuda'), results('cpu'))
print('equal')
"""


@pytest.mark.slow
def test_on_a_gpu_the_ops_give_what_they_give_on_a_cpu():
    assert python(ON_BOTH_DEVICES, **with_gpus(1)).endswith('equal')
