"""Turns the labels that a user names, with no config, into a scenario of one task."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.config.schema import IGNORE, SplitName, normalize_name
from mmclad.datasets.footage import Footage
from mmclad.datasets.formats.discovery import choose, data_set_root, label_sets, read_labels
from mmclad.datasets.formats.pre_labels import ANNOTATIONS, check_labels
from mmclad.datasets.frames import DONT_CARE, BoxColumns, FrameTable
from mmclad.datasets.unlabelled import label_folder
from mmclad.errors import InputError, listing, suggestion
from mmclad.files import portable_path
from mmclad.logs import silenced

logger = logging.getLogger(__name__)
_HELD_OUT = 0.2


@dataclass(frozen=True)
class Labels:
    """Where a user's labels are, and how to read them."""

    data: str | None  # None if the task has only unlabelled footage
    name: str
    val_data: str | None = None
    images: str | None = None
    mapping: Mapping[str, str | None] = field(default_factory=dict)  # None drops a class
    drop_empty: bool = False
    data_root: str | None = None
    reviewed: bool = False
    keep_empty: bool = False

    def scenario(self, classes: Sequence[str], earlier_map: Mapping[str, str | None] | None = None) -> dict[str, Any]:
        """The ``scenario`` key of a config that learns these classes from the labels."""
        task: dict[str, Any] = dict(name=self.name.strip(), **(dict(train=self._split(self.data)) if self.data else {}))
        if not task['name']:
            raise InputError('--name must not be empty.')
        for old, new in self.mapping.items():
            if new and normalize_name(new) not in (IGNORE, *map(normalize_name, classes)):
                raise InputError(f'--map sends "{old}" to "{new}", which is no class. {suggestion(new, classes)}')
        if self.val_data:
            task['val'] = self._split(self.val_data)
        elif self.data and {'train', 'val'} <= {labels.split for labels in label_sets(self._path(self.data))}:
            task['val'] = task['train']
        return dict(
            data_root=self.data_root or '/',
            classes=list(classes),
            class_map={normalize_name(old): new for old, new in {**(earlier_map or {}), **self.mapping}.items()},
            tasks=[task],
            hold_out=_HELD_OUT,
            drop_empty=self.drop_empty,
            **(dict(reviewed=True) if self.reviewed else {}),
            **(dict(keep_empty=True) if self.keep_empty else {}),
        )

    def footage(self, paths: Sequence[str], every: float | None) -> dict[str, Any]:
        """The ``unlabelled`` key of the task."""
        if untaught := self.untaught(paths):
            with silenced('mmclad.datasets.footage'):  # the run will say what is left out
                Footage(untaught)  # refuses what is no footage, before torch has loaded
        return dict(footage=list(map(self.as_setting, paths)), every=every, with_labels=bool(self.data))

    def untaught(self, paths: Sequence[str]) -> list[Path]:
        """Those of some paths that are no folders of ``label``."""
        return [path for path in map(self._path, paths) if not label_folder(path)]

    def with_corrections(self, paths: Sequence[str]) -> 'Labels':
        """Where no other labels are given, a labelling tool's export that was saved in a folder of ``label``."""
        folders = filter(None, map(label_folder, map(self._path, paths)))
        corrected = [folder for folder in folders if label_sets(folder)[0].path != folder / ANNOTATIONS]
        if corrected and not self.data:
            if len(corrected) > 1:
                raise InputError(f'{listing(corrected)} each have corrected labels. Name one of them as --data.')
            logger.info("The export in %s counts as a person's labels.", corrected[0])
            return replace(self, data=str(corrected[0].absolute()))
        return self

    def as_written(self, split: SplitName = 'train') -> tuple[FrameTable, Path]:
        """A split's labels before any mapping, and their file. DontCare regions are no objects, and are left out."""
        if split not in self._tables:
            self._tables[split] = self._read(split)
        return self._tables[split]

    def boxed_classes(self, split: SplitName = 'train') -> list[str]:
        """The classes that have a box in a split, before any mapping and in the file's order."""
        table, _ = self.as_written(split)
        return [table.classes[label] for label in np.unique(BoxColumns.of(table.frames).labels)]

    @property
    def describes_labels(self) -> bool:
        """Whether any flag is given that says how to read labels."""
        return bool(self.images or self.mapping or self.drop_empty or self.keep_empty or self.reviewed)

    @property
    def path(self) -> Path:
        """Where the labels are."""
        if not self.data:
            raise InputError('Give labelled images with --data.')
        return self._existing(self.data)

    def as_setting(self, text: str) -> str:
        """A path as the config keeps it: from the data root if there is one, since that may move."""
        return text if self.data_root else str(portable_path(text).absolute())

    @cached_property
    def _tables(self) -> dict[SplitName, tuple[FrameTable, Path]]:
        return {}

    def _read(self, split: SplitName) -> tuple[FrameTable, Path]:
        labels = choose(label_sets(self.path), split, self.path)
        images = self._images(str(self.data))
        table, _ = read_labels(labels, images, images)
        check_labels(table, labels.path, self.reviewed)
        is_object = np.array([normalize_name(name) != DONT_CARE for name in table.classes], bool)
        if is_object.all():
            return table, labels.path
        return replace(table, frames=[frame.only(is_object[frame.labels]) for frame in table.frames]), labels.path

    def _path(self, text: str) -> Path:
        return portable_path(self.data_root or '/') / portable_path(self.as_setting(text))

    def _existing(self, text: str) -> Path:
        if not (path := self._path(text)).exists():
            raise InputError(f'{path} does not exist.')
        return path

    def _images(self, labels: str) -> Path:
        if not self.images or (labels == self.val_data and self._val_has_own_images):
            return data_set_root(self._path(labels))
        return self._path(self.images)

    @cached_property
    def _val_has_own_images(self) -> bool:
        """Whether the held-out labels are a data set apart. Its images may have the names of those to train on."""
        if not (self.data and self.val_data and self.images):
            return False
        path = self._existing(self.val_data)
        root = data_set_root(path).absolute()
        if any(self._path(other).absolute().is_relative_to(root) for other in (self.data, self.images)):
            return False
        try:
            table, _ = read_labels(choose(label_sets(path), 'val', path), root, root)
        except InputError:  # the images of the flag may be the remedy, and any other fault is raised with them
            return False
        return any(frame.path.is_file() for frame in table.frames)

    def _split(self, labels: str) -> dict[str, str]:
        for path in filter(None, (labels, self.images)):
            self._existing(path)
        images = self._images(labels).absolute()
        root = portable_path(self.data_root or '/').absolute()
        is_within = self.data_root and images.is_relative_to(root)
        return dict(ann_file=self.as_setting(labels), img_dir=str(images.relative_to(root) if is_within else images))
