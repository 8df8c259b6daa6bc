"""Reads KITTI labels: a text file for each image, or in the tracking benchmark for each sequence."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmclad.config.names import normalize_name
from mmclad.datasets.formats.finder import ImageFinder
from mmclad.datasets.formats.records import is_detector_score
from mmclad.datasets.formats.shapes import Box, corner_box
from mmclad.datasets.formats.text_files import parse_lines
from mmclad.datasets.frames import Frame, FrameTable

# Some tools keep the spaces in a class name. A tracking row starts with its frame and track.
_ROW = re.compile(r'(?:(\d+)\s+(-?\d+)\s+)?([^\W\d][^:]*?)\s+([-+.\d].*)')
# After the name come truncation, occlusion, alpha and the box, then seven numbers of the 3D box, then a score.
_WITHOUT_3D = 7
_WITH_3D = 14
_WITH_SCORE = 15


class Row(NamedTuple):
    """One object."""

    name: str
    box: Box
    score: float | None
    frame: int | None
    track: str | None


def parse_row(line: str) -> Row:
    """Parse one line, or raise a ValueError that says what is wrong with it."""
    match = _ROW.fullmatch(line)
    numbers = list(map(float, match[4].split())) if match else []
    if not match or len(numbers) not in (_WITHOUT_3D, _WITH_3D, _WITH_SCORE) or not math.isfinite(sum(numbers[3:7])):
        raise ValueError('a KITTI row has a class and 14 numbers, of which the 4th to 7th are the corners of its box')
    frame, track, name, _ = match.groups()
    return Row(
        name=normalize_name(name),
        box=corner_box(*numbers[3:7]),
        score=numbers[-1] if len(numbers) == _WITH_SCORE else None,
        frame=None if frame is None else int(frame),
        track=None if track == '-1' else track,
    )


def read_kitti(files: Sequence[Path], finder: ImageFinder) -> FrameTable:
    """Read the 2D boxes. DontCare is a class here, which a scenario turns into ignored regions."""
    by_image: dict[tuple[Path, int | None], list[Row]] = defaultdict(list)
    for file in files:
        if not (rows := parse_lines(file, parse_row)):
            by_image[file, None] = []
        for row in rows:
            by_image[file, row.frame].append(row)
    labels: dict[str, int] = {}
    frames = [
        Frame(
            id=number,
            path=image,
            size=None,
            attributes={} if frame is None else dict(sequence=file.stem, frame=frame),
            boxes=np.array([row.box for row in rows], np.float64).reshape(-1, 4),
            labels=np.array([labels.setdefault(row.name, len(labels)) for row in rows], np.int64),
            crowd=np.zeros(len(rows), bool),
            tracks=tuple(row.track for row in rows if row.track),
        )
        for number, (((file, frame), rows), image) in enumerate(
            zip(by_image.items(), _images(list(by_image), finder), strict=True), 1
        )
    ]
    scored = sum(is_detector_score(row.score) for rows in by_image.values() for row in rows)
    return FrameTable(list(labels), range(1, len(labels) + 1), frames, scored)


def _images(keys: Sequence[tuple[Path, int | None]], finder: ImageFinder) -> list[Path]:
    """The images in image_2 for the labels in label_2, since those of the other cameras have the same names."""
    names = []
    for file, frame in keys:
        folder = file.absolute().parent.parent / re.sub('(?i)label', 'image', file.absolute().parent.name)
        names.append(folder / (f'{file.stem}.png' if frame is None else f'{file.stem}/{frame:06}.png'))
    for folders_that_agree in (1, 0):
        found = [
            finder.of_label_file(file, str(name), least_parts=1 + folders_that_agree + (frame is not None))
            for (file, frame), name in zip(keys, names, strict=True)
        ]
        if any(found):
            break
    return [image or name for image, name in zip(found, names, strict=True)]
