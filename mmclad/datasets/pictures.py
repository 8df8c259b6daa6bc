"""Draws boxes on images, and recognises such pictures, which must never be learned from or scored on."""

import base64
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from mmclad.datasets.frames import FrameTable
from mmclad.datasets.images import open_rgb
from mmclad.errors import InputError, listing
from mmclad.files import atomic_writer, first_bytes, sha256

# Okabe and Ito's, which stay distinct for the colour-blind.
COLOURS = ('#0072b2', '#d55e00', '#009e73', '#cc79a7', '#e69f00', '#56b4e9', '#b8a800', '#7f7f7f')
GREY = -1  # as a label

PICTURES = 'pictures'  # the folder that `predict` draws into
PICTURE_FORMAT = 1
_QUALITY = 90
# A picture's JPEG comment starts so, and goes on with JSON that names the original.
_COMMENT = b'Boxes drawn by mmclad '
# The start of the quantisation table that Pillow writes at that quality.
_OUR_TABLE = b'\xff\xdb\x00\x43\x00\x03\x02\x02\x03\x02\x02\x03\x03\x03\x03\x04\x03\x03\x04\x05\x08\x05\x05\x04\x04'
_BYTES_SAMPLED = 256
# How many images without the comment are searched for captions: of those with that table, and of the others.
_SEARCHED = 16, 3
# A caption's " 0." correlates with its template by 0.99, and look-alikes in photos by up to 0.7.
_LEAST_CORRELATION = 0.95
_MOST_COLOUR_GAP = 30  # JPEG smears the colours around a caption into it
_LEAST_CONTRAST = 12


@dataclass(frozen=True)
class Mark:
    """A box to draw, with its caption."""

    box: Sequence[float]  # x, y, width, height
    label: int
    text: str


def draw(image: Path | np.ndarray, marks: Sequence[Mark], out: Path, original: str | None = None) -> None:
    """Save a file or RGB pixels as a JPEG with boxes. ``original`` is the file's path from the picture's folder."""
    picture = open_rgb(image) if isinstance(image, Path) else Image.fromarray(image)
    canvas = ImageDraw.Draw(picture)
    line = _line_width(picture)
    font = _font(line)
    for mark in marks:
        x, y, width, height = mark.box
        colour = COLOURS[mark.label % len(COLOURS)]
        canvas.rectangle((x, y, x + max(width, 0), y + max(height, 0)), outline=colour, width=line)
        corner = x, max(y - 11 - 3 * line, 0)
        canvas.rectangle(canvas.textbbox(corner, mark.text, font), fill=colour)
        canvas.text(corner, mark.text, 'white', font)
    note = dict(
        format=PICTURE_FORMAT, original=original, sha256=sha256(image) if original and isinstance(image, Path) else None
    )
    with atomic_writer(out) as file:
        picture.save(file, 'JPEG', quality=_QUALITY, comment=_COMMENT + json.dumps(note).encode())


def drawn_name(name: Path) -> Path:
    """The file name of a drawn image, which keeps a.png and a.jpg apart."""
    return name if name.suffix.lower() == '.jpg' else name.with_name(f'{name.name}.jpg')


def close_up(image: Path, box: Sequence[float], side: int) -> str:
    """An object and its surroundings, outlined, as a base64 JPEG."""
    x, y, width, height = box
    half = max(0.8 * max(width, height), 16)
    left = round(x + width / 2 - half)
    top = round(y + height / 2 - half)
    scale = side / round(2 * half)
    picture = open_rgb(image).crop((left, top, left + round(2 * half), top + round(2 * half))).resize((side, side))
    corners = [scale * edge for edge in (x - left, y - top, x - left + width, y - top + height)]
    ImageDraw.Draw(picture).rectangle(corners, outline='#ff4136', width=2)
    return _encoded(picture)


def thumbnail(image: Path, side: int) -> str:
    """An image scaled down to fit a square, as a base64 JPEG."""
    picture = open_rgb(image)
    picture.thumbnail((side, side))
    return _encoded(picture)


