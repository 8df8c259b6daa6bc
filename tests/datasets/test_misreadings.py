"""Labels that could be read as something else: predictions, shifted classes, other units, other images."""

import json
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from label_files import (
    BOX,
    FORMATS,
    VOC,
    bdd_with,
    bndbox,
    coco,
    coco_with,
    five_cars,
    frames_of,
    kitti_row,
    kitti_with,
    label_studio_with,
    put,
    region,
    voc_with,
    yolo_with,
)

from mmclad.config.experiment import load_experiment
from mmclad.datasets import images
from mmclad.datasets.frames import Frame
from mmclad.datasets.scenario import filtered
from mmclad.deploy.labels import Labels
from mmclad.errors import InputError


def with_score(score):
    return {
        'coco': coco_with(score=score),
        'coco from cvat': coco_with(attributes=dict(score=str(score))),
        'bdd': bdd_with(box2d=dict(x1=10, y1=20, x2=40, y2=30), score=score),
        'voc': voc_with(f'<confidence>{score}</confidence>{bndbox(10, 20, 40, 30)}'),
        'yolo': yolo_with(f'0 .25 .5 .3 .2 {score}'),
        'yolo, tracked': yolo_with(f'0 .25 .5 .3 .2 {score} 1'),
        'yolo, polygon': yolo_with(f'0 .1 .4 .4 .5 .3 .6 .2 .6 {score}'),
        'yolo, tracked polygon': yolo_with(f'0 .1 .4 .4 .5 .3 .6 .2 .6 {score} 3'),
        'yolo, pose': yolo_with(f'0 .25 .5 .3 .2 .2 .5 .98 {score}', 'kpt_shape: [1, 3]'),
        'kitti': kitti_with(kitti_row(score=score)),
    }


SCORED = with_score(0.8) | {'label studio': label_studio_with(annotations=[], predictions=[dict(result=[region()])])}


@pytest.mark.parametrize('files', SCORED.values(), ids=SCORED)
def test_predictions_are_labels_only_once_reviewed(tmp_path, files):
    with pytest.raises(InputError, match=r"detector's predictions.* 1 of its boxes.*--reviewed"):
        frames_of(put(tmp_path, files))
    assert frames_of(tmp_path, reviewed=True)[0].boxes.round(6).tolist() == [BOX]


@pytest.mark.parametrize('files', with_score(1).values(), ids=with_score(1))
def test_a_score_of_one_is_ground_truth(tmp_path, files):
    assert frames_of(put(tmp_path, files))[0].boxes.round(6).tolist() == [BOX]


@pytest.mark.parametrize(
    'content',
    [
        [dict(image_id=1, category_id=1, bbox=BOX, score=0.5)],
        [dict(name='a.jpg', category='car', bbox=BOX, score=0.5)],
        dict(labels=[0], scores=[0.5], bboxes=[BOX]),
    ],
)
def test_a_bare_list_of_results_is_never_labels(refused, tmp_path, content):
    put(tmp_path, {'found.json': content, 'a.jpg': None})
    for place in (tmp_path, tmp_path / 'found.json'):
        assert "detector's predictions" in refused('inspect', '--data', place, '--reviewed')


def test_update_refuses_what_predict_wrote(mmclad, refused, finished_run, tmp_path):
    put(tmp_path, {f'images/{name}.jpg': (160, 96) for name in 'abc'})
    assert mmclad('predict', finished_run, tmp_path / 'images', '--out', tmp_path, '--no-pictures').status == 0
    data = '--data', tmp_path / 'predictions.json'
    assert '--reviewed' in refused('update', finished_run, *data, '--name', 'new', '--work-dir', tmp_path / 'new')
    assert not (tmp_path / 'new' / 'config.py').exists()
    assert mmclad('inspect', finished_run, *data, '--reviewed').status == 0


def test_the_key_for_reviewed_labels_stays_out_of_other_configs(tmp_path):
    plain, reviewed = (load_experiment('demo/finetune', options) for options in ({}, {'scenario.reviewed': True}))
    assert 'reviewed' not in plain.config.scenario
    assert plain.differences(reviewed) == []  # so a stored run can be resumed with it
    assert 'reviewed' not in Labels(str(put(tmp_path, five_cars('coco'))), 'new').scenario(['car'])


