"""What must hold for a scenario's splits before anything is trained or scored."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmclad.config.names import SPLITS, SplitName
from mmclad.config.schema import ScenarioSpec, as_list
from mmclad.datasets.images import is_whole
from mmclad.datasets.scenario import Scenario, Split
from mmclad.datasets.separation import separate_splits
from mmclad.errors import InputError, as_input_error, listing, suggestion

# Some frames of any footage are empty, but seldom so many and so large a share of it.
_MANY_EMPTY = 3
_LARGE_SHARE = 0.25


def check_images(splits: Iterable[Split]) -> None:
    """Refuse a split that lacks any of its images, or has a damaged one."""
    for split in splits:
        if missing := [frame.path for frame in split.frames if not frame.path.is_file()]:
            raise InputError(
                f'Task "{split.task}" lacks {len(missing)} of its {len(split.frames)} {split.name} images: '
                f'{listing(missing, 3)}. Check --data-root, --images or img_dir, and the names in {split.ann_file}.'
            )
        if damaged := [frame.path for frame in split.frames if not is_whole(frame.path)]:
            raise InputError(
                f'{len(damaged)} {split.name} images of "{split.task}" are damaged, or no images: '
                f'{listing(damaged, 3)}. Copy them again, or take them out of the labels.'
            )


def check_boxes(splits: Iterable[Split]) -> None:
    """Refuse a split that has no box to learn or score."""
    for split in splits:
        if all(frame.crowd.all() for frame in split.frames):
            raise InputError(
                f'Task "{split.task}" has no {split.name} box of any of scenario.classes. '
                f'Check the class names in {split.ann_file}, and map them with --map or scenario.class_map.'
            )


def check_empty_frames(scenario: Scenario, splits: Sequence[Split]) -> None:
    """Ask what many frames without boxes are. Tools also write those that nobody labelled, objects and all."""
    for split in () if scenario.spec.keep_empty else splits:
        task = next(task for task in scenario.tasks if task.name == split.task)
        # A split that is cut from the training data may have got all of its empty frames, or none.
        is_part = split.name != 'test' and task.uses_labels and scenario.is_divided(task)
        parts = [part for part in splits if part.task == task.name and part.name != 'test'] if is_part else [split]
        empty = [path.name for part in parts for path in scenario.empty_frames.get((part.task, part.name), ())]
        count = sum(len(part.frames) for part in parts)
        if len(empty) >= max(_MANY_EMPTY, _LARGE_SHARE * count):
            raise InputError(
                f'{len(empty)} of the {count} images of "{split.task}" in {split.ann_file} have no boxes: '
                f'{listing(empty, 3)}. If nobody labelled them, add --drop-empty or set scenario.drop_empty. If they '
                'show no objects, add --keep-empty or set scenario.keep_empty.'
            )


def check_no_leak(splits: Sequence[Split]) -> None:
    """Refuse an image that any task trains on and any task holds out: the same path, or a copy of the same name."""
    trained: dict[str, dict[Path, Split]] = defaultdict(dict)
    for split in splits:
        for frame in split.frames if split.name == 'train' else ():
            trained[frame.path.name][frame.path] = split
    for split in splits:
        for frame in split.frames if split.name != 'train' else ():
            for path, source in trained.get(frame.path.name, {}).items():
                if _same_image(path, frame.path):
                    raise InputError(
                        f'The image {frame.path} is in both the train split of "{source.task}" and the {split.name} '
                        f'split of "{split.task}". Take it out of one.'
                    )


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


def _same_image(first: Path, second: Path) -> bool:
    if os.path.normpath(first) == os.path.normpath(second):
        return True
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)
