"""The boxes in the results of one Label Studio annotation."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mmclad.config.schema import as_list, normalize_name
from mmclad.datasets.formats.records import finite_array
from mmclad.datasets.formats.shapes import Box, brush_box, cos_sin, ellipse_box, polygon_box
from mmclad.datasets.frames import DONT_CARE

Size = tuple[int, int]

# A result with one of these keys marks a place in the image.
_SHAPE_KEYS = ('x', 'points', 'rle', 'sequence', 'vertices', 'imageDataURL')


class Region(NamedTuple):
    """One object."""

    name: str
    box: Box  # in pixels, or in fractions where the image's size is unknown
    reach: float  # its furthest coordinate as written, which shows whether that is a percentage


def regions_of(results: Sequence[Any], measured: Size | None) -> tuple[list[Region], Size | None, int]:
    """The objects, the size of the image that they were drawn on, and how many regions give no object."""
    records = [result for result in results if isinstance(result, dict) and isinstance(result.get('value'), dict)]
    size = next(filter(None, map(_stated_size, records)), measured)
    shapes: list[dict[str, Any]] = []
    by_id: dict[str, dict[str, Any]] = {}
    for result in records:
        value = result['value']
        earlier = by_id.get(str(result.get('id'))) if result.get('id') else None
        # A shape and its class may be two results with one id, and the second may repeat the shape.
        if earlier is not None and all(
            earlier.get(key, value[key]) == value[key] for key in _SHAPE_KEYS if key in value
        ):
            earlier.update(value)
        else:
            shapes.append(by_id.setdefault(str(result.get('id')), {}) if earlier is None and result.get('id') else {})
            shapes[-1].update(value)
    regions = []
    skipped = 0
    for shape in filter(lambda shape: any(key in shape for key in _SHAPE_KEYS), shapes):
        names = [name for key, value in shape.items() if key.lower().endswith('labels') for name in as_list(value)]
        if found := _box(shape, size or (1, 1)):
            # A shape without a class marks some object, which must not be taught as background.
            regions += [Region(name, *found) for name in dict.fromkeys(map(normalize_name, names or [DONT_CARE]))]
        else:
            skipped += 1
    return regions, size, skipped


def is_region(result: Any) -> bool:
    """Whether a result marks a place in an image."""
    value = result.get('value') if isinstance(result, dict) else None
    return isinstance(value, dict) and any(key in value for key in _SHAPE_KEYS)


def image_choices(results: Sequence[Any]) -> dict[str, Any]:
    """What was chosen for the whole image, such as its weather, by the name of the control."""
    return {
        normalize_name(result.get('from_name')): value['choices'][0]
        for result in results
        if isinstance(result, dict) and isinstance(value := result.get('value'), dict)
        if list(value) == ['choices'] and isinstance(value['choices'], list) and len(value['choices']) == 1
    }


def _stated_size(result: dict[str, Any]) -> Size | None:
    size = finite_array([result.get('original_width'), result.get('original_height')], (2,))
    # Label Studio writes 1 by 1 if the image had not loaded yet.
    return (round(size[0]), round(size[1])) if size is not None and size.min() > 1 else None


def _box(shape: dict[str, Any], size: Size) -> tuple[Box, float] | None:
    """A shape's box and reach. It is turned in pixels, since a percentage is longer along one axis than the other."""
    across, down = size[0] / 100, size[1] / 100
    if 'rle' in shape:
        box = brush_box(shape['rle'], size[0])
        return box and (box, max((box[0] + box[2]) / across, (box[1] + box[3]) / down))
    if 'points' in shape:
        x, y, width, height = polygon_box(shape['points'])
        return (x * across, y * down, width * across, height * down), max(x + width, y + height)
    is_ellipse = 'radiusX' in shape
    if not is_ellipse and ('height' not in shape or 'x' not in shape):
        return None
    keys = ('x', 'y', 'radiusX', 'radiusY') if is_ellipse else ('x', 'y', 'width', 'height')
    try:
        x, y, width, height = written = [float(shape[key]) for key in keys]
    except (KeyError, TypeError, ValueError, OverflowError):
        written = [math.nan]
    if not math.isfinite(sum(written)):
        raise ValueError(f'{", ".join(keys)} must be numbers')
    cos, sin = cos_sin(shape['rotation']) if shape.get('rotation') else (1, 0)
    reach = max(x + width, y + height) if cos == 1 and not is_ellipse else max(written)
    x, y, width, height = x * across, y * down, width * across, height * down
    if is_ellipse:  # x and y are its centre
        return ellipse_box(x, y, width, height, shape.get('rotation') or 0), reach
    # A rectangle turns clockwise about its top left corner. These are the steps along its two sides.
    top_x, top_y, side_x, side_y = width * cos, width * sin, -height * sin, height * cos
    left, top = x + min(top_x, 0) + min(side_x, 0), y + min(top_y, 0) + min(side_y, 0)
    return (left, top, abs(top_x) + abs(side_x), abs(top_y) + abs(side_y)), reach
