"""A detector's boxes for a list of frames, and their COCO results format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.boxes import Boxes
from mmclad.datasets.formats.records import Records, decode_json, id_key
from mmclad.datasets.frames import Frame, FrameTable, ImageId, distinct_frames
from mmclad.files import without_collection


@dataclass(frozen=True)
class Detections:
    """The ``Boxes`` of a list of frames as one table, which scoring needs to be quick."""

    images: np.ndarray  # indices into the frames
    boxes: np.ndarray  # rows of x, y, width, height
    scores: np.ndarray
    labels: np.ndarray

    @classmethod
    def join(cls, per_image: Sequence[Boxes]) -> 'Detections':
        """Gather the detections of each image in turn."""
        images = np.repeat(np.arange(len(per_image)), list(map(len, per_image)))
        boxes = np.concatenate([found.xywh for found in per_image])
        scores = np.concatenate([found.scores for found in per_image])
        return cls(images, boxes, scores, np.concatenate([found.labels for found in per_image]))

    @classmethod
    def concatenate(cls, parts: Sequence['Detections']) -> 'Detections':
        """The rows of all parts in turn, which are of the same frames."""
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    @classmethod
    @without_collection()
    def read(cls, path: Path, truth: FrameTable) -> 'Detections':
        """Read a COCO results file that refers to the images and categories of ``truth``."""
        content = decode_json(path)
        records = Records(content.get('annotations') if isinstance(content, dict) else content, path, 'predictions')
        images, labels = id_positions(truth)
        return cls(
            records.references('image_id', images, 'the images of the ground truth'),
            records.numbers('bbox', (4,)),
            records.numbers('score'),
            records.references('category_id', labels, 'the categories of the ground truth'),
        )

    @classmethod
    def from_lists(cls, lists: Mapping[str, list[Any]]) -> 'Detections':
        """Those that ``as_lists`` gave."""
        images, labels = (np.array(lists[key], np.int64) for key in ('images', 'labels'))
        return cls(images, np.array(lists['boxes'], float).reshape(-1, 4), np.array(lists['scores'], float), labels)

    @property
    def size(self) -> int:
        """How many there are."""
        return len(self.scores)

    def as_lists(self) -> dict[str, list[Any]]:
        """Each column as plain values."""
        return {key: column.tolist() for key, column in vars(self).items()}

    def of_image(self, index: int) -> Boxes:
        """Those of one image."""
        kept = self.images == index
        return Boxes.from_xywh(self.boxes[kept], self.scores[kept], self.labels[kept])

    def per_image(self, count: int) -> list[Boxes]:
        """Those of each of the first ``count`` images."""
        order = np.argsort(self.images, kind='stable')
        rows = np.split(order, self.images[order].searchsorted(np.arange(1, count + 1)))
        return [Boxes.from_xywh(self.boxes[kept], self.scores[kept], self.labels[kept]) for kept in rows[:count]]

    def only(self, kept: np.ndarray) -> 'Detections':
        """The detections that ``kept`` picks."""
        rows = np.arange(len(self.scores))[kept]
        return Detections(self.images[rows], self.boxes.take(rows, axis=0), self.scores[rows], self.labels[rows])

    def above(self, thresholds: np.ndarray) -> 'Detections':
        """Those whose score reaches their class's threshold."""
        return self.only(self.scores >= thresholds[self.labels])

    def relabelled(self, labels: np.ndarray) -> 'Detections':
        """With the new label that ``labels`` has for each old one. Those that get -1 are left out."""
        return replace(self, labels=labels[self.labels]).only(labels[self.labels] >= 0)

    def to_coco(self, frames: Sequence[Frame], category_ids: Sequence[ImageId]) -> list[dict[str, Any]]:
        """The detections as a COCO results list."""
        columns = (self.images.tolist(), self.labels.tolist(), self.boxes.tolist(), self.scores.tolist())
        return [
            dict(image_id=frames[image].id, category_id=category_ids[label], bbox=box, score=score)
            for image, label, box, score in zip(*columns, strict=True)
        ]


@dataclass(frozen=True)
class Predicted:
    """Labelled frames, and what one model found on them."""

    frames: Sequence[Frame]
    found: Detections

    def of_labels(self, labels: Sequence[int]) -> 'Predicted':
        """Without the detections of other classes, which cannot be judged where nobody labelled those."""
        return Predicted(self.frames, self.found.only(np.isin(self.found.labels, labels)))


def id_positions(truth: FrameTable) -> tuple[dict[str, int], dict[str, int]]:
    """The place of each image's id in the table, and that of each category's."""
    return (
        {id_key(frame.id): index for index, frame in enumerate(truth.frames)},
        {id_key(id_): label for label, id_ in enumerate(truth.category_ids)},
    )


def pool(parts: Sequence[Predicted]) -> Predicted:
    """The frames of all parts in turn, with their detections."""
    starts = np.cumsum([0, *(len(part.frames) for part in parts)])
    moved = [replace(part.found, images=part.found.images + start) for part, start in zip(parts, starts, strict=False)]
    return Predicted([frame for part in parts for frame in part.frames], Detections.concatenate(moved))


def pool_distinct(parts: Sequence[Predicted], labels: Sequence[Sequence[int]]) -> Predicted:
    """Each image once, with the boxes and detections of the ``labels`` of every part that has it."""
    frames = distinct_frames(frame for part in parts for frame in part.frames)
    places = {frame.path: place for place, frame in enumerate(frames)}
    is_taken = np.zeros((len(frames), 1 + max(max(part, default=0) for part in labels)), bool)
    moved = []
    for part, labelled in zip(parts, labels, strict=True):
        found = part.of_labels(labelled).found
        images = np.array([places[frame.path] for frame in part.frames])
        is_first = np.zeros(len(images), bool)
        is_first[np.unique(images, return_index=True)[1]] = True
        is_new = is_first[found.images] & ~is_taken[images[found.images], found.labels]
        moved.append(replace(found, images=images[found.images]).only(is_new))
        is_taken[images[:, None], np.array(labelled, int)] = True
    return Predicted(frames, Detections.concatenate(moved))
