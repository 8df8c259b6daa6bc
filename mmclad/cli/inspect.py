"""``mmclad inspect``."""

import logging
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.classification.crops import Crop
from mmclad.classification.stream import Stream
from mmclad.cli.data_flags import add_data_flags, take_data_flags
from mmclad.cli.flags import (
    CONFIG_HELP,
    add_config_flags,
    add_json,
    config_options,
    print_json,
)
from mmclad.config.experiment import load_experiment
from mmclad.config.schema import IGNORE, SPLITS, ScenarioSpec, Settings, normalize_name
from mmclad.datasets.checks import check_boxes, check_empty_frames, check_no_leak
from mmclad.datasets.frames import Frame
from mmclad.datasets.scenario import Scenario, Split
from mmclad.datasets.separation import divide_new_footage, separate_splits
from mmclad.datasets.unlabelled import expected_frames
from mmclad.deploy.data_flags import DataFlags
from mmclad.errors import InputError, listing
from mmclad.files import portable_path
from mmclad.report.samples import draw_crops, draw_frames
from mmclad.report.tables import Cell, table
from mmclad.runs.check_sets import domains_of, stored_check_set
from mmclad.runs.folder import RunFolder
from mmclad.runs.trained import read_trained

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument('config', nargs='?', help=f'{CONFIG_HELP}; with --data, also a run, whose classes then count')
    add_config_flags(parser)
    add_data_flags(parser, required=False)
    parser.add_argument('--draw', metavar='DIR', help='draw the boxes of a few images of each split')
    add_json(parser)


def run(config: str | None, cfg_options: list[str], draw: str | None, as_json: bool, **flags: Any) -> None:
    """Show the images and boxes of each task, and all that training would warn of. The images may be absent."""
    labels = take_data_flags(flags | dict(name='data'))
    out = portable_path(draw) if draw else None
    if not labels.data and (config is None or labels.val_data or labels.describes_labels):
        raise InputError('Give a CONFIG, or labels with --data. The other flags for labels need --data too.')
    settings = None
    folder = RunFolder(config) if config and portable_path(config).is_dir() else None
    if config is not None:
        options = config_options(cfg_options, None if labels.data else labels.data_root)
        experiment = folder.read_experiment(options, builds=False) if folder else load_experiment(config, options)
        settings = experiment.settings
    if settings and not labels.data and settings.stream:
        _inspect_stream(settings, out, as_json)
        return
    if settings and not labels.data:
        scenario = Scenario(settings.scenario, settings.limit)
        is_deployed = settings.parent or settings.imported  # such a run's labels need not have every class
        splits = _checked_splits(scenario, all_classes=not is_deployed)
        if unlabelled := [split for split in splits if split.frames and not split.is_labelled]:
            logger.warning('%s has no labels, so scores are on val.', unlabelled[0].ann_file)
    else:
        scenario = _scenario_of_flags(labels, settings)
        splits = _checked_splits(scenario, all_classes=False)
    _warn_of_held_out(scenario, splits, folder, bool(labels.data))
    _show(scenario, splits, out, as_json)


def _scenario_of_flags(labels: DataFlags, settings: Settings | None) -> Scenario:
    """The labels as an update would read them. Without a model, every class in them counts."""
    if settings:
        keys = labels.scenario(settings.scenario.classes, settings.scenario.class_map)
        return Scenario(ScenarioSpec.model_validate(keys))
    targets = sorted({IGNORE, *map(normalize_name, filter(None, labels.mapping.values()))})
    scenario = Scenario(ScenarioSpec.model_validate(labels.scenario(targets)))
    scenario.take_classes_from_files()
    return scenario


def _checked_splits(scenario: Scenario, all_classes: bool) -> list[Split]:
    try:
        splits = scenario.all_splits(all_classes)
    finally:  # what was left out may be why a split is refused
        scenario.warn_of_findings()
    check_no_leak(splits)
    _warn_of_missing(frame.path for split in splits for frame in split.frames)
    for split in splits:
        with _warning_of_a_stop():
            check_boxes([split] if split.is_labelled else [])
    with _warning_of_a_stop():
        check_empty_frames(scenario, splits)
    return splits


@contextmanager
def _warning_of_a_stop() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        logger.warning('Training would stop: %s', error)


