"""Cuts annotation files into the splits of each task."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from mmclad.config.names import SPLITS, SplitName, normalize_name
from mmclad.config.schema import IGNORE, Filter, ScenarioSpec, SplitSpec, TaskSpec
from mmclad.datasets.class_graph import category_ids, is_slip, new_labels
from mmclad.datasets.formats.discovery import choose, data_set_root, label_sets, read_labels
from mmclad.datasets.formats.label_set import LabelSet
from mmclad.datasets.formats.pre_labels import check_labels, without_unreviewed
from mmclad.datasets.frames import DONT_CARE, LEFT_OUT, Frame, FrameTable, ImageId
from mmclad.datasets.holdout import hold_out, shared_tracks
from mmclad.datasets.reading_notes import ReadingNotes, unused_files
from mmclad.datasets.sizes import repaired
from mmclad.errors import InputError, listing, suggestion
from mmclad.files import portable_path, without_collection

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """The frames of one task's train, val or test set, labelled with the scenario's classes."""

    task: str
    name: SplitName
    ann_file: Path
    category_ids: Sequence[ImageId]  # what its annotation file calls each of the scenario's classes
    is_labelled: bool
    frames: list[Frame]

    def as_table(self, classes: list[str]) -> FrameTable:
        """The split as a table with these class names."""
        return FrameTable(classes, self.category_ids, self.frames)


class Scenario:
    """The splits of a scenario's tasks.

    A file is read only when a split needs it, so that a resumed run can do without earlier training files.
    """

    def __init__(self, spec: ScenarioSpec, limit: int | None = None, keeps_pre_labels: bool = False) -> None:
        self.spec = spec
        self.classes = spec.classes
        self.tasks = spec.ordered_tasks
        self.root = portable_path(spec.data_root)
        self.annotation_hashes: dict[str, str] = {}
        self.empty_frames: dict[tuple[str, SplitName], list[Path]] = {}  # those without a box of any class in the file
        self._limit = limit
        self._keeps_pre_labels = keeps_pre_labels or spec.reviewed
        self._label_sets: dict[str, list[LabelSet]] = {}
        self._tables: dict[tuple[str, str | None, SplitName | None], FrameTable] = {}
        self._splits: dict[tuple[str, SplitName], Split | None] = {}
        self._findings = ReadingNotes()
        if not self.root.is_dir():
            raise InputError(f'The data root {self.root} is not a folder. Give the right one with --data-root.')

    def splits(self, name: SplitName, first_task: int = 0) -> list[Split]:
        """One split of each task, which all of them must have."""
        found = []
        for task in self.tasks[first_task:]:
            if (split := self.split(task, name)) is None:
                raise InputError(f'Task "{task.name}" has no {name} split. Give it {name}=dict(ann_file=...).')
            found.append(split)
        return found

    def split(self, task: TaskSpec, name: SplitName) -> Split | None:
        """One split of one task, or None if the config names none."""
        if (task.name, name) not in self._splits:
            self._splits[task.name, name] = self._cut(task, name)
        return self._splits[task.name, name]

    def all_splits(self, all_classes: bool = True) -> list[Split]:
        """Every split that the config names. With ``all_classes``, some file must list each class."""
        splits = [split for task in self.tasks for name in SPLITS if (split := self.split(task, name))]
        tables = self._tables.values()
        listed = {int(label) for table in tables for label in self._labels(table)}
        if all_classes and (unlisted := [name for label, name in enumerate(self.classes) if label not in listed]):
            names = sorted({name for table in tables for name in table.classes})
            raise InputError(
                f'scenario.classes has {listing(unlisted)}, which no annotation file lists. They list: '
                f'{listing(names, 100)}. Correct the name, or map one to it in scenario.class_map.'
            )
        self.note_unused_files()
        for task in () if self.spec.hold_out else self.tasks:
            train = self.split(task, 'train')
            val = self.split(task, 'val')
            if train and val and (tracks := set().union(*shared_tracks(val.frames, train.frames))):
                logger.warning(
                    'Train and val of "%s" share %d track ids (%s). If those are the same objects, val scores are too '
                    'high: hold out other footage.',
                    task.name,
                    len(tracks),
                    listing(sorted(tracks), 5),
                )
        return splits

    def is_divided(self, task: TaskSpec) -> bool:
        """Whether a task's val split is cut from its training data."""
        return bool(self.spec.train_fraction or self.spec.hold_out) and self._source(task, 'val') is None

    def take_classes_from_files(self) -> None:
        """Make the classes all that the training files list, after ``class_map``. Call it before any split is cut."""
        sources = filter(None, (self._source(task, 'train') for task in self.tasks))
        listed = [
            name for source in sources for name in self._table(source.ann_file or '', source.img_dir, 'train').classes
        ]
        mapped = set(map(normalize_name, self.spec.class_map))
        names = [
            *(name for name in listed if normalize_name(name) not in (*mapped, DONT_CARE)),
            *filter(None, self.spec.class_map.values()),
        ]
        self.classes = list({normalize_name(name): name for name in names if normalize_name(name) != IGNORE}.values())

    def changed_since(self, hashes: Mapping[str, str]) -> list[str]:
        """Those of the annotation files read so far that had another hash."""
        return [name for name, digest in self.annotation_hashes.items() if hashes.get(name, digest) != digest]

    def warn_if_changed(self, hashes: Mapping[str, str]) -> None:
        """Warn of the annotation files that differ from those of a run."""
        if changed := self.changed_since(hashes):
            logger.warning('%s changed since the run, so scores may too.', listing(changed))

    def warn_of_findings(self) -> None:
        """Warn of what was repaired, left out or found odd since the last call."""
        self._findings.warn()
        self._findings = ReadingNotes()

    def note_unused_files(self) -> None:
        """Note what lies under the paths that were read so far, and is not used. Call it once all splits are cut."""
        read = {(ann_file, split) for ann_file, _, split in self._tables}
        unread = [
            labels for name, sets in self._label_sets.items() for labels in sets if (name, labels.split) not in read
        ]
        given = [
            (self.root / portable_path(ann_file), self.root / portable_path(img_dir) if img_dir else None)
            for ann_file, img_dir, _ in self._tables
        ]
        unlabelled = [task.unlabelled for task in self.tasks if task.unlabelled]
        footage = [
            self.root / portable_path(path) for spec in unlabelled for path in (*spec.footage, spec.tags) if path
        ]
        self._findings.remarks += unused_files(self._tables.values(), given, unread, footage)

    def _source(self, task: TaskSpec, name: SplitName) -> SplitSpec | None:
        """The scenario's settings for a split, overridden by the task's."""
        merged: dict[str, object] = {}
        for spec in filter(None, (getattr(self.spec, name), SplitSpec(where=task.where or None), getattr(task, name))):
            merged |= spec.model_dump(exclude_none=True)
        return SplitSpec.model_validate(merged) if 'ann_file' in merged else None

    @without_collection()
    def _cut(self, task: TaskSpec, name: SplitName) -> Split | None:
        if name == 'train' and not task.uses_labels:
            return Split(task.name, name, self.root, [], False, [])
        is_divided = name != 'test' and self.is_divided(task)
        origin: SplitName = 'train' if is_divided else name
        if (source := self._source(task, origin)) is None or source.ann_file is None:
            return None
        table = self._table(source.ann_file, source.img_dir, origin)
        ann_file = self.root / portable_path(source.ann_file)
        subject = f'Task "{task.name}", {name} ({ann_file})'
        is_labelled = table.is_labelled
        if not is_labelled and name != 'test':
            lack = 'has no boxes' if table.frames else 'names no image, and so has no boxes'
            raise InputError(f'{subject}: the file {lack}. Only a test file may be unlabelled.')

        frames = table.frames
        where = source.where or {}
        # An unlabelled file may have had its attributes withheld too. All of it is then predicted.
        if is_labelled or all(any(normalize_name(key) in frame.attributes for frame in frames) for key in where):
            frames = filtered(frames, where, subject)
        if is_labelled and self.spec.drop_empty:
            frames = [frame for frame in frames if len(frame.boxes)]
        if is_divided:
            sides = self._divide(frames)
            if frames and not sides[name == 'val']:
                raise InputError(
                    f'{subject}: its {len(frames)} image(s) cannot be divided into some to train on and some to hold '
                    'out. Label more, or give --val-data.'
                )
            frames = sides[name == 'val']
        if not frames:
            raise InputError(f'{subject}: no image is left. Add images, or check its filter and drop_empty.')
        published = (task.published or {}).get(name, len(frames))
        if is_labelled and published != len(frames):
            self._findings.count_mismatches.append(f'{task.name} {name} has {len(frames)}, not {published}')
        empty = [frame.path for frame in frames[: self._limit] if is_labelled and not len(frame.boxes)]
        frames = self._prepared(frames[: self._limit], table)
        self.empty_frames[task.name, name] = empty
        if task.classes:
            labels = self.spec.labels_of(task)
            frames = [frame.only(np.isin(frame.labels, labels)) for frame in frames]
        if name == 'train' and self.spec.drop_other_images:
            frames = [frame for frame in frames if not frame.crowd.all()]
        ids = category_ids(table, self._labels(table), len(self.classes))
        return Split(task.name, name, ann_file, ids, is_labelled, frames)

    def _divide(self, frames: list[Frame]) -> tuple[list[Frame], list[Frame]]:
        if self.spec.hold_out:
            return hold_out(frames, self.spec.hold_out)
        boundary = int((self.spec.train_fraction or 1) * len(frames))
        return frames[:boundary], frames[boundary:]

    def _prepared(self, frames: Sequence[Frame], table: FrameTable) -> list[Frame]:
        labels = self._labels(table)
        dropped = {normalize_name(old) for old, new in self.spec.class_map.items() if not new}
        counts = np.bincount(np.concatenate([frame.labels for frame in frames]), minlength=len(labels))
        for name, label, boxes in zip(table.classes, labels, counts.tolist(), strict=True):
            if label == LEFT_OUT and normalize_name(name) not in dropped:
                self._findings.unknown_classes[name] += boxes
        if table.is_labelled and not self.spec.keep_empty:
            self._findings.empty_frames += sum(not len(frame.boxes) for frame in frames)
        self._findings.note_unreadable(frames)
        return repaired(frames, labels, len(self.classes), self._findings.repairs)

    def _table(self, ann_file: str, img_dir: str | None, split: SplitName) -> FrameTable:
        path = self.root / portable_path(ann_file)
        if ann_file not in self._label_sets:
            if not path.exists():
                raise InputError(f'The annotation file {path} does not exist. Is {self.root} the right --data-root?')
            self._label_sets[ann_file] = label_sets(path)
        sets = self._label_sets[ann_file]
        labels = choose(sets, split, path)
        if (key := (ann_file, img_dir, labels.split)) not in self._tables:
            base = self.root / portable_path(img_dir or '')
            name = ann_file if len(sets) == 1 else f'{ann_file} ({labels.split})'
            root = data_set_root(path) if img_dir is None else base
            table, self.annotation_hashes[name] = self._read(labels, base, root)
            table = table if self._keeps_pre_labels else without_unreviewed(table)
            self._findings.remarks += check_labels(table, labels.path, bool(self.spec.reviewed))
            self._tables[key] = table
        return self._tables[key]

    def _read(self, labels: LabelSet, base: Path, root: Path) -> tuple[FrameTable, str]:
        return read_labels(labels, base, root)

    def _labels(self, table: FrameTable) -> np.ndarray:
        return new_labels(table, self.classes, self.spec.class_map)