def darknet(classes, label=1, **files):
    return {'obj.names': classes, 'a.jpg': None, 'a.txt': f'{label} .25 .5 .3 .2', **files}


@pytest.mark.parametrize(
    ('files', 'message'),
    [
        (darknet('person\n\ncar\nbus\n', 2), r'obj\.names, line 2 is empty'),
        (darknet(' \nperson\ncar'), 'line 1 is empty'),
        (darknet('# classes\nperson\ncar'), 'line 1 is a comment'),
        (darknet('person\ncar', **{'obj.data': 'classes = 3\n'}), 'classes = 3, but obj.names lists 2'),
        (yolo_with('0 .25 .5 .3 .2', 'nc: 2'), 'nc: 2, but "names" lists 1'),
        ({'labels/a.txt': '0 .25 .5 .3 .2', 'images/a.jpg': None}, 'no names for their classes'),
        (coco_with(bbox=[0.1, 0.4, 0.3, 0.2]), 'in fractions'),
        (bdd_with(box2d=dict(x1=0.1, y1=0.4, x2=0.4, y2=0.6)), 'in fractions'),
        (voc_with(bndbox(0.1, 0.4, 0.4, 0.6)), 'in fractions'),
        (kitti_with(kitti_row(corners='0.1 0.4 0.4 0.6')), 'in fractions'),
        (label_studio_with(region(x=0.1, y=0.4, width=0.3, height=0.2)), 'in fractions'),
        (label_studio_with(region(x=400, y=200)), 'in pixels'),
        (yolo_with('0 25 50 30 20'), 'not pixels or percentages'),
        (yolo_with('0 10 20 40 25 20 30'), 'not pixels or percentages'),
    ],
)
def test_shifted_classes_and_wrong_units_are_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        frames_of(put(tmp_path, files))


@pytest.mark.parametrize('classes', ['bus\ncar\n\n\n', '1: car\n\n0: bus', 'bus\n\u200bCar\u00a0', '0 bus\n1 ｃａｒ'])  # noqa: RUF001
def test_a_class_list_that_is_untidy_but_clear(tmp_path, classes):
    assert frames_of(put(tmp_path, darknet(classes)))[0].labels.tolist() == [0]


def test_two_class_lists_in_different_orders_are_refused(tmp_path):
    with pytest.raises(InputError, match=r'classes\.txt numbers the classes in another order'):
        frames_of(put(tmp_path, yolo_with('0 .25 .5 .3 .2') | {'labels/classes.txt': 'bus\ncar'}))
    assert len(frames_of(put(tmp_path, {'labels/classes.txt': 'car\nbus'}))) == 1


def named(name):
    return coco_with() | {'all.json': coco('a.jpg') | dict(categories=[dict(id=1, name=name), dict(id=2, name='cars')])}


@pytest.mark.parametrize(
    ('name', 'meant'),
    [
        *(('Pedestrian', 'person'), ('pedestrians', 'person'), ('pedestrain', 'person'), ('persn', 'person')),
        *(('lorry', 'truck'), ('trcuk', 'truck'), ('buses', 'bus'), ('automobile', 'car')),
        *(('traffic_light', 'traffic light'), ('TrafficLight', 'traffic light'), ('pothole', 'potholes')),
    ],
)
def test_another_name_for_a_class_is_refused_until_it_is_mapped(tmp_path, name, meant):
    classes = ['car', 'person', 'truck', 'bus', 'traffic light', 'potholes']
    with pytest.raises(InputError, match=f'--map "{name}={meant}"'):
        frames_of(put(tmp_path, named(name)), classes=classes)
    assert frames_of(tmp_path, classes=classes, class_map={name: meant})[0].labels.tolist() == [classes.index(meant)]
    assert frames_of(tmp_path, classes=classes, class_map={name: None})[0].labels.tolist() == []


@pytest.mark.parametrize(
    'name', ['cat', 'cart', 'track', 'rain', 'house', 'rider', 'traffic sign', 'class 2', 'lane_b']
)
def test_a_class_that_only_looks_like_one_is_left_out(tmp_path, caplog, name):
    classes = ['bus', 'person', 'truck', 'train', 'horse', 'traffic light', 'class 1', 'lane_a']
    assert frames_of(put(tmp_path, named(name)), classes=classes)[0].labels.tolist() == []
    assert f'the model lacks: {name} (1)' in caplog.text


