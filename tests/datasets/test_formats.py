import json
import shutil

import numpy as np
import pytest
from label_files import BOX, VOC, coco, frames_of, put
from PIL import Image, ImageOps
from support import read, shared, write

from mmclad.errors import InputError


@pytest.mark.parametrize(
    ('folder', 'counts'),
    [
        ('bdd100k-2018', dict(train=(2, 35), val=(2, 18))),
        ('bdd100k-det20', dict(train=(2, 13))),
        ('yolo-roboflow', dict(train=(4, 76), val=(4, 62), test=(4, 60))),
    ],
)
def test_real_exports_give_their_right_reading(folder, counts):
    classes = ['bike', 'bus', 'car', 'motor', 'person', 'pedestrian', 'rider', 'truck', 'traffic light', 'traffic sign']
    for split, expected in counts.items():
        frames = frames_of(shared('label-formats') / folder, split, classes)
        assert (len(frames), sum(len(frame.boxes) for frame in frames)) == expected
        assert all(frame.path.is_file() for frame in frames)


def test_the_same_boxes_in_three_formats(tmp_path):
    root = shutil.copytree(shared('label-formats') / 'same-boxes', tmp_path / 'same')
    content = read(root / 'coco' / 'instances_default.json')
    (root / 'yolo' / 'obj_train_data').chmod(0o755)
    for image in content['images']:
        Image.new('L', (image['width'], image['height'])).save(root / 'yolo' / 'obj_train_data' / image['file_name'])
    classes = [category['name'] for category in content['categories']]
    readings = {name: frames_of(root / name, classes=classes) for name in ('coco', 'voc', 'yolo')}

    def rows(frames):
        by_name = sorted(frames, key=lambda frame: frame.path.name)
        return [row for frame in by_name for row in sorted(np.c_[frame.labels, frame.boxes.round(1)].tolist())]

    assert len(rows(readings['coco'])) == 273
    assert rows(readings['voc']) == rows(readings['coco']) == rows(readings['yolo'])
    assert sum(frame.crowd.sum() for frame in readings['voc']) == 38


@pytest.mark.parametrize(
    'files',
    [
        {'annotations/all.json': coco('D:\\export\\Frames\\A.JPG'), 'frames/a.jpg': None},
        {'train/_annotations.coco.json': coco('a.jpg'), 'train/a.jpg': None, 'valid/a.jpg': None},
        {
            'labels/day.json': [
                dict(
                    name='a.jpg',
                    labels=[
                        dict(category='Car', box2d=dict(x1=10, y1=20, x2=40, y2=30)),
                        dict(category='lane', poly2d=[]),
                    ],
                )
            ],
            'images/100k/a.jpg': None,
        },
        {'Annotations/a.XML': '\ufeff' + VOC, 'JPEGImages/a.png': None},
        {
            'data.yaml': '\ufeffpath: C:\\gone\r\ntrain: ..\\Images\\Train\r\nnames: {0: no, 1: CAR}\r\n',
            'images/train/a.jpg': None,
            'labels/train/a.txt': '\ufeff\r\n1  0.25 0.5\t0.3 0.2\r\n\r\n',
        },
        {'classes.txt': 'car\n\n', 'a.jpg': None, 'a.txt': '0 0.1 0.4 0.4 0.5 0.2 0.6'},
        {'obj.names': 'car', 'train.txt': 'data/obj/a.jpg\n', 'obj/a.jpg': None, 'obj/a.txt': '0 .25 .5 .3 .2 7'},
    ],
)
def test_one_box_as_each_tool_saves_it(tmp_path, files):
    (frame,) = frames_of(put(tmp_path, files))
    assert frame.path.relative_to(tmp_path).as_posix() == next(name for name, text in files.items() if text is None)
    assert (frame.boxes.round(6).tolist(), frame.labels.tolist(), frame.size) == ([BOX], [0], (100, 50))


def test_images_without_label_files_are_empty_counted_and_can_be_dropped(tmp_path, caplog):
    put(tmp_path, {'classes.txt': 'car', 'images/a.jpg': None, 'images/b.jpg': None, 'labels/a.txt': '0 .5 .5 .1 .1'})
    assert [len(frame.boxes) for frame in frames_of(tmp_path)] == [1, 0]
    assert '1 images have no boxes' in caplog.text
    assert len(frames_of(tmp_path, drop_empty=True)) == 1


def test_names_are_mapped_dropped_ignored_or_counted(tmp_path, caplog):
    rows = ''.join(f'{label} .5 .5 .1 .1\n' for label in (0, 1, 2, 3, 3))
    put(tmp_path, {'classes.txt': 'Pedestrian\nsign\ncrowd\nboat', 'a.jpg': None, 'a.txt': rows})
    (frame,) = frames_of(tmp_path, class_map=dict(pedestrian='PERSON', Sign=None, crowd='ignore'))
    assert (frame.labels.tolist(), frame.crowd.tolist()) == ([1, 0, 1], [False, True, True])
    assert 'Left out 2 boxes of classes that the model lacks: boat (2).' in caplog.text


def test_a_missing_image_is_not_taken_from_another_clip(tmp_path):
    content = coco('one/0.jpg')
    content['images'].append(dict(id=2, file_name='two/0.jpg'))
    frames = frames_of(put(tmp_path, {'all.json': content, 'two/0.jpg': None}))
    assert [frame.path.is_file() for frame in frames] == [False, True]


