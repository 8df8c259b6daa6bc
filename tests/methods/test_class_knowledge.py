import math
from types import SimpleNamespace

import pytest
import torch
from mmdet.models import BaseDetector
from mmengine.registry import init_default_scope
from support import small_config, toy_batch
from torch import nn
from torch.nn import functional

from mmclad.detection.learner import DetectionLearner
from mmclad.errors import InputError
from mmclad.methods import Batch
from mmclad.methods.new_classes import NewRows, ParentLoss
from mmclad.models.building import ModelBuilder
from mmclad.models.class_layers import class_layers

CLASSES = ['car', 'person', 'truck', 'bus', 'tram', 'kite']
DETECTORS = {
    'faster-rcnn_r50': ['roi_head.bbox_head.fc_cls'],
    'cascade-rcnn_r50': [f'roi_head.bbox_head.{stage}.fc_cls' for stage in range(3)],
    'retinanet_r50': ['bbox_head.retina_cls'],
    'detr_r50': ['bbox_head.fc_cls'],
}


class LinearDetector(BaseDetector):
    """Its inputs are features, and its samples their labels. Label -100 is ignored."""

    predict = _forward = extract_feat = None

    def __init__(self, features, classes, has_background):
        super().__init__()
        self.fc_cls, self._classes = nn.Linear(features, classes + has_background), classes

    def loss(self, features, labels):
        logits = self.fc_cls(features)
        if logits.shape[1] > self._classes:
            return dict(loss_cls=functional.cross_entropy(logits, labels))
        targets = (labels[:, None] == torch.arange(self._classes)).float()
        return dict(loss_cls=functional.binary_cross_entropy_with_logits(logits, targets, (labels >= 0)[:, None]))


def small(name):
    init_default_scope('mmdet')
    return ModelBuilder(small_config(name), CLASSES).initial()


def started(method, detector, classes=CLASSES, old_classes=4, batches=()):
    method.run = SimpleNamespace(detector=detector, classes=classes)
    method.setup()
    task = dict(index=1, old_classes=old_classes, new_classes=len(classes) - old_classes, batches=lambda _: batches)
    method.start_task(SimpleNamespace(**task))
    return method


def batch_of(label):
    inputs, samples = toy_batch([False])
    samples[0].gt_instances.labels[:] = label
    return Batch.of_samples(inputs, samples)


def changed_by(change, detector):
    before = {key: value.clone() for key, value in detector.state_dict().items()}
    change()
    return {key: value != before[key] for key, value in detector.state_dict().items() if (value != before[key]).any()}


def test_a_new_class_starts_from_its_nearest_relatives_with_their_boxes():
    detector = small('faster-rcnn_r50')
    head = detector.roi_head.bbox_head
    with torch.no_grad():
        for parameter in (*head.fc_cls.parameters(), *head.fc_reg.parameters()):
            parameter.movedim(0, -1)[:] = torch.arange(len(parameter))
    started(NewRows('relatives'), detector)
    # A tram takes after the truck and the bus. A kite has no relatives, and takes only the boxes, from all.
    assert head.fc_cls.weight[:, 0].tolist() == [0, 1, 2, 3, 2.5, 5, 6]
    assert head.fc_cls.bias[4].item() == pytest.approx(2.5 + math.log(0.1))
    assert head.fc_reg.weight[:, 0].tolist() == head.fc_reg.bias.tolist() == [*range(16), 10, 11, 12, 13, 6, 7, 8, 9]


def test_a_dense_head_takes_the_relatives_of_a_users_graph_at_each_anchor(tmp_path):
    (tmp_path / 'classes.yaml').write_text('classes: {kite: {is_a: pedestrian}}')
    detector = small('retinanet_r50')
    started(NewRows('relatives', class_graph=str(tmp_path / 'classes.yaml')), detector)
    rows = detector.bbox_head.retina_cls.weight
    torch.testing.assert_close(rows[4::6], (rows[2::6] + rows[3::6]) / 2)
    assert torch.equal(rows[5::6], rows[1::6])


@pytest.mark.parametrize('has_background', [True, False])
def test_fitted_rows_tell_the_new_classes_from_the_rest(has_background):
    torch.manual_seed(0)
    detector, centres = LinearDetector(8, 4, has_background), 3 * torch.eye(5, 8) + 1
    labels = torch.tensor([2] * 20 + [3] * 20 + [4] * 360)

    def draw():
        return centres[labels] + 0.5 * torch.randn(len(labels), 8)

    batches = [Batch(draw(), labels, 1, 0) for _ in range(5)]
    changed = changed_by(lambda: started(NewRows(), detector, CLASSES[:4], 2, batches), detector)
    assert changed['fc_cls.weight'].any(1).nonzero().flatten().tolist() == [2, 3]
    logits = detector.fc_cls(draw())
    scores = (logits.softmax(1) if has_background else logits.sigmoid())[:, 2:4]
    assert ((scores > 0.5) == (labels[:, None] == torch.tensor([2, 3]))).float().mean() > 0.99
    assert scores.sum(0).tolist() == pytest.approx([20, 20], rel=0.15)  # although most of the rest was left out


