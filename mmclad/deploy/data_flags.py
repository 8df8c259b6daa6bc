"""Turns the flags that name a user's labels into a scenario."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.config.schema import IGNORE, ScenarioSpec, normalize_name
from mmclad.datasets.footage import Footage
from mmclad.datasets.formats.discovery import choose, data_set_root, label_sets, read_labels
from mmclad.datasets.formats.pre_labels import check_labels
from mmclad.datasets.frames import DONT_CARE, FrameTable
from mmclad.errors import InputError, suggestion
from mmclad.files import portable_path
from mmclad.logs import silenced

logger = logging.getLogger(__name__)
_HELD_OUT = 0.2


@dataclass(frozen=True)
class DataFlags:
    """The values of the flags that name a user's labels."""

    data: str | None  # None if the task has only unlabelled footage
    name: str
    val_data: str | None = None
    images: str | None = None
    class_map: Sequence[str] = ()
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
        with silenced('mmclad.datasets.footage'):  # the run will say what is left out
            Footage(map(self._path, paths))  # refuses what is no footage, before torch has loaded
        return dict(footage=list(map(self.as_setting, paths)), every=every, with_labels=bool(self.data))

    def as_written(self) -> tuple[FrameTable, Path]:
        """The training labels before any mapping, and their file. DontCare regions are no objects, and are left out."""
        if not self.data:
            raise InputError('Give labelled images with --data.')
        path = self._path(self.data)
        labels = choose(label_sets(path), 'train', path)
        images = self._images(self.data)
        table, _ = read_labels(labels, images, images)
        check_labels(table, labels.path, self.reviewed)
        is_object = np.array([normalize_name(name) != DONT_CARE for name in table.classes], bool)
        return replace(table, frames=[frame.only(is_object[frame.labels]) for frame in table.frames]), labels.path

    @property
    def describes_labels(self) -> bool:
        """Whether any flag is given that says how to read labels."""
        return bool(self.images or self.class_map or self.drop_empty or self.keep_empty or self.reviewed)

    @property
    def mapping(self) -> dict[str, str | None]:
        """What ``--map`` sends each name to. None drops a class."""
        return {old: new or None for old, new in pairs(self.class_map, '--map', 'OLD=NEW').items()}

    def as_setting(self, text: str) -> str:
        """A path as the config keeps it: from the data root if there is one, since that may move."""
        return text if self.data_root else str(portable_path(text).absolute())

    def _path(self, text: str) -> Path:
        return portable_path(self.data_root or '/') / portable_path(self.as_setting(text))

    def _images(self, labels: str) -> Path:
        return self._path(self.images) if self.images else data_set_root(self._path(labels))

    def _split(self, labels: str) -> dict[str, str]:
        for path in filter(None, (labels, self.images)):
            if not self._path(path).exists():
                raise InputError(f'{self._path(path)} does not exist.')
        images = self._images(labels).absolute()
        root = portable_path(self.data_root or '/').absolute()
        is_within = self.data_root and images.is_relative_to(root)
        return dict(ann_file=self.as_setting(labels), img_dir=str(images.relative_to(root) if is_within else images))


def pairs(texts: Sequence[str], flag: str, form: str) -> dict[str, str]:
    """Parse the KEY=VALUE words of a flag."""
    for text in texts:
        if not text.partition('=')[0].strip() or '=' not in text:
            raise InputError(f'{flag} takes {form}, and got "{text}".')
    return {key.strip(): value.strip() for key, _, value in (text.partition('=') for text in texts)}


def scenario_to_test(run: ScenarioSpec, data: DataFlags, split: str | None) -> tuple[ScenarioSpec, str]:
    """All the labels as one task with a run's classes, and its split to score. That matters if they have several."""
    keys = replace(data, data=data.val_data or data.data, val_data=None).scenario(run.classes, run.class_map)
    name = keys['tasks'][0]['name']
    labels = keys['tasks'][0]['train']
    scenario = ScenarioSpec.model_validate(keys | dict(tasks=[dict(name=name, val=labels, test=labels)], hold_out=None))
    sets = label_sets(portable_path(scenario.data_root) / portable_path(labels['ann_file']))
    if len(sets) > 1 and not split:
        split = 'test' if any(part.split == 'test' for part in sets) else 'val'
        logger.info('The labels have several splits, and %s is scored. --split chooses another.', split)
    return scenario, split or 'val'
