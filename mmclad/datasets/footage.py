"""Footage: any mix of image files, folders and videos, read as one stream of stills."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from mmclad.datasets.formats.finder import files_under, natural_order
from mmclad.datasets.frames import Frame
from mmclad.datasets.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES, as_displayed, check_depth, is_whole, read_header
from mmclad.datasets.pictures import drawn_among
from mmclad.datasets.video import Still, Video
from mmclad.errors import InputError, listing

logger = logging.getLogger(__name__)

_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
# What lies among footage and is plainly none: labels, notes, subtitles and GPS logs.
_SIDE_FILES = frozenset(
    (
        *('.json', '.txt', '.xml', '.csv', '.yaml', '.yml', '.ini', '.names', '.manifest'),
        *('.md', '.html', '.log', '.srt', '.gpx', '.nmea'),
    )
)
_FRAME_NUMBER = re.compile(r'_\d{6,}$')


class Footage:
    """The stills of some files and folders, in order. Only the frame in hand is in memory.

    ``every`` thins the videos to a frame in so many seconds. Files in the folder ``without`` are left out.
    """

    def __init__(self, paths: Iterable[Path], every: float | None = None, without: Path | None = None) -> None:
        self._every = every
        self.files, self.videos = _readable(_without_drawn(_files_of(paths, without)))
        check_depth(self.files)
        self._stems = _distinct_stems(self.files, self.videos)
        for file, video in self.videos.items():
            video.stem = self._stems[file]
        self._root = os.path.commonpath({os.path.normpath(file.parent) for file in self.files})

    @property
    def expected_stills(self) -> int:
        """About how many stills there are, for a progress bar."""
        frames = sum(video.expected_frames(self._every) for video in self.videos.values())
        return frames + len(self.files) - len(self.videos)

    def __iter__(self) -> Iterator[Still]:
        for file in self.files:
            if file in self.videos:
                yield from self.videos[file].frames(self._every)
            else:
                yield Still(self._stems[file] + file.suffix, file)

    def again(self, stills: Iterable[Still]) -> Iterator[Still]:
        """Some of the stills with their pixels, in any order."""
        numbers = defaultdict(set)
        for still in stills:
            if still.number is None:
                yield still
            else:
                numbers[still.source].add(still.number)
        for file, wanted in numbers.items():
            yield from self.videos[file].frames_at(wanted)

    def relative_path(self, still: Still) -> Path:
        """Where a still is below the folder that holds all the footage. A frame counts as lying beside its video."""
        path = Path(os.path.relpath(still.source, self._root))
        return path if still.number is None else path.with_name(still.name)

    def origin(self, still: Still) -> dict[str, Any]:
        """What an image record says of a frame of a video."""
        if still.number is None:
            return {}
        return dict(video=os.path.relpath(still.source, self._root), frame=still.number, seconds=still.seconds)


def spool_footage(paths: Sequence[Path], folder: Path, *, every: float | None, most: int) -> list[Frame]:
    """At most ``most`` frames without boxes, spread evenly over the footage, for training to read in any order.

    Image files stay where they are. Frames of videos are written into ``folder``, never over twice ``most`` at a time.
    """
    frames: list[Frame] = []

    def keep(positions: Iterable[int]) -> None:
        kept = [frames[position] for position in positions]
        for frame in set(frames).difference(kept):
            if frame.attributes:
                frame.path.unlink()
        frames[:] = kept

    # A video's header may be wrong about its length, so the stride doubles whenever too many frames have come.
    footage = Footage(paths, every, without=folder)
    stride = 1
    for position, still in enumerate(footage):
        if position % stride == 0 and len(frames) == 2 * most:
            keep(range(0, len(frames), 2))
            stride *= 2
        if position % stride == 0:
            path = still.source if still.pixels is None else folder / still.name
            if still.pixels is not None:
                folder.mkdir(parents=True, exist_ok=True)
                path.write_bytes(still.content())
            frames.append(replace(Frame.unlabelled(position + 1, path), attributes=footage.origin(still)))
    if len(frames) > most:
        keep(step * len(frames) // most for step in range(most))
    measured = [as_displayed(frame) if is_whole(frame.path) else frame for frame in frames]
    warn_of_unreadable([frame.path for frame in measured if not frame.size], len(measured))
    return [frame for frame in measured if frame.size]


def warn_of_unreadable(images: Sequence[Path], among: int) -> None:
    """A few broken files are no reason to give up hours of footage, unless there is nothing else."""
    if images and len(images) == among:
        raise InputError(f'No image of the footage can be read: {listing(images, 3)}.')
    if images:
        logger.warning('Left out %d images that cannot be read: %s.', len(images), listing(images, 3))


def _files_of(paths: Iterable[Path], without: Path | None) -> dict[Path, bool]:
    """The images and videos, each with whether it was named itself. Other files in the folders are counted."""
    files: dict[Path, Path] = {}
    named = set()
    others: dict[Path, None] = {}
    left_out = without and without.resolve()
    for path in paths:
        if not path.exists():
            raise InputError(f'{path} does not exist.')
        is_folder = path.is_dir()
        found = sorted(files_under(path), key=natural_order) if is_folder else [path]
        outside = [file for file in found if not (left_out and file.resolve().is_relative_to(left_out))]
        taken = [file for file in outside if not is_folder or file.suffix.lower() in _SUFFIXES]
        if not taken:
            where = f' outside {without}' if len(outside) < len(found) else ''
            raise InputError(f'{path} has no images or videos ({listing(sorted(_SUFFIXES), 40)}){where}.')
        for file in taken:
            first = files.setdefault(file.resolve().parent / file.name, file.absolute())
            named.update([] if is_folder else [first])
        others |= {file.absolute(): None for file in outside if file.suffix.lower() not in _SUFFIXES | _SIDE_FILES}
    if unknown := [file for file in others if file not in named]:
        logger.warning(
            'Left out %d files whose names end like no image or video that is read: %s. Convert any that are.',
            len(unknown),
            listing(unknown, 3),
        )
    return {file: file in named for file in files.values()}


def _without_drawn(files: dict[Path, bool]) -> dict[Path, bool]:
    """The files without the pictures that mmclad drew boxes on, from which a model would learn to find those."""
    drawn = set(drawn_among([file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]))
    names = listing(sorted(drawn), 3)
    if drawn and len(drawn) == len(files):
        raise InputError(f'All {len(drawn)} images have boxes drawn on them: {names}. Give the original footage.')
    if drawn:
        logger.warning('Left out %d pictures with boxes drawn on them: %s.', len(drawn), names)
    return {file: is_named for file, is_named in files.items() if file not in drawn}


def _readable(files: Mapping[Path, bool]) -> tuple[list[Path], dict[Path, Video]]:
    """The files without the videos that give no frame, such as a dashcam's last clip. A named one is refused."""
    videos = {}
    causes: dict[Path, str] = {}
    for file in filter(_is_video, files):
        try:
            videos[file] = Video(file)
        except InputError as error:
            if files[file] or len(causes) + 1 == len(files):
                raise
            causes[file] = str(error).removesuffix('.')
    if causes:
        logger.warning('Left out %d videos that give no frame: %s.', len(causes), listing(causes.values(), 3))
    if several := {file: video.other_tracks for file, video in videos.items() if video.other_tracks}:
        logger.warning(
            'Left out %d further video tracks of %s. If one is another camera, and no thumbnail, copy it into a file '
            'of its own: ffmpeg -i IN -map 0:v:1 -c copy OUT.',
            sum(several.values()),
            listing(several, 3),
        )
    return [file for file in files if file not in causes], videos


def _is_video(file: Path) -> bool:
    suffix = file.suffix.lower()
    return suffix in VIDEO_SUFFIXES or (suffix not in IMAGE_SUFFIXES and read_header(file) is None)


def _distinct_stems(files: Sequence[Path], videos: Iterable[Path]) -> dict[Path, str]:
    """Each file's stem. Cameras reuse names, so a shared one gets its folder's name, and if need be a number."""
    uses = Counter(file.stem.casefold() for file in files)
    numbered = {_FRAME_NUMBER.sub('', stem) for stem in uses if _FRAME_NUMBER.search(stem)}
    uses.update(stem for video in videos if (stem := video.stem.casefold()) in numbered)
    taken = {stem for stem, times in uses.items() if times == 1} | numbered
    stems = {}
    for file in files:
        stems[file] = file.stem
        if uses[file.stem.casefold()] > 1:
            longer = f'{file.parent.name}-{file.stem}'.lstrip('.-')
            options = chain([longer], (f'{longer}-{number}' for number in count(2)))
            stems[file] = next(stem for stem in options if stem.casefold() not in taken)
            taken.add(stems[file].casefold())
    return stems
