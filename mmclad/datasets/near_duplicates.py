"""Tells pictures that are nearly the same: a copy that was scaled or encoded again, or the next frame of a video."""

import hashlib
import re
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property, lru_cache
from pathlib import Path

import cv2
import numpy as np

from mmclad.datasets.footage import warn_of_unreadable
from mmclad.datasets.frames import Frame, frames_where
from mmclad.datasets.holdout import source_name
from mmclad.datasets.images import open_rgb
from mmclad.datasets.video import Still
from mmclad.errors import InputError
from mmclad.files import sha256

_WIDTH = 24
_HEIGHT = 14
FINGERPRINT_LENGTH = 3 * _WIDTH * _HEIGHT + 3
# In grey levels. Fainter detail is noise, so blank pictures of one colour are alike.
_FAINTEST_DETAIL = 0.5
# Pictures whose mean colours are this many grey levels apart differ, whatever they show.
_COLOUR_STEP = 32
# The squared distance of fingerprints whose details have a correlation of 0.9.
_NEAR = 0.2
# For holding out, a wider net. Frames of a drive that are 0.1 s apart lie within the first distance, and frames 0.5 s
# apart mostly within the second, which counts where their names are at most so many numbers apart.
_TWIN = 0.4
_NEIGHBOUR = 0.6
_NUMBERS_APART = 30
# Where so many pictures are near, a twin is much nearer than most of them, or as near as a copy.
_CROWD = 5
_MUCH_NEARER = 0.15
_COPY = 0.003
_SKETCH_LENGTH = 128
_CELLS_AT_ONCE = 2**22
_NUMBERED = re.compile(r'(.*?)(\d{1,9})')


class View(Enum):
    """What makes two near pictures twins. A fixed camera's are all near, so there the objects must agree too."""

    MOVING = None
    FIXED = 0.6  # the IoU of the areas that their boxes cover
    STILL = 1.0  # for a fixed camera whose objects mostly stand, as in a car park


def fingerprint(picture: Path | np.ndarray) -> np.ndarray:
    """The detail and mean colour of a thumbnail, of an image file or of BGR pixels."""
    if isinstance(picture, Path):
        picture = np.asarray(open_rgb(picture, least_side=8 * _HEIGHT))[..., ::-1]
    # In two steps, since a dark picture's detail would be lost to rounding in the thumbnail.
    larger = cv2.resize(picture, (4 * _WIDTH, 4 * _HEIGHT), interpolation=cv2.INTER_AREA)
    thumbnail = cv2.resize(larger.astype(np.float32), (_WIDTH, _HEIGHT), interpolation=cv2.INTER_AREA)
    # All road scenes share bands of sky and road, and a night scene's contrast is low. Neither may count.
    detail = (thumbnail - thumbnail.mean(axis=1, keepdims=True)).ravel()
    detail /= np.sqrt(detail @ detail + detail.size * _FAINTEST_DETAIL**2)
    return np.r_[detail, thumbnail.mean(axis=(0, 1)) * np.float32(np.sqrt(_NEAR / 3) / _COLOUR_STEP)]


def is_near(print_: np.ndarray, others: np.ndarray) -> bool:
    """Whether a fingerprint is that of a near-duplicate of any of the others, which are rows."""
    return bool((np.einsum('ij,ij->i', others, others) - 2 * others @ print_ + print_ @ print_ < _NEAR).any())


