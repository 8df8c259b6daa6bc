import json

import pytest
from support import write

from mmclad.config.schema import ScenarioSpec
from mmclad.datasets.checks import check_no_leak
from mmclad.datasets.formats.coco import read_coco
from mmclad.datasets.scenario import Scenario
from mmclad.errors import InputError


def coco():
    return dict(
        images=[
            dict(id=5, file_name='a/one.jpg', width=100, height=50, period='day'),
            dict(id=3, file_name='a/two.jpg', width=100, height=50, period='night'),
            dict(id=9, file_name='a/three.jpg', width=100, height=50, period='day'),
        ],
        annotations=[
            dict(image_id=3, category_id=7, bbox=[1, 2, 3, 4]),
            dict(image_id=5, category_id=0, bbox=[10, 10, 20, 20], iscrowd=1),
            dict(image_id=5, category_id=2, bbox=[0, 0, 5, 5]),
            dict(image_id=5, category_id=7, bbox=[30, 10, 20, 20]),
        ],
        categories=[dict(id=7, name='person'), dict(id=2, name='kite'), dict(id=0, name='car')],
    )


def scenario(root, content=None, **keys):
    if content is not None:
        write(root / 'train.json', content)
    tasks = [dict(name='day', where=dict(period='day')), dict(name='night', where=dict(period='night'))]
    spec = dict(data_root=str(root), classes=['car', 'person'], train=dict(ann_file='train.json'), tasks=tasks)
    return Scenario(ScenarioSpec.model_validate(spec | keys))


def reading(found):
    return [
        [
            (
                frame.path.relative_to(found.root).as_posix(),
                frame.boxes.tolist(),
                frame.labels.tolist(),
                frame.crowd.tolist(),
            )
            for frame in split.frames
        ]
        for split in found.all_splits()
    ]


READING = [
    [('a/one.jpg', [[10, 10, 20, 20], [30, 10, 20, 20]], [0, 1], [True, False]), ('a/three.jpg', [], [], [])],
    [('a/two.jpg', [[1, 2, 3, 4]], [1], [False])],
]


def test_classes_map_by_name_whatever_their_ids_and_order(tmp_path):
    found = scenario(tmp_path, coco())
    assert reading(found) == READING
    assert found.splits('train')[0].category_ids == [0, 7]


def as_people_save_it(content):
    for image in content['images']:
        image.update(id=str(image['id']), file_name=image['file_name'].replace('/', '\\'), width='100', height=50.0)
        image['attributes'] = {'Period': f' {image.pop("period").upper()} '}
    for annotation in content['annotations']:
        annotation.update(category_id=float(annotation['category_id']), bbox=list(map(str, annotation['bbox'])))
        annotation['iscrowd'] = bool(annotation.get('iscrowd'))
    for category in content['categories']:
        category['name'] = f'{category["name"].title()} '
    return json.dumps(content, indent=2).replace('\n', '\r\n') + '\r\n\r\n'


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-8-sig', 'utf-16'])
def test_an_untidy_file_reads_like_a_clean_one(tmp_path, encoding):
    (tmp_path / 'train.json').write_bytes(as_people_save_it(coco()).encode(encoding))
    assert reading(scenario(tmp_path)) == READING


def test_tasks_as_files_and_in_another_order(tmp_path):
    other = coco()
    other['images'], other['annotations'] = other['images'][1:2], other['annotations'][:1]
    write(tmp_path / 'night' / 'labels.json', other)
    tasks = [
        dict(name='listed', where=dict(file_name=['a/three.jpg', 'a/one.jpg'])),
        dict(name='filed', train=dict(ann_file='night\\labels.json', img_dir='night')),
    ]
    found = reading(scenario(tmp_path, coco(), tasks=tasks, order=['filed', 'listed']))
    assert [[frame[0] for frame in split] for split in found] == [['night/a/two.jpg'], ['a/one.jpg', 'a/three.jpg']]


