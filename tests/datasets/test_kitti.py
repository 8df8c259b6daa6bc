import re

import pytest
from label_files import BOX, frames_of, kitti_row, kitti_with, put

from mmclad.deploy.labels import Labels
from mmclad.errors import InputError

DONT_CARE = 'DontCare -1 -1 -10 50 5 70 15 -1 -1 -1 -1000 -1000 -1000 -10\n'


def download(root):
    """The layout of the object benchmark, in which every folder numbers its files from 0."""
    files = {'readme.txt': 'The 15 columns are', 'ImageSets/test.txt': '000000\n000001'}
    for name in ('000000', '000001', '000002'):
        files[f'training/label_2/{name}.txt'] = kitti_row() + DONT_CARE
        files[f'training/calib/{name}.txt'] = f'P0:{" 7.07e+02" * 14}'
        files |= dict.fromkeys(
            f'{folder}/{name}.png' for folder in ('training/image_2', 'training/image_3', 'testing/image_2')
        )
    return put(root, files)


@pytest.mark.parametrize('place', ['', 'training', 'training/label_2'])
def test_the_download_gives_the_left_camera_and_ignores_dont_care(tmp_path, caplog, place):
    frames = frames_of(download(tmp_path) / place)
    assert [frame.path for frame in frames] == sorted((tmp_path / 'training' / 'image_2').iterdir())
    assert frames[0].boxes.tolist() == [BOX, [50, 5, 20, 10], [50, 5, 20, 10]]
    assert (frames[0].labels.tolist(), frames[0].crowd.tolist()) == ([0, 0, 1], [False, True, True])
    assert re.findall(r'(\d+) (?:images|files)', caplog.text) == {'': ['6'], 'training': ['3']}.get(place, [])


def test_a_missing_image_is_not_taken_from_another_camera_or_split(tmp_path):
    (download(tmp_path) / 'training' / 'image_2' / '000001.png').unlink()
    assert [frame.path.is_file() for frame in frames_of(tmp_path)] == [True, False, True]


def test_image_sets_give_the_splits_and_dont_care_is_no_class(mmclad, tmp_path):
    put(download(tmp_path), {'ImageSets/train.txt': '000000\n000002\n', 'ImageSets/val.txt': '000001\n'})
    done = mmclad('inspect', '--data', tmp_path)
    assert [line.split() for line in done.out.splitlines()] == [
        ['task', 'split', 'images', 'boxes', 'car', 'ignored'],
        ['data', 'train', '2', '4', '2', '2'],
        ['data', 'val', '1', '2', '1', '1'],
    ]
    table, _ = Labels(str(tmp_path), 'kitti').as_written()  # what --add-classes chooses from
    assert {table.classes[label] for frame in table.frames for label in frame.labels} == {'car'}


@pytest.mark.parametrize(
    'files',
    [
        kitti_with('\ufeff\r\n' + kitti_row('CAR').replace(' ', '\t').replace('\n', '\r\n\r\n')),
        kitti_with('car 0 0 0 10 20 40 30'),
        kitti_with(kitti_row('Car', score='1.0')) | {'classes.txt': 'bus\ncar'},
        {'a.txt': kitti_row(), 'a.jpg': None},
        {'labels/a.txt': kitti_row(), 'data/a.jpg': None},
        {'data_object_label_2/training/label_2/a.txt': kitti_row()}
        | dict.fromkeys(f'data_object_image_2/{split}/image_2/a.png' for split in ('training', 'testing')),
    ],
)
def test_one_box_as_each_tool_saves_it(tmp_path, files):
    (frame,) = frames_of(put(tmp_path, files))
    assert frame.path == tmp_path / next(name for name, content in files.items() if content is None)
    assert (frame.boxes.tolist(), frame.labels.tolist(), frame.size) == ([BOX], [0], (100, 50))


def test_a_name_with_a_space_and_an_empty_file(tmp_path):
    files = kitti_with('') | {'training/label_2/b.txt': kitti_row('Traffic light'), 'training/image_2/b.png': None}
    assert [frame.labels.tolist() for frame in frames_of(put(tmp_path, files), classes=['car', 'traffic light'])] == [
        [],
        [1],
    ]


def test_tracking_labels_have_a_file_for_each_sequence(tmp_path):
    rows = f'0 7 {kitti_row()}0 -1 {DONT_CARE}12 7 {kitti_row()}'
    images = [f'image_02/0003/{name}.png' for name in ('000000', '000012')]
    frames = frames_of(
        put(tmp_path, {'label_02/0003.txt': rows, **dict.fromkeys(images), 'image_02/0004/000000.png': None})
    )
    assert [(frame.path, frame.tracks) for frame in frames] == [(tmp_path / image, ('7',)) for image in images]


def test_a_short_row_is_named(tmp_path):
    with pytest.raises(InputError, match=r'a\.txt, line 2: a KITTI row has a class and 14 numbers'):
        frames_of(put(tmp_path, kitti_with(kitti_row() + 'Car 0 0 0 10 20')))
