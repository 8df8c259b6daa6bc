"""Reads BDD100K's JSON: a file for each image, the releases of 2018 and 2020, and tracking labels."""

import math
from array import array
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise, starmap
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from mmclad.config.names import normalize_name
from mmclad.datasets.formats.coco import Locate
from mmclad.datasets.formats.records import (
    DECODING_ERRORS,
    Records,
    image_attributes,
    image_size,
    is_detector_score,
    is_set,
)
from mmclad.datasets.formats.shapes import mask_box, polygon_box
from mmclad.datasets.frames import Frame, FrameTable
from mmclad.datasets.images import IMAGE_SUFFIXES
from mmclad.errors import InputError

# Lanes and drivable areas stand among the objects. These categories mark them, and so do some attributes.
_ROAD_CATEGORIES = frozenset(('lane', 'area', 'drivable area', 'direct', 'alternative', 'background'))


class _Corners(msgspec.Struct, gc=False):
    x1: float
    y1: float
    x2: float
    y2: float


class _Flags(msgspec.Struct, gc=False):
    crowd: Any = None
    Crowd: Any = None
    ignored: Any = None
    laneDirection: Any = msgspec.UNSET
    laneStyle: Any = msgspec.UNSET
    laneType: Any = msgspec.UNSET
    areaType: Any = msgspec.UNSET


_NO_FLAGS = _Flags()


class _Label(msgspec.Struct, gc=False):
    category: str | int | float | None = None
    box2d: _Corners | list[Any] | str | None = None
    poly2d: Any = msgspec.UNSET
    rle: Any = None
    attributes: _Flags | list[Any] | str | None = None
    id: Any = None
    score: Any = None

    @property
    def is_crowd(self) -> bool:
        flags = self.attributes
        return isinstance(flags, _Flags) and (is_set(flags.crowd) or is_set(flags.Crowd) or is_set(flags.ignored))

    @property
    def is_road(self) -> bool:
        flags = self.attributes if isinstance(self.attributes, _Flags) else _NO_FLAGS
        marks = flags.laneDirection, flags.laneStyle, flags.laneType, flags.areaType
        is_marked = any(mark is not msgspec.UNSET for mark in marks)
        return is_marked or normalize_name(self.category).partition('/')[0] in _ROAD_CATEGORIES


_EMPTY = msgspec.Meta(max_length=0)
# Without `strict`, "12.5" is taken for 12.5.
_LABELS = msgspec.json.Decoder(
    list[_Label | None] | Annotated[dict, _EMPTY] | Annotated[str, _EMPTY] | None, strict=False
)


class _Objects:
    """The objects of all frames so far, in columns."""

    def __init__(self) -> None:
        self.corners = array('d')
        self.labels = array('q')
        self.crowd = bytearray()
        self.classes: dict[str, int] = {}
        self.scored = 0
        self.shapeless = 0
        self._label_of = cache(lambda category: self.classes.setdefault(normalize_name(category), len(self.classes)))

    def add(self, listed: Any) -> list[_Label]:
        """Add the objects among a frame's parsed or ``Raw`` labels, and give them. Raises if they are malformed."""
        decoded = _LABELS.decode(listed if isinstance(listed, msgspec.Raw) else msgspec.json.encode(listed)) or ()
        objects: list[Any] = [
            label
            for label in decoded
            if label and ((type(label.box2d) is _Corners and label.category is not None) or self._take_outline(label))
        ]
        corners = [side for label in objects for side in astuple(label.box2d)]
        if not math.isfinite(sum(corners)):
            raise ValueError('a corner is not a number')
        self.corners.fromlist(corners)
        self.labels.fromlist([self._label_of(label.category) for label in objects])
        self.crowd.extend([label.attributes != _NO_FLAGS and label.is_crowd for label in objects])
        self.scored += sum([is_detector_score(label.score) for label in objects if label.score is not None])
        return objects

    def _take_outline(self, label: _Label) -> bool:
        """Give a label the box around its polygons or mask, if it has any and is an object."""
        polygons = label.poly2d is not msgspec.UNSET and label.poly2d
        if label.category is None or not (polygons or label.rle):
            self.shapeless += label.category is None or label.poly2d is msgspec.UNSET
            return False
        if label.is_road:
            return False
        if polygons:
            points = [point for part in polygons for point in (part['vertices'] if 'vertices' in part else [part[:2]])]
        x, y, width, height = polygon_box(points) if polygons else mask_box(label.rle)
        label.box2d = _Corners(x, y, x + width, y + height)
        return True


