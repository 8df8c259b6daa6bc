"""The protocol of papers on new classes: Pascal VOC's AP, the images of each task, and the figures."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from mmdet.evaluation import coco_classes, eval_map
from PIL import Image
from support import shared

from mmclad.boxes import Boxes
from mmclad.config.experiment import load_experiment
from mmclad.datasets.formats.discovery import label_sets, read_labels
from mmclad.datasets.scenario import Scenario
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.precision import score
from mmclad.evaluation.summary import class_summary


@pytest.fixture(scope='module')
def voc():
    folder = shared('label-formats') / 'same-boxes' / 'voc'
    return read_labels(label_sets(folder)[0], folder, folder)[0]


@pytest.mark.parametrize('seed', range(3))
def test_voc07_is_mmdetections_eval_map(voc, seed):
    random = np.random.default_rng(seed)
    classes = range(len(voc.classes))
    found, truths = [], []
    for frame in voc.frames:
        corners = Boxes.from_xywh(frame.boxes, frame.labels, frame.labels).xyxy
        rows = random.integers(len(corners), size=3 * len(corners))
        moved = corners[rows] + random.normal(0, 0.12, (len(rows), 4)) * np.tile(frame.boxes[rows, 2:], 2)
        moved[::4, 2:] = (
            moved[::4, :2] + moved[::4, 2:]
        ) / 2  # a part of an object, which within a crowd would not count
        found.append(Boxes(moved, random.random(len(rows)), frame.labels[rows]))
        easy = dict(bboxes=corners[~frame.crowd], labels=frame.labels[~frame.crowd])
        truths.append(dict(easy, bboxes_ignore=corners[frame.crowd], labels_ignore=frame.labels[frame.crowd]))
    results = [[np.c_[part.xyxy, part.scores][part.labels == label] for label in classes] for part in found]
    _, theirs = eval_map(results, truths, eval_mode='11points', use_legacy_coordinate=True, nproc=1, logger='silent')

    def ours(interpolation):
        spec = SimpleNamespace(interpolation=interpolation, class_iou={})
        return [
            row['mAP50'] for row in score(voc.frames, Detections.join(found), voc.classes, spec)['per_class'].values()
        ]

    assert sum(frame.crowd.sum() for frame in voc.frames) == 38
    assert ours('voc07') == pytest.approx([100 * float(row['ap']) for row in theirs], abs=1e-3)
    assert ours('voc07') != pytest.approx(ours('coco'), abs=0.1)


def test_the_figures_are_means_over_classes():
    final = np.full((2, 20), np.nan)
    final[0, :19], final[1, 19] = 68, 30
    assert class_summary(final) == pytest.approx(dict(old_classes=68, new_classes=30, all_classes=66.1))
    assert class_summary(np.ones((2, 20))) == {}


def test_a_task_trains_on_the_images_that_have_its_classes_and_is_scored_on_all(voc, tmp_path):
    root = tmp_path / 'VOC2007'
    shutil.copytree(shared('label-formats') / 'same-boxes' / 'voc', root / 'Annotations')
    for folder in ('JPEGImages', 'ImageSets/Main'):
        (root / folder).mkdir(parents=True)
    for frame in voc.frames:
        Image.new('RGB', frame.size).save(root / 'JPEGImages' / f'{frame.path.stem}.jpg')
    for name, frames in dict(trainval=voc.frames[:70], test=voc.frames[70:]).items():
        (root / f'ImageSets/Main/{name}.txt').write_text(''.join(f'{frame.path.stem}\n' for frame in frames))
    scenario = Scenario(load_experiment('voc/15+5', {'scenario.data_root': str(tmp_path)}).settings.scenario)
    last = [voc.classes.index(name) for name in ('pottedplant', 'sheep', 'sofa', 'train', 'tvmonitor')]
    having = [frame.path.stem for frame in voc.frames[:70] if np.isin(frame.labels[~frame.crowd], last).any()]
    assert [frame.path.stem for frame in scenario.splits('train')[1].frames] == having
    assert [len(split.frames) for split in scenario.splits('test')] == [30, 30]


@pytest.mark.parametrize('name', ['voc/10+10', 'voc/15+5', 'voc/19+1', 'coco/40+40', 'coco/70+10'])
def test_each_split_is_what_its_name_says(name):
    scenario = load_experiment(name).settings.scenario
    assert '+'.join(str(len(task.classes)) for task in scenario.tasks) == name.partition('/')[2]
    published = (
        sorted(scenario.classes) if name.startswith('voc') else [name.replace('_', ' ') for name in coco_classes()]
    )
    assert [name for task in scenario.tasks for name in task.classes] == published
