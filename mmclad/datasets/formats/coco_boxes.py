"""Reads the annotations of a COCO file into columns.

Plain records are decoded straight into typed ones. A batch that has any other is read as dicts, which is slower, takes
whatever people write, and names the record that is wrong.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from mmclad.datasets.formats.large_json import DECODING_ERRORS, batches
from mmclad.datasets.formats.records import Records, finite_array, id_key, is_detector_score, is_set, places_of
from mmclad.datasets.formats.shapes import Box, corner_box, mask_box, polygon_box, turned_box
from mmclad.errors import InputError

# Detectron2's values of bbox_mode.
_CORNERS_MODE, _SIDES_MODE = '0', '1'
# What people call the attribute that marks a crowd in CVAT.
CROWD_ATTRIBUTES = ('iscrowd', 'is_crowd', 'crowd', 'ignore', 'difficult')
_NO_TRACK = (None, -1)


class Columns(NamedTuple):
    """A row for each annotation."""

    owners: np.ndarray  # the place of its image in the file
    labels: np.ndarray
    boxes: np.ndarray
    areas: np.ndarray  # as stated, or 0
    crowd: np.ndarray
    is_scored: np.ndarray
    tracks: np.ndarray  # of ids and None


class _PlainAttributes(msgspec.Struct, gc=False):
    """What CVAT writes for a box that is upright, and has no track or score."""

    rotation: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0
    track_id: None = None
    instance_id: None = None
    score: None = None
    confidence: None = None


class _PlainAnnotation(msgspec.Struct, gc=False):
    """An annotation whose ``bbox`` is its box. One that has a value for a key of type None is not plain."""

    image_id: int | str
    category_id: int | str
    bbox: Box
    area: float = 0
    iscrowd: int | bool = 0
    ignore: int | bool = 0
    track_id: int | str | None = None
    instance_id: int | str | None = None
    score: float | None = None
    attributes: _PlainAttributes | None = None
    confidence: None = None
    bbox_mode: None = None
    rotation: None = None


_PLAIN = msgspec.json.Decoder(list[_PlainAnnotation])


def read_columns(annotations: Any, path: Path, images: Mapping[str, int], categories: Mapping[str, int]) -> Columns:
    """Read parsed or ``Raw`` annotations. The mappings give the place of each id."""

    def of_dicts(records: Any, first: int = 0) -> Columns:
        return _columns(Records(records or [], path, 'annotations', first), images, categories)

    def of_batches() -> Iterator[Columns]:
        for first, records, text in batches(annotations, _PLAIN):
            yield (records and _plain_columns(records, images, categories)) or of_dicts(json.loads(text), first)

    if not isinstance(annotations, msgspec.Raw):
        return of_dicts(annotations)
    try:
        return Columns(*map(np.concatenate, zip(*of_batches(), strict=True)))
    except DECODING_ERRORS:
        return of_dicts(json.loads(bytes(annotations).decode(errors='replace')))


def _plain_columns(
    records: Sequence[_PlainAnnotation], images: Mapping[str, int], categories: Mapping[str, int]
) -> Columns | None:
    owners = places_of([record.image_id for record in records], images)
    labels = places_of([record.category_id for record in records], categories)
    sides = np.fromiter(chain.from_iterable([record.bbox for record in records]), float, 4 * len(records))
    if min(owners.min(), labels.min()) < 0 or has_blank_box(boxes := sides.reshape(-1, 4)):
        return None
    if any(record.iscrowd and record.attributes for record in records):  # it may be a mask of CVAT's
        return None
    return Columns(
        owners,
        labels,
        boxes,
        np.array([record.area for record in records], float),
        np.array([record.iscrowd == 1 or record.ignore == 1 for record in records], bool),
        _are_scored([record.score for record in records]),
        _tracks([record.instance_id if record.track_id is None else record.track_id for record in records]),
    )


def has_blank_box(boxes: np.ndarray) -> bool:
    """Whether a ``bbox`` is all 0, which tools write for a box that they leave to the segmentation."""
    return not boxes[boxes[:, 2] == 0].any(axis=1).all()


def _columns(annotations: Records, images: Mapping[str, int], categories: Mapping[str, int]) -> Columns:
    owners = annotations.references('image_id', images, 'its images')
    labels = annotations.references('category_id', categories, 'its categories')
    boxes, crowd = annotation_boxes(annotations), np.zeros(len(owners), bool)
    for key in annotations.keys & {'iscrowd', 'ignore'}:
        crowd |= np.array([is_set(record.get(key)) for record in annotations.records], bool)
    for index in np.flatnonzero(crowd) if 'occluded' in annotations.attribute_keys else ():
        crowd[index] = not _is_object_mask(annotations.records[index])
    stated = [record.get('area') or 0 for record in annotations.records]
    if (areas := finite_array(stated, (len(stated),))) is None:
        areas = np.array([finite_array(area, ()) or 0 for area in stated], float)
    scores, tracks = _field(annotations, 'score', 'confidence'), _field(annotations, 'track_id', 'instance_id')
    return Columns(owners, labels, boxes, areas, crowd, _are_scored(scores), _tracks(tracks))


def _is_object_mask(record: dict[str, Any]) -> bool:
    """CVAT, which gives every shape the attribute ``occluded``, sets ``iscrowd`` on each mask to say that it is RLE."""
    attributes = record.get('attributes')
    if not (isinstance(attributes, dict) and 'occluded' in attributes and isinstance(record.get('segmentation'), dict)):
        return False
    return not (is_set(record.get('ignore')) or any(is_set(attributes.get(key)) for key in CROWD_ATTRIBUTES))


def _are_scored(scores: list[Any]) -> np.ndarray:
    if scores.count(None) == len(scores):
        return np.zeros(len(scores), bool)
    return np.array(list(map(is_detector_score, scores)), bool)


def _tracks(ids: list[Any]) -> np.ndarray:
    if ids.count(None) == len(ids):
        return np.full(len(ids), None)
    return np.array([None if id_ in _NO_TRACK else id_key(id_) for id_ in ids], object)


def annotation_boxes(annotations: Records) -> np.ndarray:
    """The upright box of each annotation: its bbox, turned as CVAT says, or else the box around its segmentation."""
    for index, record in enumerate(annotations.records) if 'segmentation' in annotations.keys else ():
        if record.get('bbox') in (None, [], [0, 0, 0, 0]) and (outline := record.get('segmentation')):
            try:
                record.update(bbox=_segmentation_box(outline), bbox_mode=None)
            except ValueError as error:
                raise InputError(f'{annotations.place(index)} has no "bbox", and {error}.') from error
    boxes = annotations.numbers('bbox', (4,))
    for index, record in enumerate(annotations.records) if 'bbox_mode' in annotations.keys else ():
        if (mode := id_key(record.get('bbox_mode'))) == _CORNERS_MODE:
            boxes[index] = corner_box(*boxes[index])
        elif mode not in (_SIDES_MODE, 'None'):
            raise InputError(f'{annotations.place(index)} has the bbox_mode {mode}. Only 0 and 1 are read.')
    for index, degrees in enumerate(_field(annotations, 'rotation')):
        if degrees and not _is_outlined(annotations.records[index].get('segmentation')):
            try:
                boxes[index] = turned_box(boxes[index].tolist(), degrees)
            except ValueError as error:
                raise InputError(f'{annotations.place(index)}: {error}.') from error
    return boxes


def _segmentation_box(outline: Any) -> Box:
    if isinstance(outline, dict):
        return mask_box(outline)
    is_nested = isinstance(outline, list) and all(isinstance(part, list) for part in outline)
    return polygon_box([value for part in outline for value in part] if is_nested else outline)


def _is_outlined(outline: Any) -> bool:
    """The bbox of a mask or polygon encloses it as it lies, unless the polygon only repeats the bbox's corners."""
    if isinstance(outline, list) and outline and isinstance(outline[0], list):
        return len(set(map(str, outline[0][::2]))) > 2
    return isinstance(outline, dict)


def _field(annotations: Records, *keys: str) -> list[Any]:
    """Each annotation's value of the first of the keys that it has, also in CVAT's ``attributes``, or None."""
    values: list[Any] = [None] * len(annotations.records)
    for key in keys:
        if key in annotations.keys or key in annotations.attribute_keys:
            values = [
                _value(record, key) if value is None else value
                for record, value in zip(annotations.records, values, strict=True)
            ]
    return values


def _value(record: dict[str, Any], key: str) -> Any:
    nested = record.get('attributes')
    return nested[key] if isinstance(nested, dict) and nested.get(key) is not None else record.get(key)
