"""The experiment that fine-tunes a public model on a user's labels, without a config."""

import logging
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from mmengine.config import ConfigDict

from mmclad.compat.configs import PACKAGED_CONFIGS
from mmclad.config.experiment import Experiment, experiment_of, read_config, set_input_size
from mmclad.config.schema import IGNORE, ScenarioSpec, normalize_name
from mmclad.datasets.class_graph import ClassGraph
from mmclad.datasets.frames import Frame
from mmclad.datasets.scenario import Scenario
from mmclad.deploy.data_flags import DataFlags
from mmclad.deploy.public_models import open_public_model
from mmclad.deploy.recipe import Machine, recipe
from mmclad.errors import InputError, listing
from mmclad.files import portable_path
from mmclad.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_BASE = PACKAGED_CONFIGS / '_base_' / 'public.py'


def fine_tuning_experiment(
    name: str,
    data: DataFlags,
    graph: Path | None,
    options: Mapping[str, Any],
    machine: Machine,
    resume: bool,
    size: tuple[int, int] | None = None,
) -> Experiment:
    """Choose all settings and log them. A resumed run keeps those that it began with, on whatever machine."""
    source = name.rstrip('/') if '://' in name else str(portable_path(name).absolute())
    options = {'work_dir': f'work_dirs/{PurePosixPath(source).name}_{data.name.strip()}', **options}
    folder = RunFolder(options['work_dir'])
    if 'train_pipeline.2.scale' in options and 'test_pipeline.1.scale' not in options:
        raise InputError('With train_pipeline.2.scale it would train at one size and test at another. Use --size WxH.')
    if resume and folder.has_progress:
        config = folder.read_experiment().config
        config.update(ConfigDict(public_model=source, scenario=data.scenario(_classes(data))))
        if size:
            set_input_size(config, size)
        return experiment_of(config, folder.config, options)

    model, classes = open_public_model(name), _classes(data)
    config = read_config(_BASE)
    config.update(ConfigDict(public_model=source, load_from=model.weights, scenario=data.scenario(classes)))
    matched = ClassGraph.load(graph).match(classes, model.classes)
    config.load_from_classes = _renamed(model.classes, matched)
    scenario = Scenario(ScenarioSpec.model_validate(config.scenario.to_dict()), options.get('limit'))
    train = scenario.splits('train')[0].frames
    chosen = recipe(model, train, machine, len(matched) < len(classes), size)
    config.update(ConfigDict(chosen, methods=[*chosen['methods'], *config.methods]))
    if options.get('keep_images') is False:  # features would say much of the images too
        config.methods = [method for method in config.methods if method.type not in ('Replay', 'FeatureCache')]
    experiment = experiment_of(config, _BASE, options)
    if not folder.has_progress:
        _log_classes(classes, matched)
        _log_choices(experiment, train)
    return experiment


def _classes(data: DataFlags) -> list[str]:
    """The classes that have a box in the training labels, after ``--map``, in the file's order."""
    table, file = data.as_written()
    mapping = {normalize_name(old): new for old, new in data.mapping.items()}
    boxed = [table.classes[label] for label in sorted({label for frame in table.frames for label in frame.labels})]
    classes: dict[str, str] = {}
    for target in filter(None, (mapping.get(normalize_name(name), name) for name in boxed)):
        classes.setdefault(normalize_name(target), target.strip())
    classes.pop(IGNORE, None)
    if not classes:
        raise InputError(f'{file} has no box to learn from{", after --map" if mapping else ""}.')
    return list(classes.values())


def _renamed(known: list[str], matched: Mapping[str, str]) -> list[str]:
    """The names of the weights' rows, with the user's name for each row that is kept."""
    ours = {theirs: name for name, theirs in matched.items()}
    return [ours.get(name, name) for name in known]


def _log_classes(classes: list[str], matched: Mapping[str, str]) -> None:
    kept = [name if name == theirs else f'{name} (from {theirs})' for name, theirs in matched.items()]
    logger.info('Classes that keep their weights: %s', listing(kept, 100))
    if fresh := [name for name in classes if name not in matched]:
        logger.info('New classes: %s. --class-graph can name synonyms for them.', listing(fresh, 100))


def _log_choices(experiment: Experiment, train: list[Frame]) -> None:
    config, settings = experiment.config, experiment.settings
    scale = next((step.scale for step in config.test_pipeline if step.get('scale')), None)
    logger.info('Input size: %s', 'x'.join(map(str, scale)) if scale else 'as the images are')
    if frozen := config.model.get('frozen') or (config.model.get('backbone', {}).get('frozen_stages') == 4):
        logger.info('Frozen: the backbone%s', ' and the encoder' if frozen == 'encoder' else '')
    batch_size, lengths = settings.train_dataloader.batch_size, settings.train_cfg
    epochs = 1 if settings.limit else lengths.max_epochs and lengths.max_epochs[0]
    per_epoch = -(-len(train) // batch_size)
    steps = epochs * per_epoch if epochs else (lengths.max_iters or [0])[0]
    rate = config.optim_wrapper.optimizer.get('lr')
    logger.info(
        'Schedule: %d steps (%.3g epochs of %d images), batch size %d, learning rate %s',
        *(steps, steps / per_epoch, len(train), batch_size, rate),
    )
