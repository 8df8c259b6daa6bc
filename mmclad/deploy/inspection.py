"""Shows the images and boxes of each task, and all that training would warn of, so that a wrong reading shows early."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.classification.crops import Crop
from mmclad.classification.stream import Stream
from mmclad.config.experiment import load_experiment
from mmclad.config.schema import IGNORE, SPLITS, ScenarioSpec, Settings, normalize_name
from mmclad.datasets.checks import check_boxes, check_empty_frames, check_no_leak
from mmclad.datasets.frames import Frame
from mmclad.datasets.pictures import GREY, Mark, draw
from mmclad.datasets.scenario import Scenario, Split
from mmclad.datasets.separation import divide_new_footage, separate_splits
from mmclad.datasets.unlabelled import expected_frames
from mmclad.deploy.labels import Labels
from mmclad.errors import InputError, listing
from mmclad.files import portable_path
from mmclad.files.outputs import Output
from mmclad.gate.clearance import lineage
from mmclad.results import Cell, Inspection
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun

logger = logging.getLogger(__name__)

_DRAWN_PER_SPLIT = 6


def inspect(config: str | None, labels: Labels, options: Mapping[str, Any], out: Path | None) -> Inspection:
    """The tasks of a config or a run, or some labels as an update would read them. The images may be absent."""
    if not labels.data and (config is None or labels.val_data or labels.describes_labels):
        raise InputError('Give a CONFIG, or labels with --data. The other flags for labels need --data too.')
    settings = None
    folder = RunFolder(config) if config and portable_path(config).is_dir() else None
    if config is not None:
        experiment = folder.read_experiment(options, builds=False) if folder else load_experiment(config, options)
        settings = experiment.settings
    if settings and not labels.data and settings.stream:
        return _of_stream(settings, out)
    if settings and not labels.data:
        if folder and folder.is_finished:
            return _of_run(FinishedRun(folder.path), settings, out, needs_data=bool(options or out))
        return _of_config(settings, out)
    scenario = _scenario_of_flags(labels, settings)
    splits = _checked_splits(scenario, all_classes=False)
    _warn_of_held_out(scenario, splits, folder, is_from_flags=True)
    return _of_scenario(scenario, splits, out)


def _of_run(run: FinishedRun, settings: Settings, out: Path | None, needs_data: bool) -> Inspection:
    """A run's tasks and its lineage. The lineage outlives the data."""
    try:
        inspection = _of_config(settings, out)
    except InputError as error:
        if needs_data:
            raise
        logger.warning("The run's data cannot be read, so only its history is shown. %s", error)
        inspection = Inspection(classes=run.classes, tasks=[])
        inspection.counts = []
    inspection['lineage'] = lineage(run)
    return inspection


def _of_config(settings: Settings, out: Path | None) -> Inspection:
    scenario = Scenario(settings.scenario, settings.limit)
    is_deployed = settings.parent or settings.imported  # such a run's labels need not have every class
    splits = _checked_splits(scenario, all_classes=not is_deployed)
    if unlabelled := [split for split in splits if split.frames and not split.is_labelled]:
        logger.warning('%s has no labels, so scores are on val.', unlabelled[0].ann_file)
    _warn_of_held_out(scenario, splits, folder=None, is_from_flags=False)
    return _of_scenario(scenario, splits, out)


def _scenario_of_flags(labels: Labels, settings: Settings | None) -> Scenario:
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
            run = FinishedRun(folder.path)
            checked = [frame for check in run.check_sets for frame in check.frames]
            divide_new_footage(scenario, checked, run.trained.prints)
        else:
            separate_splits(scenario, is_from_flags)
    for split, frames in zip(splits, as_read, strict=True):
        split.frames[:] = frames


