"""Labels for images of another size: each box ends on its object, or the labels are refused."""

import numpy as np
import pytest
from label_files import bndbox, frames_of, kitti_row, label_studio_with, put, region
from PIL import Image, ImageOps
from support import read, shared, write

from mmclad.datasets.formats.coco import read_coco
from mmclad.datasets.images import Header
from mmclad.datasets.sizes import fitted
from mmclad.errors import InputError

SIZE = (160, 96)
WITH_SIZES = ('coco', 'bdd', 'voc')


def scattered(count=24, size=SIZE):
    """Boxes all over an image, a row of x, y, width and height each."""
    random = np.random.default_rng(0)
    sides = random.uniform(0.08, 0.16, (count, 2))
    return np.hstack([random.uniform(0, 1 - sides), sides]) * (size * 2)


def labels(format_, boxes, stated):
    """The label files of an image for each box."""
    size = dict(width=stated[0], height=stated[1])
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]).tolist()
    names = [f'f{number:02}' for number in range(len(boxes))]
    if format_ == 'coco':
        images = [dict(id=name, file_name=f'{name}.png', **size) for name in names]
        objects = [
            dict(image_id=name, category_id=1, bbox=box) for name, box in zip(names, boxes.tolist(), strict=True)
        ]
        return {'all.json': dict(images=images, annotations=objects, categories=[dict(id=1, name='car')])}
    files = {}
    for name, box in zip(names, corners, strict=True):
        if format_ == 'bdd':
            car = dict(category='car', box2d=dict(zip(('x1', 'y1', 'x2', 'y2'), box, strict=True)))
            files.setdefault('all.json', []).append(dict(name=f'{name}.png', size=size, labels=[car]))
        elif format_ == 'voc':
            head = '<size><width>{}</width><height>{}</height></size>'.format(*stated)
            files[f'{name}.xml'] = f'<annotation>{head}<object><name>car</name>{bndbox(*box)}</object></annotation>'
        else:
            files[f'{name}.txt'] = kitti_row(corners=' '.join(map(str, box)))
    return files


def data_set(root, format_, boxes, stated, real):
    return put(root, labels(format_, boxes, stated) | {f'f{number:02}.png': real for number in range(len(boxes))})


def boxes_of(frames):
    return np.concatenate([frame.boxes for frame in frames])


@pytest.mark.parametrize('format_', WITH_SIZES)
@pytest.mark.parametrize('real', [(80, 48), (320, 192), (107, 64), (240, 144), (160, 95)])
def test_boxes_follow_images_that_were_resized(tmp_path, caplog, format_, real):
    frames = frames_of(data_set(tmp_path, format_, scattered(), SIZE, real))
    assert boxes_of(frames) == pytest.approx(scattered(size=real))
    assert np.concatenate([frame.areas for frame in frames]) == pytest.approx(scattered(size=real)[:, 2:].prod(axis=1))
    assert {frame.size for frame in frames} == {real}
    assert 'Scaled the boxes of 24 images' in caplog.text


@pytest.mark.parametrize('format_', WITH_SIZES)
@pytest.mark.parametrize('stated', [(80, 48), (320, 192), (96, 160), (640, 480), (1, 1)])
def test_boxes_stay_where_only_the_stated_size_is_wrong(tmp_path, format_, stated):
    frames = frames_of(data_set(tmp_path, format_, scattered(), stated, SIZE))
    assert boxes_of(frames) == pytest.approx(scattered())
    assert {frame.size for frame in frames} == {SIZE}


@pytest.mark.parametrize('real', [(96, 96), (160, 48), (96, 160), (320, 320)])
def test_images_of_another_shape_are_refused(tmp_path, real):
    with pytest.raises(InputError, match='cropped, padded, turned or stretched'):
        frames_of(data_set(tmp_path, 'coco', scattered(), SIZE, real), reviewed=True)


