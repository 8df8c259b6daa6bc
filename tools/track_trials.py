#!/usr/bin/env python
"""Labels a drive of KITTI as a video and as loose frames, and scores both against the boxes of KITTI's annotators."""

import json
from argparse import ArgumentParser
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmclad import api
from mmclad.boxes import Boxes
from mmclad.datasets.formats.coco import read_coco
from mmclad.datasets.frames import Frame
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.matching import match
from mmclad.files import read_json

CLASSES = ['car', 'person']
# KITTI's other classes are ignored regions.
LABELS = dict(Car=0, Van=0, Pedestrian=1, Person_sitting=1, Cyclist=1)


def true_frames(path: Path) -> dict[int, Frame]:
    """The labelled frames by their number. An ignored region is a crowd of both classes."""
    table = read_coco(path)
    label_of = np.array([LABELS.get(name, -1) for name in table.classes])
    frames = {}
    for frame in table.frames:
        labels = label_of[frame.labels]
        ignored = frame.boxes[labels < 0]
        boxes = np.concatenate([frame.boxes[labels >= 0], ignored, ignored])
        labels = np.concatenate([labels[labels >= 0], np.repeat([0, 1], len(ignored))])
        crowd = np.arange(len(boxes)) >= len(boxes) - 2 * len(ignored)
        frames[int(frame.id)] = replace(frame, boxes=boxes, labels=labels, crowd=crowd, tracks=(), stated_areas=None)
    return frames


def scores(folder: Path, truth: Mapping[str, Frame]) -> dict[str, float]:
    """The precision, recall and F1 of a label folder's sure boxes. ``truth`` has a frame for each name that counts."""
    labelled = [frame for frame in read_coco(folder / 'annotations.json').frames if frame.path.name in truth]
    found = [Boxes.from_xywh(frame.boxes, np.ones(len(frame.boxes)), frame.labels)[~frame.crowd] for frame in labelled]
    frames = [truth[frame.path.name] for frame in labelled]
    matches = match(frames, Detections.join(found), np.full((1, len(CLASSES)), 0.5))
    hits, misses, objects = (sum(getattr(each, key).sum() for each in matches) for key in ('hit', 'miss', 'objects'))
    shares = dict(precision=hits / (hits + misses), recall=hits / objects, f1=2 * hits / (hits + misses + objects))
    return {name: round(100 * float(share), 1) for name, share in shares.items()}


def main() -> None:
    """Print a row of JSON with tracks, and one without."""
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument('video', type=Path, help='beside a COCO file of its name, whose image ids are frame numbers')
    parser.add_argument('folder', type=Path, help='where the labels go')
    parser.add_argument('--teacher', default='hf://facebook/detr-resnet-50')
    parser.add_argument('--every', type=float, default=0.1)
    arguments = parser.parse_args()
    tracked = arguments.folder / 'tracked'
    plain = arguments.folder / 'plain'
    api.label(arguments.teacher, arguments.video, classes=CLASSES, every=arguments.every, out=tracked)
    api.label(arguments.teacher, tracked / 'images', classes=CLASSES, out=plain)
    frames = true_frames(arguments.video.with_suffix('.json'))
    images = read_json(tracked / 'annotations.json')['images']
    truth = {image['file_name']: frames[image['frame']] for image in images if image['frame'] in frames}
    for folder in (plain, tracked):
        print(json.dumps(dict(labels=folder.name, frames=len(truth), **scores(folder, truth))))


if __name__ == '__main__':
    main()
