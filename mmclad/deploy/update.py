"""The experiment that teaches a finished run one more domain."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import ConfigDict

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import Experiment, experiment_of, read_config
from mmclad.deploy.data_flags import DataFlags, pairs
from mmclad.deploy.detectors import detection_experiment, outside
from mmclad.deploy.new_classes import scenario_with_new_classes, with_new_class_methods
from mmclad.errors import InputError, listing
from mmclad.runs.check_sets import domains_of
from mmclad.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_LOCAL_LOGGERS = ('LocalVisBackend', 'TensorboardVisBackend')
_AND_NEW = ', and new data'


def update_experiment(
    parent: RunFolder,
    data: DataFlags,
    check_data: Sequence[str],
    add_classes: Sequence[str] | None,
    options: Mapping[str, Any],
    unlabelled: Sequence[str] = (),
    every: float | None = None,
    launcher: str | None = None,
) -> Experiment:
    """The parent's experiment with the new data as its one task."""
    if not data.data and (not unlabelled or add_classes is not None):
        raise InputError('--add-classes needs labelled --data.' if unlabelled else 'Give --data, --unlabelled or both.')
    if every and not unlabelled:
        raise InputError('--every thins the videos of --unlabelled, which is not given.')
    earlier = detection_experiment(parent)
    outside(parent, options['work_dir'], '--work-dir')
    config = copy.deepcopy(earlier.config)
    scenario = earlier.settings.scenario
    for key in ('joint', 'limit', 'first_task_from', 'imported', 'gate'):
        config.pop(key, None)
    config.parent = str(parent.path.absolute())
    if add_classes is None:
        config.scenario = data.scenario(scenario.classes, scenario.class_map)
    else:
        config.scenario = scenario_with_new_classes(data, scenario, add_classes)
        config.methods = with_new_class_methods(config.methods, config.model, RunFolder(options['work_dir']))
    if unlabelled:
        config.scenario.tasks[0].unlabelled = data.footage(unlabelled, every)
        config.methods = _with_unlabelled_methods(config.methods)
    classes = list(config.scenario.classes)
    config.scenario.origin = scenario.origin and scenario.origin.removesuffix(_AND_NEW) + _AND_NEW
    config.train_cfg = {key: lengths[-1] for key, lengths in config.train_cfg.items()}  # that of a later task
    if add_classes is not None and config.get('public_model'):
        _fit_to_new_classes(config, data, RunFolder(options['work_dir']), launcher)
    config.evaluation.split = 'val'
    config.check.data = {name: data.as_setting(path) for name, path in named_check_data(check_data, parent).items()}
    _keep_local_loggers(config)
    if options.get('keep_images') is False:
        without_replay(config)

    experiment = experiment_of(config, parent.config, options)
    if experiment.settings.scenario.classes != classes:
        raise InputError(f'The classes of this update are {listing(classes, 100)}. Only --add-classes changes them.')
    return experiment


def _fit_to_new_classes(config: ConfigDict, data: DataFlags, update: RunFolder, launcher: str | None) -> None:
    """The recipe for known classes cannot learn a new one. A stopped update keeps what it began with."""
    from mmclad.deploy.fine_tuning import Machine, learn_new_classes

    if not update.has_progress:
        learn_new_classes(config, len(data.as_written()[0].frames), Machine.here(launcher))
        return
    begun = update.read_experiment(builds=False).config
    chosen = ('model', 'train_pipeline', 'train_cfg', 'train_dataloader', 'optim_wrapper', 'param_scheduler')
    config.update({key: begun[key] for key in chosen})


def _with_unlabelled_methods(methods: Sequence[ConfigDict]) -> list[ConfigDict]:
    """A run's methods with the recipe for unlabelled footage, unless it has a teacher of its own."""
    present = {method.type for method in methods}
    recipe = [] if 'MeanTeacher' in present else read_config(PACKAGED_CONFIGS / '_base_' / 'unlabelled.py').methods
    return [*methods, *(method for method in recipe if method.type not in present)]


def without_replay(config: ConfigDict) -> None:
    """Take replay out of a config, and move any distillation to the new images."""
    if not any(method.type == 'Replay' for method in config.methods):
        return
    logger.info('No images are kept, so there is no replay. Any distillation is on the new images.')
    config.methods = [method for method in config.methods if method.type != 'Replay']
    for method in config.methods:
        if method.type == 'Distillation':
            method.on = 'new'
            for loss in method.losses:
                loss.pop('on', None)


def _keep_local_loggers(config: ConfigDict) -> None:
    """A run may be someone else's, and its logger would send this update's config and scores to their account."""
    backends = config.visualizer.vis_backends
    config.visualizer.vis_backends = [backend for backend in backends if backend.get('type') in _LOCAL_LOGGERS]
    for backend in (backend for backend in backends if backend not in config.visualizer.vis_backends):
        logger.info("The run's %s is not used. Name it in --cfg-options visualizer.vis_backends.", backend.get('type'))


def named_check_data(texts: Sequence[str], parent: RunFolder) -> dict[str, str]:
    """The paths of ``--check-data``, by domain. A run with one domain needs no name."""
    domains = domains_of(parent)
    if len(domains) == 1 and len(texts) == 1 and '=' not in texts[0]:
        return {domains[0]: texts[0]}
    return pairs(texts, '--check-data', f'NAME=PATH, where the names are {listing(domains)}')
