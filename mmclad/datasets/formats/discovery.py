"""Tells which labels a file, folder or zip holds, and reads those of one split."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from mmclad.config.names import SplitName
from mmclad.datasets.formats import bdd, kitti, mot
from mmclad.datasets.formats.coco import coco_table, refuse_results
from mmclad.datasets.formats.cvat import cvat_sets, is_cvat
from mmclad.datasets.formats.finder import ImageFinder, files_under, images_under, split_named
from mmclad.datasets.formats.label_set import (
    LabelSet,
    Reading,
    by_split,
    file_sets,
    joined,
    listed_set,
    one_set_a_split,
    splits_named,
)
from mmclad.datasets.formats.label_studio import is_label_studio, label_studio_table
from mmclad.datasets.formats.pre_labels import is_pre_labels, without_tool_files
from mmclad.datasets.formats.records import read_outline
from mmclad.datasets.formats.text_files import files_of_rows, is_class_list, is_image_list
from mmclad.datasets.formats.voc import read_voc
from mmclad.datasets.formats.yolo import darknet_sets, parse_numbers, ultralytics_sets
from mmclad.datasets.frames import FrameTable
from mmclad.datasets.images import check_depth
from mmclad.datasets.pictures import with_originals
from mmclad.datasets.sizes import fitted
from mmclad.datasets.video_frames import with_video_frames
from mmclad.errors import InputError, listing
from mmclad.files import read_json, sha256, without_collection
from mmclad.files.scratch import is_archive, unpacked

_ADVICE = (
    'mmclad reads COCO, BDD100K and Label Studio JSON, YOLO (with data.yaml, a .names file or classes.txt), Pascal VOC '
    "and CVAT XML, KITTI, and MOT's gt.txt. Export your labels as one of these, or convert them with a tool such as "
    'Datumaro or FiftyOne.'
)
_LABEL_FOLDER = re.compile(r'annotations?|labels?|label_0?\d', re.IGNORECASE)
_LIST_FOLDER = re.compile('main|imagesets', re.IGNORECASE)
# What the start of a JSON file has if it holds labels that are read, and if it holds those of another format.
_LABEL_MARKS = (
    *(b'"images"', b'"annotations"'),
    *(b'"box2d"', b'"poly2d"', b'"labels"'),
    *(b'"completions"', b'"original_width"', b'"rectanglelabels"', b'"annotation_id"'),
)
_FOREIGN_MARKS = (b'"shapes"', b'"bbox"', b'"regions"', b'"objects"', b'"boxes"')
_BYTES_SAMPLED = 2**16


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
    if not (found := _in_path(path)):
        raise InputError(f'{path} has no labels in a format that is known. {_ADVICE}')
    return one_set_a_split(found)


def has_labels(path: Path) -> bool:
    """Whether a file or folder holds labels, and is not just footage."""
    return bool(_in_path(path))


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


@without_collection()
def read_jsons(files: Sequence[Path], finder: ImageFinder) -> Reading:
    """Read files of one format as one set of labels."""
    refuse_results(content := read_outline(file := files[0]), file)
    if bdd.is_bdd(content):
        others = ((other, read_outline(other)) for other in files[1:])
        return bdd.bdd_table(_all_of(bdd.is_bdd, chain([(file, content)], others)), finder), files
    if is_label_studio(content):
        del content  # its outline keeps the text in memory
        return label_studio_table(_all_of(is_label_studio, ((file, read_json(file)) for file in files)), finder), files
    if len(files) > 1:
        raise _mixed_formats(file)
    if not isinstance(content, dict) or 'images' not in content:
        raise _UnknownFormat(f'{file} is not COCO, BDD100K or Label Studio JSON. {_ADVICE}')
    return coco_table(content, file, finder), files


def may_hold_labels(file: Path) -> bool:
    """Whether a JSON file seems to have boxes or shapes, in any format."""
    return _json_kind(file) in ('whole', 'piece') or any(mark in _json_start(file) for mark in _FOREIGN_MARKS)


class _UnknownFormat(InputError):
    """A file that looked like labels is something else."""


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
        except _UnknownFormat:
            left_out[part.path] = 'is in no format that is known'
    if not readings:
        raise InputError(f'{listing(left_out, 3)} are in no format that is known. {_ADVICE}')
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


def _in_path(path: Path) -> list[LabelSet]:
    if path.is_dir() or is_archive(path):
        return _in_folder(path if path.is_dir() else unpacked(path))
    return _in_file(path)


def _in_file(path: Path) -> list[LabelSet]:
    suffix = path.suffix.lower()
    if suffix == '.json':
        return [LabelSet(path, split_named(path.name), partial(read_jsons, [path]))]
    if suffix in ('.yaml', '.yml'):
        return ultralytics_sets(path)
    if suffix == '.xml':
        return cvat_sets(path, None) if is_cvat(path) else file_sets(read_voc, [path], path.parent)
    if suffix == '.data' or is_class_list(path):
        return darknet_sets(path.parent, data_files(path.parent))
    if mot.is_mot(path):
        return file_sets(mot.read_mot, [path], path.parent)
    if image_sets := _image_sets_folder(path):
        return [listed_set(path, data_files(image_sets.parent), image_sets.parent)]
    if rows := files_of_rows([path], kitti.parse_row):
        return file_sets(kitti.read_kitti, rows, path.parent)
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
        'JSON': _json_sets(folder, by_suffix['.json']),
        'Pascal VOC': file_sets(
            read_voc, [file for file in by_suffix['.xml'] if file not in cvat_files], folder, lists
        ),
        'CVAT': [labels for file, name in cvat_files.items() for labels in cvat_sets(file, splits[name])],
    }
    # Converters leave MOT's and KITTI's files beside their output, so these count only where there is no other format.
    has_rows = not formats['YOLO'] and any(map(is_class_list, files)) and files_of_rows(texts, parse_numbers)
    if not has_rows and not any(formats.values()):
        formats['MOT'] = file_sets(mot.read_mot, list(filter(mot.is_mot, files)), folder)
    if not has_rows and not any(formats.values()):
        formats['KITTI'] = file_sets(kitti.read_kitti, files_of_rows(texts, kitti.parse_row), folder, lists)
    # Other formats come with lists of classes too, so such a list alone does not make a folder YOLO.
    if has_rows or not any(formats.values()):
        formats['YOLO'] = darknet_sets(folder, files)
    if len(present := {name: sets for name, sets in formats.items() if sets}) > 1:
        places = listing(f'{name} ({sets[0].path})' for name, sets in present.items())
        raise InputError(f'{folder} has labels in several formats: {places}. Name the file or folder of one.')
    if not present:
        _explain_unusable(by_suffix['.json'])
        if rows := files_of_rows(texts, parse_numbers):
            raise InputError(
                f'{folder} seems to have YOLO labels, such as {rows[0]}, but no names for their classes. Name the '
                'folder that has data.yaml, or add classes.txt with one name on each line.'
            )
    return next(iter(present.values()), [])


def _image_sets_folder(path: Path) -> Path | None:
    """The folder ImageSets, if a file is one of the lists in it."""
    folders = path.absolute().parents[:2] if path.suffix.lower() == '.txt' else ()
    return next((folder for folder in folders if folder.name.lower() == 'imagesets'), None)


def _json_sets(folder: Path, files: Sequence[Path]) -> list[LabelSet]:
    """A set for each file of labels. Files that hold one image, video or task each are joined by split."""
    kinds = {file: _json_kind(file) for file in files}
    # An empty file among those of single images is a failed export, which reading then names.
    folders = {file.parent for file, kind in kinds.items() if kind == 'piece'}
    pieces = [file for file, kind in kinds.items() if kind == 'piece' or (kind == 'empty' and file.parent in folders)]
    wholes = [file for file, kind in kinds.items() if kind == 'whole']
    if len(pieces) == 1 or all(split_named(file.name) for file in pieces):  # as train.json and val.json
        wholes = wholes + pieces
        pieces = []
    names = {file: os.path.relpath(file, folder) for file in wholes}
    splits = splits_named(names.values())
    return [
        *(LabelSet(file, splits[name], partial(read_jsons, [file])) for file, name in names.items()),
        *(
            LabelSet(group[0].parent, split, partial(read_jsons, group))
            for split, group in by_split(pieces, folder).items()
        ),
    ]


def _explain_unusable(files: Sequence[Path]) -> None:
    """For a folder without labels: raise if one of its JSON files is empty, or is a detector's output."""
    for file in files:
        if not (start := _json_start(file)):
            raise InputError(f'{file} is empty. Copy or export it again.')
        if b'"score' in start:
            refuse_results(read_json(file), file)


