"""Reads MOTChallenge's ``gt.txt``, which CVAT and other tools for tracking write too: a file for each sequence."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmclad.config.names import normalize_name
from mmclad.datasets.formats.finder import ImageFinder, images_under, natural_order
from mmclad.datasets.formats.records import image_size, is_detector_score
from mmclad.datasets.formats.shapes import Box, corner_box
from mmclad.datasets.formats.text_files import is_class_list, parse_lines, read_class_list
from mmclad.datasets.frames import Frame, FrameTable
from mmclad.errors import InputError
from mmclad.files import read_text

# The classes from MOT16 on, numbered from 1. The benchmark neither rewards nor punishes finding the further kinds of
# people, and their flag is 0. So they are pedestrians here, which that flag turns into ignored regions.
_CLASSES = (
    *('pedestrian', 'pedestrian', 'car', 'bicycle', 'motorbike', 'non motorized vehicle', 'pedestrian', 'pedestrian'),
    *('occluder', 'occluder', 'occluder', 'pedestrian', 'pedestrian'),
)
_NO_CLASS = 'object'
_SETTING = re.compile(r'^\s*(\w+)\s*=\s*(.*?)\s*$', re.MULTILINE)
_MOST_FRAMES = 10**6


class _Row(NamedTuple):
    """One object in one frame."""

    frame: int
    track: int
    box: Box
    flag: float  # 0 for a box to ignore, or a detector's score
    label: int | None  # from 1


def is_mot(file: Path) -> bool:
    """Whether a file has the name of MOT's ground truth. Other data sets put other things in the same columns."""
    return file.name.lower() == 'gt.txt'


def sequence_folder(file: Path) -> Path:
    """The folder of the sequence that a ``gt.txt`` labels."""
    folder = file.absolute().parent
    return folder.parent if folder.name.lower() == 'gt' else folder


def parse_row(line: str) -> _Row:
    """Parse one line, or raise a ValueError that says what is wrong with it."""
    # A row has one kind of separator, or a decimal comma would part a number and shift the columns after it.
    row = line.rstrip(',; ')
    separator = ';' if ';' in row else ','
    try:
        cells = next(csv.reader([row], delimiter=separator, skipinitialspace=True)) if separator in row else row.split()
        numbers = [float(cell.strip('"')) for cell in cells]
    except (ValueError, csv.Error):
        numbers = []
    if not (6 <= len(numbers) <= 10 and math.isfinite(sum(numbers)) and numbers[0].is_integer()):
        raise ValueError(
            'a MOT row has a frame, a track, left, top, width and height, and then a flag and a class. Each is a '
            'number such as 1234.5'
        )
    if not 0 <= numbers[0] < _MOST_FRAMES:
        raise ValueError(f'the frame must be a number from 1 to {_MOST_FRAMES}')
    frame, track, left, top, width, height = numbers[:6]
    # MOT15's ten columns end in a place in the world, and have no class.
    has_class = len(numbers) in (8, 9) and numbers[7] != -1
    return _Row(
        frame=int(frame),
        track=int(track),
        box=corner_box(left, top, left + width, top + height),
        flag=numbers[6] if len(numbers) > 6 else 1,
        label=int(numbers[7]) if has_class else None,
    )


def read_mot(files: Sequence[Path], finder: ImageFinder) -> FrameTable:
    """Read every frame of each sequence. One without a row has no objects, since tracks are labelled throughout."""
    labels: dict[str, int] = {}
    frames: list[Frame] = []
    scored = 0
    for file in files:
        rows = parse_lines(file, parse_row)
        names = _class_names(file, rows)
        settings = _settings(file)
        size = image_size(dict(width=settings.get('imwidth'), height=settings.get('imheight')), f'{file}')
        first = min([1, *(row.frame for row in rows)])  # some tools count from 0
        by_number = defaultdict(list)
        for row in rows:
            by_number[row.frame - first].append(row)
        for number, image in _images(file, settings, list(by_number), finder).items():
            own = by_number[number]
            frames.append(
                Frame(
                    id=len(frames) + 1,
                    path=image,
                    size=size,
                    attributes=dict(sequence=sequence_folder(file).name, frame=number),
                    boxes=np.array([row.box for row in own], np.float64).reshape(-1, 4),
                    labels=np.array([labels.setdefault(names[row.label], len(labels)) for row in own], np.int64),
                    crowd=np.array([row.flag == 0 for row in own], bool),
                    tracks=tuple(str(row.track) for row in own if row.track >= 0),
                )
            )
        scored += sum(is_detector_score(row.flag) for row in rows)
    return FrameTable(list(labels), range(1, len(labels) + 1), frames, scored)


def _class_names(file: Path, rows: Sequence[_Row]) -> dict[int | None, str]:
    """The name of each class number: by the list beside the file or up to two folders above it, or else MOT's."""
    folders = dict.fromkeys((file.absolute().parent, sequence_folder(file), sequence_folder(file).parent))
    lists = [other for folder in folders for other in sorted(folder.iterdir()) if is_class_list(other)]
    listed = list(map(normalize_name, read_class_list(lists[0]))) if lists else _CLASSES
    names: dict[int | None, str] = dict(enumerate(listed, 1))
    names[None] = listed[0] if len(listed) == 1 else _NO_CLASS
    if unknown := {row.label for row in rows} - set(names):
        source = lists[0] if lists else 'MOTChallenge'
        raise InputError(
            f'{file} has the class {unknown.pop()}, but {source} numbers its classes from 1 to {len(listed)}. List '
            'the names in labels.txt beside it, one on each line, with class 1 first.'
        )
    return names


def _settings(file: Path) -> dict[str, str]:
    info = sequence_folder(file) / 'seqinfo.ini'
    return {key.lower(): value.strip('"') for key, value in _SETTING.findall(read_text(info))} if info.is_file() else {}


def _images(file: Path, settings: dict[str, str], labelled: Sequence[int], finder: ImageFinder) -> dict[int, Path]:
    """The image of each frame, counted from 0. Where there are none, the paths that they would have."""
    stated_length = int(length) if (length := settings.get('seqlength', '')).isdecimal() else 0
    # Frames after the last row may be ones that nobody has labelled yet, unless the sequence is said to have them.
    count = max(max(labelled, default=-1) + 1, min(stated_length, _MOST_FRAMES))
    sequence = sequence_folder(file)
    own = sequence / settings.get('imdir', 'img1')
    places = [own, finder.root / sequence.name, sequence]
    if not sequence.is_relative_to(finder.root.absolute()):  # --images names another folder
        places.append(finder.root)
    images = next(filter(None, map(images_under, places)), [])
    if len({image.parent for image in images}) > 1:
        raise InputError(f'{file} labels one sequence, but there are several folders of images. Move its own to {own}.')
    if not images:
        return {number: own / f'{number + 1:06}.jpg' for number in range(count)}
    if all(image.stem.isdecimal() for image in images) and (first := min(int(image.stem) for image in images)) <= count:
        by_number = {int(image.stem) - min(first, 1): image for image in images}
        numbers = sorted({*labelled, *(number for number in by_number if number < count)})
        return {
            number: by_number.get(number, images[0].with_stem(f'{number + min(first, 1):06}')) for number in numbers
        }
    if len(images) < count:
        raise InputError(f'{file} labels {count} frames, but {images[0].parent} has {len(images)}. Restore the others.')
    return dict(enumerate(sorted(images, key=natural_order)[:count]))
