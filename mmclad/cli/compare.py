"""``mmclad compare``."""

from argparse import ArgumentParser
from dataclasses import asdict

from mmclad.cli.flags import (
    add_json,
    positive_int,
    print_json,
)
from mmclad.config.schema import METRIC_NAMES, MetricName
from mmclad.errors import InputError, printable
from mmclad.evaluation.bootstrap import Difference
from mmclad.report.comparison import Gaps, final_differences
from mmclad.report.runs import FinishedRun, check_comparable
from mmclad.report.tables import Cell, caption, interval_text, table
from mmclad.runs.folder import RunFolder


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument('baseline', metavar='BASELINE', help='a run folder')
    parser.add_argument('other', metavar='RUN', help='a run folder that was scored on the same images, or an update')
    parser.add_argument('--metric', choices=METRIC_NAMES, help="default: the baseline's")
    parser.add_argument('--resamples', type=positive_int, default=1000, metavar='N', help='default: %(default)s')
    add_json(parser)


def run(baseline: str, other: str, metric: MetricName | None, resamples: int, as_json: bool) -> None:
    """Print the difference between two runs, with a paired bootstrap interval over images."""
    first = FinishedRun(RunFolder(baseline))
    second = FinishedRun(RunFolder(other))
    if metric and not first.is_detection:
        raise InputError('--metric is for detection runs.')
    if first.is_detection and second.is_detection:  # the kept predictions can be scored in any way
        first.results['metric'] = metric or first.results['metric']
        second.results |= {key: first.results[key] for key in ('metric', 'interpolation', 'class_iou')}
    gaps = _gaps(first, second, resamples)
    # An update is scored on its check sets, whatever its parent was scored on.
    shown = first.results if 'per_domain' not in gaps or first.folder.read_record().parent else second.results

    if as_json:
        parts = {part: {name: asdict(gap) for name, gap in by_name.items()} for part, by_name in gaps.items()}
        print_json(dict(metric=shown['metric'], split=shown['split'], resamples=resamples, **parts))
    else:
        final = [*gaps.get('per_domain', {}).items(), *gaps['per_class'].items()]
        named = [*gaps['summary'].items(), *((f'{name} (final)', gap) for name, gap in final)]
        print(printable(caption(shown)))
        print(table(['', 'baseline', 'run', 'difference', '95% interval'], [_row(*item) for item in named]))


def _gaps(first: FinishedRun, second: FinishedRun, resamples: int) -> Gaps:
    records = [run.folder.read_record() for run in (first, second)]
    has_update = first.is_detection and second.is_detection and any(record.parent for record in records)
    # Updates of one parent have one history, so their summaries compare too.
    if has_update and records[0].parent != records[1].parent and (gaps := final_differences(first, second, resamples)):
        return gaps
    check_comparable(first, second)
    return first.resampled(resamples).differences(second.resampled(resamples))


def _row(name: str, gap: Difference) -> list[Cell]:
    difference = None if gap.difference is None else f'{gap.difference:+.1f}'
    return [name, gap.baseline, gap.other, difference, interval_text(gap)]