def _of_scenario(scenario: Scenario, splits: Sequence[Split], out: Path | None) -> Inspection:
    if out:
        _draw_frames(splits, scenario.classes, out)
    tasks = [
        dict(name=task.name, **{name: _frames(scenario.split(task, name)) for name in SPLITS})
        for task in scenario.tasks
    ]
    ignored = ['ignored'] if any(frame.crowd.any() for split in splits for frame in split.frames) else []
    header: list[Cell] = ['task', 'split', 'images', 'boxes', *scenario.classes, *ignored]
    rows = [_row(split, len(scenario.classes)) for split in splits if split.frames]
    for task in (task for task in scenario.tasks if task.unlabelled):
        rows.append([task.name, 'footage', expected_frames(task, scenario.root), *[None] * len(header)])
    inspection = Inspection(classes=scenario.classes, tasks=tasks)
    inspection.counts = [header, *(row[: len(header)] for row in rows)]
    return inspection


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


def _of_stream(settings: Settings, out: Path | None) -> Inspection:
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
    if out:
        _draw_crops(sets, classes, out)
    shared = {name: _crops(crops, classes) for name, crops in held_out.items()}
    tasks = [dict(name=name, train=_crops(crops, classes), **shared) for name, crops in segments.items()]
    inspection = Inspection(classes=classes, tasks=tasks)
    inspection.counts = [['segment', 'split', 'samples', *classes]]
    for segment, split, crops in sets:
        by_label = Counter(crop.label for crop in crops)
        inspection.counts.append([segment, split, len(crops), *(by_label[label] for label in range(len(classes)))])
    return inspection


def _crops(crops: Sequence[Crop], classes: Sequence[str]) -> list[dict[str, Any]]:
    return [dict(file=crop.image.name, crop=crop.square, label=classes[crop.label]) for crop in crops]


def _draw_frames(splits: Sequence[Split], classes: Sequence[str], out: Path) -> None:
    """Draw the boxes on a few images of each split."""
    chosen = {
        f'{split.task}-{split.name}': {frame.path: _marks(frame, classes) for frame in _some(split.frames)}
        for split in splits
    }
    _draw_all(chosen, out)


def _draw_crops(sets: Sequence[tuple[str, str, Sequence[Crop]]], classes: Sequence[str], out: Path) -> None:
    """Draw the squares on a few images of each set of crops."""
    chosen = {}
    for segment, split, crops in sets:
        marks = defaultdict(list)
        for crop in crops:
            left, top, right, bottom = crop.square
            marks[crop.image].append(Mark((left, top, right - left, bottom - top), crop.label, classes[crop.label]))
        chosen[f'{segment}-{split}'] = dict(
            list(marks.items())[:: len(marks) // _DRAWN_PER_SPLIT or 1][:_DRAWN_PER_SPLIT]
        )
    _draw_all(chosen, out)


def _some(frames: Sequence[Frame]) -> Sequence[Frame]:
    frames = [frame for frame in frames if len(frame.boxes)] or frames
    return frames[:: len(frames) // _DRAWN_PER_SPLIT or 1][:_DRAWN_PER_SPLIT]


def _marks(frame: Frame, classes: Sequence[str]) -> list[Mark]:
    objects = frame.only(~frame.crowd)
    marks = [
        Mark(box, label, classes[label])
        for box, label in zip(objects.boxes.tolist(), objects.labels.tolist(), strict=True)
    ]
    return [Mark(box, GREY, 'ignored') for box in frame.ignored_boxes.tolist()] + marks


def _draw_all(chosen: Mapping[str, Mapping[Path, Sequence[Mark]]], out: Path) -> None:
    with Output(out, 'mmclad-inspect', flag='--draw').writing() as staged:
        for title, pictures in chosen.items():
            for number, (image, marks) in enumerate(pictures.items(), 1):
                name = re.sub(r'[^\w-]+', '_', f'{title}-{number}-{image.stem}')  # a task's name is no path
                draw(image, marks, staged / f'{name:.80}.jpg')
    logger.info('Drew %d images in %s.', sum(map(len, chosen.values())), out)