@pytest.mark.parametrize(
    ('files', 'message'),
    [
        ({'labels.csv': 'a.jpg,1,2,3,4', 'a.jpg': None}, 'convert them'),
        ({'a.json': dict(shapes=[], imagePath='a.jpg')}, 'convert them'),
        ({'annotations.xml': '<annotations><image/></annotations>'}, 'an <image> has no name'),
        ({'a.xml': '<dataset><image/></dataset>'}, 'not Pascal VOC'),
        ({'a.xml': VOC[:90]}, 'not valid XML'),
        ({'a.xml': VOC.replace('>40<', '>wide<')}, 'needs a name, and a bndbox'),
        ({'a.xml': VOC, 'all.json': coco('a.jpg')}, 'several formats'),
        ({'one.json': coco('a.jpg'), 'two.json': coco('a.jpg')}, 'Cannot tell which labels'),
        ({'all.json': coco('a.jpg'), 'x/a.jpg': None, 'y/a.jpg': None}, 'which could be'),
        ({'classes.txt': 'car', 'a.jpg': None, 'a.txt': '\n0 25 25 30 10'}, 'a.txt, line 2: .* not pixels'),
        ({'classes.txt': 'car', 'a.jpg': None, 'a.txt': '1 .5 .5 .1 .1'}, 'from 0 to 0'),
        ({'classes.txt': 'car', 'a.jpg': None, 'a.txt': '0 0,5 0,5 0,1 0,1'}, 'line 1'),
        ({'data.yaml': 'names: [car]\ntrain: gone'}, 'names gone, which is not in'),
        ({'classes.txt': '', 'a.jpg': None, 'a.txt': '0 .5 .5 .1 .1'}, 'classes.txt is empty'),
        ({'data.yaml': 'names: [car'}, 'not valid YAML'),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        frames_of(put(tmp_path, files))


@pytest.mark.parametrize('orientation', [5, 6, 7, 8])
@pytest.mark.parametrize('drawn_on', ['stored', 'displayed'])
def test_a_box_stays_on_its_object_in_a_turned_image(tmp_path, orientation, drawn_on):
    import mmcv

    stored, exif = Image.new('L', (96, 48)), Image.Exif()
    stored.paste(255, (8, 16, 40, 24))
    exif[0x0112] = orientation
    stored.save(tmp_path / 'a.jpg', exif=exif, quality=100)
    seen = stored if drawn_on == 'stored' else ImageOps.exif_transpose(Image.open(tmp_path / 'a.jpg'))
    left, top, right, bottom = seen.point(lambda value: 255 * (value > 128)).getbbox()
    write(
        tmp_path / 'all.json',
        coco('a.jpg', [left, top, right - left, bottom - top], width=seen.width, height=seen.height),
    )

    (frame,) = frames_of(tmp_path)
    rows, columns = np.nonzero(mmcv.imread(tmp_path / 'a.jpg')[..., 0] > 128)  # as the pipeline decodes it
    assert frame.boxes.tolist() == [[columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]]


@pytest.mark.parametrize('mode', ['L', 'RGBA', 'P', 'I;16'])
def test_inspect_draws_the_boxes_on_any_kind_of_image(mmclad, tmp_path, mode):
    put(tmp_path / 'data', {'classes.txt': 'car', 'a.txt': '0 .5 .6 .4 .4', 'b.txt': '0 .5 .6 .4 .4'})
    for name in 'ab':
        Image.new(mode, (100, 50)).save(tmp_path / 'data' / f'{name}.png')
    done = mmclad('inspect', '--data', tmp_path / 'data', '--draw', tmp_path / 'drawn')
    assert done.out.splitlines()[1].split() == ['data', 'train', '1', '1', '1']
    brightness = np.asarray(Image.open(tmp_path / 'drawn' / 'data-val-1-b.jpg').convert('L'))
    assert brightness[40, 35:65].min() > 50 > brightness[45, 35:65].max()


def test_the_full_size_bdd100k_scenario(mmclad, tmp_path):
    names = ['pedestrian', 'rider', 'car', 'truck', 'bus', 'motor', 'bike', 'traffic light', 'traffic sign', 'trailer']
    labels = [dict(category=name, box2d=dict(x1=1, y1=1, x2=9, y2=9)) for name in names]
    day = dict(timeofday='daytime', weather='clear', scene='city street')
    tags = [day, dict(day, scene='highway'), dict(day, timeofday='night'), dict(day, weather='rainy')] * 20
    for split in ('train', 'val'):
        frames = [dict(name=f'{split}{number}x.jpg', attributes=tag, labels=labels) for number, tag in enumerate(tags)]
        write(tmp_path / 'labels' / 'det_20' / f'det_{split}.json', frames)
    tasks = json.loads(mmclad('inspect', 'bdd100k/finetune', '--data-root', tmp_path, '--json').out)['tasks']
    assert [[len(task[split]) for split in ('train', 'val', 'test')] for task in tasks] == [[19, 1, 20]] * 4
    assert tasks[0]['test'][0] == dict(file='val0x.jpg', boxes=10)
