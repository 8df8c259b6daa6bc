"""Large files are read a part at a time, which must give what reading them whole does."""

import json
import random
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pytest
from label_files import BOX, bdd_with, coco, frames_of, put
from PIL import Image
from support import write

from mmclad.datasets import images, sizes
from mmclad.datasets.formats import records
from mmclad.datasets.formats.coco import coco_table, read_coco
from mmclad.datasets.frames import IGNORED, LEFT_OUT, Frame
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections

TRIANGLE = [[10, 20, 40, 25, 20, 30]]
ODD_FIELDS = [
    dict(image_id='2'),
    dict(image_id=2.0),
    dict(bbox=['1', 2, 3, 4]),
    dict(bbox=[0, 0, 0, 0], segmentation=TRIANGLE),
    dict(bbox_mode=0),
    dict(rotation=90),
    dict(area=7),
    dict(area='unknown'),
    dict(iscrowd=1),
    dict(iscrowd='1'),
    dict(iscrowd=2),
    dict(ignore=True),
    dict(score=0.5),
    dict(score=1),
    dict(confidence=0.5),
    dict(track_id=0),
    dict(track_id=-1),
    dict(instance_id='a'),
    dict(attributes=dict(rotation=0.0, occluded=False)),
    dict(attributes=dict(rotation=30, track_id=4)),
    dict(note='}, {"é', parts=[{}, {}, dict(inner=[{}, {}])]),
]


@pytest.fixture(autouse=True)
def as_if_the_files_were_large(monkeypatch):
    monkeypatch.setattr(records, '_RECORDS_AT_ONCE', 7)


def mixed_coco(seed, count=60):
    draw = random.Random(seed)
    plain = (dict(image_id=draw.randint(1, 3), category_id=1, bbox=[at, 2.5, 30, 40]) for at in range(count))
    annotations = [record | (draw.choice(ODD_FIELDS) if draw.random() < 0.3 else {}) for record in plain]
    return coco('') | dict(images=[dict(id=id_, file_name=f'{id_}.jpg') for id_ in (3, 1, 2)], annotations=annotations)


def summary(table):
    columns = ('boxes', 'labels', 'crowd', 'areas')
    return table.scored_boxes, [
        [frame.tracks, *(getattr(frame, key).tolist() for key in columns)] for frame in table.frames
    ]


@pytest.mark.parametrize('seed', range(12))
def test_batches_read_as_the_whole_file_does(tmp_path, seed):
    encoding = ('utf-8', 'utf-8-sig', 'utf-16')[seed % 3]
    text = json.dumps(mixed_coco(seed), indent=seed % 2 or None, ensure_ascii=False)
    (path := tmp_path / 'labels.json').write_text(text, encoding)
    assert isinstance(records.read_outline(path)['annotations'][0], msgspec.Raw) == (encoding == 'utf-8')
    assert summary(read_coco(path)) == summary(coco_table(json.loads(text), path, lambda names: list(map(Path, names))))


@pytest.mark.parametrize(
    ('fields', 'message'),
    [
        (dict(image_id=9), r'annotations\[47\] has the image_id 9, which is not among its images'),
        (dict(category_id=None), r'annotations\[47\] has no "category_id"'),
        (dict(bbox=[1, 2, 3]), r'annotations\[47\]: "bbox" must be 4 numbers, and is \[1, 2, 3\]'),
        (dict(bbox=[1, 2, 3, float('nan')]), r'annotations\[47\]: "bbox" must be 4 numbers'),
    ],
)
def test_a_bad_record_is_named_by_its_place_in_the_whole_file(tmp_path, fields, message):
    content = mixed_coco(0)
    content['annotations'][47] = dict(image_id=1, category_id=1, bbox=BOX) | fields
    with pytest.raises(InputError, match=message):
        read_coco(write(tmp_path / 'labels.json', content))