def test_a_few_boxes_that_fit_both_sizes_are_refused(tmp_path):
    with pytest.raises(InputError, match=r'f00\.png is 320x192, but is labelled as 160x96.*do not show which size'):
        frames_of(data_set(tmp_path, 'coco', scattered(3), SIZE, (320, 192)), reviewed=True)


def test_images_of_many_sizes_are_judged_together(tmp_path):
    files = labels('coco', scattered(), SIZE)
    sizes = [(200 + 5 * number, 120 + 3 * number) for number in range(24, 48)]
    frames = frames_of(put(tmp_path, files | {f'f{number:02}.png': size for number, size in enumerate(sizes)}))
    assert boxes_of(frames) == pytest.approx(scattered(size=(1, 1)) * np.tile(sizes, 2))


@pytest.mark.parametrize(
    ('format_', 'boxes', 'real', 'message'),
    [
        ('kitti', scattered(), (80, 48), 'outside their image'),
        ('kitti', scattered(), (128, 77), 'outside their image'),
        ('kitti', scattered(), (320, 192), 'top left'),
        ('kitti', scattered(120), (240, 144), 'top left'),
        ('coco', scattered(size=(80, 48)), SIZE, 'top left'),
        ('coco', scattered() + np.pad(scattered()[:, :2], ((0, 0), (2, 0))), SIZE, 'outside their image'),
        ('voc', np.vstack([scattered(), scattered(2, (1, 1))]), SIZE, 'in fractions'),
    ],
)
def test_misplaced_boxes_are_refused_until_reviewed_where_no_size_tells(
    tmp_path, caplog, format_, boxes, real, message
):
    with pytest.raises(InputError, match=f'{message}.*--reviewed'):
        frames_of(data_set(tmp_path, format_, boxes, SIZE, real))
    assert len(frames_of(tmp_path, reviewed=True)) == len(boxes)
    assert message in caplog.text


@pytest.mark.parametrize('name', ['bdd-mini/annotations/instance_val.json', 'video/kitti-0095.json'])
@pytest.mark.parametrize('factor', [0.5, 0.8, 1, 1.5, 3])
@pytest.mark.parametrize('drawn_on', ['stated', 'real'])
def test_real_boxes_show_which_size_they_were_drawn_on(monkeypatch, tmp_path, name, factor, drawn_on):
    content = read(shared(name.split('/')[0]).parent / name)
    size = content['images'][0]['width'], content['images'][0]['height']
    other = round(factor * size[0]), round(factor * size[1])
    stated, real = (size, other) if drawn_on == 'stated' else (other, size)
    for image in content['images']:
        image.update(width=stated[0], height=stated[1])
    monkeypatch.setattr('mmclad.datasets.sizes.read_header', lambda path: Header(real, 1, True))
    table = read_coco(write(tmp_path / 'all.json', content))
    found = fitted(table, tmp_path)
    assert boxes_of(found.frames) == pytest.approx(boxes_of(table.frames) * np.tile(np.divide(real, size), 2))
    assert not found.doubts


@pytest.mark.parametrize('tool', ['Label Studio', 'a script'])
def test_boxes_on_a_turned_photo_stay_although_its_stored_size_is_stated(tmp_path, tool):
    boxes = np.array([[10.0, 20, 60, 30]]) if tool == 'Label Studio' else scattered(size=SIZE[::-1])
    files = labels('coco', boxes, SIZE)
    files['all.json']['info'] = dict(contributor=tool)
    exif = Image.Exif()
    exif[0x0112] = 6
    for image in files['all.json']['images']:
        image['file_name'] = image['file_name'].replace('png', 'jpg')
        Image.new('RGB', SIZE).save(tmp_path / image['file_name'], exif=exif)
    frames = frames_of(put(tmp_path, files))
    assert boxes_of(frames) == pytest.approx(boxes)
    assert frames[0].size == ImageOps.exif_transpose(Image.open(frames[0].path)).size


def test_percentages_do_not_follow_an_image_that_was_turned(tmp_path):
    with pytest.raises(InputError, match='turned after labelling'):
        frames_of(put(tmp_path, label_studio_with(region()) | {'a.jpg': (50, 100)}))
