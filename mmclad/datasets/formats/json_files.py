"""Tells which format a JSON file has, and which files together make one set of labels."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from mmclad.datasets.formats import bdd
from mmclad.datasets.formats.coco import coco_table, refuse_results
from mmclad.datasets.formats.finder import ImageFinder, split_named
from mmclad.datasets.formats.label_set import LabelSet, Reading, by_split, splits_named
from mmclad.datasets.formats.label_studio import is_label_studio, label_studio_table
from mmclad.datasets.formats.records import read_outline
from mmclad.errors import InputError
from mmclad.files import read_json, without_collection

ADVICE = (
    'mmclad reads COCO, BDD100K and Label Studio JSON, YOLO (with data.yaml, a .names file or classes.txt), Pascal VOC '
    "and CVAT XML, KITTI, and MOT's gt.txt. Export your labels as one of these, or convert them with a tool such as "
    'Datumaro or FiftyOne.'
)
_LABEL_MARKS = (
    *(b'"images"', b'"annotations"'),
    *(b'"box2d"', b'"poly2d"', b'"labels"'),
    *(b'"completions"', b'"original_width"', b'"rectanglelabels"', b'"annotation_id"'),
)
_FOREIGN_MARKS = (b'"shapes"', b'"bbox"', b'"regions"', b'"objects"', b'"boxes"')
_BYTES_SAMPLED = 2**16


class UnknownFormat(InputError):
    """A file that looked like labels is something else."""


def json_sets(folder: Path, files: Sequence[Path]) -> list[LabelSet]:
    """A set for each file of labels. Files that hold one image, video or task each are joined by split."""
    kinds = {file: _kind(file) for file in files}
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


def may_hold_labels(file: Path) -> bool:
    """Whether a JSON file seems to have boxes or shapes, in any format."""
    return _kind(file) in ('whole', 'piece') or any(mark in _start(file) for mark in _FOREIGN_MARKS)


def explain_unusable(files: Sequence[Path]) -> None:
    """For a folder without labels: raise if one of its JSON files is empty, or is a detector's output."""
    for file in files:
        if not (start := _start(file)):
            raise InputError(f'{file} is empty. Copy or export it again.')
        if b'"score' in start:
            refuse_results(read_json(file), file)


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
        raise UnknownFormat(f'{file} is not COCO, BDD100K or Label Studio JSON. {ADVICE}')
    return coco_table(content, file, finder), files


def _all_of(is_format: Callable[[Any], bool], contents: Iterable[tuple[Path, Any]]) -> Iterator[tuple[Path, Any]]:
    for file, content in contents:
        if not is_format(content):
            refuse_results(content, file)
            raise _mixed_formats(file)
        yield file, content


def _mixed_formats(file: Path) -> InputError:
    return InputError(f'The JSON files in {file.parent} are not all of one format. Name one, or move the others.')


def _start(path: Path) -> bytes:
    try:
        with path.open('rb') as file:
            return file.read(_BYTES_SAMPLED).replace(b'\0', b'').lstrip(b'\xef\xbb\xbf\xff\xfe \t\r\n')  # also UTF-16
    except OSError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}.') from error


def _kind(path: Path) -> Literal['whole', 'piece', 'empty', 'other']:
    if _is_piece(start := _start(path)):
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
