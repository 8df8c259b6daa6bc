"""Decodes a video one frame at a time, as a player shows it, and with each frame's own time."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from mmclad.errors import InputError
from mmclad.files import read_bytes

logger = logging.getLogger(__name__)

# FFmpeg would also open a playlist under a video's name, and fetch what it lists.
_CONTAINERS = 'mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,mxf,ogg,dhav,h264,hevc,m4v'
_OPTIONS = dict(format_whitelist=_CONTAINERS, protocol_whitelist='file')
# HEIC and AVIF photos are MP4 files whose tracks are the tiles of one picture.
_PHOTO_BRANDS = ('heic', 'heix', 'mif1', 'avif')
# Containers round times, Matroska to milliseconds.
_ROUNDING_SECONDS = 0.001
# The headers between two packets take fewer bytes than this.
_HEADER_BYTES = 200
# Cameras append their own data to a file, such as a picture.
_TRAILER_BYTES = 2**15
_JPEG_QUALITY = 95
_PACKETS_SAMPLED = 100


@dataclass(frozen=True, slots=True)
class Still:
    """An image file, or one frame of a video."""

    name: str  # a file name that no other still of the footage has
    source: Path
    number: int | None = None  # from 0, among all frames that its video gives
    seconds: float | None = None
    pixels: np.ndarray | None = field(default=None, compare=False)  # BGR; an image file is not decoded

    def content(self) -> bytes:
        """The bytes of the image file, or the frame as a JPEG. They never vary, since runs know an image by them."""
        if self.pixels is None:
            return read_bytes(self.source)
        return cv2.imencode('.jpg', self.pixels, (cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY))[1].tobytes()

    def without_pixels(self) -> 'Still':
        """What is small enough to keep of each still. ``Footage.again`` brings the pixels back."""
        return replace(self, pixels=None)


@dataclass
class Progress:
    """What one pass through a video has met so far."""

    frames: int = 0
    smeared: int = 0  # frames that were decoded from damaged data
    lost: int = 0  # frames that could not be decoded or found
    before_loss: float = math.inf  # so many frames surely have the numbers that they had before any damage
    is_cut_short: bool = False
    after_gaps: set[int | None] = field(default_factory=set)  # the times of packets that lack what they build on

    def lose(self, frames: int) -> None:
        """Count frames that the video should have given at about this place."""
        self.lost += frames
        self.before_loss = min(self.before_loss, self.frames)


class Video:
    """The main track of a video file. One that gives no frame is refused at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.stem = path.stem  # its frames' names start with this
        with self._open() as container:
            self._track, self.other_tracks = _main_track(container)
        with self._open() as container:
            stream = container.streams.video[self._track]
            self._rate = float(stream.average_rate or stream.guessed_rate or 25)
            self._stated_frames = stream.frames or round((container.duration or 0) / av.time_base * self._rate)
            self._pixel_shape = stream.sample_aspect_ratio or 1
        with closing(self._decoded(Progress())) as frames:
            if not (first := next(frames, None)):
                raise InputError(f'{path} gives no frame: it is damaged, or cut short before its first one.')
        picture = first[2]
        is_turned = round(picture.rotation / 90) % 2
        # The size without the stretch of pixels that are not square. Labelling tools show that.
        self.stored_size = (picture.height, picture.width) if is_turned else (picture.width, picture.height)

    def expected_frames(self, every: float | None) -> int:
        """About how many frames ``frames`` gives. The header may be wrong."""
        return max(math.ceil(self._stated_frames / max((every or 0) * self._rate, 1)), 1)

    def frames(self, every: float | None = None) -> Iterator[Still]:
        """All sound frames, or the first in each stretch of ``every`` seconds. The others are counted at the end."""
        progress = Progress()
        last_stretch = -1
        seconds = 0.0
        for number, seconds, picture in self._decoded(progress):
            stretch = int((seconds + _ROUNDING_SECONDS) / every) if every else number
            if stretch > last_stretch:
                yield self._still(number, seconds, picture)
            last_stretch = stretch
        if progress.is_cut_short:
            logger.warning('%s is cut short after %.1f seconds. The frames up to there are used.', self.path, seconds)
        if progress.lost or progress.smeared:
            logger.warning(
                '%s is damaged: at least %d of its frames are lost or smeared, and are left out.',
                self.path,
                progress.lost + progress.smeared,
            )

    def frames_at(self, numbers: Collection[int], progress: Progress | None = None) -> Iterator[Still]:
        """Some of the frames. Seeking would miss them where the frame rate varies. ``progress`` covers all frames."""
        last = max(numbers)
        for number, seconds, picture in self._decoded(progress or Progress()):
            if number in numbers:
                yield self._still(number, seconds, picture)
            if number >= last and not progress:
                return

    def _decoded(self, progress: Progress) -> Generator[tuple[int, float, av.VideoFrame], None, None]:
        """The number, time and picture of each sound frame. Damage smears all frames up to the next key frame."""
        with self._open() as container:
            stream = container.streams.video[self._track]
            stream.thread_type = 'AUTO'
            seconds = -1 / self._rate
            is_smeared = False
            for packet in self._packets(container, progress):
                try:
                    pictures = stream.codec_context.decode(packet)
                except av.FFmpegError:
                    progress.lose(1)
                    is_smeared = True
                    continue
                for picture in pictures:
                    # An AVI stores no times of showing. Those of decoding are the same, but for a fixed delay.
                    ticks = picture.dts if picture.pts is None or container.format.name == 'avi' else picture.pts
                    stated = ((ticks or 0) - (stream.start_time or 0)) * float(stream.time_base or 0)
                    # The last frames of an AVI have no time, nor has any of a bare stream.
                    seconds = stated if stated > seconds else seconds + 1 / self._rate
                    is_broken = picture.is_corrupt or picture.pts in progress.after_gaps
                    is_smeared = is_broken or (is_smeared and not picture.key_frame)
                    progress.smeared += is_smeared
                    progress.frames += 1
                    if not is_smeared:
                        yield progress.frames - 1, max(seconds, 0), picture

    def _packets(self, container: InputContainer, progress: Progress) -> Iterator[av.Packet | None]:
        """The whole packets of the main track, and then None, which drains a decoder."""
        stream = container.streams.video[self._track]
        is_matroska = container.format.name.startswith('matroska')
        position = 0  # where in the file the last packet of any track ends
        end = 0.0  # and when
        latest = math.inf  # when the main track's latest frame starts
        skipped_bytes = 0
        broken = 0
        with suppress(av.FFmpegError):  # what follows is lost, which shows as a file that is cut short
            for packet in filter(lambda packet: packet.size, container.demux()):
                if packet.pos is not None:
                    skipped_bytes = max(skipped_bytes, packet.pos - position)
                    position = packet.pos + packet.size
                start = float((packet.pts or packet.dts or 0) * packet.time_base)
                end = max(end, start + float((packet.duration or 0) * packet.time_base))
                if packet.stream.index != stream.index:
                    continue
                if packet.is_corrupt:
                    broken += 1
                    continue
                # Matroska's demuxer skips damage without a word. Time alone also jumps where the frame rate varies.
                has_skipped = is_matroska and skipped_bytes > _HEADER_BYTES
                jump = round(max(start - latest, 0) * self._rate) if has_skipped else 0
                if missing := broken + max(jump - 1, 0):
                    progress.lose(missing)
                    progress.after_gaps.update(() if packet.is_keyframe else [packet.pts])
                latest = start if math.isinf(latest) else max(latest, start)
                skipped_bytes = 0
                broken = 0
                yield packet
        ends_early = end < _stated_end(container, stream) - max(0.25, 3 / self._rate)
        # A file without an index states no length, but its packets fill it.
        size = container.size or 0
        is_left_unread = not stream.frames and size - position > max(size / 4, _TRAILER_BYTES)
        progress.is_cut_short = ends_early or is_left_unread or broken > 0
        if ends_early and container.format.name == 'avi' and not broken:
            progress.before_loss = 0  # an AVI closes its gaps, so the frames may be missing from anywhere
        yield None

    def _still(self, number: int, seconds: float, picture: av.VideoFrame) -> Still:
        width = max(round(picture.width * self._pixel_shape), 1)
        # PyAV keeps its converter. With threads of its own, that would hang any process that is forked later.
        bgr = picture.reformat(width, picture.height, 'bgr24', interpolation='BICUBIC', threads=1)
        pixels = bgr.to_ndarray()
        upright = np.ascontiguousarray(np.rot90(pixels, round(picture.rotation / 90)))
        return Still(f'{self.stem}_{number:06}.jpg', self.path, number, round(seconds, 3), upright)

    def _open(self) -> InputContainer:
        try:
            container = av.open(str(self.path.absolute()), container_options=_OPTIONS, metadata_errors='replace')
        except av.FFmpegError as error:
            raise InputError(f'{self.path} {_cause(self.path)}.') from error
        if container.metadata.get('major_brand') in _PHOTO_BRANDS:
            cause = 'is a photo of a kind that is not read. Convert it to JPEG'
        elif not container.streams.video:
            cause = 'is not a video: it has only sound' if container.streams.audio else _cause(self.path)
        elif not any(stream.codec_context for stream in container.streams.video):
            cause = 'has a codec that FFmpeg lacks. Convert it to H.264'
        else:
            return container
        container.close()
        raise InputError(f'{self.path} {cause}.')


