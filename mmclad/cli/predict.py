"""``mmclad predict``."""

from argparse import ArgumentParser

from mmclad.cli.every_flag import FOOTAGE_HELP, add_every_flag
from mmclad.cli.threshold_flag import add_min_score, add_threshold_flag, check_min_score
from mmclad.deploy.detectors import outside
from mmclad.evaluation.operating_points import DEFAULT_MIN_SCORE
from mmclad.files import portable_path
from mmclad.files.outputs import Output
from mmclad.report.tables import table
from mmclad.runs.folder import RunFolder


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument('folder', metavar='RUN', help='a run folder')
    parser.add_argument('footage', nargs='+', metavar='FOOTAGE', help=FOOTAGE_HELP)
    parser.add_argument('--out', required=True, metavar='DIR')
    add_every_flag(parser)
    add_min_score(parser, 'the least score that is drawn')
    parser.add_argument('--no-pictures', dest='pictures', action='store_false', help='write the JSON alone')
    add_threshold_flag(parser)


def run(
    folder: str,
    footage: list[str],
    out: str,
    every: float | None,
    min_score: float | None,
    pictures: bool,
    thresholds: str | None,
) -> None:
    """Find objects with a run's model, as JSON and drawn."""
    from mmclad.datasets.footage import Footage
    from mmclad.datasets.pictures import PICTURES
    from mmclad.deploy.predict import PREDICTIONS, Predictor, with_fallback, write_predictions
    from mmclad.deploy.thresholds import class_thresholds

    check_min_score(min_score)
    trained = RunFolder(folder)
    place = outside(trained, out, '--out')
    stills = Footage(map(portable_path, footage), every, without=place / PICTURES)
    output = Output(place, 'mmclad-predict', [PREDICTIONS, PICTURES] if pictures else [PREDICTIONS])
    predictor = Predictor(trained)
    least = dict.fromkeys(predictor.classes, 0.0)
    if thresholds:
        chosen = class_thresholds(trained, thresholds)
        least = with_fallback(chosen, DEFAULT_MIN_SCORE if min_score is None else min_score)
        drawn_from = with_fallback(chosen, min_score)
        print(table(['class', 'threshold'], [[name, f'{score:.3f}'] for name, score in least.items()]))
    elif min_score is None and pictures:
        drawn_from = with_fallback(class_thresholds(trained))
    else:
        drawn_from = dict.fromkeys(predictor.classes, min_score or 0.0)
    with predictor.tuned_process():
        drawn = list(drawn_from.values()) if pictures else None
        images = write_predictions(predictor, stills, output, list(least.values()), drawn)
    print(f'The boxes of {images} images are in {place / PREDICTIONS}')
