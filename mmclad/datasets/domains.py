"""Reads domains for the parts that a stock Runner builds, which get the scenario as a plain config."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmclad.config.schema import SPLITS, ScenarioSpec, SplitName, as_list
from mmclad.datasets.checks import check_empty_frames, check_images
from mmclad.datasets.scenario import Scenario, Split
from mmclad.datasets.separation import separate_splits
from mmclad.errors import InputError, as_input_error, suggestion


def read_domains(
    config: Mapping[str, Any], domains: str | Sequence[str] | None, split: SplitName
) -> tuple[list[str], list[Split]]:
    """The scenario's classes, and one checked split of each named domain. None names them all."""
    with as_input_error('scenario'):
        spec = ScenarioSpec.model_validate(config)
    names = [task.name for task in spec.tasks]
    if split not in SPLITS:
        raise InputError(f'There is no split "{split}". {suggestion(split, SPLITS)}')
    for name in as_list(domains or []):
        if name not in names:
            raise InputError(f'The scenario has no domain "{name}". {suggestion(name, names)}')
    scenario = Scenario(spec.model_copy(update=dict(order=as_list(domains))) if domains else spec)
    if split != 'test':
        separate_splits(scenario)
    splits = scenario.splits(split)
    check_empty_frames(scenario, splits)
    check_images(splits)
    scenario.warn_of_findings()
    return spec.classes, splits
