import json
import re

import numpy as np
import pytest
from support import write

CAR, PERSON = [10, 10, 30, 30], [90, 40, 40, 30]
FRACTIONS = dict(image_id=1, category_id=1, bbox=[0.1, 0.1, 0.2, 0.3], score=0.9)


def content(images, classes, **fields):
    """A car in the first image, and a person in the second. Each mapping is from a name to its id."""
    objects = zip(images.values(), classes.values(), (CAR, PERSON), strict=False)
    return dict(
        images=[dict(id=id_, file_name=name, width=160, height=96) for name, id_ in images.items()],
        categories=[dict(id=id_, name=name) for name, id_ in classes.items()],
        annotations=[dict(image_id=image, category_id=label, bbox=box, **fields) for image, label, box in objects],
    )


def predictions(images=('a.jpg', 'b.jpg'), classes=('car', 'person')):
    return content(*({name: id_ for id_, name in enumerate(names, 1)} for names in (images, classes)), score=0.9)


@pytest.fixture
def files(tmp_path):
    truth = write(tmp_path / 'truth.json', content({'day/a.jpg': 2, 'day/b.jpg': 1}, {'car': 2, 'person': 1}))
    return lambda found: (truth, write(tmp_path / 'found.json', found))


@pytest.mark.parametrize(
    'found',
    [
        predictions(),
        predictions(('D:\\fleet\\Day\\A.JPG', 'D:\\fleet\\Day\\B.JPG'), ('Car ', 'PERSON')),
        predictions(('copy/a.jpg', 'copy/b.jpg')),
        [
            dict(image_id=2, category_id=2, bbox=CAR, score=0.9),
            dict(image_id=1, category_id=1, segmentation=[[90, 40, 130, 40, 130, 70]], score=0.9),
        ],
        [
            dict(image_id='a', file_name='a.jpg', category_id=0, category_name='car', bbox=CAR, score=0.9),
            dict(image_id='b', file_name='b.jpg', category_id=1, category_name='person', bbox=PERSON, score=0.9),
        ],
    ],
)
def test_names_go_before_ids(mmclad, files, found):
    done = mmclad('score', *files(found), '--json')
    assert (json.loads(done.out)['mAP50'], done.err) == (pytest.approx(100), '')


def test_predictions_of_other_classes_or_images_are_counted(mmclad, files):
    found = predictions(('a.jpg', 'b.jpg', 'c.jpg'), ('car', 'kite'))
    found['annotations'].append(found['annotations'][0] | dict(image_id=3))
    done = mmclad('score', *files(found), '--json')
    assert json.loads(done.out)['mAP50'] == pytest.approx(50)
    assert 'Left out 1 predictions, as the ground truth lacks their classes: kite' in done.err
    assert 'lacks their images: c.jpg' in done.err


def test_a_class_under_another_name_is_scored(mmclad, files):
    done = mmclad('score', *files(predictions(classes=('cars', 'pedestrian'))), '--json')
    assert json.loads(done.out)['mAP50'] == pytest.approx(100)
    assert '"pedestrian" of' in done.err


def resized(stated, factors):
    found = predictions()
    found['images'][1].update(width=stated[0], height=stated[1])
    found['annotations'][1]['bbox'] = np.multiply(PERSON, factors * 2).tolist()
    return found


@pytest.mark.parametrize(
    'found',
    [
        resized((80, 48), (0.5, 0.5)),
        resized((320, 192), (2, 2)),
        resized((176, 106), (1.1, 106 / 96)),
        resized((80, 48), (1, 1)),
        resized((640, 640), (1, 1)),
    ],
)
def test_predictions_for_another_size_are_scaled_unless_only_the_size_is_wrong(mmclad, files, found):
    assert json.loads(mmclad('score', *files(found), '--json').out)['mAP'] == pytest.approx(100)


@pytest.mark.parametrize('factors', [(1, 1), (0.5, 0.5), (4, 6.67), (0.8, 0.8)])
def test_a_bare_list_for_another_size_is_refused(mmclad, tmp_path, factors):
    random = np.random.default_rng(0)
    boxes = np.hstack([random.uniform(0, (140, 80), (60, 2)), random.uniform(8, 16, (60, 2))])
    records = [dict(image_id=row // 3, category_id=1, bbox=box) for row, box in enumerate(boxes.tolist())]
    truth = content({f'{id_}.jpg': id_ for id_ in range(20)}, dict(car=1)) | dict(annotations=records)
    # Half of the objects are missed, and the rest are found a little off.
    moved = (boxes + random.normal(0, 0.5, boxes.shape)) * (factors * 2)
    found = [record | dict(bbox=box, score=0.5) for record, box in zip(records, moved.tolist(), strict=True)][::2]
    done = mmclad('score', write(tmp_path / 'truth.json', truth), write(tmp_path / 'found.json', found))
    assert done.status == (0 if factors == (1, 1) else 2)
    advised = re.findall(r'by (\d\.\d+)', done.err)
    assert list(map(float, advised)) == ([] if done.status == 0 else pytest.approx(np.divide(1, factors), abs=0.03))


@pytest.mark.parametrize('predicted_id', [0, 1])
def test_an_unused_category_may_have_the_name_of_a_class(mmclad, tmp_path, predicted_id):
    truth = content({'a.jpg': 1}, dict(car=1))
    truth['categories'].insert(0, dict(id=0, name='car', supercategory='none'))
    found = [dict(image_id=1, category_id=predicted_id, bbox=CAR, score=0.9)]
    done = mmclad('score', write(tmp_path / 'truth.json', truth), write(tmp_path / 'found.json', found), '--json')
    assert json.loads(done.out)['mAP50'] == pytest.approx(100)


def test_copies_in_the_ground_truth_are_not_missed_objects(mmclad, tmp_path):
    truth = predictions()
    found = write(tmp_path / 'found.json', truth)
    truth['annotations'] *= 2
    done = mmclad('score', write(tmp_path / 'truth.json', truth), found, '--reviewed', '--json')
    assert json.loads(done.out)['mAP50'] == pytest.approx(100)
    assert 'Left out 2 copies' in done.err


@pytest.mark.parametrize(
    ('found', 'message'),
    [
        (predictions(('x.jpg', 'y.jpg')), 'none of the images'),
        (predictions(('a.jpg', 'c.jpg')), 'lacks 1 images of the ground truth'),
        (resized((640, 640), (4, 4)), 'unclear how their boxes map back'),
        (predictions() | dict(annotations=[*predictions()['annotations'], FRACTIONS]), 'in fractions'),
        (predictions(classes=('0', '1')), 'none of the classes'),
        (predictions(('one/a.jpg', 'two/a.jpg')), 'fit the same one'),
        ([dict(image_id=2, category_id=2, bbox=[0.1, 0.1, 0.2, 0.3], score=0.9)], 'in fractions'),
    ],
)
def test_predictions_that_cannot_be_matched_are_refused(refused, files, found, message):
    assert message in refused('score', *files(found))


def test_predictions_are_no_ground_truth(mmclad, refused, files):
    _, found = files(predictions())
    assert '--reviewed' in refused('score', found, found)
    assert json.loads(mmclad('score', found, found, '--reviewed', '--json').out)['mAP50'] == pytest.approx(100)


def test_names_may_repeat_where_the_ids_agree(mmclad, tmp_path):
    found = predictions()
    found['images'][1]['file_name'] = 'a.jpg'
    file = write(tmp_path / 'found.json', found)
    assert json.loads(mmclad('score', file, file, '--reviewed', '--json').out)['mAP50'] == pytest.approx(100)
