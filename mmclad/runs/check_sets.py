"""Each domain's held-out images, which a run keeps so that a later update can tell what it lost."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.boxes import Boxes
from mmclad.config.schema import ScenarioSpec, Settings, SplitSpec, TaskSpec, normalize_name
from mmclad.datasets.checks import check_empty_frames, check_images
from mmclad.datasets.footage import Footage
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import cover, covering_sample, hold_out, hold_out_each_class
from mmclad.datasets.near_duplicates import unseen_frames
from mmclad.datasets.scenario import Scenario, Split
from mmclad.errors import InputError, suggestion
from mmclad.files import atomic_writer, check_format, portable_path, read_json, write_json
from mmclad.files.scratch import command_folder
from mmclad.runs.folder import RunFolder
from mmclad.runs.frame_store import FrameStore, check_stored_images, name_of_content, stored_name
from mmclad.runs.trained import Trained, read_trained

logger = logging.getLogger(__name__)

# In format 2 every domain had labels. Format 1 had no provenance, and its images had no attributes or areas.
CHECK_FORMAT = 3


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


def read_provenance(folder: RunFolder, column: int) -> Provenance:
    """That of one of a run's domains. A check set of format 1 does not state it, so it is read from the config."""
    content = read_json(folder.check_file(column))
    if 'provenance' in content:
        return Provenance(**content['provenance'])
    return Provenance.of_task(folder.read_experiment(builds=False).settings.scenario, content['name'])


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

    @property
    def is_labelled(self) -> bool:
        """False for a domain that was learned from unlabelled footage alone."""
        return bool(self.provenance.classes)

    @property
    def frames(self) -> list[Frame]:
        """The frame of each image."""
        return [image.frame for image in self.images]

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


def stored_check_set(folder: RunFolder, column: int, classes: Sequence[str]) -> CheckSet:
    """One check set as it is stored. Its images need not be there."""
    content = read_json(folder.check_file(column))
    store = FrameStore(folder.check, classes)
    check_format(content, CHECK_FORMAT, folder.check_file(column))
    images = [CheckImage(store.frame(record), _detections(record['learned'], classes)) for record in content['images']]
    return CheckSet(content['name'], images, read_provenance(folder, column), content['rounds'])


def domains_of(folder: RunFolder) -> list[str]:
    """The domains that a run has check sets of. Late labels can give a run before format 3 one more than it scored."""
    names = list(folder.read_results()['columns'])
    late = folder.check_file(len(names))
    return [*names, read_json(late)['name']] if late.is_file() else names


def read_check_sets(
    folder: RunFolder,
    settings: Settings,
    adds_images: bool = False,
    is_quiet: bool = False,
    only: Collection[str] | None = None,
    trained: Trained | None = None,
) -> list[CheckSet]:
    """A run's check sets, or those of the normalized names in ``only``. ``check.data`` supplies images that it lacks.

    With ``adds_images``, supplied images join them, unless the run has trained on those, or they are among ``trained``.
    """
    names = domains_of(folder)
    supplied = {normalize_name(name): path for name, path in settings.check.data.items()}
    for name in supplied.keys() - set(map(normalize_name, names)):
        raise InputError(f'There is check data for "{name}", which {folder.path} lacks. {suggestion(name, names)}')
    reader = _Reader(folder, settings, folder.read_results()['classes'], adds_images, is_quiet, trained)
    return [
        reader.read(column, supplied.get(normalize_name(name)))
        for column, name in enumerate(names)
        if only is None or normalize_name(name) in only
    ]


def supplied_frames(settings: Settings, task: TaskSpec, is_quiet: bool = False) -> list[Frame]:
    """The frames of a task's val split, read as a run's own labels are. Its parent's own predictions are left out."""
    scenario = Scenario(settings.scenario.model_copy(update=dict(tasks=[task], order=None, val=None)))
    (split,) = scenario.splits('val')
    check_images([split])
    check_empty_frames(scenario, [split])
    if not is_quiet:
        scenario.note_unused_files()
        scenario.warn_of_findings()
    return labelled_by_a_person(split.frames, settings)


def labelled_by_a_person(frames: Sequence[Frame], settings: Settings) -> list[Frame]:
    """The frames but those whose labels an update has found to be its parent's own predictions."""
    predicted = set(settings.gate.model_labelled if settings.gate else ())
    return [frame for frame in frames if not predicted or stored_name(frame.path) not in predicted]