def _main_track(container: InputContainer) -> tuple[int, int]:
    """The first video track that is no thumbnail or preview, and how many others there are."""
    tracks = list(container.streams.video)
    if len(tracks) == 1:
        return 0, 0
    packets: Counter[int] = Counter()
    with suppress(av.FFmpegError):
        packets.update(
            packet.stream.index for packet in islice(container.demux(*tracks), _PACKETS_SAMPLED) if packet.size
        )
    most = max(packets.values(), default=0)
    moving = [track for track in tracks if not track.disposition & Disposition.attached_pic and track.codec_context]
    moving = [track for track in moving if packets[track.index] > 1 or packets[track.index] == most] or tracks
    areas = [track.width * track.height if track.codec_context else 0 for track in moving]
    main = next(track for track, area in zip(moving, areas, strict=True) if area >= max(areas) / 3)
    return tracks.index(main), len(tracks) - 1


def _stated_end(container: InputContainer, stream: av.VideoStream) -> float:
    """When the longest track ends, by the header."""
    if container.format.name == 'avi':  # FFmpeg shortens its duration to fit a file that was cut
        return float(stream.frames * (stream.time_base or 0))
    return (container.duration or 0) / av.time_base


def _cause(path: Path) -> str:
    """Why FFmpeg finds no track in a file."""
    try:
        with path.open('rb') as file:
            start = file.read(8)
    except OSError as error:
        return f'cannot be read: {error.strerror}'
    if start[4:] == b'ftyp':
        return 'is cut short before its index, which a camera writes last. A tool such as untrunc may restore it'
    return 'is not a video, nor an image that can be read'
