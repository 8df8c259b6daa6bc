"""Reads and writes COCO JSON, which is also SODA10M's format."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Raw

from mmclad.background import in_background
from mmclad.config.names import normalize_name, tidy_name
from mmclad.datasets.attributes import scene_attributes
from mmclad.datasets.formats.coco_boxes import Columns, read_columns
from mmclad.datasets.formats.large_json import read_outline
from mmclad.datasets.formats.records import Records, id_key, image_attributes, image_size
from mmclad.datasets.frames import Frame, FrameTable, ImageId
from mmclad.datasets.images import read_header
from mmclad.errors import InputError
from mmclad.files import portable_path, without_collection

# Gives the path of each image that a file names.
Locate = Callable[[Sequence[str]], list[Path]]


@without_collection()
def read_coco(path: Path) -> FrameTable:
    """Read a COCO file, without looking for its images."""
    return coco_table(read_outline(path), path, lambda names: list(map(portable_path, names)))


def coco_table(content: Any, path: Path, locate: Locate) -> FrameTable:
    """The file's frames in its order, with all their boxes unclipped. The content loses its annotations."""
    refuse_results(content, path)
    if not isinstance(content, dict) or 'images' not in content:
        raise InputError(f'{path} is not a COCO annotation file, which has "images", "annotations" and "categories".')
    images, categories = (Records(content.get(key) or [], path, key) for key in ('images', 'categories'))
    positions, annotations = (images.positions(), categories.positions()), content.pop('annotations', None)
    size = len(annotations) if isinstance(annotations, Raw) else 0
    with in_background(partial(read_columns, annotations, path, *positions), size) as decoded:
        paths = locate([str(image.get('file_name') or image.get('coco_url') or '') for image in images.records])
        sizes = [image_size(image, f'image {image["id"]} in {path}') for image in images.records]
        if _is_from_label_studio(content):
            sizes = list(map(_displayed_size, paths, sizes))
        attributes = list(map(image_attributes, images.records))
        _name_videos(attributes, content)
        columns = decoded()
    del annotations, decoded  # this frees the file's text, before the frames take their share of memory
    if (np.diff(columns.owners) < 0).any():
        by_image = np.argsort(columns.owners, kind='stable')
        columns = Columns(*(column.take(by_image, axis=0) for column in columns))
    owners, labels, boxes, areas, crowd, is_scored, tracks = columns
    bounds, has_tracks = np.searchsorted(owners, np.arange(len(images.records) + 1)).tolist(), tracks.astype(bool).any()
    # Tools that do not work an area out leave it out or write 0, and the box's then counts.
    areas = np.where(areas > 0, areas, boxes[:, 2] * boxes[:, 3])
    frames = [
        Frame(
            id=image['id'],
            path=paths[index],
            size=sizes[index],
            attributes=attributes[index],
            boxes=boxes[start:end],
            labels=labels[start:end],
            crowd=crowd[start:end],
            tracks=tuple(filter(None, tracks[start:end])) if has_tracks else (),
            stated_areas=areas[start:end],
        )
        for index, (image, (start, end)) in enumerate(zip(images.records, pairwise(bounds), strict=True))
    ]
    classes = list(map(tidy_name, categories.column('name')))
    return FrameTable(classes, categories.column('id'), frames, int(is_scored.sum()))


def _name_videos(attributes: Sequence[dict[str, Any]], content: dict[str, Any]) -> None:
    """Give each image the name of its video, which the file has in its ``info`` or in a list of ``videos``."""
    info = content.get('info')
    if isinstance(info, dict) and isinstance(video := info.get('video'), str):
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
    info = content.get('info')
    return isinstance(info, dict) and normalize_name(info.get('contributor')) == 'label studio'


def _displayed_size(image: Path, stated: tuple[int, int] | None) -> tuple[int, int] | None:
    """Label Studio states the size of a photo before its EXIF turn, although the boxes were drawn after it."""
    header = read_header(image)
    return header.size if header and stated == header.stored_size else stated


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
    images, annotations = [], []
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
