"""Labels of footage: MOT, CVAT's XML, and frames that exist only in a video file.

Each frame shows its number, and has a box that starts at that number, so a box on another frame shows.
"""

import json
import re
import tempfile
from fractions import Fraction

import cv2
import numpy as np
import pytest
from label_files import BOX, frames_of, kitti_row, put
from support import read, shared
from videos import encode, number_of, numbered

from mmclad.demo.scenes import NIGHT_IMAGES, NIGHT_LABELS, write_scenes
from mmclad.errors import InputError

COUNT = 12
SIZE = dict(width=48, height=32)


def mot(numbers=range(COUNT), end='1,1,1.0'):
    return ''.join(f'{number + 1},7,{number},4,30,20,{end}\n' for number in numbers)


def box(number, **keys):
    keys = dict(frame=number, xtl=number, ytl=4, xbr=number + 30, ybr=24, outside=0, keyframe=1) | keys
    return '<box {}/>'.format(' '.join(f'{key}="{value}"' for key, value in keys.items()))


def cvat_task(start=0, stop=COUNT - 1, more='<source>drive.mp4</source>'):
    size = '<original_size><width>48</width><height>32</height></original_size>'
    return f'<task><start_frame>{start}</start_frame><stop_frame>{stop}</stop_frame>{size}{more}</task>'


def cvat(meta, *tracks):
    tracks = (
        shapes if shapes.startswith('<track') else f'<track id="7" label="Car">{shapes}</track>' for shapes in tracks
    )
    return f'<?xml version="1.0"?>\n<annotations><meta>{meta}</meta>{"".join(tracks)}</annotations>'


def coco(record, numbers=range(COUNT), **keys):
    return dict(
        images=[dict(id=number, **SIZE) | record(number) for number in numbers],
        annotations=[dict(image_id=number, category_id=1, bbox=[number, 4, 30, 20]) for number in numbers],
        categories=[dict(id=1, name='car')],
        **keys,
    )


def voc(number):
    corners = f'<xmin>{number}</xmin><ymin>4</ymin><xmax>{number + 30}</xmax><ymax>24</ymax>'
    return f'<annotation><object><name>car</name><bndbox>{corners}</bndbox></object></annotation>'


def read_back(path, **keys):
    """The number that each frame shows, after a check that its box is the one drawn on it."""
    frames = frames_of(path, **keys)
    numbers = [number_of(cv2.imread(str(frame.path))) for frame in frames]
    assert np.concatenate([frame.boxes for frame in frames]).round(4).tolist() == [[at, 4, 30, 20] for at in numbers]
    assert {frame.size for frame in frames} == {(48, 32)}
    return numbers


def save_frames(folder, pattern, first=0):
    folder.mkdir(parents=True)
    for number, picture in enumerate(numbered(COUNT), first):
        cv2.imwrite(str(folder / pattern.format(number)), picture)


EVERY = range(COUNT)
SOME = [2, 3, 7, 10]
OF_A_VIDEO = {
    'mot': ({'gt/gt.txt': mot(), 'gt/labels.txt': 'car\nperson'}, EVERY),
    'cvat': ({'annotations.xml': cvat(cvat_task(), ''.join(map(box, EVERY)))}, EVERY),
    'cvat, key frames': ({'annotations.xml': cvat(cvat_task(), box(0) + box(COUNT - 1))}, EVERY),
    'cvat, a step': (
        {'annotations.xml': cvat(cvat_task(2, 10, '<frame_filter>step=4</frame_filter>'), box(2) + box(10))},
        [2, 6, 10],
    ),
    'coco, named video': (
        {'a.json': coco(lambda at: dict(file_name=f'{at:06}.jpg', frame_id=at), SOME, info=dict(video='drive.mp4'))},
        SOME,
    ),
    'coco, its start': ({'a.json': coco(lambda at: {}, range(5), info=dict(video='D:\\clips\\Drive.MP4'))}, range(5)),
    'coco, list of videos': (
        {
            'a.json': coco(
                lambda at: dict(file_name=f'{at}.png', video_id=3, frame_id=at), videos=[dict(id=3, name='drive')]
            )
        },
        EVERY,
    ),
    'coco, from 1': ({'drive.json': coco(lambda at: dict(file_name=f'{at + 1:04}.jpg'))}, EVERY),
    'coco of cvat': ({'a.json': coco(lambda at: dict(file_name=f'frame_{at:06}.PNG'))}, EVERY),
    'coco of select': ({'a.json': coco(lambda at: dict(file_name=f'drive_{at:06}.jpg'), SOME)}, SOME),
    'kitti': ({'drive.txt': ''.join(f'{at} 7 {kitti_row(corners=f"{at} 4 {at + 30} 24")}' for at in SOME)}, SOME),
    'voc': ({f'Annotations/frame_{at:06}.xml': voc(at) for at in SOME}, SOME),
    'yolo': (
        {f'labels/frame_{at:06}.txt': f'0 {(at + 15) / 48} {14 / 32} {30 / 48} {20 / 32}' for at in SOME}
        | {'classes.txt': 'car'},
        SOME,
    ),
}


