"""What ``label`` and ``update --teacher`` ask to have labelled, and which of a person's labels go with that."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mmclad.config.experiment import Experiment
from mmclad.config.names import normalize_name
from mmclad.config.schema import ScenarioSpec
from mmclad.datasets.checks import check_empty_frames, check_images
from mmclad.datasets.class_graph import ClassGraph
from mmclad.datasets.formats.discovery import label_sets
from mmclad.datasets.frames import Frame, distinct_frames
from mmclad.datasets.near_duplicates import unseen_frames
from mmclad.datasets.scenario import Scenario
from mmclad.datasets.unlabelled import label_folder
from mmclad.deploy.label import Request, label
from mmclad.deploy.labels import Labels
from mmclad.deploy.public_models import trained_classes
from mmclad.deploy.run import AnyModel, Run
from mmclad.deploy.teachers import open_teacher
from mmclad.deploy.thresholds import frames_with_images
from mmclad.engine.distributed import Ranks
from mmclad.files import portable_path
from mmclad.files.scratch import SharedScratch
from mmclad.report.tables import table, taught_notes, taught_table
from mmclad.runs.check_data import check_sets_with_images, labelled_by_a_person
from mmclad.runs.check_sets import CheckSet
from mmclad.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_EVERYWHERE = (-1e5, -1e5, 1e6, 1e6)


def request_of(
    model: AnyModel,
    teachers: Sequence[AnyModel],
    names: Sequence[str],
    footage: Sequence[Path],
    every: float | None,
    data: Labels,
    check_data: Sequence[Labels],
    graph: Path | None,
) -> Request:
    """That of the command ``label``. Without ``names``, the classes are the model's and those of ``data``."""
    classes = [part.strip() for name in names for part in name.split(',') if part.strip()]
    student = open_teacher(model, classes)
    classes = classes or trained_classes(student.classes)
    if data.data:
        classes = _with_classes_of(data, classes)
    classes = list({normalize_name(name): name for name in reversed(classes)}.values())[::-1]
    earlier_map = student.settings.scenario.class_map if isinstance(student, Run) else {}
    to_complete = _frames_of(data, classes, earlier_map) if data.data else []
    labelled = [
        frame
        for labels in check_data
        for frame in _judging_what_they_have(_frames_of(labels, classes, earlier_map), len(classes))
    ]
    if isinstance(student, Run):
        student.check_is_detection()
        labelled = unseen_frames(labelled, student.trained_on) + _check_frames(student, student.check_sets, classes)
    opened = [open_teacher(teacher, classes) for teacher in teachers]
    return Request(student, opened, classes, footage, every, labelled, to_complete, ClassGraph.load(graph))


@contextmanager
def labels_for_update(
    parent: Run, experiment: Experiment, teachers: Sequence[AnyModel], launcher: str | None, resume: bool
) -> Iterator[None]:
    """Within the block, an update's folder has its teachers' labels. Under ``--no-images`` they go at its end."""
    settings = experiment.settings
    folder = RunFolder(settings.work_dir)
    with Ranks(launcher) as ranks, ExitStack() as stack:
        # What would stop the training must not wait for hours of labelling.
        folder.check_is_ours()
        folder.check_may_start(resume)
        if ranks.is_main and not settings.keep_images:
            folder.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(SharedScratch(folder.teacher_labels))
        if ranks.gather(not (folder.has_progress and label_folder(folder.teacher_labels)))[0]:
            labelling = label(_update_request(parent, experiment, teachers), folder.teacher_labels, ranks, '--work-dir')
            for line in (*table(*taught_table(labelling), text_columns=2).splitlines(), *taught_notes(labelling)):
                logger.info('%s', line)
            gc.collect()  # the student needs the teachers' room
            torch.cuda.empty_cache()
        yield


def _update_request(parent: Run, experiment: Experiment, teachers: Sequence[AnyModel]) -> Request:
    settings = experiment.settings
    scenario = Scenario(settings.scenario, settings.limit)
    (task,) = scenario.tasks
    assert task.unlabelled
    classes = list(scenario.classes)
    paths = (scenario.root / portable_path(path) for path in task.unlabelled.footage)
    footage = [path for path in paths if not label_folder(path)]
    checks = check_sets_with_images(parent, settings, adds_images=True, is_quiet=True)
    # Not the val split, on which the gain will be measured.
    (train,) = scenario.splits('train')
    new = unseen_frames(labelled_by_a_person(train.frames, settings), parent.trained_on)
    labelled = [_ignoring_others(frame, settings.scenario.labels_of(task), len(classes)) for frame in new]
    labelled += _check_frames(parent, checks, classes)
    opened = [open_teacher(teacher, classes) for teacher in teachers]
    return Request(Run(parent.path), opened, classes, footage, task.unlabelled.every, labelled, most=settings.limit)


def _check_frames(run: Run, checks: Sequence[CheckSet], classes: Sequence[str]) -> list[Frame]:
    """The check images that a person labelled, in these classes. Those of a test split may choose nothing."""
    matched = ClassGraph.load().match(run.classes, classes)
    labels = np.array([classes.index(matched[name]) if name in matched else -1 for name in run.classes])
    frames = []
    for check in checks:
        if check.is_labelled and not check.provenance.is_test:
            labelled = labels[check.provenance.labels(run.classes)].tolist()
            for frame in frames_with_images(check, run.settings):
                kept = frame.only(labels[frame.labels] >= 0)
                frames.append(_ignoring_others(replace(kept, labels=labels[kept.labels]), labelled, len(classes)))
    return frames


def _with_classes_of(data: Labels, classes: Sequence[str]) -> list[str]:
    """No box of a person's is lost, so a class that only the labels have is added."""
    graph = ClassGraph.load()
    mapped = set(map(normalize_name, data.mapping))
    splits = {part.split or 'train' for part in label_sets(data.path)}
    boxed = dict.fromkeys(name for split in sorted(splits) for name in data.boxed_classes(split))
    return [
        *classes,
        *(name for name in boxed if normalize_name(name) not in mapped and not graph.meant(name, classes)),
    ]


def _frames_of(labels: Labels, classes: Sequence[str], earlier_map: dict[str, str | None]) -> list[Frame]:
    """A person's frames of all splits, in these classes."""
    keys = labels.scenario(classes, earlier_map)
    source = keys['tasks'][0]['train']
    task = dict(name=labels.name, train=source, val=source, test=source)
    scenario = Scenario(ScenarioSpec.model_validate(keys | dict(tasks=[task], hold_out=None)))
    names = dict.fromkeys(part.split or 'train' for part in label_sets(labels.path))
    splits = [split for name in names for split in scenario.splits(name) if split.is_labelled]
    check_images(splits)
    check_empty_frames(scenario, splits)
    scenario.warn_of_findings()
    return distinct_frames(frame for split in splits for frame in split.frames)


def _judging_what_they_have(frames: Sequence[Frame], classes: int) -> list[Frame]:
    labelled = {label for frame in frames for label in frame.labels[~frame.crowd].tolist()}
    return [_ignoring_others(frame, sorted(labelled), classes) for frame in frames]


def _ignoring_others(frame: Frame, labelled: Sequence[int], classes: int) -> Frame:
    """The frame as one crowd of each class that nobody labelled in it, so that no box of those is judged."""
    others = np.setdiff1d(np.arange(classes), labelled)
    return frame.plus(np.tile(_EVERYWHERE, (len(others), 1)), others, np.ones(len(others), bool))
