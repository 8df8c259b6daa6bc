"""``mmclad update``."""

from argparse import ArgumentParser
from typing import Any

from mmclad.cli.data_flags import add_data_flags, take_data_flags
from mmclad.cli.every_flag import FOOTAGE_HELP, add_every_flag
from mmclad.cli.flags import add_config_flags, add_list, add_training_flags, config_options
from mmclad.cli.threshold_flag import add_threshold_flag
from mmclad.deploy.gated_update import GateFlags, run_update
from mmclad.deploy.update import update_experiment
from mmclad.errors import printable
from mmclad.gate.clearance import enforce
from mmclad.gate.verdict import headline
from mmclad.report.tables import caption
from mmclad.report.verdicts import verdict_text
from mmclad.runs.folder import RunFolder


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument('folder', metavar='RUN', help='a run folder, which is not changed')
    add_data_flags(parser, required=False)
    add_list(parser, '--unlabelled', 'FOOTAGE', f'frames without labels to learn from: {FOOTAGE_HELP}')
    add_every_flag(parser)
    parser.add_argument('--name', required=True, help="the domain's name; one that the run has is extended")
    parser.add_argument('--work-dir', required=True, metavar='NEW', help='the run folder to make')
    parser.add_argument(
        '--add-classes', nargs='*', action='extend', metavar='NAME', help='learn these too (default: all that it lacks)'
    )
    limit = '[CLASS[@SLICE]=]POINTS'
    add_list(parser, '--max-drop', limit, 'how far a domain (default: 2), a class (10) or a slice may fall')
    add_list(parser, '--max-precision-drop', limit, "the same for precision at the parent's thresholds (default: none)")
    add_list(parser, '--max-recall-drop', limit, "the same for recall at the parent's thresholds (default: none)")
    add_threshold_flag(parser, 'the rule for the thresholds: f1 (the default), precision=0.9 or recall=0.8')
    add_list(parser, '--check-data', 'NAME=PATH', 'labelled images of an old domain, to join or be its check set')
    parser.add_argument('--force', action='store_true', help='build on a RUN that failed its gate, or has no verdict')
    add_config_flags(parser)
    add_training_flags(parser)


def run(
    folder: str,
    cfg_options: list[str],
    unlabelled: list[str],
    every: float | None,
    check_data: list[str],
    add_classes: list[str] | None,
    max_drop: list[str],
    max_precision_drop: list[str],
    max_recall_drop: list[str],
    thresholds: str | None,
    force: bool,
    resume: bool,
    launcher: str | None,
    **flags: Any,
) -> None:
    """Teach a finished run one more domain, and check what it kept."""
    data = take_data_flags(flags)
    options = config_options(cfg_options, None, **flags)
    experiment = update_experiment(
        RunFolder(folder), data, check_data, add_classes, options, unlabelled, every, launcher
    )
    gate = GateFlags(max_drop, max_precision_drop, max_recall_drop, thresholds, force)
    if verdict := run_update(experiment, gate, launcher, resume):
        updated = RunFolder(experiment.settings.work_dir)
        results = updated.read_results()
        head = [headline(verdict, results['rows'][-1]), '', caption(results)]
        print(*map(printable, head), verdict_text(verdict), f'The run is in {updated.path}', sep='\n', flush=True)
        enforce(verdict, updated)
