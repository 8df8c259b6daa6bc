"""Chooses the frames to hold out: whole clips by their names, so that every class can be scored."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from mmclad.datasets.formats.finder import natural_order
from mmclad.datasets.frames import FIRST_NAME, STORED_FROM, Frame, frames_where

_CLIP_ATTRIBUTES = ('video_id', 'videoname', 'video_name', 'video', 'sequence', 'seq_id', 'clip')
_ROBOFLOW_ENDING = re.compile(r'_[a-z]+\.rf\.[0-9a-f]+$')  # it marks copies of one image
_MOST_HELD_OUT = 0.5

# With fewer images, or fewer boxes of a class, a score says little about other footage.
ENOUGH = 20


def hold_out(frames: Sequence[Frame], fraction: float) -> tuple[list[Frame], list[Frame]]:
    """The frames to train on, and about ``fraction`` of them to hold out."""
    ordered = sorted(frames, key=lambda frame: natural_order(_first_path(frame)))
    wanted = max(round(fraction * len(ordered)), 1)
    clips: dict[object, list[Frame]] = defaultdict(list)
    for frame in ordered:
        clips[_clip(frame)].append(frame)

    held: list[Frame] = []
    for clip in reversed(clips.values()):
        if len(held) < wanted and len(held) + len(clip) <= max(_MOST_HELD_OUT * len(ordered), wanted):
            held += clip
    if 2 * len(held) < wanted:
        last_names = {_source(frame) for frame in ordered[-wanted:]}
        held = [frame for frame in ordered if _source(frame) in last_names]
    chosen = set(held)
    return [frame for frame in ordered if frame not in chosen], [frame for frame in ordered if frame in chosen]


def shared_tracks(frames: Sequence[Frame], others: Sequence[Frame]) -> list[set[str]]:
    """For each of the frames, the ids of its tracks that appear in the others too."""
    theirs = {(_named_clip(frame), track) for frame in others for track in frame.tracks}
    return [{track for track in frame.tracks if (_named_clip(frame), track) in theirs} for frame in frames]


def source_name(frame: Frame) -> str:
    """The stem that an image had before a tool renamed it, or a run stored it."""
    name = Path(frame.attributes.get(STORED_FROM, _first_path(frame))).stem
    return _ROBOFLOW_ENDING.sub('', name)


def box_counts(frames: Sequence[Frame], classes: int) -> np.ndarray:
    """The boxes of each class (columns) in each frame (rows). Crowds and ignored regions are not scored, or counted."""
    counts = [np.bincount(frame.labels[~frame.crowd], minlength=classes) for frame in frames]
    return np.array(counts, np.int64).reshape(len(frames), classes)


def spread(frames: Sequence[Frame], count: int) -> list[Frame]:
    """At most ``count`` frames, evenly through the footage, in an order of which any start is spread evenly too."""
    places = np.unique(np.linspace(0, len(frames) - 1, min(count, len(frames))).round().astype(int))
    golden = np.arange(len(places)) * (5**0.5 - 1) / 2 % 1
    return [frames[place] for place in places[golden.argsort().argsort()]]


def covering_sample(frames: Sequence[Frame], count: int, classes: int, beside: Sequence[Frame] = ()) -> list[Frame]:
    """At most ``count`` frames that cover the footage's classes, and are otherwise spread evenly through it."""
    return cover(list(dict.fromkeys([*spread(frames, count), *spread(frames, len(frames))])), count, classes, beside)


def cover(
    frames: Sequence[Frame], count: int, classes: int, beside: Sequence[Frame] = (), newest: Collection[Frame] = ()
) -> list[Frame]:
    """At most ``count`` of the frames, in their order: those that the classes need, and then the earliest.

    The class with the fewest boxes so far picks the next frame, and the rarer class wins a tie. A class picks until
    it is in ``ENOUGH`` images. The frames ``beside`` are in the set already, and take room from all but the picks.
    Where the classes allow it, the ``newest`` frames keep the share that they have among the earliest.
    """
    counts = box_counts(frames, classes)
    held = box_counts(beside, classes)
    boxes = held.sum(0)
    images = (held > 0).sum(0)
    has_class = counts > 0
    left = has_class.sum(0)
    is_chosen = np.zeros(len(frames), bool)
    room = max(count - len(beside), 0)
    if (images + has_class[:room].sum(0) >= np.minimum(images + left, ENOUGH)).all():
        return list(frames[:room])

    is_newest = np.array([frame in newest for frame in frames], int)
    places = np.bincount(is_newest[:room], minlength=2)  # what is left of the share of the older frames, and the newest
    for _ in range(count):
        if not len(short := np.flatnonzero((images < ENOUGH) & (left > 0))):
            break
        label = short[np.lexsort((left[short], boxes[short]))[0]]
        offered = np.flatnonzero(has_class[:, label] & ~is_chosen)
        # A frame counts first for the new classes that it brings, and last for the boxes that are still needed.
        new_classes = has_class[offered][:, boxes == 0].sum(1)
        needed_boxes = np.minimum(counts[offered], (ENOUGH - boxes).clip(0)).sum(1)
        best = offered[np.lexsort((-needed_boxes, places[is_newest[offered]] <= 0, -new_classes))[0]]
        is_chosen[best] = True
        places[is_newest[best]] = places[is_newest[best]] - 1
        boxes = boxes + counts[best]
        images = images + has_class[best]
        left = left - has_class[best]
    fillers = [np.flatnonzero(~is_chosen & (is_newest == age))[: max(free, 0)] for age, free in enumerate(places)]
    is_chosen[np.sort(np.concatenate(fillers))[: max(room - is_chosen.sum(), 0)]] = True
    return frames_where(frames, is_chosen)


def hold_out_each_class(
    train: Sequence[Frame], held: Sequence[Frame], fraction: float, classes: int
) -> tuple[list[Frame], list[Frame]]:
    """Hold out more frames for each class that got under half of its share, rare classes first.

    A class's share is ``fraction`` of the images that have it, up to ``ENOUGH``. Each class keeps a training image.
    """
    frames = [*train, *held]
    has_class = box_counts(frames, classes) > 0
    is_held = np.arange(len(frames)) >= len(train)
    for label in has_class.sum(0).argsort(kind='stable'):
        share = min(round(fraction * has_class[:, label].sum()), ENOUGH)
        got = has_class[is_held, label].sum()
        if 2 * got < share:
            offered = frames_where(frames, has_class[:, label] & ~is_held)
            taken = set(hold_out(offered, (share - got) / len(offered))[1])
            widened = is_held | [frame in taken for frame in frames]
            if (has_class[~widened].any(0) == has_class[~is_held].any(0)).all():
                is_held = widened
    return frames_where(frames, ~is_held), frames_where(frames, is_held)


def _named_clip(frame: Frame) -> object:
    return next((frame.attributes[key] for key in _CLIP_ATTRIBUTES if key in frame.attributes), None)


def _first_path(frame: Frame) -> Path:
    return frame.path.with_name(frame.attributes[FIRST_NAME]) if FIRST_NAME in frame.attributes else frame.path


def _source(frame: Frame) -> tuple[Path, str]:
    return frame.path.parent, source_name(frame)


def _clip(frame: Frame) -> object:
    """What the labels call its video, or else its folder and its name without the frame number."""
    if (named := _named_clip(frame)) is not None:
        return named
    folder, name = _source(frame)
    return folder, name.rstrip('0123456789')