def _warn_of_missing(paths: Iterable[Path]) -> None:
    images = dict.fromkeys(paths)
    if missing := [image for image in images if not image.is_file()]:
        logger.warning(
            '%d of the %d images are missing, and training would stop: %s. Check --data-root, --images or img_dir.',
            len(missing),
            len(images),
            listing(missing, 3),
        )


def _warn_of_held_out(
    scenario: Scenario, splits: Sequence[Split], folder: RunFolder | None, is_from_flags: bool
) -> None:
    """Say which images training would hold out in place of the val split. The splits themselves stay as read."""
    as_read = [list(split.frames) for split in splits]
    with _warning_of_a_stop():
        if folder and is_from_flags:
            columns = range(len(domains_of(folder)))
            checked = [frame for at in columns for frame in stored_check_set(folder, at, scenario.classes).frames]
            divide_new_footage(scenario, checked, read_trained(folder, scenario.classes).prints)
        else:
            separate_splits(scenario, is_from_flags)
    for split, frames in zip(splits, as_read, strict=True):
        split.frames[:] = frames


def _show(scenario: Scenario, splits: Sequence[Split], out: Path | None, as_json: bool) -> None:
    if as_json:
        tasks = [
            dict(name=task.name, **{name: _frames(scenario.split(task, name)) for name in SPLITS})
            for task in scenario.tasks
        ]
        print_json(dict(classes=scenario.classes, tasks=tasks))
    else:
        ignored = ['ignored'] if any(frame.crowd.any() for split in splits for frame in split.frames) else []
        header = ['task', 'split', 'images', 'boxes', *scenario.classes, *ignored]
        rows = [_row(split, len(scenario.classes)) for split in splits if split.frames]
        for task in (task for task in scenario.tasks if task.unlabelled):
            rows.append([task.name, 'footage', expected_frames(task, scenario.root), *[None] * len(header)])
        print(table(header, [row[: len(header)] for row in rows], text_columns=2))
    if out:
        draw_frames(splits, scenario.classes, out)


def _box_count(frame: Frame) -> int:
    return len(frame.boxes) - int(frame.crowd.sum()) + len(frame.ignored_boxes)


def _frames(split: Split | None) -> list[dict[str, Any]]:
    return [dict(file=frame.path.name, boxes=_box_count(frame)) for frame in (split.frames if split else ())]


def _row(split: Split, classes: int) -> list[Cell]:
    if not split.is_labelled:
        return [split.task, f'{split.name} (unlabelled)', len(split.frames), *[None] * (classes + 2)]
    labels = np.concatenate([frame.labels[~frame.crowd] for frame in split.frames])
    boxes = sum(map(_box_count, split.frames))
    counts = np.bincount(labels, minlength=classes).tolist()
    return [split.task, split.name, len(split.frames), boxes, *counts, boxes - len(labels)]


def _inspect_stream(settings: Settings, out: Path | None, as_json: bool) -> None:
    stream = Stream(settings)
    segments = {task.name: stream.segment(task) for task in stream.tasks}
    classes = stream.classes
    held_out = {name: stream.held_out(name) for name in SPLITS[1:]}
    check_no_leak(stream.all_splits())
    sets = [
        *((name, 'train', crops) for name, crops in segments.items()),
        *(('all', *pair) for pair in held_out.items()),
    ]
    _warn_of_missing(crop.image for *_, crops in sets for crop in crops)
    if settings.evaluation.split == 'test' and not held_out['test']:
        logger.warning('The test set has no labelled samples, so scores are on val.')
    if as_json:
        shared = {name: _crops(crops, classes) for name, crops in held_out.items()}
        tasks = [dict(name=name, train=_crops(crops, classes), **shared) for name, crops in segments.items()]
        print_json(dict(classes=classes, tasks=tasks))
    else:
        counts = [Counter(crop.label for crop in crops) for *_, crops in sets]
        rows: list[list[Cell]] = [
            [segment, split, len(crops), *(by_label[label] for label in range(len(classes)))]
            for (segment, split, crops), by_label in zip(sets, counts, strict=True)
        ]
        print(table(['segment', 'split', 'samples', *classes], rows, text_columns=2))
    if out:
        draw_crops(sets, classes, out)


def _crops(crops: Sequence[Crop], classes: Sequence[str]) -> list[dict[str, Any]]:
    return [dict(file=crop.image.name, crop=crop.square, label=classes[crop.label]) for crop in crops]
