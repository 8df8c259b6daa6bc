"""Follows objects through a video, and mends their boxes by what the other frames of each track show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np

from mmclad.boxes import Boxes
from mmclad.labelling.fusion import overlaps

MISSING_EXTRA = (
    "Video is labelled without tracks, which need trackers. In a clone of mmclad, run: pip install '.[tracking]'"
)
# In seconds. Over a longer step, mending gains nothing that a higher threshold would not, so tracks only give ids.
LONGEST_STEP = 0.25
_NEARBY = 0.55  # a box gets its track's mean score over so many seconds before and after, and such gaps are filled
_TAKEN = 0.5  # a gap is not filled where another box has this IoU

# A frame's place in the video, and a row of its boxes.
_Place = tuple[int, int]


def can_track() -> bool:
    """Whether the extra is installed."""
    return find_spec('trackers') is not None


def follow(found: Sequence[Boxes], seconds: Sequence[float], thresholds: np.ndarray, ids: Iterator[int]) -> list[Boxes]:
    """The boxes of a video's frames, with one of the ``ids`` for each track.

    Where the frames are close, a track has one class, a box that no neighbour confirms loses score, a faint one
    between sure ones gains, and short gaps are filled.
    """
    times = np.asarray(seconds, float)
    step = max(float(np.median(np.diff(times))), 1e-3) if len(times) > 1 else np.inf
    rows: list[list[tuple[np.ndarray, float, int, int]]] = [[] for _ in found]
    for track, id_ in zip(_tracks(found, thresholds, step), ids, strict=False):
        frames = np.array([frame for frame, _ in track])
        boxes = Boxes.join([found[frame][row : row + 1] for frame, row in track])
        if step <= LONGEST_STEP:
            frames, boxes = _mended(frames, boxes, times, found, reach=max(int(_NEARBY / step), 2))
        for frame, corners, score, label in zip(frames, boxes.xyxy, boxes.scores, boxes.labels, strict=True):
            rows[frame].append((corners, score, label, id_))
    return [Boxes(*zip(*part, strict=True)).surest_first() if part else Boxes() for part in rows]


def _tracks(found: Sequence[Boxes], thresholds: np.ndarray, step: float) -> list[list[_Place]]:
    """A tracker starts a track only at a sure box. Run backward, it also finds how the object came near."""
    successors: dict[_Place, _Place] = {}
    followers: set[_Place] = set()
    frames = range(len(found))
    for order in (frames, frames[::-1]) if len(found) > 1 else ():
        for earlier, later in map(sorted, _links(found, order, thresholds, step)):
            if earlier not in successors and later not in followers:
                successors[earlier] = later
                followers.add(later)
    tracks = []
    for start in ((frame, row) for frame in frames for row in range(len(found[frame]))):
        if start not in followers:
            tracks.append([start])
            while successor := successors.get(tracks[-1][-1]):
                tracks[-1].append(successor)
    return tracks


def _links(found: Sequence[Boxes], order: range, thresholds: np.ndarray, step: float) -> Iterator[Sequence[_Place]]:
    """Pairs of boxes that come in turn in a track of C-BIoU (Yang et al., 2023), which suits low frame rates."""
    from supervision import Detections
    from trackers import CBIoUTracker

    tracker = CBIoUTracker(
        frame_rate=1 / step,
        track_activation_threshold=0.5,
        high_conf_det_threshold=0.5,
        minimum_consecutive_frames=1,
    )
    by_id = defaultdict(list)
    for frame in order:
        boxes = found[frame]
        is_sure = boxes.scores >= thresholds[boxes.labels]
        # The tracker may reorder the boxes, so each has its row in the place of a class.
        given = Detections(boxes.xyxy, confidence=np.where(is_sure, 0.9, 0.3), class_id=np.arange(len(boxes)))
        tracked: Any = tracker.update(given)
        for id_, row in zip(tracked.tracker_id, tracked.class_id, strict=True) if len(tracked) else ():
            if id_ >= 0:
                by_id[id_].append((frame, int(row)))
    for places in by_id.values():
        yield from pairwise(places)


def _mended(
    frames: np.ndarray, boxes: Boxes, times: np.ndarray, found: Sequence[Boxes], reach: int
) -> tuple[np.ndarray, Boxes]:
    """One track's frames and boxes, with one class, no short gaps, and scores from the frames within ``reach``."""
    span = np.arange(frames[0], frames[-1] + 1)
    corners = np.stack([np.interp(times[span], times[frames], edge) for edge in boxes.xyxy.T], axis=1)
    is_seen = np.isin(span, frames)
    scores = np.zeros(len(span))
    scores[is_seen] = boxes.scores
    sums, counts = (np.convolve(row, np.ones(2 * reach + 1))[reach:-reach] for row in (scores, np.ones(len(span))))
    # A short track counts as if it were missed in a few more frames.
    smoothed = sums / np.maximum(counts, min(reach + 2, len(found)))

    after = frames.searchsorted(span)
    is_kept = is_seen | (frames[after] - frames[after - 1] <= reach + 1)
    for row in np.flatnonzero(is_kept & ~is_seen):
        is_kept[row] = not (overlaps(corners[row, None], found[span[row]].xyxy) >= _TAKEN).any()
    label = np.bincount(boxes.labels, boxes.scores).argmax()
    return span[is_kept], Boxes(corners, smoothed, np.full(len(span), label))[is_kept]
