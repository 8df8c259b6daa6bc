"""Decodes the frames that labels name in a video file, where they are not on disk as images."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mmclad.datasets.formats.finder import files_under, path_parts
from mmclad.datasets.frames import Frame, FrameTable, Size
from mmclad.datasets.images import VIDEO_SUFFIXES
from mmclad.errors import InputError, listing
from mmclad.files import portable_path, sha256
from mmclad.files.scratch import command_folder

# The fields of an image record that hold its frame's number. The first is the one that mmclad writes.
_NUMBER_FIELDS = ('frame', 'frame_id', 'frame_index', 'frame_idx', 'frame_number', 'frame_num')
_NUMBERED_NAME = re.compile(r'(.*?)[ _.-]*(frame)?[ _-]*([0-9]{1,9})', re.IGNORECASE)


class _Clip(NamedTuple):
    """What the video of some frames may be called."""

    video: str  # as the labels name it
    sequence: str
    prefix: str  # of the images' names, before their numbers
    folder: str
    is_video: bool  # whether the labels say that the images are frames


class _Decoded(NamedTuple):
    """The frames of a video that were written as images."""

    images: dict[int | None, tuple[Path, float | None]]  # the file and the time of each still, by its number
    size: Size
    stored_size: Size
    length: int  # how many frames the video has
    sure_frames: float  # how many of them surely have the numbers that they had before any damage
    other_tracks: int


def with_video_frames(table: FrameTable, labels: Path, root: Path) -> FrameTable:
    """The table with an image for each frame of a video under ``root``. The images go when the command ends."""
    one_a_folder = {str(frame.path).rpartition(os.sep)[0]: frame.path for frame in table.frames}
    if all(map(os.path.isfile, one_a_folder.values())):
        return table
    is_named = root.suffix.lower() in VIDEO_SUFFIXES and root.is_file()
    videos = [root] if is_named else [file for file in files_under(root) if file.suffix.lower() in VIDEO_SUFFIXES]
    clips = defaultdict(list)
    for frame in table.frames:
        if videos or 'video' in frame.attributes:
            clips[_clip(frame)].append(frame)
    replaced: dict[Frame, Frame] = {}
    warnings = list(table.warnings)
    used = []
    for clip, frames in clips.items():
        if None in map(_number, frames) or any(map(os.path.isfile, (frame.path for frame in frames))):
            continue
        video = root if is_named and len(clips) == 1 else _video_of(clip, videos, labels, len(clips) == 1)
        if video is None:
            if clip.video:
                warnings.append(f'Neither the video {clip.video} nor its frames are in {root}. Name it with --images.')
            continue
        numbers, decoded = _numbers_in(video, frames, labels)
        name = video.name if is_named else os.path.relpath(video, root)
        for frame, number in zip(frames, numbers, strict=True):
            replaced[frame] = _as_decoded(frame, name, number, decoded)
        used.append(video)
        if rest := decoded.length - len(set(numbers)):
            warnings.append(
                f'{rest} of the {decoded.length} frames of {video} are not in these labels, and are not used.'
            )
        if decoded.other_tracks:
            warnings.append(f'Left out {decoded.other_tracks} further video tracks of {video}.')
    frames = [replaced.get(frame, frame) for frame in table.frames]
    return replace(table, frames=frames, warnings=warnings, sources=[*table.sources, *used])


def _stated_number(frame: Frame) -> int | None:
    values = (str(frame.attributes.get(key)).strip().removesuffix('.0') for key in _NUMBER_FIELDS)
    return next((int(value) for value in values if value.isdecimal()), None)


def _number(frame: Frame) -> int | None:
    if (stated := _stated_number(frame)) is not None:
        return stated
    match = _NUMBERED_NAME.fullmatch(frame.path.stem)
    return int(match[3]) if match else None


def _clip(frame: Frame) -> _Clip:
    if video := frame.attributes.get('video'):
        return _Clip(str(video), '', '', '', True)
    match = _NUMBERED_NAME.fullmatch(frame.path.stem)
    is_video = _stated_number(frame) is not None or bool(match and match[2] and not match[1])
    return _Clip(
        '', str(frame.attributes.get('sequence', '')), match[1] if match else '', frame.path.parent.name, is_video
    )


def _video_of(clip: _Clip, videos: Sequence[Path], labels: Path, is_only_clip: bool) -> Path | None:
    """The video of a clip's name or of the label file's. Failing that the nearest, if the labels are plainly frames."""
    names = [clip.video, clip.sequence, clip.prefix]
    # A photo's name ends in a number too, as IMG_0012 does.
    if not clip.video and (clip.is_video or not clip.prefix):
        names += [clip.folder, labels.stem if is_only_clip else '']
    for name in filter(None, names):
        wanted = path_parts(portable_path(name))
        for depth in range(len(wanted), 0, -1):
            if found := [video for video in videos if wanted[-depth:] in _endings(video, depth)]:
                return _nearest(found, labels)
    if inside := [video for video in videos if clip.sequence and video.absolute().parent.name == clip.sequence]:
        return _nearest(inside, labels)
    return _nearest(videos, labels) if clip.is_video and is_only_clip and not clip.video else None


def _endings(video: Path, depth: int) -> list[tuple[str, ...]]:
    return [path_parts(path)[-depth:] for path in (video, video.with_suffix(''))]


def _nearest(videos: Sequence[Path], labels: Path) -> Path:
    shared = [len(Path(os.path.commonpath([video.absolute(), labels.absolute()])).parts) for video in videos]
    best = [video for video, depth in zip(videos, shared, strict=True) if depth == max(shared)]
    if len(best) > 1:
        raise InputError(
            f'{labels} labels the frames of a video, which could be {listing(best, 3)}. Name it with --images.'
        )
    return best[0]


def _numbers_in(video: Path, frames: Sequence[Frame], labels: Path) -> tuple[list[int], _Decoded]:
    """Each frame's number in the video, from 0. Numbers that could as well count something else are refused."""
    numbers = [_number(frame) or 0 for frame in frames]
    decoded = _decoded(video, frozenset(numbers), command_folder('labelled frames'))
    first = min(numbers)
    last = max(numbers)
    if first > 0 and last == decoded.length:  # they count from 1
        numbers = [number - 1 for number in numbers]
        decoded = _decoded(video, frozenset(numbers), command_folder('labelled frames'))
    elif last < decoded.length - 1 and len(set(numbers)) == last - first + 1 and 'frame' not in frames[0].attributes:
        # So ffmpeg and scripts number the frames that they cut out, also when they take only one a second.
        attributes = frames[0].attributes
        is_stated = 'video' in attributes or (_stated_number(frames[0]) is not None and 'video_id' not in attributes)
        if first == 1 or (first == 0 and not is_stated):
            raise InputError(
                f'{labels} names images {first} to {last}, which are not on disk, and {video} has {decoded.length} '
                'frames. So it is unclear which frames they were. Give the images, or give each image record the '
                'number of its frame, from 0, as "frame".'
            )
    is_smeared = any(number < decoded.length and number not in decoded.images for number in numbers)
    if is_smeared or max(numbers) >= decoded.sure_frames:
        raise InputError(f'{video} is damaged, so the boxes of {labels} would land on other frames. Copy it again.')
    if max(numbers) >= decoded.length:
        raise InputError(
            f'{labels} labels frame {last} of {video}, which has only {decoded.length}. Give the video that was '
            'labelled, whole and at the same frame rate.'
        )
    return numbers, decoded


