"""The squares around objects that a classifier sees. They are cut once, and kept on disk."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from mmclad.config.schema import StreamSpec
from mmclad.datasets.frames import Frame
from mmclad.datasets.images import open_rgb, read_header
from mmclad.errors import InputError, listing
from mmclad.files import atomic_writer, cache_folder, writing_to

Square = tuple[int, int, int, int]  # left, top, right and bottom
CACHE_FORMAT = 1
FRAMES_PER_SHARD = 128

# Each frame of a shard, with its squares.
_Contents = list[tuple[Path, list[Square]]]


@dataclass(frozen=True)
class Crop:
    """One sample of a stream: a square of an image, with its label."""

    image: Path
    square: Square
    label: int
    domain: str


def square_around(box: list[float], size: tuple[int, int], margin: int) -> Square:
    """CLAD-C's crop, which is shifted to lie within the frame and never takes its last row or column."""
    x, y, width, height = map(round, box)
    half = max(min(max(width, height) // 2 + margin, (min(size) - 1) // 2), 1)
    left = min(max(x + width // 2 - half, 0), size[0] - 1 - 2 * half)
    top = min(max(y + height // 2 - half, 0), size[1] - 1 - 2 * half)
    return left, top, left + 2 * half, top + 2 * half


def crops_of(frame: Frame, spec: StreamSpec, domain: str) -> Iterator[Crop]:
    """The crops around a frame's objects that are large enough."""
    sides = frame.boxes[:, 2:]
    objects = frame.only(~frame.crowd & (sides > 0).all(axis=1) & (sides.prod(axis=1) >= spec.min_area))
    size = frame.size or (header.size if (header := read_header(frame.path)) else None)
    if size is None:
        raise InputError(f'The labels do not give the size of {frame.path}, and it cannot be read. Check --data-root.')
    for box, label in zip(objects.boxes.tolist(), objects.labels.tolist(), strict=True):
        yield Crop(frame.path, square_around(box, size, spec.margin), label, domain)


class CropImages:
    """The pixels of a list of crops, mapped from disk.

    A shard is named by a hash of all that shapes it, so a changed box, image or setting gives another name. It appears
    whole or not at all, so a stopped build goes on where it was.
    """

    def __init__(self, crops: Sequence[Crop], spec: StreamSpec, on_frames: Callable[[int], None] | None = None) -> None:
        self._size = spec.size
        self._folder = cache_folder('crops', spec.cache_dir)
        by_frame: dict[Path, list[int]] = defaultdict(list)
        for index, crop in enumerate(crops):
            by_frame[crop.image].append(index)
        frames = list(by_frame)
        self._shards: list[np.ndarray] = []
        self._places = np.empty((len(crops), 2), np.int64)
        for start in range(0, len(frames), FRAMES_PER_SHARD):
            members = frames[start : start + FRAMES_PER_SHARD]
            indices = [index for frame in members for index in by_frame[frame]]
            self._places[indices] = [(len(self._shards), row) for row in range(len(indices))]
            self._shards.append(
                self._shard([(frame, [crops[at].square for at in by_frame[frame]]) for frame in members])
            )
            if on_frames:
                on_frames(len(members))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> np.ndarray:
        """A copy, as height, width and RGB."""
        shard, row = self._places[index]
        return np.array(self._shards[shard][row])

    def _shard(self, contents: _Contents) -> np.ndarray:
        stats = [image.stat() for image, _ in contents]
        frames = [(str(image.resolve()), squares) for image, squares in contents]
        key = repr((self._size, frames, [(stat.st_size, stat.st_mtime_ns) for stat in stats]))
        path = self._folder / f'v{CACHE_FORMAT}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy'
        try:
            return np.load(path, mmap_mode='r')
        except (OSError, ValueError, EOFError):  # it is not there yet, or was cut off
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
                pixels = np.concatenate(list(pool.map(lambda entry: cut(entry[0], entry[1], self._size), contents)))
        with writing_to(self._folder, 'stream.cache_dir'), atomic_writer(path) as file:
            np.save(file, pixels)
        return np.load(path, mmap_mode='r')


def cut(path: Path, squares: Sequence[Square], size: int) -> np.ndarray:
    """The pixels of some squares of an image, each resized to ``size``."""
    image = open_rgb(path)
    return np.stack([np.asarray(image.crop(box).resize((size, size), Image.Resampling.BILINEAR)) for box in squares])


def check_frames(crops: Sequence[Crop]) -> None:
    """Refuse crops whose images are missing."""
    if missing := [image for image in dict.fromkeys(crop.image for crop in crops) if not image.is_file()]:
        raise InputError(f'{len(missing)} images are missing: {listing(missing, 3)}. Check --data-root and img_dir.')