def matches(frame: Frame, where: Filter) -> bool:
    """Whether a frame has one of the given values for every attribute."""
    return all(
        normalize_name(frame.attributes.get(normalize_name(key))) in map(normalize_name, values)
        for key, values in where.items()
    )


def filtered(frames: Sequence[Frame], where: Filter, subject: str) -> list[Frame]:
    """The frames that have one of the given values for every attribute, whatever their letter case."""
    selected = list(frames)
    present = {}
    for key, values in where.items():
        present[key] = _values(frames, key, subject)
        wanted = set(map(normalize_name, values))
        attribute = normalize_name(key)
        selected = [frame for frame in selected if normalize_name(frame.attributes.get(attribute)) in wanted]
    if where and not selected:
        existing = '; '.join(f'{key}: {_describe(counts)}' for key, counts in present.items())
        raise InputError(f'{subject}: the filter {where} matches no image. The values that exist are {existing}.')

    for key, values in where.items():
        known = set(map(normalize_name, present[key]))
        if absent := [value for value in values if normalize_name(value) not in known]:
            _check_spelling(absent, known - set(map(normalize_name, values)), key, subject)
            logger.warning(
                '%s: no image has %s %s. There are: %s.', subject, key, listing(absent), _describe(present[key])
            )
    return selected


def _check_spelling(absent: Sequence[object], unwanted: Collection[str], key: str, subject: str) -> None:
    """A split may well lack a value. But one that is nearly another would lose that one's images."""
    for value, other in product(map(normalize_name, absent), sorted(unwanted)):
        is_shortened = value.isalpha() and len(value) > 2 and other.isalpha() and other.startswith(value)
        if is_shortened or is_slip(value, other):
            raise InputError(f'{subject}: no image has {key} "{value}". Did you mean "{other}"? Correct or remove it.')


def _values(frames: Sequence[Frame], key: str, subject: str) -> Counter[str]:
    attribute = normalize_name(key)
    counts = Counter(str(frame.attributes[attribute]).strip() for frame in frames if attribute in frame.attributes)
    if not counts:
        known = {name for frame in frames for name in frame.attributes}
        raise InputError(f'{subject}: no image has the attribute "{key}". {suggestion(attribute, known)}')
    return counts


def _describe(counts: Counter[str]) -> str:
    return listing((f'{value} ({count})' for value, count in counts.most_common()), 20)
