import base64
from itertools import groupby

import numpy as np
import pytest
from label_files import BOX, frames_of, label_studio_with, put, region, task

from mmclad.datasets.holdout import hold_out
from mmclad.errors import InputError

OTHER = region(x=50)
IN_STORAGE = base64.urlsafe_b64encode(b's3://fleet/drive 1/a b.jpg').decode()


@pytest.mark.parametrize(
    'address',
    [
        '/data/upload/3/0a1b2c3d-a_b.jpg',
        '/data/local-files/?d=home/me/drive%201/a%20b.jpg',
        '/data/local-files/?d=footage%5Cdrive%201%5Ca%20b.jpg',
        'https://files.example/drive%201/a%20b.jpg?signature=x.png',
        's3://fleet/drive 1/a b.jpg',
        f'/tasks/1/resolve/?fileuri={IN_STORAGE}',
        'C:\\footage\\drive 1\\A B.JPG',
    ],
)
def test_an_address_finds_the_local_image(tmp_path, address):
    export = [task(region(), data=dict(note='dusk', frame=address))]
    (frame,) = frames_of(put(tmp_path, {'export.json': export, 'drive 1/a b.jpg': None}))
    assert (frame.path, frame.attributes['note']) == (tmp_path / 'drive 1' / 'a b.jpg', 'dusk')


def split_in_two():
    shape = region()
    names = shape['value'].pop('rectanglelabels')
    return [shape | dict(id='r'), shape | dict(id='r', type='labels', value=shape['value'] | dict(labels=names))]


@pytest.mark.parametrize(
    'content',
    [
        [task(*split_in_two(), dict(type='relation', from_id='r', to_id='r'))],
        [task(region() | dict(score=0.7, origin='prediction'), predictions=[dict(result=[OTHER], score=0.7)])],
        [task(region(), predictions=[17], drafts=[dict(result=[OTHER])])],
        [task(annotations=[dict(result=[region()]), dict(result=[OTHER], was_cancelled=True)])],
        [task(annotations=[dict(result=[region()], ground_truth=True), dict(result=[OTHER])])],
        [
            task(
                annotations=[
                    dict(result=[region()], updated_at='2025-02-01'),
                    dict(result=[OTHER], updated_at='2025-01-01'),
                ]
            )
        ],
        [dict(data=dict(image='a.jpg'), completions=[dict(result=[dict(value=region()['value'])])])],
        [
            dict(
                image='a.jpg',
                id=1,
                annotation_id=4,
                label=[region()['value'] | dict(original_width=100, original_height=50)],
            )
        ],
        task(region()),
        dict(id=4, result=[region()], task=dict(id=1, data=dict(image='a.jpg'))),
    ],
)
def test_one_box_in_each_form_of_export(tmp_path, content):
    (frame,) = frames_of(put(tmp_path, {'export.json': content, 'a.jpg': None}))
    assert (frame.boxes.round(6).tolist(), frame.labels.tolist(), frame.size) == ([BOX], [0], (100, 50))


def test_only_a_submitted_task_without_regions_is_background(tmp_path, caplog):
    tasks = [
        task(region(), image='a.jpg'),
        task(image='b.jpg'),
        task(image='c.jpg', annotations=[dict(result=[], was_cancelled=True)]),
        task(image='d.jpg', annotations=[], predictions=[dict(result=[region()])]),
    ]
    put(tmp_path, {'export.json': tasks, **{f'{name}.jpg': None for name in 'abcd'}})
    for reviewed in (False, True):
        assert [(frame.path.name, len(frame.boxes)) for frame in frames_of(tmp_path, reviewed=reviewed)] == [
            ('a.jpg', 1),
            ('b.jpg', 0),
        ]
    assert 'Left out 2 tasks that nobody has annotated' in caplog.text


def test_a_storage_has_a_file_for_each_annotation(tmp_path):
    files = {f'out/{name}.json': dict(result=[region()], task=dict(data=dict(image=f'{name}.jpg'))) for name in 'ab'}
    frames = frames_of(put(tmp_path, files | {'a.jpg': None, 'b.jpg': None}))
    assert [frame.path for frame in frames] == [tmp_path / 'a.jpg', tmp_path / 'b.jpg']


def test_percentages_follow_a_resized_image(tmp_path):
    (frame,) = frames_of(put(tmp_path, label_studio_with(region()) | {'a.jpg': (200, 150)}))
    assert (frame.boxes.round(6).tolist(), frame.size) == ([[20, 60, 60, 30]], (200, 150))


