"""Writes small sets of labels, and reads them as a scenario does. Images are 100 by 50 unless a test says otherwise."""

import json
import zlib

import numpy as np
from PIL import Image

from mmclad.config.schema import ScenarioSpec
from mmclad.datasets.scenario import Scenario

VOC = """<annotation><filename>old name.jpg</filename><size><width>100</width><height>50</height></size>
<object><name>Car</name><bndbox><xmin>10</xmin><ymin>20</ymin><xmax>40</xmax><ymax>30</ymax></bndbox>
<part><name>wheel</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part></object>
</annotation>"""
BOX = [10, 20, 30, 10]


def frames_of(path, split='train', classes=('car', 'person'), **keys):
    spec = dict(data_root='/', classes=classes, tasks=[{'name': 'all', split: dict(ann_file=str(path))}], **keys)
    scenario = Scenario(ScenarioSpec.model_validate(spec))
    (found,) = scenario.all_splits(all_classes=False)
    scenario.warn_of_findings()
    return found.frames


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, tuple):  # an image, with a pattern that no other has
            pattern = np.random.default_rng(zlib.crc32(name.encode())).integers(255, size=(5, 10, 3), dtype=np.uint8)
            Image.fromarray(pattern).resize(content or (100, 50)).save(root / name)
        else:
            (root / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return root


def coco(file_name, box=BOX, **image):
    return dict(
        images=[dict(id=1, file_name=file_name, **image)],
        annotations=[dict(image_id=1, category_id=1, bbox=box)],
        categories=[dict(id=1, name='car')],
    )


def coco_with(**annotation):
    content = coco('a.jpg', width=100, height=50)
    content['annotations'][0].update(annotation)
    return {'all.json': content, 'a.jpg': None}


def voc_with(shape):
    return {'a.xml': f'<annotation><object><name>car</name>{shape}</object></annotation>', 'a.jpg': None}


def bndbox(*corners):
    tags = (f'<{key}>{value}</{key}>' for key, value in zip(('xmin', 'ymin', 'xmax', 'ymax'), corners, strict=True))
    return f'<bndbox>{"".join(tags)}</bndbox>'


def bdd_with(**label):
    return {'all.json': [dict(name='a.jpg', labels=[dict(category='car', **label)])], 'a.jpg': None}


def yolo_with(row, settings=''):
    return {'data.yaml': f'train: images\nnames: [car]\n{settings}', 'images/a.jpg': None, 'labels/a.txt': row}


def kitti_row(name='Car', corners='10 20 40 30', score=''):
    return f'{name} 0.00 0 -1.5 {corners} 1.5 1.6 3.9 -0.6 1.7 46.7 -1.59 {score}\n'


def kitti_with(text):
    return {'training/label_2/a.txt': text, 'training/image_2/a.png': None}


def region(**value):
    """A result of Label Studio, which is BOX unless the value says otherwise."""
    rectangle = {} if 'points' in value else dict(x=10, y=40, width=30, height=20, rectanglelabels=['Car'])
    return dict(type='rectanglelabels', original_width=100, original_height=50, value=rectangle | value)


def task(*results, image='/data/upload/1/a.jpg', **keys):
    return dict(id=1, data=dict(image=image), annotations=[dict(result=list(results))]) | keys


def label_studio_with(*results, **keys):
    return {'export.json': [task(*results, **keys)], 'a.jpg': None}


FORMATS = ('coco', 'bdd', 'bdd per image', 'voc', 'yolo', 'kitti', 'label studio')


def five_cars(format_):
    """The files of five images that have BOX, in one of FORMATS."""
    names, size = [f'f{number}' for number in range(5)], dict(width=100, height=50)
    cars = [dict(category='car', box2d=dict(x1=10, y1=20, x2=40, y2=30))]
    labels = {
        'coco': {
            'all.json': coco('')
            | dict(
                images=[dict(id=name, file_name=f'{name}.jpg', **size) for name in names],
                annotations=[dict(image_id=name, category_id=1, bbox=BOX) for name in names],
            )
        },
        'bdd': {'all.json': [dict(name=f'{name}.jpg', size=size, labels=cars) for name in names]},
        'bdd per image': {f'labels/{name}.json': dict(name=name, frames=[dict(objects=cars)]) for name in names},
        'voc': {f'Annotations/{name}.xml': VOC.replace('old name', name) for name in names},
        'yolo': {f'labels/{name}.txt': '0 .25 .5 .3 .2' for name in names} | {'classes.txt': 'car'},
        'kitti': {f'labels/{name}.txt': kitti_row() for name in names},
        'label studio': {'export.json': [task(region(), image=f'/data/upload/1/{name}.jpg') for name in names]},
    }
    return labels[format_] | {f'images/{name}.jpg': None for name in names}
