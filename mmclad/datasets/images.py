"""Image files as people see them: turned as their EXIF tag says."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mmclad.datasets.frames import Frame
from mmclad.errors import InputError

IMAGE_SUFFIXES = frozenset(('.jpg', '.jpeg', '.png', '.bmp', '.tif', '.tiff', '.webp'))
VIDEO_SUFFIXES = frozenset(
    (
        *('.mp4', '.m4v', '.mov', '.mkv', '.webm', '.avi', '.ts', '.mts', '.m2ts', '.mpg', '.mpeg', '.vob', '.wmv'),
        *('.asf', '.flv', '.3gp', '.mxf', '.ogv', '.dav', '.h264', '.264', '.h265', '.265', '.hevc'),
    )
)
# The EXIF orientations that swap the axes, and whether each then mirrors x and y.
_QUARTER_TURNS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
# How a JPEG and a PNG end, by how they start.
_ENDINGS = {b'\xff\xd8': b'\xff\xd9', b'\x89P': b'IEND\xaeB`\x82'}
_IMAGES_SAMPLED = 20


class Header(NamedTuple):
    """What an image file says of itself before its pixels."""

    stored_size: tuple[int, int]
    orientation: int
    is_jpeg: bool

    @property
    def size(self) -> tuple[int, int]:
        """The width and height after the EXIF turn."""
        width, height = self.stored_size
        return (height, width) if self.orientation in _QUARTER_TURNS else (width, height)


def read_header(path: Path) -> Header | None:
    """Read an image's header, or give None if the file is missing or unreadable."""
    try:
        with Image.open(path) as image:
            # Asking a PNG for tags that it has not shown yet would decode it.
            tags = image.getexif() if 'exif' in image.info else {}
            return Header(image.size, tags.get(ExifTags.Base.Orientation, 1), image.format == 'JPEG')
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return None


def open_rgb(path: Path, least_side: int | None = None) -> Image.Image:
    """Decode an image as 8-bit RGB, turned as its EXIF tag says. A JPEG may come scaled down to ``least_side``."""
    try:
        with Image.open(path) as stored:
            if least_side:
                stored.draft(None, (least_side, least_side))
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f'Cannot load the image {path} ({error}).') from error
    if image.mode.startswith('I;16'):  # Pillow would clip these, where OpenCV scales them
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert('RGB')


def as_displayed(frame: Frame) -> Frame:
    """The frame with its image's size, if it has none."""
    header = None if frame.size else read_header(frame.path)
    return frame.of_size(header.size) if header else frame


def turned(frame: Frame, header: Header) -> Frame:
    """A frame whose boxes were drawn on the stored pixels, after the quarter turn that its EXIF tag asks for."""
    boxes = frame.boxes[:, [1, 0, 3, 2]]
    for axis, is_mirrored in enumerate(_QUARTER_TURNS[header.orientation]):
        if is_mirrored:
            boxes[:, axis] = header.size[axis] - boxes[:, axis] - boxes[:, axis + 2]
    return replace(frame, size=header.size, boxes=boxes, is_measured=True)


def is_whole(path: Path) -> bool:
    """Whether an image can be read to its end. It is decoded only if it does not end as a whole JPEG or PNG does."""
    try:
        with path.open('rb') as file:
            start = file.read(2)
            file.seek(max(path.stat().st_size - 8, 0))
            if start in _ENDINGS and file.read().endswith(_ENDINGS[start]):
                return True
        open_rgb(path, least_side=1)
    except (OSError, InputError):
        return False
    return True


def check_depth(paths: Sequence[Path]) -> None:
    """Refuse 16-bit images that use only their low bits, as cameras of 10 to 14 bits write them. It takes a sample."""
    lossless = [path for path in paths if path.name.lower().endswith(('.png', '.tif', '.tiff'))]
    deep = list(filter(_has_16_bits, lossless[:: len(lossless) // _IMAGES_SAMPLED + 1]))
    dark = [path for path in deep if 0 < _largest_value(path) < 2**14]
    if 2 * len(dark) > len(deep):
        raise InputError(
            f'{dark[0]} and other images have 16 bits a value, but use only the lowest 14 or fewer, so a model would '
            'see them nearly black. Convert them to 8 bits, in the way that the deployed camera will.'
        )


def _largest_value(path: Path) -> int:
    import cv2  # only now, since `score` starts without it. Pillow would drop the low bits of a colour image.

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    return 0 if pixels is None else int(pixels.max())


def _has_16_bits(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            # Pillow calls an image RGB whatever its depth, which only the raw mode of its tiles shows.
            return ';16' in f'{image.mode} {image.tile[:1]}'
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return False