def drawn_among(images: Sequence[Path]) -> list[Path]:
    """The images that mmclad drew boxes on.

    They are known by their comment. Pictures of the first releases have none, and a tool may strip it, so some images
    are searched for the captions of ``predict``. If one has them, all are searched.
    """
    drawn = set()
    suspects: list[Path] = []
    others: list[Path] = []
    for image in images:
        start = first_bytes(image, _BYTES_SAMPLED)
        if _COMMENT in start:
            drawn.add(image)
        elif start:
            (suspects if _OUR_TABLE in start else others).append(image)
    for group, count in zip((suspects, others), _SEARCHED, strict=True):
        if any(map(_has_caption, group[:: -(-len(group) // count) or 1])):
            drawn.update(filter(_has_caption, group))
    # Captions may hide each other, so in a folder of `predict` one picture gives the others away.
    folders = {folder for image in drawn for folder in image.parents if folder.name == PICTURES}
    drawn.update(image for image in (suspects if folders else ()) if not folders.isdisjoint(image.parents))
    return [image for image in images if image in drawn]


def with_originals(table: FrameTable, labels: Path) -> FrameTable:
    """The table with the original in the place of each drawn picture. Refuses a picture whose original is not found."""
    originals = {picture: _original_of(picture) for picture in drawn_among([frame.path for frame in table.frames])}
    if lost := [picture for picture, original in originals.items() if original is None]:
        raise InputError(
            f'{len(lost)} images of {labels} are pictures with boxes drawn on them: {listing(lost, 3)}. A model would '
            'learn the drawings. Name the folder of the original images with --images, or get clean frames of a video '
            'from mmclad select.'
        )
    if not originals:
        return table
    frames = [replace(frame, path=originals.get(frame.path) or frame.path) for frame in table.frames]
    note = f'{len(originals)} images have boxes drawn on them, so their originals are used.'
    return replace(table, frames=frames, warnings=[*table.warnings, note])


def _original_of(picture: Path) -> Path | None:
    with suppress(OSError, ValueError, KeyError, TypeError, InputError), Image.open(picture) as opened:
        note = json.loads(opened.info['comment'].removeprefix(_COMMENT))
        original = (picture.resolve().parent / note['original']).resolve()
        if note['format'] <= PICTURE_FORMAT and original.is_file() and sha256(original) == note['sha256']:
            return original
    return None


def _has_caption(image: Path) -> bool:
    """Whether a score stands somewhere in our font, in white on one of our colours."""
    try:
        picture = open_rgb(image)
    except InputError:
        return False
    return any(_shows(picture, _template(text, _line_width(picture))) for text in (' 0.', '1.00'))


def _shows(picture: Image.Image, template: np.ndarray) -> bool:
    import cv2  # only now, so that commands that read no image start sooner

    height, width = template.shape
    if picture.width < width or picture.height < height:
        return False
    correlations = cv2.matchTemplate(np.asarray(picture.convert('L')), template, cv2.TM_CCOEFF_NORMED)
    # Not grey, since a camera may print white numbers over the road.
    ink = template.mean() / 255
    expected = np.array([ImageColor.getrgb(colour) for colour in COLOURS[:GREY]]) * (1 - ink) + 255 * ink
    for top, left in np.argwhere(correlations >= _LEAST_CORRELATION)[:100]:
        patch = np.asarray(picture.crop((left, top, left + width, top + height)))
        is_printed = patch.std((0, 1)).mean() > _LEAST_CONTRAST  # a flat patch correlates with anything
        if is_printed and np.abs(patch.mean((0, 1)) - expected).max(1).min() <= _MOST_COLOUR_GAP:
            return True
    return False


@cache
def _template(text: str, line: int) -> np.ndarray:
    left, top, right, bottom = map(int, _font(line).getbbox(text))
    template = Image.new('L', (right - left, bottom - top))
    ImageDraw.Draw(template).text((-left, -top), text, 255, _font(line))
    return np.asarray(template)


def _line_width(picture: Image.Image) -> int:
    return max(round(min(picture.size) / 360), 1)


@cache
def _font(line: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(9 + 3 * line)


def _encoded(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, 'JPEG', quality=80)
    return base64.b64encode(content.getvalue()).decode()