@lru_cache(maxsize=1024)  # a command reads its labels more than once, and has a folder of its own
def _decoded(path: Path, numbers: frozenset[int], folder: Path) -> _Decoded:
    from mmclad.datasets.video import Progress, Video  # only now, since most labels are of images

    video = Video(path)
    progress = Progress()
    # The name decides which clips are held out, so it must be the same when a run resumes.
    place = folder / f'{path.stem}-{sha256(path)[:12]}'
    images = {}
    size = video.stored_size
    for still in video.frames_at(numbers, progress):
        assert still.pixels is not None
        image = place / still.name
        images[still.number] = image, still.seconds
        size = still.pixels.shape[1], still.pixels.shape[0]
        try:
            place.mkdir(exist_ok=True)
            image.write_bytes(still.content())
        except OSError as error:
            raise InputError(
                f'Cannot write the frames of {path} to {folder.parent}: {error.strerror}. Set TMPDIR to a folder '
                'with room.'
            ) from error
    return _Decoded(images, size, video.stored_size, progress.frames, progress.before_loss, video.other_tracks)


def _as_decoded(frame: Frame, video: str, number: int, decoded: _Decoded) -> Frame:
    image, seconds = decoded.images[number]
    frame = replace(
        frame, path=image, attributes={**frame.attributes, 'video': video, 'frame': number, 'seconds': seconds}
    )
    if frame.is_measured:  # its boxes are fractions or percentages
        return replace(frame, size=frame.size or (1, 1)).scaled_to(decoded.size)
    if decoded.size != decoded.stored_size and frame.size in (None, decoded.stored_size):
        return replace(frame, size=decoded.stored_size).scaled_to(decoded.size)
    return frame
