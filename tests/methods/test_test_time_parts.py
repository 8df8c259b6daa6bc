import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from support import small_config, small_detector, toy_batch

from mmclad.methods.head_expansion import HeadExpansion, Temperature, TemperedBBoxHead
from mmclad.models.expanding_rcnn import appearance


def test_temperature_divides_the_logits_of_detections():
    head = TemperedBBoxHead(temperature=2, num_classes=1, in_channels=1, reg_class_agnostic=True)
    roi, logits = torch.tensor([[0.0, 0, 0, 9, 9]]), torch.tensor([[9.0, 1]]).log()
    rules = ConfigDict(score_thr=0, nms=dict(type='nms', iou_threshold=0.5), max_per_img=9)
    (found,) = head.predict_by_feat([roi], [logits], [torch.zeros(1, 4)], [dict(img_shape=(9, 9))], rules)
    assert found.scores.item() == pytest.approx(3 / (3 + 1))


def changed_by(method, name):
    plain, config = small_detector(name), small_config(name)
    method.configure_model(config)
    detector = MODELS.build(config)
    detector.load_state_dict(plain.state_dict(), strict=False)
    return plain, detector


@pytest.mark.parametrize('name', ['faster-rcnn_r50', 'cascade-rcnn_r50'])
def test_temperature_leaves_training_alone(name):
    losses = []
    for detector in changed_by(Temperature(), name):
        torch.manual_seed(0)
        losses.append(detector.loss(*toy_batch([False])))
    torch.testing.assert_close(*losses, rtol=0, atol=0)


def test_appearance_ignores_padding():
    images = torch.zeros(1, 3, 1, 4)
    images[..., :2] = torch.tensor([1.0, 3])
    assert appearance(images).tolist() == [[2, 2, 2, 1, 1, 1]]


@pytest.mark.parametrize('name', ['faster-rcnn_r50', 'cascade-rcnn_r50'])
def test_each_image_of_a_mixed_batch_takes_its_domains_head(name):
    _, detector = changed_by(HeadExpansion(), name)
    inputs, _ = toy_batch([False, False])
    inputs[1] -= 2
    day, night = appearance(inputs)

    def scores():
        return [found.pred_instances.scores for found in detector.eval().predict(inputs, toy_batch([False] * 2)[1])]

    before = scores()
    for domain in (day, day + 0.1, night):
        detector.add_domain(domain, threshold=1)
    assert detector.domain_heads.tolist() == [0, 0, 1]
    torch.testing.assert_close(scores(), before)

    detector.extra_heads[0][-1].fc_cls.bias.data[0] += 5
    after = scores()
    assert torch.equal(after[0], before[0])
    assert after[1].max() > before[1].max()
