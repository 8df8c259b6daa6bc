"""The experiment that teaches a finished run one more domain."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.config import ConfigDict

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import Experiment, experiment_of, read_config
from mmclad.config.schema import IGNORE, ScenarioSpec, Settings, normalize_name
from mmclad.deploy.labels import Labels
from mmclad.errors import InputError, listing, suggestion
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun
from mmclad.runs.trackers import inherited_trackers

logger = logging.getLogger(__name__)

_AND_NEW = ', and new data'
# What an update may choose by its data, its machine or its release.
_RECIPE = ('model', 'methods', 'train_cfg', 'train_pipeline', 'train_dataloader', 'optim_wrapper', 'param_scheduler')


def update_experiment(
    parent: FinishedRun,
    data: Labels,
    check_data: Mapping[str, str],
    add_classes: Sequence[str] | None,
    options: Mapping[str, Any],
    unlabelled: Sequence[str] = (),
    every: float | None = None,
    launcher: str | None = None,
    teachers: Sequence[str] = (),
) -> Experiment:
    """The parent's experiment with the new data as its one task."""
    if not data.data and (not unlabelled or add_classes is not None):
        raise InputError('--add-classes needs labelled --data.' if unlabelled else 'Give --data, --unlabelled or both.')
    if every and not unlabelled:
        raise InputError('--every thins the videos of --unlabelled, which is not given.')
    untaught = data.untaught(unlabelled)
    if teachers and not untaught:
        cause = (
            'which is labelled already. To label it again, name its images folder'
            if unlabelled
            else 'which is not given'
        )
        raise InputError(f'--teacher labels the footage of --unlabelled, {cause}.')
    parent.check_is_detection()
    earlier = parent.experiment()
    parent.outside(options['work_dir'], '--work-dir')
    folder = RunFolder(options['work_dir'])
    config = copy.deepcopy(earlier.config)
    scenario = earlier.settings.scenario
    for key in ('joint', 'limit', 'first_task_from', 'imported', 'gate'):
        config.pop(key, None)
    config.parent = str(parent.path.absolute())
    has_branches = (
        bool(earlier.settings.imported and earlier.settings.public_model) or config.model.type == 'BranchedDetector'
    )
    if add_classes is not None or (has_branches and data.data):
        config.scenario = scenario_with_new_classes(data, scenario, add_classes)
    else:
        config.scenario = data.scenario(scenario.classes, scenario.class_map)
    if unlabelled:
        config.scenario.tasks[0].unlabelled = data.footage(unlabelled, every)
    if teachers:
        config.scenario.tasks[0].unlabelled.teachers = list(teachers)
    classes = list(config.scenario.classes)
    config.scenario.origin = scenario.origin and scenario.origin.removesuffix(_AND_NEW) + _AND_NEW
    if folder.has_progress:  # it goes on as it began
        begun = folder.read_experiment(builds=False).config
        for key in _RECIPE:
            config[key] = begun[key]
    else:
        config.train_cfg = _length(parent, earlier.settings, options)
        teaches_itself = bool(untaught) and not teachers
        _choose_recipe(config, data, len(scenario.classes), has_branches, teaches_itself, launcher)
    config.evaluation.split = 'val'
    config.check.data = {name: data.as_setting(path) for name, path in check_data.items()}
    config.visualizer.vis_backends = inherited_trackers(config.visualizer.vis_backends)
    if options.get('keep_images') is False:
        without_stored_images(config)

    experiment = experiment_of(config, parent.folder.config, options)
    if experiment.settings.scenario.classes != classes:
        raise InputError(f'The classes of this update are {listing(classes, 100)}. Only --add-classes changes them.')
    return experiment


def _length(parent: FinishedRun, settings: Settings, options: Mapping[str, Any]) -> dict[str, int]:
    """That of the last task which the parent's schedule trains. Steps then follow the amount of new data."""
    spec = settings.train_cfg
    length = next(filter(None, reversed(spec.lengths)))
    if spec.max_epochs:
        return dict(max_epochs=length)
    is_given = any(key.partition('.')[0] == 'train_cfg' for key in options)
    if is_given or settings.limit or not parent.trained.is_whole:
        return dict(max_iters=length)
    images_per_domain = math.ceil(len(parent.trained.prints) / len(parent.results.columns))
    return dict(max_iters=length, for_images=spec.for_images or images_per_domain)