def test_bad_boxes_are_clipped_or_dropped_and_counted(tmp_path, caplog):
    content = coco()
    boxes = [[-10, 40, 30, 30], [5, 5, 0, 9], [5, 5, 9, -2], [120, 5, 9, 9], [90, 0, 10.01, 0.4]]
    content['annotations'] += [dict(image_id=9, category_id=0, bbox=box) for box in boxes]
    found = scenario(tmp_path, content)
    assert reading(found)[0][1][1] == [[0, 40, 20, 10], [90, 0, 10.01, 0.4]]
    found.warn_of_findings()
    assert '1 clipped to their frame, and 3 dropped' in caplog.text


def test_a_filter_value_that_no_image_has_is_a_warning(tmp_path, caplog):
    found = scenario(tmp_path, coco(), tasks=[dict(name='all', where=dict(period=['day', 'nite']))])
    assert len(found.splits('train')[0].frames) == 2
    assert 'no image has period nite' in caplog.text


@pytest.mark.parametrize(
    ('keys', 'message'),
    [
        (dict(tasks=[dict(name='dusk', where=dict(period='dusk'))]), r'matches no image.*day \(2\), night \(1\)'),
        (dict(tasks=[dict(name='day', where=dict(perod='day'))]), 'Did you mean "period"'),
        (dict(classes=['car', 'tram']), 'tram, which no annotation file lists. They list: car, kite, person'),
        (dict(train=dict(ann_file='other.json')), r'other\.json does not exist'),
        (dict(train_fraction=0.5), '"night", train.*cannot be divided'),
        (
            dict(test=dict(ann_file='train.json', img_dir='a/..')),
            r'one\.jpg is in both the train split of "day" and the test',
        ),
    ],
)
def test_a_wrong_scenario_is_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        check_no_leak(scenario(tmp_path, coco(), **keys).all_splits())


def test_the_same_name_in_train_and_test_is_a_leak_only_with_the_same_content(tmp_path):
    for split in ('train', 'test'):
        (tmp_path / split / 'a').mkdir(parents=True)
        (tmp_path / split / 'a' / 'one.jpg').write_text(split)
    splits = {split: dict(ann_file='train.json', img_dir=split) for split in ('train', 'test')}
    check_no_leak(scenario(tmp_path, coco(), **splits).all_splits())
    (tmp_path / 'test' / 'a' / 'one.jpg').write_text('train')
    with pytest.raises(InputError, match='in both'):
        check_no_leak(scenario(tmp_path, **splits).all_splits())


@pytest.mark.parametrize(
    ('key', 'fields', 'message'),
    [
        ('annotations', dict(bbox=[1, 2, 3]), r'annotations\[1\]: "bbox" must be 4 numbers'),
        ('annotations', dict(bbox=[1, 2, 3, float('nan')]), r'annotations\[1\]: "bbox"'),
        ('annotations', dict(bbox=None), r'annotations\[1\] has no "bbox"'),
        ('annotations', dict(image_id=77), r'annotations\[1\] has the image_id 77'),
        ('annotations', dict(category_id=77), r'annotations\[1\] has the category_id 77'),
        ('images', dict(id=5), r'images\[1\] repeats the id 5'),
        ('images', dict(width='wide'), 'width and height of image 3'),
    ],
)
def test_a_wrong_record_is_named(tmp_path, key, fields, message):
    content = coco()
    content[key][1].update(fields)
    with pytest.raises(InputError, match=message):
        read_coco(write(tmp_path / 'train.json', content))


@pytest.mark.parametrize(
    ('text', 'message'), [('', 'not valid JSON'), ('{"images": [{', 'cut off'), ('[]', 'not a COCO')]
)
def test_a_file_that_is_not_coco(tmp_path, text, message):
    (tmp_path / 'train.json').write_text(text)
    with pytest.raises(InputError, match=message):
        read_coco(tmp_path / 'train.json')


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / 'train.json').open('wb') as file:
        file.truncate(2**31 + 1)
    with pytest.raises(InputError, match='limit of 2 GiB'):
        read_coco(tmp_path / 'train.json')
