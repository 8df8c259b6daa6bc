"""Chooses the footage to hold out by its names: whole clips, or one block at the end."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mmclad.datasets.attributes import STORED_FROM
from mmclad.datasets.frames import FIRST_NAME, Frame

_CLIP_ATTRIBUTES = ('video_id', 'videoname', 'video_name', 'video', 'sequence', 'seq_id', 'clip')
_ROBOFLOW_ENDING = re.compile(r'_[a-z]+\.rf\.[0-9a-f]+$')  # it marks copies of one image
_MOST_HELD_OUT = 0.5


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


def natural_order(path: Path) -> list[int | str]:
    """A sort key that puts frame_9 before frame_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r'([0-9]+)', str(path)))]


def source_name(frame: Frame) -> str:
    """The stem that an image had before a tool renamed it, or a run stored it."""
    name = Path(frame.attributes.get(STORED_FROM, _first_path(frame))).stem
    return _ROBOFLOW_ENDING.sub('', name)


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
