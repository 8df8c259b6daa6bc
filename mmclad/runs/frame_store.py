"""A run's own copies of images and labels."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.datasets.frames import STORED_FROM, Frame, scene_attributes
from mmclad.errors import InputError, listing
from mmclad.files import atomic_writer, check_format, read_json, sha256, write_json

MEMORY_FORMAT = 1
ORIGIN = 'origin'  # only the record of an image that a model labelled has this key
_DIGITS = 32
_NAME = re.compile(rf'[0-9a-f]{{{_DIGITS}}}(\.[^/\\]*)?')

# A frame as plain values. Its image is named by its content, since different folders reuse file names.
Record = dict[str, Any]


def stored_name(image: Path) -> str:
    """The name of an image's copy: the hash of its bytes, and its ending."""
    return f'{sha256(image)[:_DIGITS]}{image.suffix.lower()}'


def name_of_content(content: bytes, suffix: str) -> str:
    """As ``stored_name``, for an image that is no file yet."""
    return f'{hashlib.sha256(content).hexdigest()[:_DIGITS]}{suffix.lower()}'


def name_in_store(frame: Frame) -> str:
    """As ``stored_name``. A frame from a store has that name already, even if the store keeps no image of it."""
    return frame.path.name if STORED_FROM in frame.attributes else stored_name(frame.path)


class Contents:
    """Some files, known by their bytes. Only files of the same length are read."""

    def __init__(self, files: Iterable[Path]) -> None:
        by_length = _by_length(files)
        self._digests = cache(lambda length: set(map(sha256, by_length.get(length, ()))))

    def __contains__(self, file: Path) -> bool:
        digests = self._digests(file.stat().st_size)
        return bool(digests) and sha256(file) in digests


def originals(files: Iterable[Path]) -> dict[Path, Path]:
    """For each file that repeats the bytes of an earlier one, the first. Only files of the same length are read."""
    alike = [file for same in _by_length(files).values() if len(same) > 1 for file in same]
    first: dict[str, Path] = {}
    found = {file: first.setdefault(sha256(file), file) for file in alike}
    return {file: original for file, original in found.items() if original != file}


def _by_length(files: Iterable[Path]) -> dict[int, list[Path]]:
    by_length = defaultdict(list)
    for file in files:
        by_length[file.stat().st_size].append(file)
    return by_length


class FrameStore:
    """A folder of images that are named by their content, with an index of their labels."""

    def __init__(self, folder: Path, classes: Sequence[str]) -> None:
        self._images = folder / 'images'
        self._index = folder / 'memory.json'
        self._classes = list(classes)

    def record(self, frame: Frame) -> Record:
        """A frame as plain values, as the index and checkpoints hold it."""
        return dict(
            file=name_in_store(frame),
            source=frame.attributes.get(STORED_FROM, frame.path.name),
            size=list(frame.size) if frame.size else None,
            boxes=frame.boxes.tolist(),
            classes=[self._classes[label] for label in frame.labels],
            crowd=frame.crowd.tolist(),
            **({ORIGIN: 'model'} if frame.is_model_labelled else {}),
        )

    def check_record(self, frame: Frame) -> Record:
        """As ``record``, with what slices need. The memory is never scored, and does without that."""
        return dict(self.record(frame), attributes=scene_attributes(frame), areas=frame.areas.tolist())

    def copy_in(self, frame: Frame, record: Record) -> None:
        """Copy a frame's image into the store."""
        if frame.path != self._path(record):
            with atomic_writer(self._path(record)) as file:
                file.write(frame.path.read_bytes())

    def put(self, content: bytes, suffix: str) -> str:
        """Store the bytes of an image, and return its name."""
        name = name_of_content(content, suffix)
        with atomic_writer(self._images / name) as file:
            file.write(content)
        return name

    def files(self) -> list[Path]:
        """The stored images."""
        return sorted(self._images.glob('*'))

    def tasks(self) -> dict[str, list[Record]]:
        """What the index lists, if there is one."""
        if not self._index.is_file():
            return {}
        content = read_json(self._index)
        check_format(content, MEMORY_FORMAT, self._index)
        return content['tasks']

    def frames(self) -> list[Frame]:
        """The frames of all that the index lists."""
        return [self.frame(record) for records in self.tasks().values() for record in records]

    def frame(self, record: Record) -> Frame:
        """The frame of a record, with its image in this store."""
        return Frame(
            id=record['file'],
            path=self._path(record),
            size=(record['size'][0], record['size'][1]) if record['size'] else None,
            attributes={**record.get('attributes', {}), STORED_FROM: record['source']},
            boxes=np.array(record['boxes'], np.float64).reshape(-1, 4),
            labels=np.array([self._classes.index(name) for name in record['classes']], np.int64),
            crowd=np.array(record['crowd'], bool),
            stated_areas=np.array(record['areas'], np.float64) if 'areas' in record else None,
            is_model_labelled=ORIGIN in record,
        )

    def check(self, records: Sequence[Record]) -> None:
        """Refuse records whose images are missing or changed."""
        check_stored_images(map(self.frame, records))

    def keep_only(self, tasks: Mapping[str, Sequence[Record]]) -> None:
        """Write the index, and delete the images that it does not list."""
        write_json(self._index, dict(format=MEMORY_FORMAT, tasks=tasks))
        kept = {record['file'] for records in tasks.values() for record in records}
        for path in self.files():
            if path.name not in kept and _NAME.fullmatch(path.name):
                path.unlink()

    def _path(self, record: Record) -> Path:
        """A record comes from a run folder, so its name must not lead out of the store."""
        if not _NAME.fullmatch(str(record['file'])):
            raise InputError(f'A run lists the image {record["file"]!r}, which is no name that mmclad gives.')
        return self._images / record['file']


def check_stored_images(frames: Iterable[Frame]) -> None:
    """Refuse frames from a store whose images are missing or changed."""
    paths = dict.fromkeys(frame.path for frame in frames if STORED_FROM in frame.attributes)
    if bad := [path for path in paths if not path.is_file() or not sha256(path).startswith(path.stem)]:
        raise InputError(f'These images of the run are missing or damaged: {listing(bad, 3)}. Restore them.')
