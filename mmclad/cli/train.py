"""``mmclad train``."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from dataclasses import fields
from typing import Any

from mmclad.cli.data_flags import add_data_flags
from mmclad.cli.flags import (
    CONFIG_HELP,
    add_config_flags,
    add_training_flags,
    config_options,
)
from mmclad.config.experiment import load_experiment, set_input_size
from mmclad.deploy.data_flags import DataFlags
from mmclad.errors import InputError
from mmclad.files import portable_path
from mmclad.report.tables import results_text

_MODEL_HELP = 'hf://owner/name, mmdet://config-name or a folder saved by transformers'


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument('config', metavar='CONFIG|MODEL', help=f'{CONFIG_HELP}; or, with --data, {_MODEL_HELP}')
    add_config_flags(parser)
    parser.add_argument('--work-dir', help='the run folder (default: work_dirs/<folder>_<config> or <model>_<name>)')
    add_training_flags(parser)
    parser.add_argument('--size', type=_size, metavar='WxH', help='the input size for training and testing, as 960x540')
    parser.add_argument('--first-task-from', metavar='RUN', help="take the first task's weights from another run")
    add_data_flags(parser, required=False)
    parser.add_argument('--name', help='what to call the domain of --data (default: base)')
    parser.add_argument('--class-graph', metavar='FILE', help="more synonyms for the MODEL's classes, in YAML")


def _size(text: str) -> tuple[int, int]:
    found = re.fullmatch(r'([0-9]+)[xX]([0-9]+)', text)
    if not found or not all(32 <= int(side) <= 8192 for side in found.groups()):
        raise ArgumentTypeError(f'must be a width and a height from 32 to 8192, as in 960x540, not "{text}"')
    return int(found[1]), int(found[2])


def run(
    config: str, cfg_options: list[str], data_root: str | None, resume: bool, launcher: str | None, **flags: Any
) -> None:
    """Train the tasks of a config in turn, or fine-tune a public model on a user's labels."""
    graph = flags.pop('class_graph', None)
    size = flags.pop('size', None)
    labels = {field.name: flags.pop(field.name) for field in fields(DataFlags) if field.name in flags}
    if labels.get('data') is not None:
        from mmclad.deploy.fine_tuning import Machine, fine_tuning_experiment

        labels.update(data_root=data_root, name='base' if labels['name'] is None else labels['name'])
        options = config_options(cfg_options, None, **flags)
        graph = graph and portable_path(graph)
        machine = Machine.here(launcher)
        experiment = fine_tuning_experiment(config, DataFlags(**labels), graph, options, machine, resume, size)
    elif '://' in config or (portable_path(config) / 'model.safetensors').is_file():
        raise InputError(f'{config} is a model, so give the labels to train it on with --data.')
    elif graph or any(labels.values()):
        raise InputError('A config names its data itself. The data flags and --class-graph need a MODEL and --data.')
    else:
        experiment = load_experiment(config, config_options(cfg_options, data_root, **flags))
        if size:
            set_input_size(experiment.config, size)
    from mmclad import jobs  # only now, so that a mistake in the arguments shows before torch has loaded
    from mmclad.deploy.shortfall import shortfall

    if results := jobs.train(experiment, launcher, resume):
        if failure := shortfall(experiment, results):
            print(f'{failure}\n')
        print(f'{results_text(results)}\nThe run is in {experiment.settings.work_dir}')
