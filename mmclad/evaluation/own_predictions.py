"""Tells labels that are a model's own predictions. Scored on those, it would be perfect, and any update worse."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmclad.boxes import Boxes
from mmclad.datasets.frames import Frame

# In pixels. Exports round a corner to a hundredth, or to a whole pixel.
_EXACT = 0.06
_ROUNDED = 0.55
# Frames of a video are predicted before they are encoded, which moves a box by about this share of its side.
_ENCODED = 0.01
# A box that is further off, as a share of its side, was drawn or moved by someone.
_CORRECTED = 0.15
_MOST = 0.8
_FEWEST_BOXES = 10


@dataclass(frozen=True)
class OwnPredictions:
    """Which frames have only the boxes that the model finds there."""

    is_own: np.ndarray
    is_all: bool  # so many of the boxes are the model's that nobody can have drawn them

    @classmethod
    def of(cls, frames: Sequence[Frame], found: Sequence[Boxes]) -> 'OwnPredictions':
        """Compare the frames' labels with what a model ``found`` on each."""
        offsets = [_offsets(frame, boxes) for frame, boxes in zip(frames, found, strict=True)]
        is_own = np.array([len(part) > 0 and (abs(part) <= _EXACT).all() for part in offsets], bool)
        every = np.concatenate([np.empty((0, 4)), *offsets])
        is_matched = np.isfinite(every).all(1)
        boxes = np.concatenate([np.empty((0, 4)), *(frame.boxes[~frame.crowd] for frame in frames)])
        # The same box in many frames, as of a parked car, is only one coincidence.
        if len(np.unique(boxes, axis=0)) < _FEWEST_BOXES or is_matched.mean() < _MOST:
            return cls(is_own, is_all=False)
        # A format may cut the fractions off, or count pixels from 1.
        shift = np.median(every[is_matched], axis=0).clip(-1, 1)
        sides = np.tile(boxes[:, 2:], 2)
        is_near = (abs(every - shift) <= np.maximum(_ENCODED * sides, _ROUNDED)).all(1)
        # Someone who accepts most boxes of a good model, and corrects one in nearly every image, has reviewed them.
        is_corrected = (abs(every - shift) > np.maximum(_CORRECTED * sides, _ROUNDED)).any(1)
        images = np.repeat(np.arange(len(frames)), list(map(len, offsets)))
        is_reviewed = len(set(images[is_corrected])) >= _MOST * len(set(images))
        is_all = bool(is_near.mean() >= _MOST) and not is_reviewed
        return cls(is_own | is_all, is_all)


def _offsets(frame: Frame, found: Boxes) -> np.ndarray:
    """For each object, how far its corners are from those of the nearest detection of its class."""
    objects = frame.only(~frame.crowd)
    if not len(found):
        return np.full((len(objects.boxes), 4), np.inf)
    offsets = objects.boxes[:, None] - found.xywh
    offsets[..., 2:] += offsets[..., :2]
    offsets[objects.labels[:, None] != found.labels] = np.inf
    return offsets[np.arange(len(offsets)), abs(offsets).max(2).argmin(1)]
