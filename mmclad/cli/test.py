"""``mmclad test``."""

from argparse import ArgumentParser
from typing import Any

from mmclad.cli.data_flags import add_data_flags, take_data_flags
from mmclad.cli.flags import add_config_flags, add_json, add_launcher, add_list, config_options, print_json
from mmclad.deploy.data_flags import scenario_to_test
from mmclad.deploy.detectors import detection_experiment
from mmclad.errors import InputError
from mmclad.report.tables import results_text, slices_text
from mmclad.runs.folder import RunFolder


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument('folder', metavar='RUN', help='a run folder')
    add_data_flags(parser, required=False)
    add_list(parser, '--by', 'KEY', 'also score by size, by an image attribute, or by several as in size,weather')
    add_config_flags(parser)
    parser.add_argument('--split', choices=('val', 'test'), help="the split to score (default: the run's)")
    add_json(parser)
    add_launcher(parser)


def run(
    folder: str,
    by: list[str],
    cfg_options: list[str],
    split: str | None,
    as_json: bool,
    launcher: str | None,
    **flags: Any,
) -> None:
    """Score a finished run's model again, or on other labels."""
    labels = take_data_flags(flags | dict(name='data'))
    scenario = None
    path = labels.val_data or labels.data
    if not path and labels.describes_labels:
        raise InputError(
            '--images, --map, --drop-empty, --keep-empty and --reviewed describe labels, so they need --data.'
        )
    if path or by:
        learned = detection_experiment(RunFolder(folder)).settings.scenario
        if path:
            scenario, split = scenario_to_test(learned, labels, split)
    from mmclad.jobs import score_again  # only now, so that a mistake shows before torch has loaded

    options = config_options(cfg_options, labels.data_root, **{'evaluation.split': split})
    if not (results := score_again(folder, options, launcher, scenario, by)):
        return
    results |= dict(data=path) if path else {}
    if as_json:
        print_json(results)
    else:
        print('\n\n'.join([results_text(results), *([slices_text(results)] if by else [])]))