def _json_kind(path: Path) -> Literal['whole', 'piece', 'empty', 'other']:
    if _is_piece(start := _json_start(path)):
        return 'piece'
    # A long list of categories may come first, and fill the sample.
    if any(mark in start for mark in _LABEL_MARKS) or (
        b'"categories"' in start and path.stat().st_size > _BYTES_SAMPLED
    ):
        return 'whole'
    return 'other' if start else 'empty'


def _is_piece(start: bytes) -> bool:
    """Whether a file seems to hold one image or video of BDD100K, or one task of Label Studio."""

    def has(*keys: str) -> bool:
        return all(f'"{key}"'.encode() in start for key in keys)

    if has('images'):
        return False
    if has('labels') and (has('videoName') or has('video_name')):
        return True
    is_frame = has('frames', 'objects') or (has('name', 'labels') and not has('frames'))
    return start.startswith(b'{') and (is_frame or has('data', 'result'))


def _json_start(path: Path) -> bytes:
    try:
        with path.open('rb') as file:
            return file.read(_BYTES_SAMPLED).replace(b'\0', b'').lstrip(b'\xef\xbb\xbf\xff\xfe \t\r\n')  # also UTF-16
    except OSError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}.') from error


def _all_of(is_format: Callable[[Any], bool], contents: Iterable[tuple[Path, Any]]) -> Iterator[tuple[Path, Any]]:
    for file, content in contents:
        if not is_format(content):
            refuse_results(content, file)
            raise _mixed_formats(file)
        yield file, content


def _mixed_formats(file: Path) -> InputError:
    return InputError(f'The JSON files in {file.parent} are not all of one format. Name one, or move the others.')
