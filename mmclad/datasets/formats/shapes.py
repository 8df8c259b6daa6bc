"""The upright box around a shape. A malformed shape raises a ValueError, to which the reader adds its place."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Box = tuple[float, float, float, float]  # x, y, width, height
_MOST_VALUES = 2**30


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
    left, top = corners.min(axis=0).tolist()
    right, bottom = corners.max(axis=0).tolist()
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
    x, y, width, height = box
    cos, sin = map(abs, cos_sin(degrees))
    across = width * cos + height * sin
    down = width * sin + height * cos
    return x + (width - across) / 2, y + (height - down) / 2, across, down


def ellipse_box(x: float, y: float, across: float, down: float, degrees: Any) -> Box:
    """The box around an ellipse, given by its centre and radii, that is turned about its centre."""
    cos, sin = cos_sin(degrees)
    half_width = math.hypot(across * cos, down * sin)
    half_height = math.hypot(across * sin, down * cos)
    return x - half_width, y - half_height, 2 * half_width, 2 * half_height


def brush_box(rle: Any, width: int) -> Box | None:
    """The box around a brush mask of Label Studio, or None if nothing is painted.

    Its bits are a header, and then runs of one value or of several. The values are the RGBA of each pixel in turn.
    """
    try:
        bits = io.StringIO(''.join(f'{byte:08b}' for byte in bytes(list(rle))))

        def take(count: int) -> int:
            return int(bits.read(count), 2)

        if (length := take(32)) % (4 * width) or length > _MOST_VALUES:
            return None
        values = np.zeros(length, bool)
        value_bits = take(5) + 1
        run_bits = [take(4) + 1 for _ in range(4)]
        start = 0
        while start < length:
            is_repeated = take(1)
            run = take(run_bits[take(2)]) + 1
            values[start : start + run] = [take(value_bits) > 0 for _ in range(1 if is_repeated else run)]
            start += run
    except (TypeError, ValueError):
        return None
    rows, columns = np.nonzero(values[3::4].reshape(-1, width))
    if not len(rows):
        return None
    return polygon_box([(columns.min(), rows.min()), (columns.max() + 1, rows.max() + 1)])


def mask_box(rle: Mapping[str, Any]) -> Box:
    """The box around a mask in COCO's run-length encoding, compressed or not."""
    from pycocotools import mask  # few files need it

    try:
        height, width = map(int, rle['size'])
        counts = rle['counts']
        if min(height, width) < 1 or (isinstance(counts, list) and sum(counts) != height * width):
            raise ValueError
        encoded: Any = dict(size=[height, width], counts=counts)
        x, y, across, down = mask.toBbox(
            mask.frPyObjects(encoded, height, width) if isinstance(counts, list) else encoded
        ).tolist()
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError('its mask is not run-length encoded, with a "size" and "counts" that fill it') from error
    return x, y, across, down
