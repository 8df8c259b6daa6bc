"""Reads YOLO labels, a text file for each image, whose rows are boxes, polygons, turned boxes or poses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mmclad.datasets.formats.records import is_detector_score
from mmclad.datasets.formats.shapes import Box
from mmclad.datasets.formats.text_files import parse_lines
from mmclad.datasets.frames import Frame, FrameTable
from mmclad.datasets.images import read_header

# A box may stick out of its image, but a number past this is in pixels.
_LARGEST_FRACTION = 1.5
# An object's label and box, whether it has a detector's confidence, and its track id.
_Row = tuple[int, Box, bool, str | None]


@dataclass(frozen=True)
class RowFormat:
    """What a data set says of its rows."""

    names: Sequence[str]
    keypoint_values: int = 0  # how many numbers follow the box of a pose

    def parse(self, line: str) -> _Row:
        """Parse one line, or raise a ValueError that says what is wrong with it."""
        words = line.split()
        label, *numbers = map(float, words)
        if not (label.is_integer() and 0 <= label < len(self.names)):
            raise ValueError(f'the class must be a number from 0 to {len(self.names) - 1}')
        is_scored, track = False, None
        if len(numbers) != 4:
            shape, end = self._lengths(numbers, words[-1])
            track = words[-1] if end < len(numbers) and words[-1].isdecimal() else None
            is_scored = any(map(_is_confidence, numbers[end : len(numbers) - bool(track)]))
            del numbers[shape:]
        if max(map(abs, numbers)) > _LARGEST_FRACTION or math.isnan(sum(numbers)):
            raise ValueError("the numbers must be fractions of the image's size, not pixels or percentages")
        if len(numbers) == 4:
            x, y, width, height = *numbers[:2], *map(abs, numbers[2:])  # a box that was dragged backwards
            return int(label), (x - width / 2, y - height / 2, width, height), is_scored, track
        left, top = min(numbers[::2]), min(numbers[1::2])
        return int(label), (left, top, max(numbers[::2]) - left, max(numbers[1::2]) - top), is_scored, track

    def _lengths(self, numbers: Sequence[float], last: str) -> tuple[int, int]:
        """How many numbers give the box or polygon, and where a confidence, a track id or both may follow."""
        count = len(numbers)
        if count < 4:
            raise ValueError('a class must be followed by x, y, width and height, or by the corners of a polygon')
        if self.keypoint_values:
            if not 0 <= count - 4 - self.keypoint_values <= 2:
                raise ValueError(f'by kpt_shape, a class must be followed by a box and {self.keypoint_values} numbers')
            return 4, 4 + self.keypoint_values
        # Keypoints show even without kpt_shape, if each has a visibility of 0, 1 or 2.
        visibility = set(numbers[6::3])
        if count > 6 and count % 3 == 1 and visibility <= {0, 1, 2} and (2 in visibility or count % 2):
            return 4, count
        # A polygon may end in 1, on the image's edge, but hardly one of only three corners.
        ends_in_id = last.isdecimal() and int(last) > (count > 6) and max(numbers[:-1]) <= _LARGEST_FRACTION
        shape = count - (1 if count % 2 else 2 if ends_in_id else 0)
        return shape, shape


def _is_confidence(value: float) -> bool:
    if not (0 <= value <= 1 or value == -1):
        raise ValueError(
            f'{value:g} is neither a confidence nor a track id. If it is an angle, export the four corners instead'
        )
    return is_detector_score(value)


def read_yolo(images: Sequence[Path], labels: Sequence[Path | None], row_format: RowFormat) -> FrameTable:
    """Read one frame for each image. Where an image is missing, its boxes stay fractions."""
    frames, scored = [], 0
    for number, (image, file) in enumerate(zip(images, labels, strict=True), 1):
        rows = parse_lines(file, row_format.parse) if file else []
        classes, fractions, is_scored, tracks = zip(*rows, strict=True) if rows else ((), (), (), ())
        header, boxes = read_header(image), np.array(fractions, np.float64).reshape(-1, 4)
        scored += sum(is_scored)
        frames.append(
            Frame(
                id=number,
                path=image,
                size=header.size if header else None,
                attributes={},
                boxes=boxes * (header.size * 2) if header else boxes,
                labels=np.array(classes, np.int64),
                crowd=np.zeros(len(rows), bool),
                tracks=tuple(filter(None, tracks)),
                is_measured=True,
            )
        )
    if {track for frame in frames for track in frame.tracks} == {'1'}:  # it is a confidence of 1, and not a track
        frames = [replace(frame, tracks=()) for frame in frames]
    return FrameTable(list(row_format.names), range(len(row_format.names)), frames, scored)
