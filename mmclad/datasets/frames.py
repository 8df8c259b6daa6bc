"""The table of frames that a reader makes of an annotation file, and their attributes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmclad.config.names import tidy_name
from mmclad.errors import printable

ImageId = int | str
Size = tuple[int, int]  # width and height

# New labels for the boxes that are not learned.
LEFT_OUT = -1
IGNORED = -2
# KITTI's name for regions that were not labelled. It survives conversion to other formats.
DONT_CARE = 'dontcare'
# The attribute with the name that an image had before a labelling tool put a random prefix on it.
FIRST_NAME = 'name before upload'

# The name that an image had before a run stored it.
STORED_FROM = 'stored from'
_OF_THE_FILE = frozenset(
    ('id', 'file_name', 'name', 'image', 'width', 'height', 'size', 'coco_url', 'flickr_url', FIRST_NAME, STORED_FROM)
)
_LONGEST = 200  # a longer value is a link or an embedded file


@dataclass(frozen=True, eq=False, slots=True)
class Frame:
    """One image and its boxes."""

    id: ImageId
    path: Path
    size: Size | None  # where it is known
    attributes: Mapping[str, Any]
    boxes: np.ndarray  # rows of x, y, width, height, in pixels
    labels: np.ndarray  # indices into the class names of the table or scenario that holds the frame
    crowd: np.ndarray
    tracks: tuple[str, ...] = ()  # the ids that follow its objects through a video
    is_measured: bool = False  # its size was read from the image, and not from the labels
    stated_areas: np.ndarray | None = None  # COCO's `area` of each box, which is that of its mask if it has one
    # A model drew some of its boxes. They may be trained on and remembered, and never count as the truth.
    is_model_labelled: bool = False

    @classmethod
    def unlabelled(cls, id_: ImageId, path: Path) -> 'Frame':
        """A frame with no boxes."""
        return cls(id_, path, None, {}, np.empty((0, 4)), np.empty(0, np.int64), np.empty(0, bool))

    def only(self, kept: np.ndarray) -> 'Frame':
        """The frame with only the boxes that ``kept`` picks."""
        areas = None if self.stated_areas is None else self.stated_areas[kept]
        return replace(
            self, boxes=self.boxes[kept], labels=self.labels[kept], crowd=self.crowd[kept], stated_areas=areas
        )

    def of_size(self, size: Size) -> 'Frame':
        """The frame with the size that was read from its image. This is much quicker than ``replace``."""
        rest = self.attributes, self.boxes, self.labels, self.crowd, self.tracks, True, self.stated_areas
        return Frame(self.id, self.path, size, *rest, self.is_model_labelled)

    def scaled_to(self, size: Size) -> 'Frame':
        """The frame with the size that was read from its image, and with its boxes scaled to that."""
        factors = np.divide(size, self.size or size)
        areas = None if self.stated_areas is None else self.stated_areas * factors.prod()
        return replace(self, size=size, boxes=self.boxes * np.tile(factors, 2), stated_areas=areas, is_measured=True)

    def plus(
        self, boxes: np.ndarray, labels: np.ndarray, crowd: np.ndarray, areas: np.ndarray | None = None
    ) -> 'Frame':
        """The frame with more boxes."""
        return replace(
            self,
            boxes=np.r_[self.boxes, boxes],
            labels=np.r_[self.labels, labels],
            crowd=np.r_[self.crowd, crowd],
            stated_areas=np.r_[self.areas, boxes[:, 2] * boxes[:, 3] if areas is None else areas],
        )

    @property
    def areas(self) -> np.ndarray:
        """The area of each object in pixels: what the labels state, or else that of its box."""
        return self.boxes[:, 2] * self.boxes[:, 3] if self.stated_areas is None else self.stated_areas

    @property
    def ignored_boxes(self) -> np.ndarray:
        """The ignored regions, each once, although one that is ignored for all classes is listed for each."""
        return np.unique(self.boxes[self.crowd], axis=0) if self.crowd.any() else self.boxes[:0]


@dataclass(frozen=True)
class FrameTable:
    """The frames of a set of labels, and the classes that their labels stand for."""

    classes: list[str]
    category_ids: Sequence[ImageId]  # the file's id of each class
    frames: list[Frame]
    scored_boxes: int = 0  # how many boxes carry a detector's score
    warnings: Sequence[str] = ()  # what the reader left out or repaired
    doubts: Sequence[str] = ()  # signs that the boxes are misplaced, which stop a run unless a person has reviewed them
    sources: Sequence[Path] = ()  # the label files and videos that were read, or that the warnings count

    @property
    def is_labelled(self) -> bool:
        """Whether any frame has a box."""
        return any(len(frame.boxes) for frame in self.frames)


class BoxColumns(NamedTuple):
    """The boxes of several frames, with a row for each."""

    owners: np.ndarray  # indices into the frames
    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> 'BoxColumns':
        """Those of each frame in turn."""
        return cls(
            np.arange(len(frames)).repeat([len(frame.boxes) for frame in frames]),
            np.concatenate([np.empty((0, 4)), *(frame.boxes for frame in frames)]),
            np.concatenate([np.empty(0, np.int64), *(frame.labels for frame in frames)]),
            np.concatenate([np.empty(0, bool), *(frame.crowd for frame in frames)]),
        )


def frames_where(frames: Sequence[Frame], is_kept: np.ndarray) -> list[Frame]:
    """The frames that a mask picks."""
    return [frames[index] for index in np.flatnonzero(is_kept).tolist()]


def relabel(frame: Frame, new_labels: np.ndarray, classes: int) -> Frame:
    """Give each box its new label, or LEFT_OUT or IGNORED. An ignored box becomes a crowd of every class."""
    rows, labels, crowd = relabelled_rows(new_labels[frame.labels], frame.crowd, classes)
    return replace(frame.only(rows), labels=labels, crowd=crowd)


def relabelled_rows(labels: np.ndarray, crowd: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which box each row is after relabelling, and the rows' labels and crowd flags. Ignored boxes come last."""
    kept = np.flatnonzero(labels >= 0)
    ignored = np.flatnonzero(labels == IGNORED)
    return (
        np.concatenate([kept, ignored.repeat(classes)]),
        np.concatenate([labels[kept], np.tile(np.arange(classes), len(ignored))]),
        np.concatenate([crowd[kept], np.ones(len(ignored) * classes, bool)]),
    )


def distinct_frames(frames: Iterable[Frame]) -> list[Frame]:
    """One frame for each image, with the boxes of every class that any of its frames labels."""
    by_path: dict[Path, Frame] = {}
    for frame in frames:
        if (earlier := by_path.setdefault(frame.path, frame)) is not frame:
            more = frame.only(~np.isin(frame.labels, earlier.labels))
            by_path[frame.path] = earlier.plus(more.boxes, more.labels, more.crowd, more.areas)
    return list(by_path.values())


def scene_attributes(frame: Frame) -> dict[str, str]:
    """A frame's attributes as text, without those that describe its file and those that are blank."""
    texts = {
        key: str(value) for key, value in frame.attributes.items() if key not in _OF_THE_FILE and value is not None
    }
    tidied = {printable(key): printable(tidy_name(text)) for key, text in texts.items() if len(text) <= _LONGEST}
    return {key: text for key, text in tidied.items() if text}
