"""Which of a folder's labels make which split. Each image is used, whatever its subset or clip is called."""

import os
import re
import subprocess
import sys
from collections import Counter

import pytest
from label_files import BOX, FORMATS, VOC, coco, five_cars, frames_of, put

ROW = '0 .25 .5 .3 .2'


def names_in(path, split='train', **keys):
    return sorted(
        frame.path.stem for frame in frames_of(path, split, **keys) if frame.path.is_file() and len(frame.boxes)
    )


def project(format_, subsets):
    """A CVAT project with an image for each subset, of the subset's name."""
    files = {}
    for name in subsets:
        files |= {
            'coco': {f'annotations/instances_{name}.json': coco(f'{name}.jpg'), f'images/{name}/{name}.jpg': None},
            'voc': {f'Annotations/{name}.xml': VOC, f'JPEGImages/{name}.jpg': None, f'ImageSets/Main/{name}.txt': name},
            'darknet': {'obj.names': 'car', f'{name}.txt': f'data/obj_{name}_data/{name}.jpg'}
            | {f'obj_{name}_data/{name}.jpg': None, f'obj_{name}_data/{name}.txt': ROW},
            'ultralytics': {'data.yaml': 'names: [car]\n' + ''.join(f'{key}: {key}.txt\n' for key in subsets)}
            | {f'{name}.txt': f'data/images/{name}/{name}.jpg', f'images/{name}/{name}.jpg': None}
            | {f'labels/{name}/{name}.txt': ROW},
            'cvat': {f'images/{name}/{name}.jpg': None},
        }[format_]
    box = '<box label="car" xtl="10" ytl="20" xbr="40" ybr="30"/>'
    images = ''.join(f'<image name="{name}.jpg" subset="{name}">{box}</image>' for name in subsets)
    return files | ({'annotations.xml': f'<annotations>{images}</annotations>'} if format_ == 'cvat' else {})


@pytest.mark.parametrize('format_', ['coco', 'voc', 'darknet', 'ultralytics', 'cvat'])
@pytest.mark.parametrize('trained', [['Train', 'default', 'night'], ['default', 'night']])
def test_subsets_of_other_names_are_trained_on(tmp_path, format_, trained):
    put(tmp_path, project(format_, [*trained, 'Validation']))
    assert (names_in(tmp_path), names_in(tmp_path, 'val')) == (trained, ['Validation'])


def test_files_that_are_read_together_keep_their_own_images_and_classes(tmp_path):
    files = {f'annotations/instances_{name}.json': coco('0.jpg') for name in ('day', 'night')}
    files['annotations/instances_night.json']['categories'] = [dict(id=2, name='Car'), dict(id=1, name='person')]
    frames = frames_of(put(tmp_path, files | {'images/day/0.jpg': None, 'images/night/0.jpg': None}))
    assert [(frame.id, frame.path.parent.name, frame.labels.tolist()) for frame in frames] == [
        (1, 'day', [0]),
        (2, 'night', [1]),
    ]


@pytest.mark.parametrize(
    ('other', 'reason'),
    [
        (coco('a.jpg'), 'labels images that train.json labels too'),
        (coco('b.jpg') | dict(annotations=[]), 'has no box in its 1 images'),
        (coco('b.jpg') | dict(annotations=[dict(image_id=1, category_id=1, bbox=BOX, score=0.5)]), 'holds a detector'),
        (dict(labels=['car']), 'is in no format'),
    ],
)
def test_a_file_that_cannot_join_a_split_is_named_with_the_reason(tmp_path, caplog, other, reason):
    assert names_in(put(tmp_path, {'train.json': coco('a.jpg'), 'all.json': other, 'a.jpg': None, 'b.jpg': None})) == [
        'a'
    ]
    assert f'all.json, which {reason}' in caplog.text


@pytest.mark.parametrize(
    ('folders', 'held_out'),
    [
        (['highway', 'test_drive', 'train_station'], []),
        (['highway', 'test_drive'], []),
        (['train/highway', 'train/test_drive', 'test/train_station'], ['test/train_station']),
        (['highway', 'night_train', 'night_test'], ['night_test']),
        (['day_train', 'night_test'], ['night_test']),
        (['highway', 'test2017'], ['test2017']),
    ],
)
@pytest.mark.parametrize('label', [{'xml': VOC}, {'txt': ROW}], ids=['voc', 'yolo'])
def test_a_clip_may_have_the_word_for_a_split_in_its_name(tmp_path, folders, held_out, label):
    files = {f'{folder}/0.{suffix}': text for folder in folders for suffix, text in (label | dict(jpg=None)).items()}
    put(tmp_path, files | {'classes.txt': 'car'})
    for split, expected in dict(train=set(folders) - set(held_out), test=set(held_out or folders)).items():
        assert {frame.path.parent.relative_to(tmp_path).as_posix() for frame in frames_of(tmp_path, split)} == expected


