"""Slices against pycocotools."""

from pathlib import Path

import numpy as np
import pytest
from reference import pycocotools_evaluation, random_problem
from support import write

from mmclad.config.schema import EvaluationSpec
from mmclad.datasets.formats.coco import read_coco
from mmclad.datasets.frames import Frame, relabel
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections, Predicted, pool_distinct
from mmclad.evaluation.slices import SIZES, AttributeIndex, Slice, slice_scores


def problem(seed):
    """Boxes of all three sizes, some exactly on a border, and areas that are a mask's and not the box's."""
    truth, found = random_problem(seed)
    random = np.random.default_rng(seed)
    for box in (*truth['annotations'], *found):
        box['bbox'] = [8 * value for value in box['bbox']]
    for box in truth['annotations']:
        box['area'] = float(random.choice([64 * box['area'], 20 * box['area'], 32**2, 96**2]))
    for number, image in enumerate(truth['images']):
        image['attributes'] = dict(Weather=['rainy', ' Rainy', 'clear', None][number % 4])
    return truth, found


def scored(tmp_path, truth, found, *by):
    table = read_coco(write(tmp_path / 'truth.json', truth))
    detections = Detections.read(write(tmp_path / 'found.json', found), table)
    return slice_scores(Predicted(table.frames, detections), by, table.classes, EvaluationSpec())


def assert_equal_scores(ours, evaluation, size):
    for index, id_ in enumerate(evaluation.params.catIds):
        by_iou = 100 * evaluation.eval['precision'][:, :, index, size, -1].mean(axis=1)
        of_class = ours['per_class'][evaluation.cocoGt.cats[id_]['name']]
        expected = [by_iou[0], by_iou.mean()] if by_iou[0] >= 0 else [None, None]
        assert [of_class['mAP50'], of_class['mAP']] == pytest.approx(expected, abs=1e-9)
    wanted = evaluation.params.areaRng[size]
    assert ours['boxes'] == sum(
        (image['gtIgnore'] == 0).sum() for image in evaluation.evalImgs if image and image['aRng'] == wanted
    )
    assert ours['too_small'] == (ours['boxes'] < 20)


@pytest.mark.parametrize('seed', range(10))
def test_slices_equal_pycocotools(tmp_path, seed):
    truth, found = problem(seed)
    slices = scored(tmp_path, truth, found, 'size', 'WEATHER', 'size, weather')
    rainy = [image['id'] for number, image in enumerate(truth['images']) if number % 4 < 2]
    whole, in_rain = pycocotools_evaluation(truth, found), pycocotools_evaluation(truth, found, rainy)
    assert {value: part['images'] for value, part in slices['weather'].items()} == {'clear': 3, 'rainy': 6, '(none)': 3}
    assert_equal_scores(slices['weather']['rainy'], in_rain, 0)
    for number, size in enumerate(SIZES, 1):
        assert_equal_scores(slices['size'][size], whole, number)
        assert_equal_scores(slices['size,weather'][f'{size},rainy'], in_rain, number)
        assert slices['size'][size]['mAP'] == pytest.approx(100 * whole.stats[2 + number], abs=1e-9)


def test_an_area_follows_its_box_and_one_that_is_left_out_is_the_boxs(tmp_path):
    boxes = [
        dict(image_id=1, category_id=id_, bbox=[0, 0, 4, 5], **area)
        for id_, area in enumerate([{}, dict(area=0), dict(area=7)])
    ]
    truth = dict(images=[dict(id=1)], annotations=boxes, categories=[dict(id=id_, name=f'c{id_}') for id_ in range(3)])
    (frame,) = read_coco(write(tmp_path / 'truth.json', truth)).frames
    assert frame.areas.tolist() == [20, 20, 7]
    assert relabel(frame, np.array([-2, -1, 0]), 2).areas.tolist() == [7, 20, 20]


def frame(name, labels=(), **attributes):
    boxes = np.ones((len(labels), 4))
    return Frame(name, Path(name), None, attributes, boxes, np.array(labels, int), np.zeros(len(labels), bool))


def test_pooling_counts_an_image_once_and_only_for_the_classes_that_it_has_labels_of():
    def predicted(*frames):
        images, labels = np.repeat(range(len(frames)), 3), np.tile(range(3), len(frames))
        return Predicted(frames, Detections(images, np.ones((len(images), 4)), np.ones(len(images)), labels))

    parts = [predicted(frame('a', [0]), frame('b', [1])), predicted(frame('b', [1, 2]), frame('c', [2]))]
    pooled = pool_distinct(parts, [[0, 1], [1, 2]])
    assert [part.labels.tolist() for part in pooled.frames] == [[0], [1, 2], [2]]
    assert [pooled.found.of_image(image).labels.tolist() for image in range(3)] == [[0, 1], [0, 1, 2], [1, 2]]


def test_a_key_with_too_many_values_is_refused():
    with pytest.raises(InputError, match='would make 1001 slices, and the limit is 1000'):
        AttributeIndex([frame('a', time=time) for time in range(1001)]).slices(['time'])


def test_a_slice_is_read_however_it_is_typed():
    assert str(Slice.parse(' Size : SMALL, Time:12:30 ')) == 'small,time:12:30'
    for text in ('tiny', 'rainy', '', 'small,large', 'weather:'):
        with pytest.raises(InputError, match='is no slice'):
            Slice.parse(text)
