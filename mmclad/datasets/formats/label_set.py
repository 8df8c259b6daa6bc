"""The labels of one split, and how files are sorted into splits."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from mmclad.config.names import SplitName, normalize_name
from mmclad.datasets.formats.finder import SPLIT_WORDS, ImageFinder, by_folder, split_named
from mmclad.datasets.formats.kitti import parse_row, read_kitti
from mmclad.datasets.formats.text_files import files_of_rows, lines_of
from mmclad.datasets.formats.voc import read_voc
from mmclad.datasets.frames import Frame, FrameTable, ImageId
from mmclad.datasets.images import IMAGE_SUFFIXES
from mmclad.errors import InputError, listing
from mmclad.files import portable_path

# The frames, and the files that they were read from.
Reading = tuple[FrameTable, Sequence[Path]]

# Reads files that label one image or sequence each.
Reader = Callable[[Sequence[Path], ImageFinder], FrameTable]

# What tools and data sets put beside a split's word, as in instances_train2017 or obj_test_data.
_FILLERS = frozenset(
    (
        *('instance', 'instances', 'annotation', 'annotations', 'label', 'labels', 'image', 'images', 'det', 'obj'),
        *('data', 'dataset', 'set', 'split', 'coco', 'bdd', 'k', 'dev', 'mot', 'json', 'xml', 'txt'),
    )
)


@dataclass(frozen=True)
class LabelSet:
    """The labels of one split, found but not yet read."""

    path: Path
    split: SplitName | None  # as its name says
    read: Callable[[ImageFinder], Reading]
    others: Sequence['LabelSet'] = ()  # further labels of the split, such as a project's other subsets


def splits_named(names: Iterable[str]) -> dict[str, SplitName | None]:
    """The split that each of a data set's paths or subsets stands for. A clip may also be called ``train_station``.

    A split's word is sure if it stands alone, or if another name differs in only that word. Other such words count
    if any word is sure, or if every name has one.
    """
    parts = {name: list(filter(split_named, Path(name).parts)) for name in names}
    splits_of_rest = defaultdict(set)
    for part in {part for found in parts.values() for part in found}:
        splits_of_rest[_other_words(part)].add(split_named(part))

    def is_sure(part: str) -> bool:
        return split_named(part) == 'val' or not _other_words(part) or len(splits_of_rest[_other_words(part)]) > 1

    sure = {name: list(filter(is_sure, found)) for name, found in parts.items()}
    if not any(sure.values()) and not all(parts.values()):
        return dict.fromkeys(parts)
    return {name: split_named('/'.join(sure[name] or found)) for name, found in parts.items()}


def by_split(files: Iterable[Path], folder: Path) -> dict[SplitName | None, list[Path]]:
    """Group files by the split that their folders name."""
    folders = by_folder(files)
    names = {parent: os.path.relpath(parent or '.', folder) for parent in folders}
    splits = splits_named(names.values())
    groups: dict[SplitName | None, list[Path]] = defaultdict(list)
    for parent, members in folders.items():
        groups[splits[names[parent]]] += members
    return groups


def file_sets(reader: Reader, files: Sequence[Path], folder: Path, lists: Sequence[Path] = ()) -> list[LabelSet]:
    """The splits of files that label one image each: as the lists in ImageSets say, or else as their folders do."""
    groups = by_split(files, folder)
    if 'train' in groups and 'test' not in groups and reader is read_kitti:
        # KITTI's test.txt numbers the unlabelled images of another folder, from 0 again.
        lists = [file for file in lists if split_named(file.stem) != 'test']
    known = {ending for file in files for ending in _endings(file)} if lists else set()
    if not (names := _listed_splits(lists, known) if files else {}):
        return [
            LabelSet(members[0].parent, split, partial(_read_each, reader, members))
            for split, members in groups.items()
        ]
    groups = {split: [file for file in files if _endings(file) & wanted] for split, wanted in names.items()}
    warnings = _absent(set().union(*names.values()) - known)
    if unlisted := sorted(set(files).difference(*groups.values())):
        warnings.append(f'Left out {len(unlisted)} label files that ImageSets does not list: {listing(unlisted, 3)}.')
    return [
        LabelSet(members[0].parent, split, partial(_read_each, reader, members, warnings=warnings, counted=unlisted))
        for split, members in groups.items()
    ]


def listed_set(path: Path, files: Sequence[Path], folder: Path) -> LabelSet:
    """The Pascal VOC or KITTI files, among those of a data set, that one list in its ImageSets names."""
    wanted = set(map(_listed_name, lines_of(path)))
    named = [file for file in files if _endings(file) & wanted]
    members = [file for file in named if file.suffix.lower() == '.xml']
    reader = read_voc if members else read_kitti
    members = members or files_of_rows([file for file in named if file.suffix.lower() == '.txt'], parse_row)
    if not members:
        raise InputError(f'{path} lists no image that has a label file in {folder}.')
    warnings = _absent(wanted - {ending for file in members for ending in _endings(file)})
    return LabelSet(members[0].parent, split_named(path.stem), partial(_read_each, reader, members, warnings=warnings))


def one_set_a_split(sets: Sequence[LabelSet]) -> list[LabelSet]:
    """Gather the sets of each split. Beside a named split, those without such a name are for training."""
    is_named = any(labels.split for labels in sets)
    groups: dict[SplitName | None, list[LabelSet]] = defaultdict(list)
    for labels in sorted(sets, key=lambda labels: labels.split is None):
        groups[labels.split or ('train' if is_named else None)].append(labels)
    return [replace(first, split=split, others=others) for split, (first, *others) in groups.items()]


def joined(tables: Sequence[FrameTable]) -> FrameTable:
    """One table of several, whose classes match by name. Ids are given anew, since each file has its own."""
    if len(tables) == 1:
        return tables[0]
    names: dict[str, str] = {}
    frames: list[Frame] = []
    for table in tables:
        for name in table.classes:
            names.setdefault(normalize_name(name), name)
        labels = np.array([list(names).index(normalize_name(name)) for name in table.classes], np.int64)
        for frame in table.frames:
            frames.append(replace(frame, id=len(frames) + 1, labels=labels[frame.labels]))
    ids: Sequence[ImageId] = range(1, len(names) + 1)
    return FrameTable(
        classes=list(names.values()),
        category_ids=tables[0].category_ids if list(names.values()) == tables[0].classes else ids,
        frames=frames,
        scored_boxes=sum(table.scored_boxes for table in tables),
        warnings=[warning for table in tables for warning in table.warnings],
        doubts=[doubt for table in tables for doubt in table.doubts],
        sources=[source for table in tables for source in table.sources],
    )


def _other_words(part: str) -> tuple[str, ...]:
    return tuple(
        word for word in re.findall('[a-z]+', part.lower()) if word not in SPLIT_WORDS and word not in _FILLERS
    )


def _listed_splits(lists: Sequence[Path], known: set[str]) -> dict[SplitName | None, set[str]]:
    """The images of each split. What trainval.txt or another subset lists is for training, unless it is held out."""
    names: dict[SplitName | None, set[str]] = defaultdict(set)
    others: set[str] = set()
    trainval: set[str] = set()
    for file in lists:
        split = split_named(file.stem)
        if split and not file.stem.isalpha():  # as car_train.txt, which says of each image whether it shows a car
            continue
        listed = set(map(_listed_name, lines_of(file)))
        if file.stem.lower() == 'trainval':
            trainval |= listed
        elif split:
            names[split] |= listed
        elif listed & known:
            others |= listed
    if not names and not trainval:
        return {}
    if names['train'] and not names['val']:
        names['val'] = trainval - names['train'] - names['test']
    names['train'] |= (trainval | others) - names['val'] - names['test']
    return {split: listed for split, listed in names.items() if listed & known}


def _absent(names: set[str]) -> list[str]:
    warning = f'Left out {len(names)} images of ImageSets that have no label file: {listing(sorted(names), 3)}.'
    return [warning] if names else []


def _listed_name(line: str) -> str:
    path = portable_path(line.casefold())
    return '/'.join((path.with_suffix('') if path.suffix in (*IMAGE_SUFFIXES, '.xml') else path).parts[-2:])


def _endings(file: Path) -> set[str]:
    """A list names a label file by its stem, and CVAT's by its folder too."""
    return {file.stem.casefold(), f'{file.parent.name}/{file.stem}'.casefold()}


def _read_each(
    reader: Reader,
    files: Sequence[Path],
    finder: ImageFinder,
    warnings: Sequence[str] = (),
    counted: Sequence[Path] = (),
) -> Reading:
    return replace(reader(files, finder), warnings=warnings, sources=counted), files
