"""The commands that run no model: ``inspect``, ``score``, ``compare``, ``report`` and ``prepare``."""

from argparse import ArgumentParser
from typing import Any

from mmclad import api
from mmclad.cli import flags
from mmclad.config.names import INTERPOLATIONS, METRIC_NAMES
from mmclad.errors import listing
from mmclad.report.tables import differences_text, scores_text, table


def declare_inspect(parser: ArgumentParser) -> None:
    """The arguments of ``inspect``."""
    parser.add_argument('config', nargs='?', help=f'{flags.CONFIG_HELP}; with --data, also a run, whose classes count')
    flags.add_config_flags(parser)
    flags.add_data_flags(parser)
    parser.add_argument('--draw', metavar='DIR', help='draw the boxes of a few images of each split')
    flags.add_json(parser)
    flags.add_allow_import(parser)


def run_inspect(as_json: bool, **keywords: Any) -> None:
    """Print the images and boxes of each task, and a run's history."""
    inspection = api.inspect(**keywords)
    if as_json:
        flags.print_json(inspection)
        return
    tables = []
    if inspection.counts:
        header, *rows = inspection.counts
        tables.append(table(list(map(str, header)), rows, text_columns=2))
    if 'lineage' in inspection:
        from mmclad.report.history import History  # only now, so that `score` starts sooner

        tables.append(History.of(inspection['lineage']).as_text())
    print(*tables, sep='\n\n')


def declare_score(parser: ArgumentParser) -> None:
    """The arguments of ``score``."""
    parser.add_argument('truth', metavar='GT.json', help='a COCO annotation file')
    parser.add_argument(
        'predictions', metavar='PRED.json', help='a list of image_id, category_id, bbox and score, or a COCO file'
    )
    parser.add_argument(
        '--interpolation',
        choices=INTERPOLATIONS,
        default='coco',
        help="101-point (default), all-point, or VOC07's 11-point AP and matching",
    )
    flags.add_reviewed(parser)
    flags.add_json(parser)


def run_score(as_json: bool, **keywords: Any) -> None:
    """Print each class's scores."""
    scores = api.score(**keywords)
    if as_json:
        flags.print_json(scores)
    else:
        print(scores_text(scores))


def declare_compare(parser: ArgumentParser) -> None:
    """The arguments of ``compare``."""
    parser.add_argument('baseline', metavar='BASELINE', help='a run folder')
    parser.add_argument(
        'run', metavar='RUN', help='a run folder that was scored on the same images, or any other version'
    )
    parser.add_argument('--metric', choices=METRIC_NAMES, help="default: the baseline's")
    parser.add_argument('--resamples', type=flags.positive_int, default=1000, metavar='N', help='default: %(default)s')
    flags.add_json(parser)


def run_compare(as_json: bool, **keywords: Any) -> None:
    """Print the difference between two runs."""
    differences = api.compare(**keywords)
    if as_json:
        flags.print_json(differences)
    else:
        print(differences_text(differences))


def declare_report(parser: ArgumentParser) -> None:
    """The arguments of ``report``."""
    parser.add_argument('runs', nargs='+', metavar='RUN', help='run folders')
    parser.add_argument('--out', default='report.html', metavar='FILE', help='default: %(default)s')
    parser.add_argument(
        '--baseline', metavar='RUN', help='the run whose config the others are set against (default: the first)'
    )


def run_report(**keywords: Any) -> None:
    """Write the page, and print the table of several runs."""
    report = api.report(**keywords)
    print(*report.tables, f'The report is in {report.path}', sep='\n')


def declare_prepare(parser: ArgumentParser) -> None:
    """The arguments of ``prepare``."""
    parser.add_argument('sample', choices=['bdd-mini', 'bdd-night'], help='the sample to cut')
    parser.add_argument('source', metavar='SOURCE', help="a folder with BDD100K's val images and labels, unpacked")
    parser.add_argument('--out', metavar='DIR', help='default: data/bdd-mini, or data for bdd-night')


def run_prepare(sample: Any, source: str, out: str | None) -> None:
    """Cut the sample from the official download, and say what it has."""
    cut = api.prepare(sample, source, out=out)
    sizes = listing(f'{count} {split}' for split, count in cut.frames.items())
    print(f'{sample} is in {cut.folder}. Frames: {sizes}, {cut.missing} missing.')
    if cut.missing:
        print('Scores on it do not compare with those on the whole sample. Add the missing files, and run this again.')