@pytest.mark.parametrize(
    ('lists', 'train', 'val'),
    [
        (dict(train='a', val='b', trainval='abc', test='d'), 'ac', 'b'),
        (dict(train='a', trainval='abc', test='d'), 'a', 'bc'),
        (dict(val='b', trainval='abc', car_train='d'), 'ac', 'b'),
    ],
)
def test_trainval_is_used_and_can_be_named(tmp_path, lists, train, val):
    files = {f'ImageSets/Main/{name}.txt': '\n'.join(images) for name, images in lists.items()}
    put(tmp_path, files | {f'Annotations/{name}.xml': VOC for name in 'abcd'})
    put(tmp_path, {f'JPEGImages/{name}.jpg': None for name in 'abcd'})
    assert (names_in(tmp_path), names_in(tmp_path, 'val')) == (list(train), list(val))
    assert names_in(tmp_path / 'ImageSets' / 'Main' / 'trainval.txt') == list('abc')


def counts_in(text):
    return {kind: int(count) for count, kind in re.findall(r'(\d+) (images lie|images are of|videos|files that)', text)}


@pytest.mark.parametrize('format_', FORMATS)
def test_all_that_is_not_used_under_a_folder_is_counted(mmclad, tmp_path, format_):
    others = {'old/a.json': dict(shapes=[]), 'old/b.csv': 'a.jpg,1,2,3,4', 'export.zip': '', 'README.txt': 'Notes'}
    put(
        tmp_path,
        five_cars(format_) | others | {'images/a.heic': '', 'old/drive.TS': '', 'old/camera.json': dict(fps=9)},
    )
    # YOLO takes an image without a label file as empty.
    spare = {} if format_ == 'yolo' else {'images/x.jpg': None, 'more/clip/y.png': None}
    expected = {'images lie': len(spare), 'images are of': 1, 'videos': 1, 'files that': 3}
    assert counts_in(mmclad('inspect', '--data', put(tmp_path, spare)).err) == +Counter(expected)


def test_only_the_paths_that_were_given_are_counted(mmclad, tmp_path):
    put(tmp_path, five_cars('coco') | {'images/night/a.jpg': None, 'holidays/b.jpg': None, 'holidays/c.mp4': ''})
    assert mmclad('inspect', '--data', tmp_path / 'all.json').err == ''
    done = mmclad('inspect', '--data', tmp_path / 'all.json', '--images', tmp_path / 'images')
    assert counts_in(done.err) == {'images lie': 1}


@pytest.mark.parametrize('format_', ['coco', 'darknet', 'ultralytics', 'cvat'])
def test_a_split_that_is_not_read_is_named_once(mmclad, tmp_path, format_):
    done = mmclad('inspect', '--data', put(tmp_path, project(format_, ['Train', 'Validation', 'Test'])))
    assert re.fullmatch(r'warning: The test split \(.*\) is not used here\. mmclad test --data .*\n', done.err)


def test_a_darknet_list_can_be_named(tmp_path):
    assert names_in(put(tmp_path, project('darknet', ['train', 'night'])) / 'night.txt') == ['night']


def test_a_run_in_the_data_folder_is_not_taken_for_labels(tmp_path):
    run = {'run/run.json': {}, 'run/config.py': '', 'run/predictions/truth.json': coco('b.jpg')}
    assert names_in(put(tmp_path, {'all.json': coco('a.jpg'), 'a.jpg': None, 'b.jpg': None} | run)) == ['a']


@pytest.mark.parametrize(
    'text', ['train:\u00a0my\u00a0images\nnames:\u00a0[car]', 'train\u00a0: my images\nnames\u202f:\n\u00a0 - car']
)
def test_a_no_break_space_in_yaml_is_a_space(tmp_path, text):
    assert names_in(put(tmp_path, {'data.yaml': text, 'my\u00a0images/a.jpg': None, 'my\u00a0images/a.txt': ROW})) == [
        'a'
    ]


@pytest.mark.skipif(sys.platform == 'darwin', reason='its file names are always UTF-8')
@pytest.mark.parametrize('locale', [dict(LC_ALL='C.UTF-8'), dict(LC_ALL='C', PYTHONUTF8='0', PYTHONCOERCECLOCALE='0')])
def test_accents_are_read_in_any_encoding_of_names_and_any_locale(tmp_path, locale):
    content = coco('café.jpg') | dict(categories=[dict(id=1, name='piéton')])
    content['images'].append(dict(id=2, file_name='über.jpg'))
    content['annotations'].append(dict(image_id=2, category_id=1, bbox=BOX))
    put(tmp_path, {'all.json': content, 'a.jpg': None, 'b.jpg': None})
    (tmp_path / 'a.jpg').rename(tmp_path / os.fsdecode('café.jpg'.encode('latin-1')))
    (tmp_path / 'b.jpg').rename(tmp_path / os.fsdecode('über.jpg'.encode()))
    command = [sys.executable, '-m', 'mmclad', 'inspect', '--data', tmp_path, '--draw', tmp_path / '.drawn']
    done = subprocess.run(command, capture_output=True, env=os.environ | locale, check=False)
    assert done.returncode == 0 and b'warning' not in done.stderr, done.stderr
    assert len(list((tmp_path / '.drawn').glob('*.jpg'))) == 2
