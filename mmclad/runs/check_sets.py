"""What a run keeps so that a later update can tell what it lost: each domain's held-out images, and a fingerprint of
every image that it or an ancestor trained on, which keeps those out of later check sets.
"""

import zipfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from mmclad.boxes import Boxes
from mmclad.config.schema import ScenarioSpec, Settings
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import cover
from mmclad.datasets.near_duplicates import Fingerprints
from mmclad.datasets.scenario import Split
from mmclad.errors import InputError
from mmclad.files import atomic_writer, check_format, read_json, write_json
from mmclad.runs import migrate
from mmclad.runs.folder import RunFolder
from mmclad.runs.frame_store import FrameStore

CHECK_FORMAT = 3
TRAINED_FORMAT = 1


@dataclass(frozen=True)
class Provenance:
    """Which classes are labelled in a domain, if any, and where its check images come from."""

    classes: list[str]
    is_test: bool = False
    maybe_trained_on: bool = False  # as by a model that was trained elsewhere, on data of which they are a part

    @classmethod
    def of_task(cls, scenario: ScenarioSpec, name: str) -> 'Provenance':
        """What a scenario says of a task. One that it lacks is taken to have val images with every class."""
        if not (task := next((task for task in scenario.tasks if task.name == name), None)):
            return cls(list(scenario.classes))
        has_val = any(split and split.ann_file for split in (scenario.val, task.val))
        is_divided = scenario.train_fraction or scenario.hold_out
        return cls([scenario.classes[label] for label in scenario.labels_of(task)], not (has_val or is_divided))

    def labels(self, classes: list[str]) -> list[int]:
        """The labels of the labelled classes, among these."""
        return [label for label, name in enumerate(classes) if name in self.classes]


@dataclass(frozen=True)
class CheckImage:
    """A held-out image with its labels."""

    frame: Frame
    learned: Boxes | None = None  # what the model found on it when its footage had just been learned


@dataclass(frozen=True)
class CheckSet:
    """The check images of one domain."""

    name: str
    images: Sequence[CheckImage]
    provenance: Provenance
    rounds: int = 1  # how often the domain has been taught
    has_images: bool = True  # and otherwise the run was to store none

    @property
    def is_labelled(self) -> bool:
        """False for a domain that was learned from unlabelled footage alone."""
        return bool(self.provenance.classes)

    @property
    def frames(self) -> list[Frame]:
        """The frame of each image."""
        return [image.frame for image in self.images]

    @property
    def learned(self) -> list[Boxes]:
        """What was found on each image when its footage had just been learned. Supplied images have none yet."""
        return [image.learned for image in self.images if image.learned is not None]

    @property
    def supplied(self) -> list[Frame]:
        """The frames that a user has just supplied."""
        return [image.frame for image in self.images if image.learned is None]

    def as_split(self, folder: RunFolder, classes: int) -> Split:
        """The images as a split to score on, numbered from 1."""
        frames = [replace(frame, id=number) for number, frame in enumerate(self.frames, 1)]
        return Split(self.name, 'val', folder.check, range(1, classes + 1), self.is_labelled, frames)

    def as_learned(self, parent: Sequence[Boxes]) -> list[Boxes]:
        """What was found on each image when it was learned. For one that was just supplied, the parent stands in."""
        return [
            found if image.learned is None else image.learned for image, found in zip(self.images, parent, strict=True)
        ]

    def has_labels_of(self, frames: Sequence[Frame]) -> bool:
        """Whether these frames have the same boxes as the check images, one by one."""
        return len(frames) == len(self.images) and all(
            np.array_equal(ours.labels, theirs.labels) and np.allclose(ours.boxes, theirs.boxes, atol=0.01)
            for ours, theirs in zip(self.frames, frames, strict=True)
        )

    def cut_to(self, size: int, classes: int, newest: Collection[Frame]) -> 'CheckSet':
        """At most ``size`` of the images: those that the classes need, with a fair share for the ``newest`` footage."""
        kept = set(cover(self.frames, size, classes, newest=newest))
        return replace(self, images=[image for image in self.images if image.frame in kept])


def write_check_set(folder: RunFolder, column: int, check: CheckSet, settings: Settings) -> None:
    """Store a check set with what was found on it, and its images unless the run may keep none."""
    classes = settings.scenario.classes
    store = FrameStore(folder.check, classes)
    records = []
    for image in check.images:
        assert image.learned is not None
        record = store.check_record(image.frame)
        if settings.keep_images:
            store.copy_in(image.frame, record)
        names = [classes[label] for label in image.learned.labels]
        found = dict(boxes=image.learned.xywh.tolist(), scores=image.learned.scores.tolist(), classes=names)
        records.append(dict(record, learned=found))
    provenance = asdict(check.provenance)
    content = dict(name=check.name, rounds=check.rounds, provenance=provenance, has_images=settings.keep_images)
    write_json(folder.check_file(column), dict(format=CHECK_FORMAT, **content, images=records))


def read_check_set(
    folder: RunFolder, column: int, classes: Sequence[str], provenance_of: Callable[[str], dict[str, Any]]
) -> CheckSet:
    """One check set as it is stored. Its images need not be there."""
    content = read_json(folder.check_file(column))
    check_format(content, CHECK_FORMAT, folder.check_file(column))
    content = migrate.check_set(content, provenance_of)
    store = FrameStore(folder.check, classes)
    images = [CheckImage(store.frame(record), _boxes(record['learned'], classes)) for record in content['images']]
    provenance = Provenance(**content['provenance'])
    return CheckSet(content['name'], images, provenance, content['rounds'], content['has_images'])


def _boxes(found: dict[str, Any], classes: Sequence[str]) -> Boxes:
    return Boxes.from_xywh(found['boxes'], found['scores'], list(map(classes.index, found['classes'])))


@dataclass(frozen=True)
class Trained:
    """The images that a model is known to have been trained on."""

    prints: Fingerprints
    is_whole: bool = True  # and otherwise they are a sample, as of an imported model


def write_trained(folder: RunFolder, row: int, trained: Trained) -> None:
    """Store what a row trained on. That of an update's first row is all that its parent did."""
    _, firsts = np.unique(trained.prints.digests, return_index=True)
    arrays: dict[str, Any] = trained.prints[np.sort(firsts)].arrays
    with atomic_writer(folder.trained_file(row)) as file:
        np.savez(file, format=TRAINED_FORMAT, is_whole=trained.is_whole, **arrays)


def read_trained(folder: RunFolder, classes: list[str], rows: int) -> Trained:
    """What a run's first rows trained on."""
    if (sample := migrate.remembered_training(folder, classes)) is not None:
        return Trained(sample, is_whole=False)
    parts = [_read_row(folder, row) for row in range(rows)]
    return Trained(Fingerprints.join([part.prints for part in parts]), all(part.is_whole for part in parts))


def _read_row(folder: RunFolder, row: int) -> Trained:
    path = folder.trained_file(row)
    try:
        with np.load(path, allow_pickle=False) as stored:
            arrays = dict(stored)
        check_format(dict(format=int(arrays.pop('format'))), TRAINED_FORMAT, path)
        is_whole = bool(arrays.pop('is_whole'))
        return Trained(Fingerprints(**arrays), is_whole)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f'{path} is missing or damaged ({error}). Restore it.') from error
