"""Puts the images of several domains together, to score them as one set."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from mmclad.datasets.frames import Frame, distinct_frames
from mmclad.evaluation.detections import Detections


@dataclass(frozen=True)
class Predicted:
    """Labelled frames, and what one model found on them."""

    frames: Sequence[Frame]
    found: Detections

    def of_labels(self, labels: Sequence[int]) -> 'Predicted':
        """Without the detections of other classes, which cannot be judged where nobody labelled those."""
        return Predicted(self.frames, self.found.only(np.isin(self.found.labels, labels)))


def pool(parts: Sequence[Predicted]) -> Predicted:
    """The frames of all parts in turn, with their detections."""
    starts = np.cumsum([0, *(len(part.frames) for part in parts)])
    moved = [replace(part.found, images=part.found.images + start) for part, start in zip(parts, starts, strict=False)]
    return Predicted([frame for part in parts for frame in part.frames], _joined(moved))


def pool_distinct(parts: Sequence[Predicted], labels: Sequence[Sequence[int]]) -> Predicted:
    """Each image once, with the boxes and detections of the ``labels`` of every part that has it."""
    frames = distinct_frames(frame for part in parts for frame in part.frames)
    places = {frame.path: place for place, frame in enumerate(frames)}
    is_taken, moved = np.zeros((len(frames), 1 + max(max(part, default=0) for part in labels)), bool), []
    for part, labelled in zip(parts, labels, strict=True):
        found, images = part.of_labels(labelled).found, np.array([places[frame.path] for frame in part.frames])
        is_first = np.zeros(len(images), bool)
        is_first[np.unique(images, return_index=True)[1]] = True
        is_new = is_first[found.images] & ~is_taken[images[found.images], found.labels]
        moved.append(replace(found, images=images[found.images]).only(is_new))
        is_taken[images[:, None], np.array(labelled, int)] = True
    return Predicted(frames, _joined(moved))


def _joined(parts: Sequence[Detections]) -> Detections:
    return Detections(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Detections)))