@dataclass(frozen=True)
class _Reader:
    """Puts a check set together from a run's folder and from supplied footage."""

    folder: RunFolder
    settings: Settings
    known_classes: list[str]
    adds_images: bool
    is_quiet: bool
    trained: Trained | None

    def read(self, column: int, supplied: str | None) -> CheckSet:
        """The check set of one of the run's domains."""
        stored = stored_check_set(self.folder, column, self.settings.scenario.classes)
        name = stored.name
        if supplied is None:
            if not read_json(self.folder.check_file(column))['has_images']:
                raise InputError(
                    f'{self.folder.path} keeps no images of "{name}". Supply them with --check-data {name}=PATH.'
                )
            check_stored_images(stored.frames)
            return stored
        task = TaskSpec(name=name, val=SplitSpec(ann_file=supplied), classes=self.known_classes)
        try:
            frames = supplied_frames(self.settings, task, self.is_quiet)
        except InputError:
            if stored.is_labelled or not (found := self._found_in_footage(stored, supplied)).images:
                raise
            return found
        if not stored.is_labelled:  # labels judge better than what an earlier model found
            stored = CheckSet(name, [], Provenance(self.known_classes))
        offered = {stored_name(frame.path): frame for frame in frames}
        images = []
        for image in stored.images:
            if frame := offered.get(image.frame.path.name):
                images.append(replace(image, frame=frame))
            elif image.frame.path.is_file():
                check_stored_images([image.frame])
                images.append(image)
        return self._completed(replace(stored, images=images), supplied, list(offered.values()), len(stored.images))

    def _found_in_footage(self, stored: CheckSet, supplied: str) -> CheckSet:
        """The unlabelled check images that are among some footage."""
        path = portable_path(self.settings.scenario.data_root) / portable_path(supplied)
        wanted = {image.frame.path.name: image for image in stored.images}
        folder = command_folder('check images')
        found = {}
        with suppress(InputError):  # then it is no footage, and the fault in its labels is the better message
            for still in Footage([path]):
                content = still.content()
                if (name := name_of_content(content, Path(still.name).suffix)) in wanted:
                    with atomic_writer(folder / name) as file:
                        file.write(content)
                    found[name] = replace(wanted[name], frame=replace(wanted[name].frame, path=folder / name))
        return replace(stored, images=[found[name] for name in wanted if name in found])

    def _completed(self, check: CheckSet, path: str, offered: list[Frame], earlier: int) -> CheckSet:
        name = check.name
        found = len(check.images)
        added = self._further_frames(check.frames, offered) if self.adds_images or not found else []
        if not found and not added:
            raise InputError(f'The model was trained on all images in {path}. Supply other footage of "{name}".')
        if earlier and not found:
            self._say(f'{path} has none of the earlier check images of "{name}", so losses are counted from now on.')
        elif found < earlier:
            self._say(f'{path} has only {found} of the {earlier} check images of "{name}".')
        if found and added:
            self._say(f'{len(added)} images of {path} join the check set of "{name}".')
        return replace(check, images=[*check.images, *map(CheckImage, added)])

    def _further_frames(self, present: list[Frame], offered: list[Frame]) -> list[Frame]:
        """Supplied frames that give the classes what they lack, and then fill the set. None was trained on."""
        classes = len(self.known_classes)
        trained = self.trained or read_trained(self.folder, self.known_classes)
        earlier = set(present).intersection(offered)
        if earlier and not trained.is_whole:
            fraction = self.settings.scenario.hold_out or 1
            _, held = hold_out_each_class(*hold_out(offered, fraction), fraction, classes)
            if earlier <= set(held):  # the check set was split off this footage, so the rest of it was trained on
                offered = held
        others = unseen_frames([frame for frame in offered if frame not in earlier], trained.prints)
        return covering_sample(others, self.settings.check.size, classes, beside=present)

    def _say(self, message: str) -> None:
        if not self.is_quiet:
            logger.info('%s', message)


def _detections(found: dict[str, Any], classes: Sequence[str]) -> Boxes:
    return Boxes.from_xywh(found['boxes'], found['scores'], list(map(classes.index, found['classes'])))