@pytest.mark.parametrize('name', DETECTORS)
def test_each_kind_of_detector_is_fitted_and_learns_from_the_parent_loss(name):
    detector, layers = small(name), DETECTORS[name]
    assert [layer.module for layer in class_layers(detector, 6)] == list(map(detector.get_submodule, layers))
    started(NewRows('relatives'), detector)
    changed = changed_by(lambda: started(NewRows('features'), detector, batches=[batch_of(4)]), detector)
    fitted = [] if name == 'retinanet_r50' else [f'{layer}.{part}' for layer in layers for part in ('weight', 'bias')]
    assert list(changed) == fitted
    assert not any(rows[:4].any() or rows[6:].any() for rows in changed.values())

    batch = batch_of(4)
    learner = DetectionLearner(detector, [started(ParentLoss(), detector)]).train()
    learner(batch.inputs, batch.samples)['loss_parent'].backward()
    assert all(detector.get_submodule(layer).weight.grad.any() for layer in layers)
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in detector.neck.parameters())


@pytest.mark.parametrize('kind', ['detr', 'rt_detr', 'd_fine', 'yolos'])
def test_a_detector_of_transformers_is_fitted_and_learns_from_the_parent_loss(kind):
    architecture = dict(pytest.importorskip('hub_models').ARCHITECTURES[kind], model_type=kind)
    init_default_scope('mmdet')
    detector = ModelBuilder(dict(type='HubDetector', architecture=architecture, num_classes=6), CLASSES).initial()
    started(NewRows('relatives'), detector)
    changed = changed_by(lambda: started(NewRows('features'), detector, batches=[batch_of(4)]), detector)
    assert changed
    assert all(rows[4].any() and not (rows[:4].any() or rows[6:].any()) for rows in changed.values())

    batch = batch_of(4)
    learner = DetectionLearner(detector, [started(ParentLoss(), detector)]).train()
    learner(batch.inputs, batch.samples)['loss_parent'].backward()
    assert all(layer.module.weight.grad.any() for layer in class_layers(detector, 6))


def test_random_rows_replace_only_the_new_ones():
    detector = LinearDetector(400, 6, has_background=True)
    changed = changed_by(lambda: started(NewRows('random'), detector), detector)
    assert changed['fc_cls.weight'].any(1).nonzero().flatten().tolist() == [4, 5]
    assert detector.fc_cls.weight[4:6].std().item() == pytest.approx(0.01, rel=0.1)


def parent_loss(odds, labels, has_background):
    detector = LinearDetector(len(odds), 4, has_background)
    detector.fc_cls.load_state_dict(dict(weight=torch.eye(len(odds)), bias=torch.zeros(len(odds))))
    method = started(ParentLoss(weight=2), detector, CLASSES[:4])
    with method.watch():
        detector(torch.tensor([odds] * len(labels)).log(), torch.tensor(labels), mode='loss')
    return method.losses(None)['parent'].item()


def test_the_parent_loss_under_a_softmax():
    # Large vehicles have a probability of 0.4, and vehicles of 0.5. The samples are a bus, a car and background.
    bus, car, background = -math.log(0.4 * 0.5), -math.log(0.6 * 0.5), -math.log(0.6 * 0.5)
    expected = 2 * (bus + car + background) / 3
    assert parent_loss([0.1, 0.2, 0.3, 0.1, 0.3], [3, 0, 4, -100], True) == pytest.approx(expected)


def test_the_parent_loss_under_sigmoids():
    # The odds add up to 1 for large vehicles and to 3 for vehicles. The samples are a bus and background.
    bus = 0.25 * (0.5**2 * -math.log(0.5) + 0.25**2 * -math.log(0.75))
    background = 0.75 * (0.5**2 * -math.log(0.5) + 0.75**2 * -math.log(0.25))
    assert parent_loss([2, 1, 0.5, 0.5], [3, 4, -100], False) == pytest.approx(2 * (bus + background))


def test_what_cannot_work_is_refused():
    with pytest.raises(InputError, match='No two of the classes car, person have a parent'):
        started(ParentLoss(), LinearDetector(2, 2, True), CLASSES[:2])
    with pytest.raises(InputError, match='cannot tell which layer of Linear'):
        started(ParentLoss(), nn.Linear(2, 6))
