"""Reads another tool's predictions, and matches their images and classes to the ground truth by name."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.background import in_background
from mmclad.config.names import normalize_name
from mmclad.datasets.formats.coco_boxes import annotation_boxes
from mmclad.datasets.formats.coco_results import Results, read_plain_results
from mmclad.datasets.formats.finder import path_parts
from mmclad.datasets.formats.guards import check_pixels
from mmclad.datasets.formats.records import Records, id_key, image_size
from mmclad.datasets.frames import Frame, FrameTable
from mmclad.errors import InputError, listing
from mmclad.evaluation.detections import Detections, id_positions
from mmclad.files import portable_path, read_json, size_of, without_collection

logger = logging.getLogger(__name__)

_UNKNOWN = -1
_BY_ID = 'Correct the names, or to match by id, give only the list of predictions, without names.'


@contextmanager
def reading_predictions(path: Path) -> Iterator[Callable[[FrameTable], Detections]]:
    """Start to read COCO-format predictions, and give a function that finishes it, given the ground truth.

    Ids count only where a file gives no names.
    """
    with in_background(partial(read_plain_results, path), size_of(path)) as results:
        yield lambda truth: _predictions(results(), path, truth)


@without_collection()
def _predictions(results: Results | None, path: Path, truth: FrameTable) -> Detections:
    detections = Detections.of_results(results, truth) or _read_any(path, truth)
    for warning in check_pixels(detections.boxes, path):
        logger.warning('%s: %s', path, warning)
    is_known = (detections.images >= 0) & (detections.labels >= 0)
    return detections if is_known.all() else detections.only(is_known)


def _read_any(path: Path, truth: FrameTable) -> Detections:
    content = read_json(path)
    lists = content if isinstance(content, dict) else dict(annotations=content)
    records = Records(lists.get('annotations'), path, 'predictions')
    images, labels = _images(records, lists.get('images'), truth, path), _labels(records, lists, truth, path)
    return Detections(images, annotation_boxes(records), records.numbers('score'), labels)


def _names(
    records: Records, listed: Any, path: Path, kind: str, key: str, inline_key: str
) -> tuple[list[str], np.ndarray] | None:
    """The names of the file's images or categories, and which of them each prediction has. None if it has none."""
    if isinstance(listed, list) and key in (entries := Records(listed, path, f'{kind} list')).keys:
        return list(map(str, entries.column(key))), records.references(
            f'{kind}_id', entries.positions(), f'those that {path.name} lists'
        )
    if inline_key not in records.keys:
        return None
    names, owners = np.unique(list(map(str, records.column(inline_key))), return_inverse=True)
    return names.tolist(), owners


def _labels(records: Records, lists: dict[str, Any], truth: FrameTable, path: Path) -> np.ndarray:
    if not (named := _names(records, lists.get('categories'), path, 'category', 'name', 'category_name')):
        return records.references('category_id', id_positions(truth)[1], 'the categories of the ground truth')
    (names, owners), known = named, {normalize_name(name): label for label, name in enumerate(truth.classes)}
    return _matched([known.get(normalize_name(name), _UNKNOWN) for name in names], names, owners, path, 'classes')


def _images(records: Records, listed: Any, truth: FrameTable, path: Path) -> np.ndarray:
    named = _names(records, listed, path, 'image', 'file_name', 'file_name')
    if not named or not any(frame.path.name for frame in truth.frames):
        return records.references('image_id', id_positions(truth)[0], 'the images of the ground truth')
    names, owners = named
    found = _where_ids_agree(listed, truth.frames) or _frames_named(names, truth.frames, path)
    images = _matched(found, names, owners, path, 'images')
    if isinstance(listed, list) and len(listed) == len(found):
        if absent := len(truth.frames) - len(set(found) - {_UNKNOWN}):
            logger.warning('%s lacks %d images of the ground truth, so their objects count as missed.', path, absent)
        sizes = [image_size(image, f'{name} in {path}') for image, name in zip(listed, names, strict=True)]
        pairs = [(size, truth.frames[at].size) for size, at in zip(sizes, found, strict=True) if at != _UNKNOWN]
        if resized := sum(bool(ours and theirs and ours != theirs) for ours, theirs in pairs):
            logger.warning('%d images have another size in %s than in the ground truth.', resized, path)
    return images


def _matched(found: Sequence[int], names: Sequence[str], owners: np.ndarray, path: Path, kind: str) -> np.ndarray:
    """Each prediction's place in the ground truth, given that of each name."""
    if set(found) == {_UNKNOWN}:
        raise InputError(f'The ground truth has none of the {kind} of {path}: {listing(names, 5)}. {_BY_ID}')
    places = np.array(found, np.int64)[owners]
    if len(strays := owners[places == _UNKNOWN]):
        unknown = listing([names[at] for at in np.unique(strays)], 5)
        logger.warning('Left out %d predictions, as the ground truth lacks their %s: %s.', len(strays), kind, unknown)
    return places


def _where_ids_agree(listed: Any, frames: Sequence[Frame]) -> list[int]:
    """The frame of each listed image, if all have the same id and name in both files. Names may then repeat."""
    positions = {(id_key(frame.id), frame.path): index for index, frame in enumerate(frames)}
    images = listed if isinstance(listed, list) else []
    found = [
        positions.get((id_key(image.get('id')), portable_path(str(image.get('file_name')))), _UNKNOWN)
        for image in images
    ]
    return [] if _UNKNOWN in found else found


def _frames_named(names: Sequence[str], frames: Sequence[Frame], path: Path) -> list[int]:
    """The frame of each name. One path may be the end of the other, as tools start them from different folders."""
    whole, endings = defaultdict(list), defaultdict(list)
    for index, frame in enumerate(frames):
        whole[parts := path_parts(frame.path)].append(index)
        for start in range(1, len(parts)):
            endings[parts[start:]].append(index)
    found = []
    for name in names:
        parts = path_parts(image := portable_path(name))
        shorter = (whole.get(parts[start:]) for start in range(1, len(parts)))
        fitting = whole.get(parts) or endings.get(parts) or next(filter(None, shorter), [_UNKNOWN])
        if len(fitting) > 1 and len(fitting := [at for at in fitting if frames[at].path.name == image.name]) != 1:
            raise InputError(f'{path} names {name}, which fits several images of the ground truth. {_BY_ID}')
        found.append(fitting[0])
    if set(found) == {_UNKNOWN} and any(len(portable_path(name).parts) > 1 for name in names):  # the folders differ
        return _frames_named([portable_path(name).name for name in names], frames, path)
    if len(matched := [at for at in found if at != _UNKNOWN]) > len(set(matched)):
        raise InputError(f'Several images of {path} fit the same one of the ground truth. {_BY_ID}')
    return found