@pytest.mark.parametrize('value', ['rain', 'riany'])
def test_a_filter_value_that_is_nearly_another_is_refused(value):
    frames = [replace(Frame.unlabelled(0, Path()), attributes=dict(weather=name)) for name in ('clear', 'rainy')]
    with pytest.raises(InputError, match='Did you mean "rainy"'):
        filtered(frames, dict(weather=['clear', value]), 'Task')
    assert filtered(frames, dict(weather=['clear', value, 'rainy']), 'Task') == frames


@pytest.mark.parametrize('name', ['traffic\u00a0light', 'Traffic  light', 'traffic\u202flight\u200b'])
def test_any_space_matches_a_plain_one(mmclad, tmp_path, name):
    files = five_cars('coco')
    files['all.json']['categories'][0]['name'] = name
    found = json.loads(mmclad('inspect', '--data', put(tmp_path, files), '--map', 'traffic light=car', '--json').out)
    assert found['classes'] == ['car']
    assert [image['boxes'] for image in found['tasks'][0]['train']] == [1] * 4


@pytest.mark.parametrize(
    'files',
    [
        voc_with(bndbox(40, 20, 10, 30)),
        voc_with(bndbox(40, 30, 10, 20)),
        kitti_with(kitti_row(corners='10 30 40 20')),
        bdd_with(box2d=dict(x1=40, y1=30, x2=10, y2=20)),
        coco_with(bbox=[40, 20, 10, 30], bbox_mode=0),
        yolo_with('0 .25 .5 -.3 .2'),
        label_studio_with(region(x=40, width=-30)),
    ],
)
def test_corners_in_any_order_give_the_box(tmp_path, files):
    assert frames_of(put(tmp_path, files))[0].boxes.round(6).tolist() == [BOX]


def test_a_box_that_is_written_twice_counts_once(tmp_path, caplog):
    rows = '0 .25 .5 .3 .2\n1 .25 .5 .3 .2\n0 .25 .5 .3 .21\n0 .25 .5 .3 .2\n2 .25 .5 .3 .2'
    put(tmp_path, {'classes.txt': 'car\nperson\nvan', 'a.txt': rows, 'b.txt': rows, 'a.jpg': None, 'b.jpg': None})
    assert [frame.labels.tolist() for frame in frames_of(tmp_path, class_map=dict(van='car'))] == [[0, 1, 0]] * 2
    assert 'Left out 4 copies of boxes' in caplog.text


@pytest.mark.parametrize(
    ('fields', 'is_crowd'),
    [
        (dict(attributes=dict(occluded=False)), False),
        (dict(attributes=dict(occluded=False, is_crowd=True)), True),
        (dict(attributes=dict(occluded=False), segmentation=[]), True),
        ({}, True),
    ],
)
def test_a_mask_from_cvat_is_an_object_and_one_from_coco_a_crowd(tmp_path, fields, is_crowd):
    mask = dict(iscrowd=1, segmentation=dict(size=[50, 100], counts=[520, 10, 4470]))
    assert frames_of(put(tmp_path, coco_with(**mask | fields)))[0].crowd.tolist() == [is_crowd]


@pytest.mark.parametrize('channels', [1, 3])
@pytest.mark.parametrize('bits', [8, 10, 12, 14, 16])
def test_16_bit_images_that_would_look_black_are_refused(tmp_path, bits, channels):
    put(tmp_path, {'classes.txt': 'car', 'a.txt': '0 .25 .5 .3 .2'})
    cv2.imwrite(str(tmp_path / 'a.png'), np.full((50, 100, channels), 2**bits - 1, np.uint16))
    with pytest.raises(InputError, match='nearly black') if bits < 16 else nullcontext():
        assert len(frames_of(tmp_path)) == 1


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'bmp'])
def test_an_image_that_is_cut_off_is_not_whole(tmp_path, suffix):
    path = tmp_path / f'a.{suffix}'
    cv2.imwrite(str(path), np.random.default_rng(0).integers(255, size=(50, 100, 3), dtype=np.uint8))
    content = path.read_bytes()
    for written, is_whole in ((content, True), (content + b'a trailer', True), (content[:-900], False), (b'', False)):
        path.write_bytes(written)
        assert images.is_whole(path) == is_whole


