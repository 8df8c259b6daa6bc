"""``--add-classes``: which classes an update brings, and which of the old ones its footage has labels for."""

import logging
from collections.abc import Sequence
from typing import Any

from mmengine.config import ConfigDict

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import read_config
from mmclad.config.schema import IGNORE, ScenarioSpec, normalize_name
from mmclad.deploy.data_flags import DataFlags
from mmclad.errors import InputError, listing, suggestion
from mmclad.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_DISTILLED_HEADS = ('StandardRoIHead', 'CascadeRoIHead')


def with_new_class_methods(methods: Sequence[ConfigDict], model: ConfigDict, update: RunFolder) -> list[ConfigDict]:
    """A run's methods with those for new classes. ``NewRows`` and ``ParentLoss`` gained nothing, and are not added."""
    recipe = read_config(PACKAGED_CONFIGS / '_base_' / 'new_classes.py').methods
    wanted = {method.type for method in recipe} - {method.type for method in methods}
    if model.get('roi_head', {}).get('type') not in _DISTILLED_HEADS:
        wanted.discard('Distillation')
    if update.has_progress:  # it goes on as it began, even if that was with an earlier release's recipe
        wanted &= {method.type for method in update.read_experiment(builds=False).config.methods}
    methods = [*methods, *(method for method in recipe if method.type in wanted)]
    # The old classes are labelled before new rows take from their scores.
    return sorted(methods, key=lambda method: method.type == 'NewRows')


def scenario_with_new_classes(flags: DataFlags, earlier: ScenarioSpec, names: Sequence[str]) -> dict[str, Any]:
    """The scenario of an update that adds the classes ``names``, or else every unknown class that the labels have."""
    table, file = flags.as_written()
    boxed = [table.classes[label] for label in sorted({label for frame in table.frames for label in frame.labels})]
    if not set(map(normalize_name, names)) <= set(map(normalize_name, boxed)):
        names = [part.strip() for name in names for part in name.split(',') if part.strip()]
    # A class that was dropped or renamed before is learned now, if it is asked for by name.
    inherited = {
        old: new for old, new in earlier.class_map.items() if normalize_name(old) not in map(normalize_name, names)
    }
    mapping = {normalize_name(old): new for old, new in (inherited | flags.mapping).items()}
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
    if not added:
        raise InputError(f'{file} has no class that the model lacks. Leave out --add-classes.')
    logger.info('Adding the classes %s.', listing(added.values(), 100))

    scenario = flags.scenario([*earlier.classes, *added.values()], inherited)
    scenario['tasks'][0]['classes'] = [name for name in scenario['classes'] if normalize_name(name) in labelled]
    return scenario
