"""Reading a large set of labels in each format, as training does before its first step."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.commands import run_program
from benchmarks.race import Figures, summary, with_speedup

_WIDTH = 1280
_HEIGHT = 720
_CLASSES = ['car', 'person', 'truck', 'bus']
_LINKS_PER_FILE = 10_000
# Every image has these 20 boxes, which makes writing quick and reading no quicker.
_BOXES = np.random.default_rng(0).uniform(8, (980, 420, 300, 300), (20, 4)).round(6).tolist()
_OBJECTS = [(index % len(_CLASSES), box) for index, box in enumerate(_BOXES)]
_PARSE = "import json; kept = json.load(open(labels, 'rb'))"
_READ_COCO = (
    'from pathlib import Path; from mmclad.datasets.formats.coco import read_coco; kept = read_coco(Path(labels))'
)
_READ = f"""
from mmclad.config.schema import ScenarioSpec
from mmclad.datasets.scenario import Scenario

task = dict(name='all', train=dict(ann_file=labels, img_dir='images'))
kept = Scenario(ScenarioSpec(classes={_CLASSES}, tasks=[task])).all_splits()
"""


def read_labels(folder: Path, images: int = 100_000) -> Figures:
    """Time the reading of COCO and BDD100K files, against Python's parser, which checks nothing and opens no image.

    ``coco_alone`` opens no image either.
    """
    _write_images(folder / 'images', images)
    files = dict(coco=_coco(folder, images), bdd100k=_bdd(folder, images))
    figures = {
        name: with_speedup(dict(json=_measure(_PARSE, folder, file), ours=_measure(_READ, folder, file)))
        for name, file in files.items()
    }
    alone = dict(json=figures['coco']['json'], ours=_measure(_READ_COCO, folder, files['coco']))
    return dict(figures, coco_alone=with_speedup(alone))


def read_other_labels(folder: Path, images: int = 10_000) -> Figures:
    """Time the reading of the other formats."""
    _write_images(folder / 'images', images)
    writers = dict(yolo=_yolo, voc=_voc, kitti=_kitti, label_studio=_studio)
    return {name: _measure(_READ, folder, write(folder, images)) for name, write in writers.items()}


def _measure(code: str, root: Path, labels: str) -> Figures:
    """Read in a fresh process, so that the peak is that of reading alone. Freeing the labels is no part of it."""
    program = f'labels = {labels!r}\n{code}\nimport os\nos._exit(0)'
    return summary([run_program(root, 'read', ['-c', program])])


def _write_images(folder: Path, images: int) -> None:
    folder.mkdir(parents=True)
    for number in range(images):
        if number % _LINKS_PER_FILE == 0:
            Image.new('RGB', (_WIDTH, _HEIGHT)).save(original := folder / f'{number}.jpg')
        else:
            (folder / f'{number}.jpg').hardlink_to(original)


def _coco(root: Path, images: int) -> str:
    fields = [
        json.dumps(dict(category_id=label, bbox=box, area=box[2] * box[3], iscrowd=0))[1:] for label, box in _OBJECTS
    ]
    boxes = (
        f'{{"id": {image * len(fields) + index}, "image_id": {image}, {field}'
        for image in range(images)
        for index, field in enumerate(fields)
    )
    frames = [dict(id=image, file_name=f'{image}.jpg', width=_WIDTH, height=_HEIGHT) for image in range(images)]
    rest = json.dumps(
        dict(images=frames, categories=[dict(id=label, name=name) for label, name in enumerate(_CLASSES)])
    )
    (root / 'coco.json').write_text(f'{{"annotations": [{", ".join(boxes)}], {rest[1:]}')
    return 'coco.json'


def _bdd(root: Path, images: int) -> str:
    flags = dict(occluded=False, truncated=False, trafficLightColor='NA')
    labels = json.dumps(
        [
            dict(id=str(label), attributes=flags, category=_CLASSES[label], box2d=dict(x1=x, y1=y, x2=x + w, y2=y + h))
            for label, (x, y, w, h) in _OBJECTS
        ]
    )
    tags = json.dumps(dict(weather='clear', timeofday='daytime', scene='highway'))
    frames = (f'{{"name": "{image}.jpg", "attributes": {tags}, "labels": {labels}}}' for image in range(images))
    (root / 'bdd.json').write_text(f'[{", ".join(frames)}]')
    return 'bdd.json'


def _yolo(root: Path, images: int) -> str:
    rows = ''.join(
        f'{label} {(x + w / 2) / _WIDTH:.6f} {(y + h / 2) / _HEIGHT:.6f} {w / _WIDTH:.6f} {h / _HEIGHT:.6f}\n'
        for label, (x, y, w, h) in _OBJECTS
    )
    _write_each(root / 'labels', '.txt', rows, images)
    (root / 'data.yaml').write_text(f'train: images\nnames: {_CLASSES}\n')
    return 'data.yaml'


def _voc(root: Path, images: int) -> str:
    objects = ''.join(
        f'<object><name>{_CLASSES[label]}</name><difficult>0</difficult><bndbox><xmin>{x:.0f}</xmin>'
        f'<ymin>{y:.0f}</ymin><xmax>{x + w:.0f}</xmax><ymax>{y + h:.0f}</ymax></bndbox></object>'
        for label, (x, y, w, h) in _OBJECTS
    )
    size = f'<size><width>{_WIDTH}</width><height>{_HEIGHT}</height></size>'
    _write_each(root / 'voc', '.xml', f'<annotation>{size}{objects}</annotation>', images)
    return 'voc'


def _kitti(root: Path, images: int) -> str:
    rows = ''.join(
        f'{_CLASSES[label]} 0.00 0 -1.5 {x:.2f} {y:.2f} {x + w:.2f} {y + h:.2f} 1.50 1.60 3.90 -0.60 1.70 46.70 -1.59\n'
        for label, (x, y, w, h) in _OBJECTS
    )
    _write_each(root / 'label_2', '.txt', rows, images)
    return 'label_2'


def _studio(root: Path, images: int) -> str:
    percentages = (np.array(_BOXES) * 100 / (_WIDTH, _HEIGHT, _WIDTH, _HEIGHT)).tolist()
    values = (
        dict(x=x, y=y, width=w, height=h, rotation=0, rectanglelabels=[_CLASSES[label]])
        for (label, _), (x, y, w, h) in zip(_OBJECTS, percentages, strict=True)
    )
    results = [
        dict(id=f'r{at}', original_width=_WIDTH, original_height=_HEIGHT, value=value)
        for at, value in enumerate(values)
    ]
    annotations = json.dumps([dict(result=results)])
    tasks = (
        f'{{"data": {{"image": "/data/upload/1/{image}.jpg"}}, "annotations": {annotations}}}'
        for image in range(images)
    )
    (root / 'studio.json').write_text(f'[{", ".join(tasks)}]')
    return 'studio.json'


def _write_each(folder: Path, suffix: str, text: str, images: int) -> None:
    folder.mkdir()
    for image in range(images):
        (folder / f'{image}{suffix}').write_text(text)
