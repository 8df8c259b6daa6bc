"""Reads YOLO data sets, as Ultralytics and Darknet lay them out."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.config.names import normalize_name, tidy_name
from mmclad.config.schema import as_list
from mmclad.datasets.formats.finder import SPLIT_WORDS, ImageFinder, files_under, images_under, split_named
from mmclad.datasets.formats.label_set import LabelSet, Reading, by_split
from mmclad.datasets.formats.records import is_detector_score
from mmclad.datasets.formats.shapes import Box
from mmclad.datasets.formats.text_files import (
    files_of_rows,
    is_class_list,
    is_image_list,
    lines_of,
    may_hold_rows,
    parse_lines,
    read_class_list,
    read_yaml,
    split_lists,
)
from mmclad.datasets.frames import Frame, FrameTable
from mmclad.datasets.images import IMAGE_SUFFIXES, read_header
from mmclad.datasets.sizes import LARGEST_FRACTION
from mmclad.errors import InputError, listing
from mmclad.files import portable_path, read_text

# An object's label and box, whether it has a detector's confidence, and its track id.
_Row = tuple[int, Box, bool, str | None]
_IMAGE_FOLDER = re.compile(r'^(.*/|)(?:jpeg)?images/', re.IGNORECASE)
_LABEL_FOLDER = re.compile(r'^(.*/|)labels/', re.IGNORECASE)
_DECLARED_CLASSES = re.compile(r'^\s*classes\s*=\s*(\d+)', re.MULTILINE)


def ultralytics_sets(path: Path) -> list[LabelSet]:
    """The splits of a data set's YAML file. Empty if it is some other YAML file."""
    content = _yaml_keys(path)
    if 'names' not in content:
        return []
    row_format = _RowFormat(_yaml_names(content, path), _keypoint_values(content, path))
    keys = sorted((key for key in content if key.isalpha()), key=lambda key: key != 'trainval')  # train wins over it
    entries = {split: content[key] for key in keys if (split := split_named(key))}
    splits = {
        split: list(map(str, as_list(value))) for split, value in entries.items() if value not in ('', 'null', '~')
    }
    # CVAT gives each further subset a key, and a list of the same name.
    subsets = [value for key, value in content.items() if key not in SPLIT_WORDS and str(value).lower() == f'{key}.txt']
    if not splits and not subsets:  # it is only a list of classes
        files = list(files_under(path.parent))
        return _sets_in_folder(path, files, row_format, path.parent) if _images_of_label_files(path.parent) else []
    read = partial(_read, path.parent, row_format)
    images = partial(_yaml_images, path, str(content.get('path', '')))
    # Tools fill in val with the training folder, since Ultralytics demands the key.
    named = {split: places for split, places in splits.items() if split == 'train' or places != splits.get('train')}
    return [
        *(LabelSet(path, split, partial(read, partial(images, places))) for split, places in named.items()),
        *(LabelSet(path.parent / name, None, partial(read, partial(images, [name]))) for name in subsets),
    ]


def darknet_sets(folder: Path, files: Sequence[Path], only: Path | None = None) -> list[LabelSet]:
    """The splits of a folder that has a list of classes, or ``only`` that of one list of images."""
    if not (class_lists := list(filter(is_class_list, files))):
        return []
    names = read_class_list(class_lists[0])
    if len({tuple(map(normalize_name, read_class_list(file))) for file in class_lists}) > 1:
        raise InputError(f'{folder} has several lists of class names: {listing(class_lists, 3)}. Keep the right one.')
    if (settings := class_lists[0].with_suffix('.data')).is_file():
        for declared in _DECLARED_CLASSES.findall(read_text(settings)):
            _check_count(declared, names, f'{settings} has classes = {declared}, but {class_lists[0].name}')
    if only:
        return [
            LabelSet(only, split_named(only.stem), partial(_read, folder, _RowFormat(names), partial(_listed, only)))
        ]
    return _sets_in_folder(class_lists[0], files, _RowFormat(names), folder)


def parse_numbers(line: str) -> list[float]:
    """Parse a line that looks like a YOLO row, or raise a ValueError."""
    if len(numbers := list(map(float, line.split()))) < 5 or not numbers[0].is_integer():
        raise ValueError('it is no YOLO row')
    return numbers