@pytest.mark.parametrize(('files', 'numbers'), OF_A_VIDEO.values(), ids=OF_A_VIDEO)
def test_boxes_land_on_their_frames_of_a_video(tmp_path, caplog, files, numbers):
    encode(tmp_path / 'drive.mp4', numbered(COUNT))
    assert read_back(put(tmp_path, files)) == list(numbers)
    rest = COUNT - len(numbers)
    assert re.findall(r'(\d+) of the 12 frames of \S+ are not in these labels', caplog.text) == [str(rest)] * bool(rest)


@pytest.mark.parametrize(('pattern', 'first'), [('{:06}.jpg', 1), ('{:08}.png', 0), ('frame_{}.PNG', 0)])
@pytest.mark.parametrize('place', ['', 'seq', 'seq/gt/gt.txt'])
def test_mot_with_its_frames_on_disk(tmp_path, pattern, first, place):
    save_frames(tmp_path / 'seq' / 'img1', pattern, first)
    put(tmp_path, {'seq/gt/gt.txt': '\ufeff' + mot().replace('\n', '\r\n'), 'seq/gt/labels.txt': 'Car\n'})
    assert read_back(tmp_path / place) == list(EVERY)


def test_the_classes_and_flags_of_motchallenge(tmp_path):
    rows = '1,1,10,20,30,10,1,1,0.5\n1,2,50,20,30,10,0,7,1\n3,3,10,20,30,10,0,3,1'
    files = {'train/A/gt/gt.txt': rows, 'train/A/seqinfo.ini': '[Sequence]\nimDir=im\nseqLength=4\nimWidth=100'}
    frames = frames_of(
        put(tmp_path, files | {f'train/A/im/00000{at}.jpg': None for at in '1234'}), classes=['pedestrian', 'car']
    )
    assert [(frame.labels.tolist(), frame.crowd.tolist()) for frame in frames] == [
        ([0, 0], [False, True]),
        ([], []),
        ([1], [True]),
        ([], []),
    ]
    assert (frames[0].boxes[0].tolist(), frames[0].tracks, frames[0].attributes['sequence']) == (BOX, ('1', '2'), 'A')


def test_each_sequence_of_a_folder_has_its_own_video(tmp_path):
    for name, pictures in dict(a=numbered(COUNT), b=numbered(COUNT)[:5]).items():
        encode(tmp_path / name / 'video.mkv', pictures)
        put(tmp_path, {f'{name}/gt/gt.txt': mot(range(len(pictures)), '-1,-1,-1,-1')})
    assert read_back(tmp_path, class_map=dict(object='car')) == [*EVERY, *range(5)]


def test_a_cvat_track_ends_where_it_is_outside(tmp_path):
    save_frames(tmp_path / 'images', 'frame_{:06}.PNG')
    shapes = box(1) + box(2, keyframe=0) + box(3, outside=1) + box(9) + box(10, outside=1)
    frames = frames_of(put(tmp_path, {'annotations.xml': cvat(cvat_task(), shapes)}))
    assert len(frames) == COUNT
    assert [(number_of(cv2.imread(str(frame.path))), frame.tracks) for frame in frames if len(frame.boxes)] == [
        (number, ('7',)) for number in (1, 2, 9)
    ]