def warnings_of(mmclad, root, files):
    done = mmclad('inspect', '--data', put(root, files))
    assert done.status == 0, done.err
    return done.err


@pytest.mark.parametrize('format_', FORMATS)
def test_labels_and_images_that_disagree_are_counted(mmclad, tmp_path, format_):
    files, is_yolo = five_cars(format_), format_ == 'yolo'

    def without(*endings):
        return {name: content for name, content in files.items() if not name.endswith(endings)}

    assert warnings_of(mmclad, tmp_path / 'whole', files) == ''
    fewer = warnings_of(mmclad, tmp_path / 'fewer', without('f1.jpg', 'f3.jpg'))
    assert ('2 label files that have no image' if is_yolo else '2 of the 5 images are missing') in fewer
    assert '5 of the 5 images are missing' in warnings_of(mmclad, tmp_path / 'none', without('.jpg'))
    more = warnings_of(mmclad, tmp_path / 'more', files | {'images/e1.jpg': None, 'images/e2.png': None})
    assert ('2 images have no boxes' if is_yolo else '2 images lie among the labelled ones') in more
    assert '1 images cannot be read' in warnings_of(mmclad, tmp_path / 'broken', files | {'images/f2.jpg': 'text'})


def test_image_sets_that_disagree_with_the_label_files(mmclad, tmp_path):
    lists = {'ImageSets/Main/train.txt': 'f0\nF1.jpg\nAnnotations/f2\ngone', 'ImageSets/Main/val.txt': 'f3'}
    warnings = warnings_of(mmclad, tmp_path, five_cars('voc') | lists)
    assert '1 images of ImageSets that have no label file: gone' in warnings
    assert '1 label files that ImageSets does not list' in warnings


def test_a_missing_voc_image_is_not_taken_from_another_split(tmp_path):
    (frame,) = frames_of(put(tmp_path, {'train/a.xml': VOC, 'test/a.jpg': None}))
    assert frame.path.is_file()  # the labels' split has no folder of images, so any folder may be meant
    (frame,) = frames_of(put(tmp_path, {'train/b.jpg': None}))
    assert not frame.path.is_file()


@pytest.mark.parametrize(
    ('files', 'message'),
    [
        (five_cars('bdd per image') | {'labels/f2.json': ''}, r'f2\.json is not valid JSON'),
        ({'all.json': '', 'a.jpg': None}, r'all\.json is empty'),
        (coco_with() | {'all.json': coco('a.jpg') | dict(categories=[dict(id=1, name=' ')])}, 'class without a name'),
        (darknet('person\ncar', **{'train.txt': ''}), 'names no image'),
    ],
)
def test_what_a_failed_export_leaves_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        frames_of(put(tmp_path, files))


@pytest.mark.parametrize(
    'others',
    [
        {'label_2/f0.txt': kitti_row(corners='1 1 9 9')},
        {'classes.txt': 'bus\ncar'},
        {'dataset.yaml': 'names: [bus, car]'},
        {'categories.json': [dict(id=1, name='car', supercategory='vehicle')]},
        {'results.json': [dict(image_id=1, category_id=1, bbox=BOX, score=0.5)]},
    ],
)
def test_what_lies_beside_a_coco_file_does_not_hide_it(tmp_path, others):
    frames = frames_of(put(tmp_path, five_cars('coco') | others))
    assert [frame.boxes.tolist() for frame in frames] == [[BOX]] * 5


def test_inspect_tells_of_a_held_out_copy(mmclad, tmp_path):
    images = put(tmp_path, five_cars('coco')) / 'images'
    (images / 'f0.jpg').write_bytes((images / 'f4.jpg').read_bytes())
    assert 'near-duplicate' in warnings_of(mmclad, tmp_path, {})


def test_each_header_is_read_once(mmclad, tmp_path, monkeypatch):
    roots = [put(tmp_path / format_, five_cars(format_)) for format_ in FORMATS]
    opened, real = [], images.Image.open

    def open_for_header(path):
        if sys._getframe(1).f_code is images.read_header.__code__:
            opened.append(path)
        return real(path)

    monkeypatch.setattr(images.Image, 'open', open_for_header)
    for root in roots:
        mmclad('inspect', '--data', root)
    assert len(opened) == len(set(opened)) == 5 * len(FORMATS)
