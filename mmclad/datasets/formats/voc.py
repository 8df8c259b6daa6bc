"""Reads Pascal VOC XML, a file for each image."""

import math
import re
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from mmclad.config.names import normalize_name
from mmclad.datasets.formats.finder import ImageFinder
from mmclad.datasets.formats.records import image_size, is_detector_score, is_set
from mmclad.datasets.formats.shapes import Box, corner_box, polygon_box, turned_box
from mmclad.datasets.frames import Frame, FrameTable
from mmclad.errors import InputError
from mmclad.files import first_bytes, read_bytes

_CORNERS = ('xmin', 'ymin', 'xmax', 'ymax')
_TURNED = ('cx', 'cy', 'w', 'h', 'angle')  # roLabelImg's robndbox, in radians
_FIRST_TAG = re.compile(rb'<(?:\w+:)?(\w+)')
_BYTES_SAMPLED = 1024


def read_voc(files: Sequence[Path], finder: ImageFinder) -> FrameTable:
    """Read one frame from each file. A difficult object is a crowd, as in MMDetection's converter."""
    labels: dict[str, int] = {}
    frames = []
    scored = 0
    for number, path in enumerate(files, 1):
        root = _parse(path)
        objects = root.findall('object')
        names = [normalize_name(item.findtext('name') or '') for item in objects]
        try:
            boxes = np.array(list(map(_box, objects)), np.float64).reshape(-1, 4)
        except ValueError:
            boxes = np.full((1, 4), np.nan)
        if '' in names or not np.isfinite(boxes).all():
            raise InputError(
                f'{path}: each object needs a name, and a bndbox with the numbers {", ".join(_CORNERS)}. '
                'A robndbox or polygon may stand for the bndbox.'
            )
        scored += sum(map(is_detector_score, _values(root, 'score', 'confidence')))
        size = dict(width=root.findtext('size/width'), height=root.findtext('size/height'))
        # People rename a pair of files and leave <filename> as it was, so the name of the XML file goes first.
        image = finder.of_label_file(path) or finder.of_label_file(path, root.findtext('filename'))
        frames.append(
            Frame(
                id=number,
                path=image or finder.direct(root.findtext('filename') or f'{path.stem}.jpg', path),
                size=image_size(size, f'the image in {path}'),
                attributes={},
                boxes=boxes,
                labels=np.array([labels.setdefault(name, len(labels)) for name in names], np.int64),
                crowd=np.array(
                    [(flag := item.findtext('difficult')) != '0' and is_set(flag) for item in objects], bool
                ),
                tracks=tuple(_values(root, 'track_id', 'trackid')),
            )
        )
    return FrameTable(list(labels), range(1, len(labels) + 1), frames, scored)


def parse_xml(path: Path) -> Element:
    """The root of an XML file."""
    try:
        return ElementTree.fromstring(read_bytes(path).lstrip(b' \t\r\n'))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f'{path} is not valid XML: {error}. Copy or export it again.') from error


def root_tag(path: Path) -> str:
    """The first tag of an XML file, which tells its format without parsing it."""
    match = _FIRST_TAG.search(first_bytes(path, _BYTES_SAMPLED).replace(b'\0', b''))  # also UTF-16
    return match[1].decode().lower() if match else ''


def _parse(path: Path) -> Element:
    root = parse_xml(path)
    if root.tag != 'annotation':  # it may have a namespace, or capitals
        for element in root.iter():
            element.tag = element.tag.rpartition('}')[2].lower()
    if root.tag != 'annotation':
        raise InputError(
            f'{path} is not Pascal VOC or CVAT XML: it starts with <{root.tag}>. Export it as Pascal VOC or COCO.'
        )
    return root


def _box(item: Element) -> Box:
    """The upright box of an object. The boxes of its parts are nested deeper, and are not read."""
    if (turned := item.find('robndbox')) is not None and turned.find('cx') is not None:
        x, y, width, height, angle = (float(turned.findtext(key, '')) for key in _TURNED)
        return turned_box((x - width / 2, y - height / 2, width, height), math.degrees(angle))
    if (upright := item.find('bndbox')) is not None:  # in two steps, since a path with a slash is far slower
        box = corner_box(*map(float, map(upright.findtext, _CORNERS, repeat(''))))
        degrees = _values(item, 'rotation') if item.find('attributes') is not None else []
        return turned_box(box, degrees[0]) if degrees else box
    # Tools call a polygon's coordinates x and y, x1 and y1, or x_left_top and y_left_top.
    leaves = [leaf for tag in ('polygon', 'robndbox') for outline in item.findall(tag) for leaf in outline.iter()]
    xs, ys = ([leaf.text for leaf in leaves if leaf.tag.startswith(axis)] for axis in 'xy')
    return polygon_box(list(zip(xs, ys, strict=True)))


def _values(element: Element, *keys: str) -> list[str]:
    """The texts of these tags, and the values of CVAT's attributes of these names."""
    texts = [item.findtext('value') for item in element.iter('attribute') if item.findtext('name') in keys]
    texts += [tag.text for key in keys for tag in element.iter(key)]
    return [text.strip() for text in texts if text and text.strip()]
