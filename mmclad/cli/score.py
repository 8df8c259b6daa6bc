"""``mmclad score``."""

from argparse import ArgumentParser

from mmclad.cli.flags import add_json, add_reviewed, print_json
from mmclad.config.names import Interpolation
from mmclad.evaluation.prediction_files import score_files
from mmclad.files import portable_path
from mmclad.report.tables import scores_text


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


def run(truth: str, predictions: str, interpolation: Interpolation, reviewed: bool, as_json: bool) -> None:
    """Score COCO-format predictions from any tool."""
    scores = score_files(portable_path(truth), portable_path(predictions), interpolation, reviewed)
    if as_json:
        print_json(scores)
    else:
        print(scores_text(scores))