@dataclass(frozen=True)
class Fingerprints:
    """About 320 bytes for each of some images: enough to know one or its twin again, and too few to show it."""

    digests: np.ndarray  # the start of the hash of each file
    sketches: np.ndarray  # a projection of its thumbnail that keeps distances; NaN if it cannot be read
    layouts: np.ndarray  # packed bits for the cells of the thumbnail that a box covers
    names: np.ndarray  # the hash of its name without the final number, and that number or -1

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> 'Fingerprints':
        """Those of the frames' images and boxes."""
        with ThreadPoolExecutor(4) as threads:
            read = list(threads.map(_digest_and_sketch, (frame.path for frame in frames)))
        return cls(
            np.array([digest for digest, _ in read], np.uint64),
            np.array([sketch for _, sketch in read], np.float16).reshape(-1, _SKETCH_LENGTH + 3),
            np.packbits(np.array(list(map(_layout, frames)), bool).reshape(-1, _WIDTH * _HEIGHT), axis=1),
            np.array(list(map(_numbered_name, frames)), np.int64).reshape(-1, 2),
        )

    @classmethod
    def of_still(cls, still: Still) -> 'Fingerprints':
        """That of an image file, or of a video's frame, which has no file to hash."""
        if still.pixels is None:
            frame = Frame.unlabelled(0, still.source)
            digest, sketch = _digest_and_sketch(still.source)
        else:
            frame = Frame.unlabelled(0, Path(still.name))
            digest, sketch = 0, _sketch(fingerprint(still.pixels))
        layouts = np.packbits(_layout(frame).reshape(1, -1), axis=1)
        return cls(
            np.array([digest], np.uint64), sketch[None].astype(np.float16), layouts, np.array([_numbered_name(frame)])
        )

    @classmethod
    def join(cls, parts: Sequence['Fingerprints']) -> 'Fingerprints':
        """All the parts' rows in turn."""
        columns = zip(*(part.arrays.values() for part in (cls.of([]), *parts)), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.digests)

    def __getitem__(self, rows: np.ndarray | slice) -> 'Fingerprints':
        return Fingerprints(*(array[rows] for array in self.arrays.values()))

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """All that it holds, by name."""
        return dict(digests=self.digests, sketches=self.sketches, layouts=self.layouts, names=self.names)

    @property
    def is_readable(self) -> np.ndarray:
        """Which of the images could be read."""
        return ~np.isnan(self.sketches[:, 0])

    def have_twin(self, others: 'Fingerprints', view: View) -> np.ndarray:
        """Which of these have a twin among the others."""
        return np.concatenate([np.zeros(0, bool), *(block.any(1) for block in self._twins(others, view))])

    def twins_among(self, others: 'Fingerprints', view: View, is_one_clip: bool = False) -> np.ndarray:
        """Which of the others are a twin of one of these. Within one clip, neighbours count whatever their names."""
        found = np.zeros(len(others), bool)
        for block in self._twins(others, view, _NEIGHBOUR if is_one_clip else _TWIN):
            found |= block.any(0)
        return found

    def unseen(self, seen: 'Fingerprints') -> np.ndarray:
        """Which of these have no twin among those ``seen``, by the widest view that leaves half of the pictures."""
        is_unseen = ~self.have_twin(seen, View.MOVING)
        if 2 * is_unseen.sum() >= len(self):
            return is_unseen
        is_other_picture = ~self.have_twin(seen, View.STILL)
        if 2 * is_unseen.sum() >= is_other_picture.sum():
            return is_unseen
        is_unseen = ~self.have_twin(seen, View.FIXED)
        return is_unseen if 2 * is_unseen.sum() >= is_other_picture.sum() else is_other_picture

    def _twins(self, others: 'Fingerprints', view: View, near: float = _TWIN) -> Iterator[np.ndarray]:
        """Which of these (rows) is a twin of which of the others (columns), for some rows at a time."""
        step = max(_CELLS_AT_ONCE // max(len(others), 1), 1)
        for start in range(0, len(self), step):
            ours = self[start : start + step]
            distances = ours._squares[:, None] + others._squares - 2 * ours._vectors @ others._vectors.T
            is_twin = distances < near
            rows, columns = np.nonzero((distances < _NEIGHBOUR) & ~is_twin)
            first = ours.names[rows]
            second = others.names[columns]
            is_numbered = (first[:, 0] == second[:, 0]) & (first[:, 1] >= 0) & (second[:, 1] >= 0)
            is_twin[rows, columns] = is_numbered & (abs(first[:, 1] - second[:, 1]) <= _NUMBERS_APART)
            if view is not View.MOVING:
                ours._thin_crowds(is_twin, distances, others, view)
            yield is_twin | (ours.digests[:, None] == others.digests)

    def _thin_crowds(self, is_twin: np.ndarray, distances: np.ndarray, others: 'Fingerprints', view: View) -> None:
        """Where many pictures are near one, keep as twins those that are much nearer, or have its objects."""
        shared = self._cells @ others._cells.T
        covered = self._cells.sum(1)[:, None] + others._cells.sum(1) - shared
        # A frame without labels is covered whole, and says nothing of its objects.
        has_same_objects = (shared >= view.value * covered) & (covered < _WIDTH * _HEIGHT)
        for row in np.flatnonzero(is_twin.sum(1) >= _CROWD):
            much_nearer = max(_MUCH_NEARER * np.median(distances[row, is_twin[row]]), _COPY)
            is_twin[row] &= has_same_objects[row] | (distances[row] < much_nearer)

    @cached_property
    def _vectors(self) -> np.ndarray:
        return self.sketches.astype(np.float32)

    @cached_property
    def _squares(self) -> np.ndarray:
        return np.einsum('ij,ij->i', self._vectors, self._vectors)

    @cached_property
    def _cells(self) -> np.ndarray:
        return np.unpackbits(self.layouts, axis=1).astype(np.float32)


def unseen_frames(frames: Sequence[Frame], seen: Fingerprints) -> list[Frame]:
    """The frames that have no twin among those ``seen``."""
    return frames_where(frames, Fingerprints.of(frames).unseen(seen))


def without_near_duplicates(frames: Sequence[Frame], of: Sequence[Frame]) -> list[Frame]:
    """The frames that have no twin in ``of``. Those that cannot be read are left out too."""
    is_readable = Fingerprints.of(frames).is_readable
    warn_of_unreadable([frame.path for frame in frames_where(frames, ~is_readable)], len(frames))
    return unseen_frames(frames_where(frames, is_readable), Fingerprints.of(of))


def _digest_and_sketch(path: Path) -> tuple[int, np.ndarray]:
    try:
        status = path.stat()
        return _read_once(path, status.st_size, status.st_mtime_ns)
    except (OSError, InputError):
        return int(hashlib.sha256(bytes(path)).hexdigest()[:16], 16), np.full(_SKETCH_LENGTH + 3, np.nan)


@lru_cache(2**18)
def _read_once(path: Path, size: int, changed: int) -> tuple[int, np.ndarray]:
    """A command asks for the same image several times. The file's size and time tell whether it is still that."""
    return int(sha256(path)[:16], 16), _sketch(fingerprint(path))


def _sketch(print_: np.ndarray) -> np.ndarray:
    return np.r_[print_[:-3] @ _projection(), print_[-3:]].astype(np.float16)


@cache
def _projection() -> np.ndarray:
    """Random signs. They come from a hash, since stored sketches must outlast any generator of NumPy's."""
    cells = FINGERPRINT_LENGTH - 3
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b'mmclad').digest(cells * _SKETCH_LENGTH // 8), np.uint8))
    return (2 * bits.reshape(cells, _SKETCH_LENGTH).astype(np.float32) - 1) / np.float32(_SKETCH_LENGTH**0.5)


def _layout(frame: Frame) -> np.ndarray:
    covered = np.zeros((_HEIGHT, _WIDTH), bool)
    if frame.size:
        corners = np.hstack([frame.boxes[:, :2], frame.boxes[:, :2] + frame.boxes[:, 2:]])
        cells = (corners * np.tile(np.divide((_WIDTH, _HEIGHT), frame.size), 2)).clip(0).astype(int)
        for left, top, right, bottom in cells.tolist():
            covered[top : bottom + 1, left : right + 1] = True
    return covered


def _numbered_name(frame: Frame) -> tuple[int, int]:
    parts = _NUMBERED.fullmatch(source_name(frame))
    return (zlib.crc32(parts[1].encode(errors='replace')), int(parts[2])) if parts else (0, -1)
