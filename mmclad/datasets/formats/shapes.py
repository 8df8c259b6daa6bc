"""The upright box around a shape. A malformed shape raises a ValueError, to which the reader adds its place."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Box = tuple[float, float, float, float]  # x, y, width, height


def corner_box(x1: float, y1: float, x2: float, y2: float) -> Box:
    """The box between two opposite corners. Some tools write them in the order in which they were dragged."""
    return min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)


def polygon_box(points: Any) -> Box:
    """The box around points, given as pairs or as x and y in turn."""
    try:
        corners = np.array(points, np.float64).reshape(-1, 2)
    except (TypeError, ValueError, OverflowError):
        corners = np.empty((0, 2))
    if not corners.size or not np.isfinite(corners).all():
        raise ValueError('its polygon is not a list of x and y')
    (left, top), (right, bottom) = corners.min(axis=0).tolist(), corners.max(axis=0).tolist()
    return left, top, right - left, bottom - top


def cos_sin(degrees: Any) -> tuple[float, float]:
    """The cosine and sine of an angle, rounded so that a quarter turn is exact."""
    try:
        angle = math.radians(float(degrees))
    except (TypeError, ValueError, OverflowError):
        angle = math.nan
    if not math.isfinite(angle):
        raise ValueError(f'the rotation must be a number, and is {degrees!r:.40}')
    return round(math.cos(angle), 15), round(math.sin(angle), 15)


def turned_box(box: Sequence[float], degrees: Any) -> Box:
    """The box around a rectangle that is turned about its centre."""
    (x, y, width, height), (cos, sin) = box, map(abs, cos_sin(degrees))
    across, down = width * cos + height * sin, width * sin + height * cos
    return x + (width - across) / 2, y + (height - down) / 2, across, down


def mask_box(rle: Mapping[str, Any]) -> Box:
    """The box around a mask in COCO's run-length encoding, compressed or not."""
    from pycocotools import mask  # few files need it

    try:
        (height, width), counts = map(int, rle['size']), rle['counts']
        if min(height, width) < 1 or (isinstance(counts, list) and sum(counts) != height * width):
            raise ValueError
        encoded: Any = dict(size=[height, width], counts=counts)
        x, y, across, down = mask.toBbox(
            mask.frPyObjects(encoded, height, width) if isinstance(counts, list) else encoded
        ).tolist()
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError('its mask is not run-length encoded, with a "size" and "counts" that fill it') from error
    return x, y, across, down
