"""``mmclad score``."""

import logging
from argparse import ArgumentParser
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from mmclad.cli.flags import add_json, add_reviewed, print_json
from mmclad.config.names import CHALLENGE_IOU, Interpolation, normalize_name
from mmclad.datasets.formats.coco import read_coco
from mmclad.datasets.formats.pre_labels import check_labels
from mmclad.datasets.frames import FrameTable
from mmclad.datasets.repairs import without_copies
from mmclad.datasets.sizes import check_pixels
from mmclad.errors import InputError, listing
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.precision import score
from mmclad.evaluation.prediction_files import reading_predictions
from mmclad.files import portable_path, without_collection
from mmclad.report.tables import scores_text

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument('truth', metavar='GT.json', help='a COCO annotation file')
    parser.add_argument(
        'predictions',
        metavar='PRED.json',
        help='a list of image_id, category_id, bbox and score, or a COCO file of them',
    )
    parser.add_argument(
        '--interpolation', choices=('coco', 'voc'), default='coco', help='101-point (default) or all-point AP'
    )
    add_reviewed(parser)
    add_json(parser)


@without_collection()
def run(truth: str, predictions: str, interpolation: Interpolation, reviewed: bool, as_json: bool) -> None:
    """Score COCO-format predictions from any tool."""
    with reading_predictions(portable_path(predictions)) as detections_for:
        table = _read_truth(truth, reviewed)
        table, detections = _one_class_a_name(table, detections_for(table), truth)
    rules = SimpleNamespace(interpolation=interpolation, class_iou=CHALLENGE_IOU)
    scores = score(table.frames, detections, table.classes, rules)
    if as_json:
        print_json(scores)
    else:
        print(scores_text(scores))


def _read_truth(truth: str, reviewed: bool) -> FrameTable:
    path = portable_path(truth)
    table = read_coco(path)
    if not table.is_labelled:
        raise InputError(f'{truth} has no boxes, so there is nothing to score against.')
    doubts = check_pixels(np.concatenate([frame.boxes for frame in table.frames]), path)
    for warning in check_labels(replace(table, doubts=doubts), path, reviewed):
        logger.warning('%s', warning)
    frames, copies = without_copies(table.frames)
    if copies:
        logger.warning('%s: Left out %d copies of boxes that an image has more than once.', truth, copies)
    return replace(table, frames=frames)


def _one_class_a_name(table: FrameTable, detections: Detections, truth: str) -> tuple[FrameTable, Detections]:
    """Merge the categories of one name. Roboflow lists an unused one first, which a project may name as its class."""
    names = list(map(normalize_name, table.classes))
    if len(distinct := list(dict.fromkeys(names))) == len(names):
        return table, detections
    used = Counter(names[label] for label in np.unique(np.concatenate([frame.labels for frame in table.frames])))
    if repeated := [name for name, count in used.items() if count > 1]:
        raise InputError(f'{truth} has several categories called {listing(repeated)}. Merge or rename them.')
    labels = np.array(list(map(distinct.index, names)))
    firsts = list(map(names.index, distinct))
    merged = FrameTable(
        classes=[table.classes[label] for label in firsts],
        category_ids=[table.category_ids[label] for label in firsts],
        frames=[replace(frame, labels=labels[frame.labels]) for frame in table.frames],
    )
    return merged, replace(detections, labels=labels[detections.labels])