def is_bdd(content: Any) -> bool:
    """Whether parsed JSON holds BDD100K frames, or is one."""
    if isinstance(content, dict) and 'name' in content and ('frames' in content or 'labels' in content):
        return 'images' not in content
    frames = content.get('frames') if isinstance(content, dict) else content
    return isinstance(frames, list) and bool(frames) and isinstance(frames[0], dict) and 'name' in frames[0]


def bdd_table(contents: Iterable[tuple[Path, Any]], locate: Locate) -> FrameTable:
    """The frames of some files, each given with its content or outline, which loses its labels."""
    objects = _Objects()
    records = []
    bounds = [0]
    for path, content in contents:
        for record in _frame_records(content, path):
            try:
                found = objects.add(record.pop('labels', None))
            except (*DECODING_ERRORS, KeyError, TypeError, ValueError) as error:
                cause = f' {error}.' if isinstance(error, msgspec.ValidationError) else ''
                raise InputError(
                    f'{path}: the labels of {record["name"]} must be a list. A box2d needs x1, y1, x2 and y2, and a '
                    f'poly2d vertices.{cause}'
                ) from error
            is_video = record.get('videoName') or record.get('video_name')
            tracks = tuple(str(label.id) for label in found if label.id is not None) if is_video else ()
            size = record.get('size')
            size = image_size(size, f'{record["name"]} in {path}') if isinstance(size, dict) else None
            records.append((_image_name(record), size, image_attributes(record), tracks))
            bounds.append(len(objects.labels))
    boxes = np.frombuffer(objects.corners).reshape(-1, 4)
    boxes[:, 2:] -= boxes[:, :2]
    boxes[:, :2] += np.minimum(boxes[:, 2:], 0)  # the corners may be in the order in which they were dragged
    np.abs(boxes[:, 2:], out=boxes[:, 2:])
    labels = np.frombuffer(objects.labels, np.int64)
    crowd = np.frombuffer(objects.crowd, bool)
    parts = zip(locate([name for name, *_ in records]), records, starmap(slice, pairwise(bounds)), strict=True)
    frames = [
        Frame(number, image, size, attributes, boxes[rows], labels[rows], crowd[rows], tracks)
        for number, (image, (_, size, attributes, tracks), rows) in enumerate(parts, 1)
    ]
    warning = f'Left out {objects.shapeless} labels that lack a category, or a box2d, poly2d or rle.'
    classes = list(objects.classes)
    return FrameTable(classes, range(1, len(classes) + 1), frames, objects.scored, [warning] * bool(objects.shapeless))


def _frame_records(content: Any, path: Path) -> Iterator[dict[str, Any]]:
    """The frames of a file, each with a name and labels."""
    records = Records(content.get('frames', [content]) if isinstance(content, dict) else content, path, 'frames')
    if 'objects' in records.keys and isinstance(content, dict):  # the first release has a file for each image
        if len(records.records) > 1:
            raise InputError(f'{path} has {len(records.records)} frames for one image. Export it as COCO.')
        yield content | dict(name=content.get('name') or path.stem, labels=records.records[0].get('objects'))
    else:
        records.column('name')
        yield from records.records


def _image_name(record: dict[str, Any]) -> str:
    name = str(record['name']).strip()
    video = record.get('videoName') or record.get('video_name')
    name += '' if name[name.rfind('.') :].lower() in IMAGE_SUFFIXES else '.jpg'
    return f'{video}/{name}' if video else name