def test_a_cvat_project_numbers_on_from_task_to_task(tmp_path):
    tasks = [
        cvat_task(more=f'<id>{id_}</id><subset>{subset}</subset><source>{id_}.mp4</source>')
        for id_, subset in enumerate(('Train', 'Train', 'Test'))
    ]
    tracks = [
        f'<track id="{id_}" label="car" task_id="{id_}" subset="{subset}">'
        f'{box(0, frame=first)}{box(11, frame=first + 11)}</track>'
        for id_, (subset, first) in enumerate((('Train', 0), ('Train', COUNT), ('Test', 0)))
    ]
    for id_ in range(3):
        encode(tmp_path / f'{id_}.mp4', numbered(COUNT))
    put(tmp_path, {'annotations.xml': cvat(f'<project><tasks>{"".join(tasks)}</tasks></project>', *tracks)})
    assert read_back(tmp_path) == [*EVERY, *EVERY]
    assert {frame.attributes['video'] for frame in frames_of(tmp_path, 'test')} == {'2.mp4'}


def cvat_image(shapes):
    image = f'<image id="0" name="day/a.jpg" width="100" height="50">{shapes}</image>'
    return {'annotations.xml': f'<annotations>{image}</annotations>', 'images/day/a.jpg': None}


@pytest.mark.parametrize(
    'shape',
    [
        'box xtl="10.0" ytl="20" xbr="40" ybr="30"',
        'box xtl="20" ytl="10" xbr="30" ybr="40" rotation="90"',
        'polygon points="10,20;40,25;20,30"',
        'ellipse cx="25" cy="25" rx="5" ry="15" rotation="270"',
        'mask rle="0, 300" left="10" top="20" width="30" height="10"',
    ],
)
def test_one_box_in_each_shape_of_cvat(tmp_path, caplog, shape):
    others = (
        '<polyline label="lane" points="1,1;9,9"/><tag label="Scene"><attribute name="Weather">rain</attribute></tag>'
    )
    (frame,) = frames_of(put(tmp_path, cvat_image(f'<{shape} label="Car" source="manual"/>{others}')))
    assert (frame.boxes.round(6).tolist(), frame.labels.tolist(), frame.attributes['weather']) == ([BOX], [0], 'rain')
    assert 'Left out 1 shapes of the kind "polyline"' in caplog.text


@pytest.mark.parametrize(
    ('files', 'message'),
    [
        ({'gt.txt': mot(end='0.8,-1,-1,-1')}, "detector's predictions"),
        (cvat_image('<box label="car" source="auto" xtl="1" ytl="2" xbr="30" ybr="40"/>'), "detector's predictions"),
        (cvat_image('<box label="car" xtl="1" ytl="2" xbr="wide"/>'), 'needs the numbers xtl'),
        ({'gt.txt': mot(end='1,3,1'), 'labels.txt': 'car\nbus'}, 'has the class 3'),
        ({'gt.txt': mot() + '13,7,1'}, 'line 13: a MOT row'),
        ({'gt.txt': mot(range(20))}, 'labels frame 19 of .* which has only 12'),
        ({'annotations.xml': cvat(cvat_task(), box(12))}, 'which its task lacks'),
        ({'a.json': coco(lambda at: dict(file_name=f'frame_{at:06}.jpg'), range(1, 5))}, 'unclear which frames'),
        ({'a.json': coco(lambda at: dict(file_name=f'drive_{at}.jpg'), range(4))}, 'unclear which frames'),
        ({'gt.txt': mot(), 'other.avi': ''}, 'which could be .*drive.mp4, .*other.avi'),
    ],
)
def test_labels_of_footage_that_cannot_be_trusted_are_refused(tmp_path, files, message):
    encode(tmp_path / 'drive.mp4', numbered(COUNT))
    with pytest.raises(InputError, match=message):
        frames_of(put(tmp_path, files))


def test_missing_photos_are_not_taken_from_a_video(tmp_path):
    encode(tmp_path / 'night.mp4', numbered(COUNT))
    put(tmp_path, {'night.json': coco(lambda at: dict(file_name=f'IMG_{at:04}.jpg'))})
    assert not any(frame.path.is_file() for frame in frames_of(tmp_path))


