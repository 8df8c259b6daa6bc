"""``mmclad score``."""

import logging
from argparse import ArgumentParser
from collections import Counter
from types import SimpleNamespace

from mmclad.cli.flags import add_json, add_reviewed, print_json
from mmclad.config.names import CHALLENGE_IOU, Interpolation, normalize_name
from mmclad.datasets.formats.coco import read_coco
from mmclad.datasets.formats.guards import check_labels
from mmclad.datasets.frames import FrameTable
from mmclad.errors import InputError, listing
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
        detections = detections_for(table)
    rules = SimpleNamespace(interpolation=interpolation, class_iou=CHALLENGE_IOU)
    scores = score(table.frames, detections, table.classes, rules)
    if as_json:
        print_json(scores)
    else:
        print(scores_text(scores))


def _read_truth(truth: str, reviewed: bool) -> FrameTable:
    table = read_coco(portable_path(truth))
    for warning in check_labels(table, portable_path(truth), reviewed):
        logger.warning('%s', warning)
    if not table.is_labelled:
        raise InputError(f'{truth} has no boxes, so there is nothing to score against.')
    if repeated := [name for name, count in Counter(map(normalize_name, table.classes)).items() if count > 1]:
        raise InputError(f'{truth} has several categories called {listing(repeated)}. Merge or rename them.')
    return table
