"""Tells which labels a file, folder or zip holds, and reads those of one split."""

import hashlib
import os
import re
import shutil
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from mmclad.config.schema import SplitName
from mmclad.datasets.formats import kitti, mot
from mmclad.datasets.formats.cvat import cvat_sets, is_cvat
from mmclad.datasets.formats.finder import ImageFinder, files_under, images_under, split_named
from mmclad.datasets.formats.json_files import ADVICE, UnknownFormat, explain_unusable, json_sets, read_jsons
from mmclad.datasets.formats.label_set import LabelSet, Reading, by_split, joined, one_set_a_split, splits_named
from mmclad.datasets.formats.pre_labels import is_pre_labels, without_tool_files
from mmclad.datasets.formats.text_files import files_of_rows, is_class_list, is_image_list, lines_of
from mmclad.datasets.formats.voc import read_voc
from mmclad.datasets.formats.yolo import darknet_sets, parse_numbers, ultralytics_sets
from mmclad.datasets.frames import FrameTable
from mmclad.datasets.images import IMAGE_SUFFIXES, check_depth
from mmclad.datasets.pictures import with_originals
from mmclad.datasets.sizes import fitted
from mmclad.datasets.video_frames import with_video_frames
from mmclad.errors import InputError, listing
from mmclad.files import portable_path, sha256
from mmclad.files.scratch import Scratch, archive_folder, cache_folder

_LABEL_FOLDER = re.compile(r'annotations?|labels?|label_0?\d', re.IGNORECASE)
_LIST_FOLDER = re.compile('main|imagesets', re.IGNORECASE)

# Reads files that label one image or sequence each.
_Reader = Callable[[Sequence[Path], ImageFinder], FrameTable]


def is_archive(path: Path) -> bool:
    """Whether a path names a zip file."""
    return path.suffix.lower() == '.zip' and path.is_file()


def unpacked(archive: Path) -> Path:
    """The folder with an archive's files, until the command ends. It is named by their content, so resumes find it."""
    cache = cache_folder('archives')
    name = sha256(archive)[:32]
    try:
        if (folder := archive_folder(name)).is_dir():
            return folder
        with zipfile.ZipFile(archive) as opened, Scratch(cache) as scratch:
            if sum(member.file_size for member in opened.infolist()) > shutil.disk_usage(cache).free / 2:
                raise OSError('it would take over half of the free space')
            opened.extractall(scratch)
            scratch.rename(folder)
    except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        if not (cache / name).is_dir():  # another rank may have been quicker
            raise InputError(
                f'Cannot unpack {archive} into {cache}: {error}. Export it again, or unpack it and name the folder.'
            ) from error
    return cache / name


def data_set_root(path: Path) -> Path:
    """The folder that holds these labels and, if they were exported together, their images."""
    if is_archive(path):
        return folder if images_under(folder := unpacked(path)) else path.parent
    folder = path if path.is_dir() else path.parent
    # BDD100K's are as deep as labels/100k/train.
    depth = 3 if folder.absolute().parent.name in ('100k', '10k', 'box_track_20') else 2
    if image_sets := _image_sets_folder(path):
        return image_sets.parent
    if mot.is_mot(path) or folder.name.lower() == 'gt':
        return mot.sequence_folder(folder / 'gt.txt')
    for inner in (folder.absolute(), *folder.absolute().parents)[:depth]:
        if _LABEL_FOLDER.fullmatch(inner.name):
            return inner.parent
    return folder


def label_sets(path: Path) -> list[LabelSet]:
    """The labels in a file or folder, a set for each split."""
    if not path.exists():
        raise InputError(f'{path} does not exist.')
    if path.is_dir() or is_archive(path):
        found = _in_folder(path if path.is_dir() else unpacked(path))
    else:
        found = _in_file(path)
    if not found:
        raise InputError(f'{path} has no labels in a format that is known. {ADVICE}')
    return one_set_a_split(found)


def data_files(folder: Path) -> list[Path]:
    """A folder's files, without those of runs in it and those that only set a labelling tool up."""
    files = without_tool_files(list(files_under(folder)))
    records = (file for file in files if file.name == 'run.json' and file.parent != folder)
    runs = tuple(f'{file.parent}{os.sep}' for file in records if file.with_name('config.py').is_file())
    return [file for file in files if not str(file).startswith(runs)] if runs else files


