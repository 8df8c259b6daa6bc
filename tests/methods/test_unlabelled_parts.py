"""The parts that learn without labels, against values worked out on paper."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from mmengine.structures import InstanceData
from support import small_detector, toy_batch

from mmclad.datasets.samplers import ReplayBatchSampler, TrainingData
from mmclad.detection.learner import DetectionLearner
from mmclad.errors import InputError, MmcladError
from mmclad.methods import Batch
from mmclad.methods.domain_pretraining import adapt_statistics, hidden_feature_loss, predict_hidden
from mmclad.methods.mean_teacher import Masking, MeanTeacher
from mmclad.methods.pixels import box_mask, patch_mask, picture
from mmclad.methods.pseudo_labels import WINDOW, ClassThresholds, CollapseWatch, split_by_confidence
from mmclad.methods.restyle import Restyle, restyled, style_of


def detections(*rows):
    rows = torch.tensor(rows)
    return InstanceData(bboxes=rows[:, :4], scores=rows[:, 4], labels=rows[:, 5].long())


def mixed_batch():
    """A replayed image, and then an unlabelled one."""
    inputs, samples = toy_batch([True, False])
    samples[1].set_metainfo(dict(unlabelled=True))
    return Batch.of_samples(inputs, samples)


def set_up(*methods, detector, batch_size=2):
    for method in methods:
        method.run = SimpleNamespace(detector=detector, classes=range(80), batch_size=batch_size, methods=methods)
        method.setup()
    return methods[-1], methods[0].training_data(TrainingData([], [0], unlabelled=[0]))


@pytest.fixture
def detector():
    return small_detector('faster-rcnn_r50')


@pytest.mark.parametrize('seed', range(20))
def test_unlabelled_places_do_not_depend_on_ranks_or_on_where_a_run_starts(seed):
    draw = random.Random(seed)
    ranks, new, replayed, size = draw.randint(1, 3), draw.choice([0, 7]), draw.randint(1, 9), draw.randint(1, 12)
    batch_size = 2 * ranks
    places, start = draw.randint(1, batch_size), draw.randrange(4)

    def batches(first=0, rank=0, world_size=1):
        dataset = SimpleNamespace(dataset=range(new), memory=range(replayed), unlabelled=range(size))
        sampler = SimpleNamespace(dataset=dataset, seed=seed, rank=rank, world_size=world_size)
        steps = range(first, start + size)
        return list(ReplayBatchSampler(sampler, batch_size // world_size, 1, steps, 5, places, start))

    whole = batches()
    unlabelled = [[key.position - new - replayed for key in batch if key.position >= new + replayed] for batch in whole]
    assert list(map(len, unlabelled)) == [0] * start + [places] * size
    assert Counter(position for batch in unlabelled for position in batch) == dict.fromkeys(range(size), places)
    for batch in whole:
        assert {key[2:] for key in batch} == {(batch_size, sum(new <= key.position < new + replayed for key in batch))}
    shares = [batches(len(whole) // 2, rank, ranks) for rank in range(ranks)]
    joined = [sorted(key for share in step for key in share) for step in zip(*shares, strict=True)]
    assert joined == list(map(sorted, whole[len(whole) // 2 :]))


def test_a_threshold_is_where_the_teacher_is_precise_enough():
    thresholds = ClassThresholds(3, 0.6, (0.2, 0.95))
    objects = detections(*([20 * at, 0, 20 * at + 10, 10, 1, at // 4] for at in range(6)))
    found = detections(
        [0, 0, 10, 10, 0.91, 0],  # 1 right of 1, and the one wrong box that is always added
        [20, 0, 30, 10, 0.81, 0],  # 2 of 3
        [21, 0, 31, 10, 0.71, 0],  # 2 of 4: the same object again
        [40, 0, 50, 10, 0.61, 0],  # 3 of 5, which is the last to reach 0.6
        [80, 0, 90, 10, 0.51, 0],  # 3 of 6: another class's object
        [0, 50, 10, 60, 0.41, 0],
        [60, 0, 70, 10, 0.31, 0],  # 4 of 8
        [100, 0, 110, 10, 0.5, 1],  # one lucky box
    )
    thresholds.update(thresholds.count(found, objects), 1)
    assert thresholds.values.tolist() == pytest.approx([0.6, 0.8, 0.8])
    assert thresholds.count(found, objects[:0]).sum((1, 2)).tolist() == [8, 0]
    assert not thresholds.count(found[:0], objects).any()


def default_thresholds(name, scores, is_right):
    """The thresholds after the teacher was tried on boxes of class 0 with these scores."""
    method, _ = set_up(MeanTeacher(), detector=small_detector(name))
    found = detections(*([20 * at, 0, 20 * at + 10, 10, score, 0] for at, score in enumerate(scores.tolist())))
    method._thresholds.update(method._thresholds.count(found, found[is_right]), 1)
    return found, method._thresholds.values


@pytest.mark.parametrize('power', [2, 10, 80])
def test_an_overconfident_teachers_labels_have_the_promised_precision(power):
    draws = torch.rand(2, 2000, generator=torch.Generator().manual_seed(0))
    scores = 1 - draws[0] ** 3
    is_right = draws[1] < scores**power
    is_right[scores > 0.99] &= draws[1][scores > 0.99] < 0.85
    found, thresholds = default_thresholds('faster-rcnn_r50', scores, is_right)
    labels, _ = split_by_confidence(found, thresholds)
    assert len(labels) > 200
    assert is_right[(labels.bboxes[:, 0] / 20).long()].float().mean() >= 0.8


def test_a_teacher_that_is_never_precise_gives_no_labels_and_nor_do_its_rare_classes():
    found, thresholds = default_thresholds('faster-rcnn_r50', torch.ones(40), torch.arange(40) % 2 == 0)
    assert thresholds[:2].tolist() == [1, 1]
    assert list(map(len, split_by_confidence(found, thresholds))) == [0, 40]


@pytest.mark.parametrize(('name', 'least'), [('retinanet_r50', 0.8), ('detr_r50', 0.96)])
def test_without_evidence_a_softmax_detr_needs_a_higher_score(name, least):
    assert default_thresholds(name, torch.tensor([0.1]), torch.tensor([False]))[1].tolist() == pytest.approx(
        [least] * 80
    )


def test_a_box_in_a_crowd_is_neither_right_nor_wrong():
    found = detections([0, 0, 10, 10, 0.9, 0], [20, 0, 30, 10, 0.9, 0], [90, 0, 99, 10, 0.9, 0])
    counts = ClassThresholds(1, 0.8, (0, 1)).count(found, found[:1], detections([0, 0, 50, 50, 1, 0]))
    assert counts.sum((1, 2)).tolist() == [1, 1]


def test_the_histogram_of_a_run_that_an_earlier_release_stopped_is_taken_up():
    thresholds = ClassThresholds(1, 0.8, (0, 1))
    stored = torch.zeros(2, 1, 50)
    stored[1, 0, 30] = 20
    thresholds.restore(stored)
    assert thresholds.values.item() == pytest.approx(0.6)


def test_doubtful_boxes_are_ignored_unless_they_would_cancel_a_label():
    found = detections(
        [10, 10, 20, 20, 0.6, 0],  # a label
        [30, 30, 40, 40, 0.6, 1],  # under its class's threshold
        [2, 2, 28, 28, 0.6, 1],  # around the label
        [12, 12, 15, 15, 0.4, 0],  # a part of it
        [50, 50, 60, 60, 0.34, 0],  # background
        [5, 5, 5, 9, 0.9, 0],  # cut to nothing by the image's edge
    )
    labels, ignored = split_by_confidence(found, torch.tensor([0.5, 0.7]))
    assert (labels.bboxes.tolist(), ignored.bboxes.tolist()) == ([[10, 10, 20, 20]], [[30, 30, 40, 40]])


@pytest.mark.parametrize(('boxes', 'word'), [(0.3, 'vanished: it finds 0.3'), (30, 'exploded: it finds 30.0')])
def test_a_collapse_stops_the_run(boxes, word):
    watch = CollapseWatch()
    for rate in (0, 0.1, 3, 1, 9):  # a teacher that is blind at first may come to see
        watch.add(WINDOW, round(rate * WINDOW))
    with pytest.raises(MmcladError, match=f'{word} .* found 3.0 at first'):
        watch.add(WINDOW, round(boxes * WINDOW))


@pytest.mark.parametrize('name', ['faster-rcnn_r50', 'retinanet_r50', 'detr_r50'])
def test_the_teachers_labels_send_gradient_to_the_student_alone(name):
    student = small_detector(name)
    method, _ = set_up(MeanTeacher(thresholds=(0, 0)), detector=student)
    inputs, samples = toy_batch([False])
    samples[0].set_metainfo(dict(unlabelled=True))
    given = samples[0].gt_instances
    student.parse_losses(DetectionLearner(student, [method]).train()(inputs, samples))[0].backward()
    assert samples[0].gt_instances is not given and len(samples[0].gt_instances) > 1
    assert student.backbone.layer4[0].conv1.weight.grad.abs().sum() > 0
    assert all(weight.grad is None for weight in method._teacher.parameters())


def test_doubtful_boxes_are_ignored_and_a_frame_without_a_label_is_painted_over(detector):
    method, _ = set_up(MeanTeacher(), detector=detector)
    batch = mixed_batch()
    method._label(batch, 1, detections([0, 0, 10, 10, 0.95, 0], [8, 8, 30, 30, 0.7, 1]))
    assert batch.samples[1].ignored_instances.bboxes.tolist() == [[8, 8, 30, 30]]
    method._label(batch, 0, detections([8, 8, 30, 30, 0.7, 1]))
    assert batch.inputs[0].std((1, 2)).max() == 0  # a frame without a label is not taught as background


def test_the_task_ends_with_the_teachers_average(detector):
    method, data = set_up(MeanTeacher(), detector=detector)
    assert (data.unlabelled_per_batch, data.burn_in) == (1, 0.5)
    bias = detector.rpn_head.rpn_cls.bias.detach()
    start = bias.clone()
    bias += 1
    for step in range(1, 11):
        method.after_step(step, 10)
    torch.testing.assert_close(bias, start + 1 - math.exp(-1 / 0.15))


@pytest.mark.parametrize(('share', 'size', 'places'), [(0, 2, 0), (0.5, 1, 1), (0.5, 8, 4), (0.9, 2, 1), (1, 2, 2)])
def test_a_batch_keeps_a_labelled_place_where_it_can(detector, share, size, places):
    assert set_up(MeanTeacher(share), detector=detector, batch_size=size)[1].unlabelled_per_batch == places


def test_masking_hides_objects_of_unlabelled_images_and_keeps_their_labels(detector):
    method, _ = set_up(MeanTeacher(), Masking(patches=0, objects=0.999), detector=detector)
    batch, before = mixed_batch(), mixed_batch().inputs
    method.prepare(batch)
    assert (batch.inputs != before).all(1).sum((1, 2)).tolist() == [0, 32 * 32]
    assert len(batch.samples[1].gt_instances) == 1
    with pytest.raises(InputError, match='List one before it'):
        set_up(Masking(), MeanTeacher(), detector=detector)


def test_masks():
    torch.manual_seed(0)
    image = torch.zeros(3, 200, 330)
    assert patch_mask(image, 20, 0.3).float().mean().item() == pytest.approx(0.3, abs=0.05)
    assert box_mask(torch.tensor([[1.0, 2, 4, 4], [3, 3, 5, 5]]), image).sum() == 6 + 4 - 1
    assert not box_mask(torch.zeros(0, 4), image).any()


def test_a_picture_leaves_the_padding_alone(detector):
    batch = mixed_batch()
    batch.samples[0].set_metainfo(dict(img_shape=(40, 50)))
    with picture(detector, batch, 0) as pixels:
        pixels.fill_(2)
    assert batch.inputs[0, 0, 0, 0].item() == pytest.approx((255 - 123.675) / 58.395)
    assert (batch.inputs != mixed_batch().inputs).any(1).sum((1, 2)).tolist() == [40 * 50, 0]


@pytest.mark.parametrize(('gain', 'light'), [(0.3, [0, 0, 0.05]), (0.25, [0.7] * 3), (1, [0] * 3)], ids=str)
def test_restyling_finds_night_fog_and_no_change(gain, light):
    day = (
        torch.rand(3, 6, 9, generator=torch.Generator().manual_seed(0)).repeat_interleave(8, 1).repeat_interleave(8, 2)
    )
    other = gain * day + torch.tensor(light)[:, None, None]
    torch.testing.assert_close(restyled(day, style_of(other)), other, rtol=0, atol=2e-3)


def test_restyling_adds_the_footages_noise():
    torch.manual_seed(0)
    flat = torch.full((3, 128, 192), 0.5)
    assert restyled(flat, style_of(flat + 0.05 * torch.randn_like(flat))).std().item() == pytest.approx(0.05, rel=0.1)


def test_only_replayed_images_are_restyled(detector):
    method, _ = set_up(Restyle(share=1), detector=detector)
    dark = mixed_batch()
    dark.inputs.fill_(-1.5)
    method.start_task(SimpleNamespace(unlabelled_batches=lambda count: [dark]))
    batch = mixed_batch()
    method.prepare(batch)
    assert batch.inputs.mean((1, 2, 3)).tolist() == pytest.approx([-1.5, 0], abs=0.05)


def test_norm_statistics_become_those_of_the_mix():
    norm = torch.nn.BatchNorm2d(1).eval()  # with a mean of 0 and a variance of 1
    model = torch.nn.ModuleDict(dict(backbone=norm))
    adapt_statistics(model, [SimpleNamespace(inputs=torch.full((1, 1, 2, 2), value)) for value in (2.0, 6.0)], 0.25)
    # The mean is 4 / 4, and the mean square 3 / 4 + 20 / 4.
    assert (norm.running_mean.item(), norm.running_var.item()) == pytest.approx((1, 5.75 - 1))


def test_predicting_hidden_features_trains_the_backbone_alone(detector):
    detector.eval()
    inputs, before = mixed_batch().inputs, {name: value.clone() for name, value in detector.state_dict().items()}
    assert hidden_feature_loss(detector, detector, torch.ones_like(inputs)).item() == pytest.approx(0, abs=1e-5)
    assert len(list(predict_hidden(detector, [SimpleNamespace(inputs=inputs)] * 2, 1e-3))) == 2
    changed = {name.split('.')[0] for name, value in detector.state_dict().items() if not value.equal(before[name])}
    assert changed == {'backbone'}
