"""Reads and writes COCO JSON, which is also SODA10M's format."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmclad.config.names import normalize_name, tidy_name
from mmclad.datasets.formats.records import (
    Records,
    finite_array,
    id_key,
    image_attributes,
    image_size,
    is_detector_score,
    is_set,
    read_outline,
)
from mmclad.datasets.formats.shapes import Box, corner_box, mask_box, polygon_box, turned_box
from mmclad.datasets.frames import Frame, FrameTable, ImageId, scene_attributes
from mmclad.datasets.images import read_header
from mmclad.errors import InputError
from mmclad.files import portable_path, without_collection

# Detectron2's values of bbox_mode.
_CORNERS_MODE = '0'
_SIDES_MODE = '1'
# What people call the attribute that marks a crowd in CVAT.
CROWD_ATTRIBUTES = ('iscrowd', 'is_crowd', 'crowd', 'ignore', 'difficult')
_NO_TRACK = (None, -1)
TEACHER = 'teacher'  # the `origin` in the `info` of a file that `label` wrote

# Gives the path of each image that a file names.
Locate = Callable[[Sequence[str]], list[Path]]


@without_collection()
def read_coco(path: Path) -> FrameTable:
    """Read a COCO file, without looking for its images."""
    return coco_table(read_outline(path), path, lambda names: list(map(portable_path, names)))


def coco_table(content: Any, path: Path, locate: Locate) -> FrameTable:
    """The frames of a file's content or outline, in its order and with their boxes unclipped.

    The content loses its annotations, which frees the file's text before the frames take their share of memory.
    """
    refuse_results(content, path)
    if not isinstance(content, dict) or 'images' not in content:
        raise InputError(f'{path} is not a COCO annotation file, which has "images", "annotations" and "categories".')
    images = Records(content['images'] or [], path, 'images')
    categories = Records(content.get('categories') or [], path, 'categories')
    image_places = images.positions()
    category_places = categories.positions()
    paths = locate([str(image.get('file_name') or image.get('coco_url') or '') for image in images.records])
    sizes = [image_size(image, f'image {image["id"]} in {path}') for image in images.records]
    if _is_from_label_studio(content):
        sizes = list(map(_displayed_size, paths, sizes))
    attributes = list(map(image_attributes, images.records))
    _name_videos(attributes, content)

    batches = Records.in_batches(content.pop('annotations', None) or [], path, 'annotations')
    columns = _by_image([_columns(batch, image_places, category_places) for batch in batches])
    bounds = np.searchsorted(columns.owners, np.arange(len(images.records) + 1)).tolist()
    has_tracks = columns.tracks.astype(bool).any()
    is_taught = _info(content).get('origin') == TEACHER
    frames = [
        Frame(
            id=images.records[index]['id'],
            path=paths[index],
            size=sizes[index],
            attributes=attributes[index],
            boxes=columns.boxes[start:end],
            labels=columns.labels[start:end],
            crowd=columns.crowd[start:end],
            tracks=tuple(filter(None, columns.tracks[start:end])) if has_tracks else (),
            stated_areas=columns.areas[start:end],
            is_model_labelled=is_taught and bool(columns.is_scored[start:end].any()),
        )
        for index, (start, end) in enumerate(pairwise(bounds))
    ]
    classes = list(map(tidy_name, categories.column('name')))
    return FrameTable(classes, categories.column('id'), frames, int(columns.is_scored.sum()))


def refuse_results(content: Any, path: Path) -> None:
    """Refuse a bare list of scored boxes, which is what detectors write and can never serve as labels."""
    records = content.get('annotations', [content]) if isinstance(content, dict) else content
    first = records[0] if isinstance(records, list) and records and isinstance(records[0], dict) else {}
    is_scored = 'scores' in first or ('score' in first and ('bbox' in first or 'segmentation' in first))
    if is_scored and not (isinstance(content, dict) and 'images' in content):
        raise InputError(
            f"{path} holds a detector's predictions, each with a score, and not labels. Correct them in a labelling "
            'tool, and give its export, which also names the images and classes. If that keeps the scores, add '
            '--reviewed or set scenario.reviewed.'
        )


def to_coco(frames: Sequence[Frame], classes: Sequence[str], category_ids: Sequence[ImageId]) -> dict[str, Any]:
    """The content of a COCO annotation file for these frames."""
    images = []
    annotations = []
    for frame in frames:
        size = dict(width=frame.size[0], height=frame.size[1]) if frame.size else {}
        images.append(dict(id=frame.id, file_name=frame.path.name, **size, attributes=scene_attributes(frame)))
        columns = (column.tolist() for column in (frame.boxes, frame.labels, frame.areas, frame.crowd))
        for box, label, area, crowd in zip(*columns, strict=True):
            annotations.append(
                dict(
                    image_id=frame.id,
                    category_id=category_ids[label],
                    bbox=box,
                    area=area,
                    iscrowd=int(crowd),
                )
            )
    return dict(
        images=images,
        annotations=[dict(id=number, **annotation) for number, annotation in enumerate(annotations, 1)],
        categories=[dict(id=id_, name=name) for id_, name in zip(category_ids, classes, strict=True)],
    )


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


class _Columns(NamedTuple):
    """A row for each annotation."""

    owners: np.ndarray  # the place of its image in the file
    labels: np.ndarray
    boxes: np.ndarray
    areas: np.ndarray
    crowd: np.ndarray
    is_scored: np.ndarray
    tracks: np.ndarray  # of ids and None


def _columns(annotations: Records, images: Mapping[str, int], categories: Mapping[str, int]) -> _Columns:
    """The mappings give the place of each id."""
    owners = annotations.references('image_id', images, 'its images')
    labels = annotations.references('category_id', categories, 'its categories')
    boxes = annotation_boxes(annotations)
    crowd = np.zeros(len(owners), bool)
    for key in annotations.keys & {'iscrowd', 'ignore'}:
        crowd |= np.array([is_set(record.get(key)) for record in annotations.records], bool)
    for index in np.flatnonzero(crowd) if 'occluded' in annotations.attribute_keys else ():
        crowd[index] = not _is_object_mask(annotations.records[index])
    stated = [record.get('area') or 0 for record in annotations.records]
    if (areas := finite_array(stated, (len(stated),))) is None:
        areas = np.array([finite_array(area, ()) or 0 for area in stated], float)
    # Tools that do not work an area out leave it out or write 0, and the box's then counts.
    areas = np.where(areas > 0, areas, boxes[:, 2] * boxes[:, 3])
    is_scored = np.array(list(map(is_detector_score, _field(annotations, 'score', 'confidence'))), bool)
    tracks = [None if id_ in _NO_TRACK else id_key(id_) for id_ in _field(annotations, 'track_id', 'instance_id')]
    return _Columns(owners, labels, boxes, areas, crowd, is_scored, np.array(tracks, object))


def _by_image(batches: Sequence[_Columns]) -> _Columns:
    order = np.concatenate([batch.owners for batch in batches]).argsort(kind='stable')
    return _Columns(*(np.concatenate(parts)[order] for parts in zip(*batches, strict=True)))


def _is_object_mask(record: dict[str, Any]) -> bool:
    """CVAT, which gives every shape the attribute ``occluded``, sets ``iscrowd`` on each mask to say that it is RLE."""
    attributes = record.get('attributes')
    if not (isinstance(attributes, dict) and 'occluded' in attributes and isinstance(record.get('segmentation'), dict)):
        return False
    return not (is_set(record.get('ignore')) or any(is_set(attributes.get(key)) for key in CROWD_ATTRIBUTES))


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


def _name_videos(attributes: Sequence[dict[str, Any]], content: dict[str, Any]) -> None:
    """Give each image the name of its video, which the file has in its ``info`` or in a list of ``videos``."""
    if isinstance(video := _info(content).get('video'), str):
        for fields in attributes:
            fields.setdefault('video', video)
            if 'file_name' not in fields:
                fields.setdefault('frame_id', fields['id'])
    elif isinstance(videos := content.get('videos'), list):
        records = [record for record in videos if isinstance(record, dict)]
        names = {id_key(record.get('id')): record.get('file_name') or record.get('name') for record in records}
        for fields in attributes:
            if name := names.get(id_key(fields.get('video_id'))):
                fields.setdefault('sequence', str(name))


def _is_from_label_studio(content: dict[str, Any]) -> bool:
    return normalize_name(_info(content).get('contributor')) == 'label studio'


def _info(content: dict[str, Any]) -> dict[str, Any]:
    info = content.get('info')
    return info if isinstance(info, dict) else {}


def _displayed_size(image: Path, stated: tuple[int, int] | None) -> tuple[int, int] | None:
    """Label Studio states the size of a photo before its EXIF turn, although the boxes were drawn after it."""
    header = read_header(image)
    return header.size if header and stated == header.stored_size else stated
