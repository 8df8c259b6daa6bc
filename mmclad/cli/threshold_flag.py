"""The flags that say from which score a box counts."""

from argparse import ArgumentParser

from mmclad.errors import InputError
from mmclad.evaluation.operating_points import BEST_F1

_HELP = "find each class's threshold on held-out images: f1 (the default), precision=0.9 or recall=0.8"


def add_threshold_flag(parser: ArgumentParser, summary: str = _HELP) -> None:
    """Declare ``--thresholds [RULE]``. Its value is the rule, or None without the flag."""
    parser.add_argument('--thresholds', nargs='?', const=BEST_F1, metavar='RULE', help=summary)


def add_min_score(parser: ArgumentParser, summary: str) -> None:
    """Declare ``--min-score``. Its value is None without the flag."""
    parser.add_argument('--min-score', type=float, help=f"{summary} (default: the run's threshold for each class)")


def check_min_score(min_score: float | None) -> None:
    """Refuse a ``--min-score`` that is no score, such as a percentage."""
    if min_score is not None and not 0 <= min_score <= 1:
        raise InputError(f'--min-score must be from 0 to 1, and is {min_score:g}.')