def choose(sets: Sequence[LabelSet], split: SplitName, path: Path) -> LabelSet:
    """The set that is named as this split, or the only one."""
    fitting = [labels for labels in sets if labels.split == split] or sets
    if len(fitting) > 1:
        files = listing(dict.fromkeys(labels.path for labels in fitting), 5)
        raise InputError(f'Cannot tell which labels in {path} are for {split}: {files}. Name one of them.')
    return fitting[0]


def read_labels(labels: LabelSet, base: Path, root: Path) -> tuple[FrameTable, str]:
    """The frames, and a hash of their label files. Images are tried from ``base``, then sought under ``root``."""
    table, digests = _read_together(labels, base, root) if labels.others else _read_one(labels, base, root)
    return table, digests[0] if len(digests) == 1 else hashlib.sha256(''.join(digests).encode()).hexdigest()


def _read_one(labels: LabelSet, base: Path, root: Path) -> tuple[FrameTable, list[str]]:
    table, files = labels.read(ImageFinder(base, root, labels.path))
    digests = list(map(sha256, files))
    table = with_originals(replace(table, sources=[*table.sources, *files]), labels.path)
    table = with_video_frames(table, labels.path, root)
    counts = Counter(str(frame.path) for frame in table.frames)
    if repeated := [image for image, count in counts.items() if count > 1 and Path(image).is_file()]:
        raise InputError(
            f'{labels.path} has several entries for {listing(repeated, 3)}. Merge them, or if they stand for '
            'different images, restore those that are missing.'
        )
    check_depth([frame.path for frame in table.frames])
    return fitted(table, labels.path), digests


def _read_together(labels: LabelSet, base: Path, root: Path) -> tuple[FrameTable, list[str]]:
    """Read all sets of a split. Two that label one image are refused, unless only one is named as the split."""
    readings = []
    left_out = {}
    for part in (labels, *labels.others):
        try:
            readings.append((part, *_read_one(part, base, root)))
        except UnknownFormat:
            left_out[part.path] = 'is in no format that is known'
    if not readings:
        raise InputError(f'{listing(left_out, 3)} are in no format that is known. {ADVICE}')
    has_boxes = any(table.is_labelled for _, table, _ in readings)
    has_truth = any(table.is_labelled and not table.scored_boxes for _, table, _ in readings)
    owners: dict[Path, LabelSet] = {}
    tables = []
    digests = []
    for part, table, own_digests in readings:
        shared = next((frame.path for frame in table.frames if frame.path in owners), None)
        if has_boxes and not table.is_labelled:
            left_out[part.path] = f'has no box in its {len(table.frames)} images'
        elif has_truth and table.scored_boxes and part.split != labels.split:
            left_out[part.path] = "holds a detector's predictions"
        elif shared and part.split != owners[shared].split:
            left_out[part.path] = f'labels images that {owners[shared].path.name} labels too'
        elif shared:
            raise InputError(
                f'Cannot tell which labels to use: {owners[shared].path} and {part.path} both label {shared}. '
                'Name one of them.'
            )
        else:
            owners |= {frame.path: part for frame in table.frames}
            tables.append(table if part is labels else _said_of(table, part.path))
            digests += own_digests
    table = joined(tables)
    warnings = [*table.warnings, *(f'Left out {path}, which {reason}.' for path, reason in left_out.items())]
    return replace(table, warnings=warnings, sources=[*table.sources, *left_out]), digests


def _said_of(table: FrameTable, path: Path) -> FrameTable:
    """The table with the name of its file in its messages, which otherwise go under the name of the split's first."""
    warnings = [f'In {path}: {warning}' for warning in table.warnings]
    return replace(table, warnings=warnings, doubts=[f'In {path}: {doubt}' for doubt in table.doubts])