def _choose_recipe(
    config: ConfigDict, data: Labels, known: int, has_branches: bool, teaches_itself: bool, launcher: str | None
) -> None:
    """Suit the parent's recipe to the new data. The parent has ``known`` classes."""
    from mmclad.deploy.fine_tuning import Machine, learn_in_branches, learn_new_classes

    adds_classes = known < len(config.scenario.classes)
    if adds_classes and not has_branches:
        config.methods = _with_new_class_methods(config.methods, config.model)
    if teaches_itself:
        config.methods = _with_unlabelled_methods(config.methods)
    if has_branches:
        learn_in_branches(config, known, Machine.here(launcher))
    elif not adds_classes:  # otherwise the old model's rarest mistakes would be drawn most
        config.train_dataloader.setdefault('repeat_below', 1)
    elif config.get('public_model'):  # its recipe for known classes cannot learn a new one
        learn_new_classes(config, len(data.as_written()[0].frames), Machine.here(launcher))


def _with_unlabelled_methods(methods: Sequence[ConfigDict]) -> list[ConfigDict]:
    """A run's methods with the recipe for unlabelled footage, unless it has a teacher of its own."""
    if any(method.type == 'MeanTeacher' for method in methods):
        return list(methods)
    return _with_missing(methods, read_config(PACKAGED_CONFIGS / '_base_' / 'unlabelled.py').methods)


def _with_missing(methods: Sequence[ConfigDict], recipe: Sequence[ConfigDict]) -> list[ConfigDict]:
    """A run's methods, and then those of a recipe whose types it lacks."""
    present = {method.type for method in methods}
    return [*methods, *(method for method in recipe if method.type not in present)]


def without_stored_images(config: ConfigDict) -> None:
    """Take the methods that store images, or features that say much of them, out of a config.

    Any distillation moves to the new images.
    """
    config.methods = [method for method in config.methods if method.type != 'FeatureCache']
    if not any(method.type == 'Replay' for method in config.methods):
        return
    logger.info('No images are kept, so there is no replay. Any distillation is on the new images.')
    config.methods = [method for method in config.methods if method.type != 'Replay']
    for method in config.methods:
        if method.type == 'Distillation':
            method.on = 'new'
            for loss in method.losses:
                loss.pop('on', None)


def _with_new_class_methods(methods: Sequence[ConfigDict], model: ConfigDict) -> list[ConfigDict]:
    """A run's methods with those for new classes. ``NewRows`` and ``ParentLoss`` gained nothing, and are not added."""
    recipes = read_config(PACKAGED_CONFIGS / '_base_' / 'new_classes.py')
    head = (model.get('roi_head') or model.get('bbox_head') or {}).get('type')
    recipe = [*recipes.methods, *(entry.method for entry in recipes.distillation if head in entry.heads)]
    methods = _with_missing(methods, recipe)
    # The old classes are labelled before new rows take from their scores.
    return sorted(methods, key=lambda method: method.type == 'NewRows')


def scenario_with_new_classes(data: Labels, earlier: ScenarioSpec, names: Sequence[str] | None) -> dict[str, Any]:
    """The scenario of an update in which only the classes that have a box count as labelled.

    It adds the classes ``names``. An empty list stands for every unknown class that the labels have, and None for none.
    """
    adds_classes = names is not None
    names = names or ()
    boxed = data.boxed_classes()
    file = data.path
    if not set(map(normalize_name, names)) <= set(map(normalize_name, boxed)):
        names = [part.strip() for name in names for part in name.split(',') if part.strip()]
    # A class that was dropped or renamed before is learned now, if it is asked for by name.
    inherited = {
        old: new for old, new in earlier.class_map.items() if normalize_name(old) not in map(normalize_name, names)
    }
    mapping = {normalize_name(old): new for old, new in {**inherited, **data.mapping}.items()}
    targets = (mapping.get(normalize_name(name), name) for name in boxed)
    labelled = {normalize_name(name): name for name in targets if name and normalize_name(name) != IGNORE}

    known = list(map(normalize_name, earlier.classes))
    for name in names:
        if normalize_name(name) in known:
            raise InputError(f'--add-classes has "{name}", which the model knows already.')
        if normalize_name(name) not in labelled:
            advice = suggestion(name, labelled.values())
            raise InputError(f'--add-classes has "{name}", of which {file} has no box. {advice}')
    added = {
        normalize_name(name): name.strip() for name in names or labelled.values() if normalize_name(name) not in known
    }
    if not adds_classes:
        added = {}
    elif added:
        logger.info('Adding the classes %s.', listing(added.values(), 100))
    else:
        raise InputError(f'{file} has no class that the model lacks. Leave out --add-classes.')

    scenario = data.scenario([*earlier.classes, *added.values()], inherited)
    scenario['tasks'][0]['classes'] = [name for name in scenario['classes'] if normalize_name(name) in labelled] or None
    return scenario