def test_choices_are_attributes_and_other_regions_are_counted(tmp_path, caplog):
    others = [
        dict(value=dict(rle=[0, 1], brushlabels=['car'])),
        dict(value=dict(x=1, y=2, width=1, keypointlabels=['eye'])),
    ]
    weather = dict(from_name='Weather', value=dict(choices=['rain']))
    (frame,) = frames_of(put(tmp_path, label_studio_with(region(), *others, weather)))
    assert (len(frame.boxes), frame.attributes['weather']) == (1, 'rain')
    assert 'Left out 2 regions' in caplog.text


def test_the_prefix_of_an_upload_does_not_scatter_the_held_out_frames(tmp_path):
    names = [f'{9 - number}0a1b2c3-frame_{number}.jpg' for number in range(10)]
    put(tmp_path, {'export.json': [task(region(), image=name) for name in names], **dict.fromkeys(names)})
    assert [frame.path.name for frame in hold_out(frames_of(tmp_path), 0.2)[1]] == names[-2:]


@pytest.mark.parametrize(
    'address', ['https://files.example/frames/{}', 'https://files.example/get?id={}&token=x', 's3://fleet/{}', '{}']
)
def test_an_address_need_not_end_as_an_image_does(tmp_path, address):
    tasks = [task(region(x=x), image=address.format(name)) for name, x in (('a1', 10), ('b2', 50))]
    frames = frames_of(put(tmp_path, {'export.json': tasks, 'a1.jpg': None, 'b2.png': None}))
    assert [(frame.path.name, frame.boxes[0, 0]) for frame in frames] == [('a1.jpg', 10), ('b2.png', 50)]


def two_cameras(*results, keys=('front', 'rear')):
    data = {key: f'/data/local-files/?d={folder}/0.jpg' for key, folder in zip(keys, ('front', 'rear'), strict=True)}
    return [task(*results, data=data)]


@pytest.mark.parametrize(
    'content',
    [
        two_cameras(OTHER | dict(to_name='rear'), region() | dict(to_name='front')),
        two_cameras(OTHER | dict(to_name='img-2'), region() | dict(to_name='img-1'), keys=('image1', 'image2')),
        [
            task(
                OTHER | dict(item_index=1),
                region() | dict(item_index=0),
                data=dict(views=['front/0.jpg', 'rear/0.jpg']),
            )
        ],
        [
            two_cameras()[0]['data']
            | dict(annotation_id=1, rear_boxes=[OTHER['value']], front_boxes=[region()['value']])
        ],
    ],
)
def test_each_image_of_a_task_has_its_own_boxes(tmp_path, content):
    frames = frames_of(put(tmp_path, {'export.json': content, 'front/0.jpg': None, 'rear/0.jpg': None}))
    assert [(frame.path.parent.name, frame.boxes[:, 0].tolist()) for frame in frames] == [
        ('front', [10]),
        ('rear', [50]),
    ]


def test_an_image_that_is_only_shown_is_not_background(tmp_path):
    files = {'export.json': two_cameras(region() | dict(to_name='rear')), 'front/0.jpg': None, 'rear/0.jpg': None}
    assert [frame.path.parent.name for frame in frames_of(put(tmp_path, files))] == ['rear']


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        (two_cameras(region() | dict(to_name='left')), 'could be any image of its task: front, rear'),
        ([task(region(), image=f'https://files.example/get?n={number}') for number in (1, 2)], 'do not tell'),
        ([task(data=dict(video='/data/upload/1/drive.mp4'))], 'is a video'),
        ([task(region(), image='data:image/png;base64,AAAA')], 'no address of an image'),
    ],
)
def test_a_task_whose_image_is_unclear_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        frames_of(put(tmp_path, {'export.json': content}))


def test_a_brush_mask_gives_its_box_and_a_shape_without_a_class_is_ignored(tmp_path):
    mask = np.zeros((50, 100, 4), np.uint8)
    mask[20:30, 10:25] = mask[22, 39] = 255
    runs = ''.join(f'111{len(list(run)) - 1:016b}{value:08b}' for value, run in groupby(mask.ravel().tolist()))
    bits = f'{mask.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}{runs}0000000'
    rle = [int(bits[at : at + 8], 2) for at in range(0, len(bits) - 7, 8)]
    brush = region() | dict(value=dict(format='rle', rle=rle, brushlabels=['car']))
    (frame,) = frames_of(put(tmp_path, label_studio_with(brush, region(x=50, rectanglelabels=[]))))
    assert frame.boxes[~frame.crowd].tolist() == [BOX]
    assert frame.ignored_boxes.tolist() == [[50, 20, 30, 10]]