@dataclass(frozen=True)
class _RowFormat:
    """What a data set says of its rows."""

    names: Sequence[str]
    keypoint_values: int = 0  # how many numbers follow the box of a pose

    def parse(self, line: str) -> _Row:
        """Parse one line, or raise a ValueError that says what is wrong with it."""
        words = line.split()
        label, *numbers = map(float, words)
        if not (label.is_integer() and 0 <= label < len(self.names)):
            raise ValueError(f'the class must be a number from 0 to {len(self.names) - 1}')
        is_scored = False
        track = None
        if len(numbers) != 4:
            shape, end = self._lengths(numbers, words[-1])
            track = words[-1] if end < len(numbers) and words[-1].isdecimal() else None
            is_scored = any(map(_is_confidence, numbers[end : len(numbers) - bool(track)]))
            del numbers[shape:]
        if max(map(abs, numbers)) > LARGEST_FRACTION or math.isnan(sum(numbers)):
            raise ValueError("the numbers must be fractions of the image's size, not pixels or percentages")
        if len(numbers) == 4:
            x, y = numbers[:2]
            width, height = map(abs, numbers[2:])  # a box may have been dragged backwards
            return int(label), (x - width / 2, y - height / 2, width, height), is_scored, track
        left = min(numbers[::2])
        top = min(numbers[1::2])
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
        ends_in_id = last.isdecimal() and int(last) > (count > 6) and max(numbers[:-1]) <= LARGEST_FRACTION
        shape = count - (1 if count % 2 else 2 if ends_in_id else 0)
        return shape, shape


def _is_confidence(value: float) -> bool:
    if not (0 <= value <= 1 or value == -1):
        raise ValueError(
            f'{value:g} is neither a confidence nor a track id. If it is an angle, export the four corners instead'
        )
    return is_detector_score(value)


def _read_yolo(images: Sequence[Path], labels: Sequence[Path | None], row_format: _RowFormat) -> FrameTable:
    """Read one frame for each image. Where an image is missing, its boxes stay fractions."""
    frames = []
    scored = 0
    for number, (image, file) in enumerate(zip(images, labels, strict=True), 1):
        rows = parse_lines(file, row_format.parse) if file else []
        classes, fractions, is_scored, tracks = zip(*rows, strict=True) if rows else ((), (), (), ())
        header = read_header(image)
        boxes = np.array(fractions, np.float64).reshape(-1, 4)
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


def _labels_folder(images: str) -> str:
    """The folder of labels that goes with a folder of images."""
    return _IMAGE_FOLDER.sub(r'\1labels/', f'{portable_path(images)}/')


def _image_beside(label_file: Path) -> Path:
    """Where the image of a label file belongs."""
    return Path(_LABEL_FOLDER.sub(r'\1images/', str(label_file.with_suffix('.jpg'))))


class _LabelFiles:
    """The text files of a data set's folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._files = list(files_under(root))
        self._texts = {name: file for file in self._files if (name := str(file).casefold()).endswith('.txt')}
        self.class_lists = list(filter(is_class_list, self._files))

    def of(self, images: Sequence[Path]) -> list[Path | None]:
        """Each image's label file: in the matching ``labels`` folder, beside it, or else the one of its name."""
        found = list(map(self._by_place, images))
        if any(found):
            return found
        by_name = {file.stem.casefold(): file for file in self._texts.values()}
        if len(by_name) < len(self._texts):
            return found
        return [by_name.get(image.stem.casefold()) for image in images]

    def without_image(self, used: Sequence[Path | None]) -> list[Path]:
        """The label files that lie with the used ones, in the same split, and that no image in the folder has."""
        paired = set(filter(None, used))
        if not (others := [file for file in self._texts.values() if file not in paired]):
            return []
        folders = {str(file).removesuffix(file.name) for file in paired}
        tops = tuple({match[0] if (match := _LABEL_FOLDER.match(folder)) else folder for folder in folders})
        near = by_split((file for file in others if str(file).startswith(tops) and may_hold_rows(file)), self._root)
        if not near or not (strays := [file for split in by_split(paired, self._root) for file in near[split]]):
            return []
        taken = set(self.of([file for file in self._files if file.suffix.lower() in IMAGE_SUFFIXES]))
        return sorted(file for file in strays if file not in taken)

    def _by_place(self, image: Path) -> Path | None:
        beside = f'{str(image).removesuffix(image.suffix)}.txt'
        for name in (_IMAGE_FOLDER.sub(r'\1labels/', beside), beside):
            if file := self._texts.get(name.casefold()) or (Path(name) if Path(name).is_file() else None):
                return file
        return None


def _sets_in_folder(class_list: Path, files: Sequence[Path], row_format: _RowFormat, folder: Path) -> list[LabelSet]:
    read = partial(_read, folder, row_format)
    if lists := split_lists(files):
        # CVAT gives each further subset a list, and a folder of the same name.
        folders = {part for parent in {file.parent for file in files} for part in parent.parts}
        subsets = [file for file in files if f'obj_{file.stem}_data' in folders and is_image_list(file)]
        splits = {file: None for file in subsets} | {file: split for split, file in lists.items()}
        return [LabelSet(file, split, partial(read, partial(_listed, file))) for file, split in splits.items()]
    if not (groups := by_split((file for file in files if file.suffix.lower() in IMAGE_SUFFIXES), folder)):
        return [LabelSet(class_list, None, partial(read, partial(_images_elsewhere, folder)))]
    return [
        LabelSet(images[0].parent, split, partial(read, partial(_same, images))) for split, images in groups.items()
    ]