def test_a_damaged_video_cannot_be_labelled_by_frame(tmp_path):
    noise = np.random.default_rng(0).integers(255, size=(40, 32, 48, 3), dtype=np.uint8)
    content = bytearray((video := encode(tmp_path / 'drive.mp4', noise)).read_bytes())
    content[len(content) // 4 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 4)
    video.write_bytes(content)
    with pytest.raises(InputError, match='is damaged'):
        frames_of(put(tmp_path, {'drive.json': coco(lambda at: dict(frame=at, file_name=f'{at}.jpg'), [0, 25])}))


def test_boxes_are_stretched_with_pixels_that_are_not_square(tmp_path):
    encode(tmp_path / 'drive.mp4', numbered(COUNT)[:, :, ::2].copy(), sample_aspect_ratio=Fraction(2))
    rows = ''.join(f'{at + 1},7,{at / 2},4,15,20,1,1,1\n' for at in EVERY)
    assert read_back(put(tmp_path, {'gt.txt': rows, 'labels.txt': 'car'})) == list(EVERY)


def test_real_drives_give_the_same_boxes_as_coco_and_as_kitti():
    classes = ['car', 'van', 'pedestrian', 'cyclist']
    ours, theirs = (
        frames_of(shared('video') / name, classes=classes) for name in ('kitti-0005.json', 'kitti-0005.txt')
    )
    assert [frame.path for frame in ours] == [frame.path for frame in theirs]
    assert (len(ours), sum((~frame.crowd).sum() for frame in ours)) == (154, 711)
    for coco_frame, kitti_frame in zip(ours, theirs, strict=True):
        assert coco_frame.boxes == pytest.approx(kitti_frame.boxes, abs=0.11)


def test_a_run_learns_from_a_video_and_leaves_no_frame_behind(mmclad, finished_run, tmp_path, monkeypatch):
    (scratch := tmp_path / 'scratch').mkdir()
    monkeypatch.setattr(tempfile, 'tempdir', str(scratch))
    write_scenes(tmp_path / 'scenes', train=(0, 0, 15, 0), test=0, seed=5)
    content = read(tmp_path / 'scenes' / NIGHT_LABELS)
    images = [cv2.imread(str(tmp_path / 'scenes' / NIGHT_IMAGES / image['file_name'])) for image in content['images']]
    for number, image in enumerate(content['images']):
        image['file_name'] = f'frame_{number:06}.png'
    labels = put(tmp_path / 'labels', {'a.json': content})
    data = '--data', labels, '--images', encode(tmp_path / 'drive.mp4', images)

    (task,) = json.loads(mmclad('inspect', finished_run, *data, '--json').out)['tasks']
    assert sum(image['boxes'] for image in task['train'] + task['val']) == len(content['annotations'])
    done = mmclad('update', finished_run, *data, '--name', 'drive', '--work-dir', tmp_path / 'run', '--limit', 2)
    assert done.status in (0, 3), done.err
    assert mmclad('test', tmp_path / 'run', *data).status == 0
    assert not list(scratch.rglob('*.jpg'))


def mot_with(rows):
    return {'gt/gt.txt': rows, 'img1/000001.jpg': None, 'seqinfo.ini': 'imWidth="100"\nimHeight="50"'}


@pytest.mark.parametrize('rows', ['1;1;10;20;30;10\n;;;;;', '"1", "1", "10",20,30,10,\n,,,,,,', '1\t1\t10 20 30 10'])
def test_mot_rows_are_read_as_spreadsheets_save_them(tmp_path, rows):
    (frame,) = frames_of(put(tmp_path, mot_with(rows)), classes=['object'])
    assert frame.boxes.tolist() == [BOX]


@pytest.mark.parametrize('row', ['1;1;10,5;20;30;10', '1\t1\t10,5\t20\t30\t10', '1,1,"1,010",20,30,10'])
def test_a_comma_within_a_mot_number_does_not_shift_the_columns(tmp_path, row):
    with pytest.raises(InputError, match=r'line 1: .* such as 1234\.5'):
        frames_of(put(tmp_path, mot_with(row)), classes=['object'])
