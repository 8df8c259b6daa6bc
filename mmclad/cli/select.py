"""``mmclad select``."""

import shlex
from argparse import ArgumentParser
from dataclasses import asdict
from typing import TYPE_CHECKING

from mmclad.cli.every_flag import FOOTAGE_HELP, add_every_flag
from mmclad.cli.flags import add_json, add_list, positive_int, print_json
from mmclad.cli.threshold_flag import add_min_score, check_min_score
from mmclad.deploy.data_flags import pairs
from mmclad.deploy.detectors import outside
from mmclad.errors import listing, printable
from mmclad.files import portable_path
from mmclad.runs.folder import RunFolder

if TYPE_CHECKING:
    from mmclad.deploy.selection.survey import Novelty


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument('folder', metavar='RUN', help='a run folder')
    parser.add_argument('footage', nargs='+', metavar='FOOTAGE', help=FOOTAGE_HELP)
    parser.add_argument('--count', required=True, type=positive_int, metavar='N', help='how many frames to pick')
    parser.add_argument('--out', required=True, metavar='DIR', help='where the frames and their pre-labels go')
    add_every_flag(parser)
    add_min_score(parser, 'the least score of a pre-label')
    add_list(parser, '--check-data', 'DOMAIN=PATH', 'footage of a domain of which the run keeps no images')
    add_json(parser)


def run(
    folder: str,
    footage: list[str],
    count: int,
    out: str,
    every: float | None,
    min_score: float | None,
    check_data: list[str],
    as_json: bool,
) -> None:
    """Pick the frames worth labelling, and say whether the footage is new."""
    from mmclad.datasets.footage import Footage
    from mmclad.deploy.selection.job import select

    check_min_score(min_score)
    parent = RunFolder(folder)
    supplied = pairs(check_data, '--check-data', 'DOMAIN=PATH')
    place = outside(parent, out, '--out')
    selection = select(parent, Footage(map(portable_path, footage), every), count, place, min_score, supplied)
    if as_json:
        print_json(asdict(selection))
        return
    boxes = listing(f'{name} {number}' for name, number in selection.boxes.items() if number)
    for line in (
        _verdict(selection.novelty),
        f'Picked {len(selection.selected)} of {selection.frames} frames into {place}. Their pre-labels: {boxes}.',
        'Correct them in CVAT (annotations.json) or Label Studio (label-studio-tasks.json). With its export there:',
        f'  mmclad update {shlex.quote(folder)} --data {shlex.quote(str(place))} --name NAME --work-dir DIR',
    ):
        print(printable(line))


def _verdict(novelty: 'Novelty') -> str:
    if novelty.unfamiliar_share is None:
        return 'The run has too few images to tell whether the footage is new.'
    verdict = {True: 'is new', False: 'is not new', None: 'may be new'}[novelty.is_new]
    return (
        f"The footage {verdict} to the run: {novelty.unfamiliar_share:.0%} of its frames are unlike the run's images, "
        f'where 10% is usual. The nearest domain is {novelty.nearest}.'
    )
