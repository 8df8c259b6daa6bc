"""The two types that any detector meets mmclad with: ``Boxes``, and the ``Detector`` protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

# Files hold boxes and scores with this many decimals. Scoring rounds alike, so that a file gives the same scores again.
_BOX_DECIMALS = 4
_SCORE_DECIMALS = 9


@dataclass(frozen=True, eq=False, init=False)
class Boxes:
    """What a detector found in one image."""

    xyxy: np.ndarray  # rows of left, top, right and bottom, in pixels
    scores: np.ndarray
    labels: np.ndarray  # indices into the detector's classes
    track_ids: np.ndarray | None

    def __init__(
        self, xyxy: ArrayLike = (), scores: ArrayLike = (), labels: ArrayLike = (), track_ids: ArrayLike | None = None
    ) -> None:
        vars(self).update(
            xyxy=np.array(xyxy, np.float64).reshape(-1, 4),
            scores=np.array(scores, np.float64).round(_SCORE_DECIMALS),
            labels=np.array(labels, np.int64),
            track_ids=None if track_ids is None else np.array(track_ids, np.int64),
        )
        if not (len(self.xyxy),) == self.scores.shape == self.labels.shape:
            raise ValueError(f'{len(self.xyxy)} boxes have {self.scores.size} scores and {self.labels.size} labels')

    @classmethod
    def from_xywh(cls, xywh: ArrayLike, scores: ArrayLike, labels: ArrayLike) -> 'Boxes':
        """From rows of left, top, width and height, as COCO has them."""
        corners = np.array(xywh, np.float64).reshape(-1, 4)
        corners[:, 2:] += corners[:, :2]
        return cls(corners, scores, labels)

    @classmethod
    def of(cls, found: Any) -> 'Boxes':
        """From ``Boxes``, or from anything with the fields of ``supervision.Detections``."""
        if isinstance(found, Boxes):
            return found
        if not len(found.xyxy):  # supervision leaves the other fields of an empty result unset
            return cls()
        return cls(found.xyxy, found.confidence, found.class_id, getattr(found, 'tracker_id', None))

    @classmethod
    def join(cls, parts: Sequence['Boxes']) -> 'Boxes':
        """The boxes of all parts in turn, without track ids."""
        columns = ([part.xyxy, part.scores, part.labels] for part in (cls(), *parts))
        return cls(*map(np.concatenate, zip(*columns, strict=True)))

    @property
    def xywh(self) -> np.ndarray:
        """Rows of left, top, width and height."""
        return np.hstack([self.xyxy[:, :2], self.xyxy[:, 2:] - self.xyxy[:, :2]]).round(_BOX_DECIMALS)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice) -> 'Boxes':
        track_ids = None if self.track_ids is None else self.track_ids[rows]
        return Boxes(self.xyxy[rows], self.scores[rows], self.labels[rows], track_ids)

    def above(self, thresholds: ArrayLike) -> 'Boxes':
        """Those whose score reaches a threshold: one for all, or one for each class."""
        least = np.asarray(thresholds)
        return self[self.scores >= (least[self.labels] if least.ndim else least)]

    def relabelled(self, labels: np.ndarray) -> 'Boxes':
        """With the new label that ``labels`` has for each old one. Those that get -1 are left out."""
        return Boxes(self.xyxy, self.scores, labels[self.labels], self.track_ids)[labels[self.labels] >= 0]

    def surest_first(self) -> 'Boxes':
        """The same boxes, by falling score."""
        return self[np.argsort(-self.scores, kind='stable')]


@runtime_checkable
class Detector(Protocol):
    """Anything that finds objects: a run, a public model, an ONNX graph, or a user's own object.

    It owns its preprocessing. In place of ``Boxes`` it may give anything that ``Boxes.of`` takes.
    """

    @property
    def classes(self) -> Sequence[str]:
        """The name of each label."""

    def __call__(self, images: Sequence[np.ndarray]) -> Sequence[Any]:
        """The boxes in each image, which is height by width by RGB, in uint8."""