def test_bdd_takes_numbers_as_text_and_nan_where_it_is_not_read(tmp_path):
    files = bdd_with(box2d=dict(x1='10', y1=20, x2=40.0, y2=30), attributes=[], depth=float('nan'))
    assert frames_of(put(tmp_path, files) / 'all.json')[0].boxes.tolist() == [BOX]


def test_a_bad_bdd_label_is_named_with_its_image_and_key(tmp_path):
    files = bdd_with(box2d=dict(x1=10, y1='top', x2=40, y2=30))
    with pytest.raises(InputError, match=r'the labels of a\.jpg .*\[0\]\.box2d\.y1'):
        frames_of(put(tmp_path, files) / 'all.json')


def test_an_annotation_may_hold_what_strict_json_does_not(tmp_path):
    text = json.dumps(mixed_coco(0)).replace('"category_id"', '"note": "é", "depth": 1e999, "category_id"')
    (tmp_path / 'odd.json').write_text(text, 'latin-1')
    assert summary(read_coco(tmp_path / 'odd.json')) == summary(read_coco(write(tmp_path / 'a.json', mixed_coco(0))))


def test_predictions_are_read_exactly(tmp_path):
    truth, draw = read_coco(write(tmp_path / 'labels.json', mixed_coco(0))), np.random.default_rng(0)
    written = Detections(draw.integers(3, size=40), draw.normal(size=(40, 4)), draw.random(40), np.zeros(40, int))
    path = write(tmp_path / 'found.json', written.to_coco(truth.frames, truth.category_ids))
    assert Detections.read(path, truth).as_lists() == written.as_lists()


def test_ids_too_long_for_a_float_are_not_confused(tmp_path):
    content = coco('') | dict(images=[dict(id=2**53), dict(id=2**53 + 1)], annotations=[])
    found = [dict(image_id=2**53 + 1, category_id=1, bbox=BOX, score=1)]
    truth = read_coco(write(tmp_path / 'labels.json', content))
    assert Detections.read(write(tmp_path / 'found.json', found), truth).images.tolist() == [1]


@pytest.mark.parametrize('options', [{}, dict(progressive=True), dict(comment='x' * 2000), dict(icc_profile=b'x' * 99)])
@pytest.mark.parametrize('mode', ['RGB', 'L', 'CMYK'])
def test_a_jpeg_has_the_size_that_it_was_saved_with_unless_its_header_is_cut_off(tmp_path, mode, options):
    Image.new(mode, (300, 17)).save(path := tmp_path / 'a.jpg', **options)
    assert images.read_header(path) == ((300, 17), 1, True)
    path.write_bytes(path.read_bytes().partition(b'\x01\x2c')[0])  # before the width
    assert images.read_header(path) is None


def test_frames_are_relabelled_and_clipped_together(monkeypatch):
    def frame(size, *rows):
        boxes, labels = np.array(rows, float).reshape(-1, 5)[:, :4], np.array([row[4] for row in rows], int)
        return Frame(0, Path(), size, {}, boxes, labels, np.zeros(len(rows), bool))

    monkeypatch.setattr(sizes, '_FRAMES_AT_ONCE', 3)
    frames = [
        frame((100, 50), [1, 1, 5, 5, 2], [90, 40, 20, 20, 0], [2, 2, 5, 5, 1]),
        frame((100, 50)),
        frame(None, [-4, 0, 900, 5, 0], [3, 3, 0, 5, 0]),
        frame((10, 10), [20, 20, 5, 5, 0], [0, 0, 10.01, 10, 0]),
    ]
    found = sizes.repaired(frames, np.array([1, LEFT_OUT, IGNORED]), 2, counts := Counter())
    assert [np.c_[each.boxes, each.labels, each.crowd].tolist() for each in found] == [
        [[90, 40, 10, 10, 1, 0], [1, 1, 5, 5, 0, 1], [1, 1, 5, 5, 1, 1]],
        [],
        [[0, 0, 896, 5, 1, 0]],
        [[0, 0, 10.01, 10, 1, 0]],
    ]
    assert counts == dict(clipped=2, dropped=2)
