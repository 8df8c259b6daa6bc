"""A pass over cached crops, against cutting them from full-size JPEGs."""

import statistics
import timeit
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmclad.classification.crops import Crop, CropImages, cut, square_around
from mmclad.config.schema import StreamSpec

_SIZE = 1920, 1080


def crop_cache(folder: Path, frames: int = 60, per_frame: int = 7) -> dict[str, Any]:
    """Time both passes. Cutting decodes each frame only once, and the cached pass includes opening the cache."""
    random = np.random.default_rng(0)
    spec = StreamSpec(cache_dir=str(folder / 'cache'))
    squares = {}
    for number in range(frames):
        Image.fromarray(random.integers(256, size=(135, 240, 3), dtype=np.uint8)).resize(_SIZE).save(
            folder / f'{number}.jpg'
        )
        boxes = np.c_[random.uniform(0, 800, (per_frame, 2)), random.uniform(32, 250, (per_frame, 2))].tolist()
        squares[folder / f'{number}.jpg'] = [square_around(box, _SIZE, spec.margin) for box in boxes]
    crops = [Crop(image, square, 0, '') for image, in_image in squares.items() for square in in_image]
    CropImages(crops, spec)

    def cached() -> list[np.ndarray]:
        images = CropImages(crops, spec)
        return [images[index] for index in range(len(images))]

    def cutting() -> list[np.ndarray]:
        return [cut(image, in_image, spec.size) for image, in_image in squares.items()]

    slow, quick = (statistics.median(timeit.repeat(one_pass, number=1, repeat=3)) for one_pass in (cutting, cached))
    return dict(crops=len(crops), cutting_seconds=slow, cached_seconds=quick, speedup=slow / quick)
