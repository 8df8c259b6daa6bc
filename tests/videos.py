"""Small videos, and changes to an MP4's bytes."""

import struct

import av
import cv2
import numpy as np


def write_video(path, pictures, rate=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = cv2.VideoWriter_fourcc(*('MJPG' if path.suffix.lower() == '.avi' else 'mp4v'))
    writer = cv2.VideoWriter(str(path), codec, rate, pictures[0].shape[1::-1])
    for picture in pictures:
        writer.write(picture)
    writer.release()
    return path


def encode(path, *tracks, first=0, audio_seconds=0, codec='libx264', muxer=None, **settings):
    """Write tracks of BGR pictures at 10 a second, with a key frame each second. ``settings`` are the codec's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), 'w', options=muxer or {}) as container:
        streams = [container.add_stream(codec, 10, options=dict(g='10', sc_threshold='0')) for _ in tracks]
        for stream, pictures in zip(streams, tracks, strict=True):
            stream.height, stream.width = pictures[0].shape[:2]
            for key, value in settings.items():
                setattr(stream.codec_context, key, value)
        sound = container.add_stream('aac', 8000, layout='mono') if audio_seconds else None
        for stream, pictures in zip(streams, tracks, strict=True):
            for number, picture in enumerate(pictures, first):
                frame = av.VideoFrame.from_ndarray(picture, format='bgr24')
                frame.pts = number
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * audio_seconds), 'f4'), 'fltp', 'mono')
            silence.sample_rate = 8000
            silence.pts = 0
            container.mux([*sound.encode(silence), *sound.encode()])
    return path


def numbered(count):
    """Frames with a white top left corner, and their number in binary along the bottom."""
    pictures = np.zeros((count, 32, 48, 3), np.uint8)
    pictures[:, :8, :8] = 255
    pictures[:, 16:] = 255 * (np.arange(count)[:, None] >> np.arange(48) // 8 & 1)[:, None, :, None]
    return pictures


def number_of(pixels):
    return int((pixels[24, 4::8, 0] > 127) @ 2 ** np.arange(6))


def turn_clockwise(mp4):
    """Set the matrix that a phone writes when it is held upright."""
    content = bytearray(mp4.read_bytes())
    struct.pack_into('>9i', content, content.rindex(b'tkhd') + 44, 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    mp4.write_bytes(content)


def speed_up_start(mp4):
    """Play the first half of the frames at twice the rate, and give the second half the time that this saves."""
    content = bytearray(mp4.read_bytes())
    table = content.rindex(b'stts') + 8
    _, frames, ticks = struct.unpack_from('>3I', content, table)
    for box in (b'moov', b'trak', b'mdia', b'minf', b'stbl', b'stts'):
        start = content.rindex(box) - 4
        struct.pack_into('>I', content, start, struct.unpack_from('>I', content, start)[0] + 8)
    content[table : table + 12] = struct.pack('>5I', 2, frames // 2, ticks // 2, frames // 2, 3 * ticks // 2)
    mp4.write_bytes(content)