def _read(
    folder: Path, row_format: _RowFormat, images: Callable[[ImageFinder], Sequence[Path]], finder: ImageFinder
) -> Reading:
    paths = images(finder)
    files = _LabelFiles(folder)
    labels = files.of(paths)
    for file in files.class_lists:
        if _is_reordered(lines_of(file), row_format.names):
            raise InputError(
                f'{file} numbers the classes in another order than {listing(row_format.names)}, so the labels could '
                'mean either. Correct or delete the list that the labelling tool did not use.'
            )
    warnings = []
    if strays := files.without_image(labels):
        warnings.append(f'Left out {len(strays)} label files that have no image: {listing(strays, 3)}.')
    return replace(_read_yolo(paths, labels, row_format), warnings=warnings, sources=strays), list(filter(None, labels))


def _is_reordered(listed: Sequence[str], names: Sequence[str]) -> bool:
    ours = list(map(normalize_name, names))
    theirs = list(map(normalize_name, listed))
    return any(name in theirs and theirs.index(name) != ours.index(name) for name in ours)


def _listed(path: Path, finder: ImageFinder) -> list[Path]:
    return finder(lines_of(path))


def _same(images: Sequence[Path], finder: ImageFinder) -> Sequence[Path]:
    return images


def _images_elsewhere(folder: Path, finder: ImageFinder) -> list[Path]:
    return images_under(finder.root) or _images_of_label_files(folder)


def _images_of_label_files(folder: Path) -> list[Path]:
    """Where the images of a folder's label files would be, so that labels alone can be inspected."""
    texts = [file for file in files_under(folder) if file.suffix.lower() == '.txt']
    return list(map(_image_beside, files_of_rows(texts, parse_numbers)))


def _yaml_keys(path: Path) -> dict[str, Any]:
    content = read_yaml(path)
    return {normalize_name(key): value for key, value in content.items()} if isinstance(content, dict) else {}


def _yaml_names(content: dict[str, Any], path: Path) -> list[str]:
    names = content['names']
    if isinstance(names, dict) and set(names) == set(map(str, range(len(names)))):
        names = [names[str(label)] for label in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f'{path}: "names" must be a list of classes, or number them from 0 without gaps.')
    _check_count(content.get('nc') or len(names), names, f'{path} has nc: {content.get("nc")}, but "names"')
    return [tidy_name(name) or f'class {label}' for label, name in enumerate(names)]


def _check_count(declared: Any, names: Sequence[str], subject: str) -> None:
    if str(declared).removesuffix('.0') != str(len(names)):
        raise InputError(
            f'{subject} lists {len(names)} classes. A name too few or too many shifts those after it: correct the '
            'list, or the count.'
        )


def _keypoint_values(content: dict[str, Any], path: Path) -> int:
    shape = content.get('kpt_shape') or ['0', '0']
    if not (isinstance(shape, list) and len(shape) == 2 and all(str(size).isdecimal() for size in shape)):
        raise InputError(f'{path}: "kpt_shape" must be the number of keypoints and 2 or 3, as in [17, 3].')
    return math.prod(map(int, shape))


def _yaml_images(path: Path, top: str, entries: Sequence[str], finder: ImageFinder) -> list[Path]:
    images: list[Path] = []
    for entry in entries:
        place = _place(path, top, entry)
        if place and not place.is_dir():
            images += _listed(place, finder)
        elif place and (found := images_under(place)):
            images += found
        elif labels := _place(path, top, _labels_folder(entry)):
            images += _images_of_label_files(labels)
        elif not place:
            raise InputError(f'{path} names {entry}, which is not in {path.parent}. Correct it, or move it there.')
    return images


def _place(path: Path, top: str, entry: str) -> Path | None:
    """A data set travels with its YAML file, so what lies beside that goes before the exporter's paths."""
    whole = portable_path(top) / portable_path(entry)
    parts = [part for part in whole.parts if part not in ('..', whole.anchor)]
    endings = [Path(*parts[start:]) for start in range(len(parts))]
    # A bare "images" may be the folder of all splits.
    beside = [ending for ending in endings if split_named(str(ending)) == split_named(entry)]
    return next(filter(None, (_in_any_case(path.parent, place) for place in (*beside, whole))), None)


def _in_any_case(folder: Path, place: Path) -> Path | None:
    if (folder / place).exists():
        return folder / place
    for part in place.parts:
        children = folder.iterdir() if folder.is_dir() else ()
        if not (alike := [child for child in children if _alike(child.name, part)]):
            return None
        folder = alike[0]
    return folder


def _alike(first: str, second: str) -> bool:
    return normalize_name(first) == normalize_name(second) or {first.lower(), second.lower()} == {'val', 'valid'}