def _in_file(path: Path) -> list[LabelSet]:
    suffix = path.suffix.lower()
    if suffix == '.json':
        return [LabelSet(path, split_named(path.name), partial(read_jsons, [path]))]
    if suffix in ('.yaml', '.yml'):
        return ultralytics_sets(path)
    if suffix == '.xml':
        return cvat_sets(path, None) if is_cvat(path) else _file_sets(read_voc, [path], path.parent)
    if suffix == '.data' or is_class_list(path):
        return darknet_sets(path.parent, data_files(path.parent))
    if mot.is_mot(path):
        return _file_sets(mot.read_mot, [path], path.parent)
    if image_sets := _image_sets_folder(path):
        return _of_list(path, image_sets.parent)
    if rows := files_of_rows([path], kitti.parse_row):
        return _file_sets(kitti.read_kitti, rows, path.parent)
    return darknet_sets(path.parent, data_files(path.parent), path) if is_image_list(path) else []


def _in_folder(folder: Path) -> list[LabelSet]:
    files = data_files(folder)
    if not (offered := list(filter(is_pre_labels, files))):
        return _among(files, folder)
    # An export that was saved beside the pre-labels is what the user means.
    exports = [
        replace(labels, read=partial(_read_from, archive, labels))
        for archive in filter(is_archive, files)
        for labels in _in_folder(unpacked(archive))
    ]
    return _among([file for file in files if file not in offered], folder) or exports or _among(offered, folder)


def _read_from(archive: Path, labels: LabelSet, finder: ImageFinder) -> Reading:
    table, files = labels.read(finder)
    return replace(table, sources=[*table.sources, archive]), files


def _among(files: Sequence[Path], folder: Path) -> list[LabelSet]:
    by_suffix = defaultdict(list)
    for file in files:
        by_suffix[file.suffix.lower()].append(file)
    texts = [file for file in by_suffix['.txt'] if not mot.is_mot(file)]
    lists = [file for file in texts if _LIST_FOLDER.fullmatch(file.parent.name)]
    cvat_files = {file: os.path.relpath(file, folder) for file in by_suffix['.xml'] if is_cvat(file)}
    splits = splits_named(cvat_files.values())
    formats = {
        'YOLO': [labels for file in by_suffix['.yaml'] + by_suffix['.yml'] for labels in ultralytics_sets(file)],
        'JSON': json_sets(folder, by_suffix['.json']),
        'Pascal VOC': _file_sets(
            read_voc, [file for file in by_suffix['.xml'] if file not in cvat_files], folder, lists
        ),
        'CVAT': [labels for file, name in cvat_files.items() for labels in cvat_sets(file, splits[name])],
    }
    # Converters leave MOT's and KITTI's files beside their output, so these count only where there is no other format.
    has_rows = not formats['YOLO'] and any(map(is_class_list, files)) and files_of_rows(texts, parse_numbers)
    if not has_rows and not any(formats.values()):
        formats['MOT'] = _file_sets(mot.read_mot, list(filter(mot.is_mot, files)), folder)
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


def _file_sets(reader: _Reader, files: Sequence[Path], folder: Path, lists: Sequence[Path] = ()) -> list[LabelSet]:
    """The splits of files that label one image each: as the lists in ImageSets say, or else as their folders do."""
    groups = by_split(files, folder)
    if 'train' in groups and 'test' not in groups and reader is kitti.read_kitti:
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


def _image_sets_folder(path: Path) -> Path | None:
    """The folder ImageSets, if a file is one of the lists in it."""
    folders = path.absolute().parents[:2] if path.suffix.lower() == '.txt' else ()
    return next((folder for folder in folders if folder.name.lower() == 'imagesets'), None)


def _of_list(path: Path, folder: Path) -> list[LabelSet]:
    """The label files of a data set that one list in its ImageSets names."""
    wanted = set(map(_listed_name, lines_of(path)))
    files = [file for file in data_files(folder) if _endings(file) & wanted]
    members = [file for file in files if file.suffix.lower() == '.xml']
    reader = read_voc if members else kitti.read_kitti
    members = members or files_of_rows([file for file in files if file.suffix.lower() == '.txt'], kitti.parse_row)
    if not members:
        raise InputError(f'{path} lists no image that has a label file in {folder}.')
    warnings = _absent(wanted - {ending for file in members for ending in _endings(file)})
    return [
        LabelSet(members[0].parent, split_named(path.stem), partial(_read_each, reader, members, warnings=warnings))
    ]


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
    reader: _Reader,
    files: Sequence[Path],
    finder: ImageFinder,
    warnings: Sequence[str] = (),
    counted: Sequence[Path] = (),
) -> Reading:
    return replace(reader(files, finder), warnings=warnings, sources=counted), files
