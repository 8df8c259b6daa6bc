"""Tells which labels a file or folder holds, and reads those of one split."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from mmclad.background import in_background
from mmclad.config.schema import SplitName
from mmclad.datasets.formats import kitti
from mmclad.datasets.formats.archives import is_archive, unpacked
from mmclad.datasets.formats.finder import ImageFinder, files_under, images_under, split_named
from mmclad.datasets.formats.json_files import ADVICE, explain_unusable, json_sets, read_jsons
from mmclad.datasets.formats.label_set import LabelSet, Reading, by_split
from mmclad.datasets.formats.pre_labels import is_pre_labels, without_tool_files
from mmclad.datasets.formats.text_files import files_of_rows, is_class_list, lines_of, split_lists
from mmclad.datasets.formats.voc import read_voc
from mmclad.datasets.formats.yolo_files import parse_numbers
from mmclad.datasets.formats.yolo_layouts import darknet_sets, ultralytics_sets
from mmclad.datasets.frames import FrameTable
from mmclad.datasets.images import IMAGE_SUFFIXES, check_depth
from mmclad.datasets.pictures import with_originals
from mmclad.datasets.sizes import fitted
from mmclad.errors import InputError, listing
from mmclad.files import portable_path, sha256, size_of

_LABEL_FOLDER = re.compile(r'annotations?|labels?|label_0?\d', re.IGNORECASE)

# Reads files that label one image each.
_Reader = Callable[[Sequence[Path], ImageFinder], FrameTable]


def data_set_root(path: Path) -> Path:
    """The folder that holds these labels and, if they were exported together, their images."""
    if is_archive(path):
        return folder if images_under(folder := unpacked(path)) else path.parent
    folder = path if path.is_dir() else path.parent
    # BDD100K's are as deep as labels/100k/train.
    depth = 3 if folder.absolute().parent.name in ('100k', '10k', 'box_track_20') else 2
    for inner in (folder.absolute(), *folder.absolute().parents)[:depth]:
        if _LABEL_FOLDER.fullmatch(inner.name):
            return inner.parent
    return folder


def label_sets(path: Path) -> list[LabelSet]:
    """All sets of labels in a file or folder."""
    if not path.exists():
        raise InputError(f'{path} does not exist.')
    suffix = path.suffix.lower()
    if path.is_dir() or is_archive(path):
        found = _in_folder(path if path.is_dir() else unpacked(path))
    elif suffix == '.json':
        found = [LabelSet(path, split_named(path.name), partial(read_jsons, [path]))]
    elif suffix in ('.yaml', '.yml'):
        found = ultralytics_sets(path)
    elif suffix == '.xml':
        found = [LabelSet(path, None, partial(_read_each, read_voc, [path], []))]
    elif suffix == '.data' or is_class_list(path):
        found = darknet_sets(path.parent, list(files_under(path.parent)))
    else:
        found = _file_sets(kitti.read_kitti, files_of_rows([path], kitti.parse_row), path.parent, {})
    if not found:
        raise InputError(f'{path} has no labels in a format that is known. {ADVICE}')
    return found


def choose(sets: Sequence[LabelSet], split: SplitName, path: Path) -> LabelSet:
    """The set that is named as this split, or the only one."""
    named = [labels for labels in sets if labels.split == split]
    unnamed = [labels for labels in sets if labels.split is None] if split == 'train' else []
    if len(fitting := named or unnamed or sets) > 1:
        files = listing(dict.fromkeys(labels.path for labels in fitting), 5)
        raise InputError(f'Cannot tell which labels in {path} are for {split}: {files}. Name one of them.')
    return fitting[0]


def read_labels(labels: LabelSet, base: Path, root: Path) -> tuple[FrameTable, str]:
    """The frames, and a hash of their label files. Images are tried from ``base``, then sought under ``root``."""
    with in_background(partial(sha256, labels.path), size_of(labels.path)) as digest_of_path:
        table, files = labels.read(ImageFinder(base, root, labels.path))
        digests = [digest_of_path() if file == labels.path else sha256(file) for file in files]
    table = with_originals(table, labels.path)
    counts = Counter(str(frame.path) for frame in table.frames)
    if repeated := [image for image, count in counts.items() if count > 1 and Path(image).is_file()]:
        raise InputError(
            f'{labels.path} has several entries for {listing(repeated, 3)}. Merge them, or if they stand for '
            'different images, restore those that are missing.'
        )
    check_depth([frame.path for frame in table.frames])
    table = fitted(table, labels.path)
    return table, digests[0] if len(digests) == 1 else hashlib.sha256(''.join(digests).encode()).hexdigest()


def _in_folder(folder: Path) -> list[LabelSet]:
    files = without_tool_files(list(files_under(folder)))
    if not (offered := list(filter(is_pre_labels, files))):
        return _among(files, folder)
    # An export that was saved beside the pre-labels is what the user means.
    exports = [labels for archive in filter(is_archive, files) for labels in _in_folder(unpacked(archive))]
    return _among([file for file in files if file not in offered], folder) or exports or _among(offered, folder)


def _among(files: Sequence[Path], folder: Path) -> list[LabelSet]:
    by_suffix = defaultdict(list)
    for file in files:
        by_suffix[file.suffix.lower()].append(file)
    texts = by_suffix['.txt']
    lists = split_lists(
        file for file in texts if file.stem.isalpha() and file.parent.name.lower() in ('main', 'imagesets')
    )
    formats = {
        'YOLO': [labels for file in by_suffix['.yaml'] + by_suffix['.yml'] for labels in ultralytics_sets(file)],
        'JSON': json_sets(folder, by_suffix['.json']),
        'Pascal VOC': _file_sets(read_voc, by_suffix['.xml'], folder, lists),
    }
    # Converters leave KITTI's files beside their output, so these count only where there is no other format.
    has_rows = not formats['YOLO'] and any(map(is_class_list, files)) and files_of_rows(texts, parse_numbers)
    if not has_rows and not any(formats.values()):
        formats['KITTI'] = _file_sets(kitti.read_kitti, files_of_rows(texts, kitti.parse_row), folder, lists)
    # Other formats come with lists of classes too, so such a list alone does not make a folder YOLO.
    if has_rows or not any(formats.values()):
        formats['YOLO'] = darknet_sets(folder, files)
    if len(present := {name: sets for name, sets in formats.items() if sets}) > 1:
        places = listing(f'{name} ({sets[0].path})' for name, sets in present.items())
        raise InputError(f'{folder} has labels in several formats: {places}. Name the file or folder of one.')
    if not present:
        explain_unusable(by_suffix['.json'])
        if rows := files_of_rows(texts, parse_numbers):
            raise InputError(
                f'{folder} seems to have YOLO labels, such as {rows[0]}, but no names for their classes. Name the '
                'folder that has data.yaml, or add classes.txt with one name on each line.'
            )
    return next(iter(present.values()), [])


def _file_sets(
    reader: _Reader, files: Sequence[Path], folder: Path, lists: dict[SplitName | None, Path]
) -> list[LabelSet]:
    """The splits of files that label one image each: as the lists in ImageSets say, or else as their folders do."""
    groups, warnings = by_split(files, folder), []
    if 'train' in groups and 'test' not in groups and reader is kitti.read_kitti:
        # KITTI's test.txt numbers the unlabelled images of another folder, from 0 again.
        lists = {split: file for split, file in lists.items() if split != 'test'}
    names = {split: set(map(_listed_name, lines_of(file))) for split, file in lists.items() if files}
    listed = {split: [file for file in files if _endings(file) & wanted] for split, wanted in names.items()}
    if any(listed.values()):
        groups = {split: members for split, members in listed.items() if members}
        known = {ending for file in files for ending in _endings(file)}
        if absent := sorted(name for split in groups for name in names[split] - known):
            warnings.append(
                f'Left out {len(absent)} images of ImageSets that have no label file: {listing(absent, 3)}.'
            )
        if unlisted := sorted(set(files).difference(*groups.values())):
            warnings.append(
                f'Left out {len(unlisted)} label files that ImageSets does not list: {listing(unlisted, 3)}.'
            )
    return [
        LabelSet(members[0].parent, split, partial(_read_each, reader, members, warnings))
        for split, members in groups.items()
    ]


def _listed_name(line: str) -> str:
    path = portable_path(line.casefold())
    return '/'.join((path.with_suffix('') if path.suffix in (*IMAGE_SUFFIXES, '.xml') else path).parts[-2:])


def _endings(file: Path) -> set[str]:
    """A list names a label file by its stem, and CVAT's by its folder too."""
    return {file.stem.casefold(), f'{file.parent.name}/{file.stem}'.casefold()}


def _read_each(reader: _Reader, files: Sequence[Path], warnings: Sequence[str], finder: ImageFinder) -> Reading:
    return replace(reader(files, finder), warnings=warnings), files
