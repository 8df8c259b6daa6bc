"""Videos as cameras write them: every sound frame is given, as a player shows it, and the rest is counted."""

import re
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from videos import encode, number_of, numbered

from mmclad.datasets.footage import Footage
from mmclad.errors import InputError


def noisy(count):
    """Numbered frames that take so many bytes each that damage hits their pictures."""
    pictures = numbered(count)
    pictures[:, :16] = np.random.default_rng(0).integers(255, size=(count, 16, 48, 3))
    return pictures


def numbers_in(*paths):
    return [number_of(still.pixels) for still in Footage(paths)]


@pytest.mark.parametrize(('name', 'first'), [('a.mp4', 0), ('a.mp4', -7), ('a.mkv', 12), ('a.avi', 0)])
def test_numbers_and_times_are_those_that_opencv_gave_to_stored_selections(tmp_path, name, first):
    capture = cv2.VideoCapture(str(encode(tmp_path / name, numbered(30), first=first)))
    stills = list(Footage([tmp_path]))
    for number, still in enumerate(stills):
        is_read, pixels = capture.read()
        assert is_read and (still.name, number_of(still.pixels)) == (f'a_{number:06}.jpg', number_of(pixels))
        if number < len(stills) - 2:  # the last frames of an AVI have no time
            assert still.seconds == round(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, 3)
    assert not capture.grab()


@pytest.mark.parametrize(
    ('name', 'keys', 'numbers'),
    [
        ('trimmed.mp4', dict(first=-27), range(27, 40)),
        ('sound.mkv', dict(audio_seconds=12), range(40)),
        ('sound.mp4', dict(audio_seconds=12), range(40)),
        ('fragments.mp4', dict(muxer=dict(movflags='frag_keyframe+empty_moov')), range(40)),
        ('a.TS', {}, range(40)),
        ('a.mts', {}, range(40)),
        ('a.h264', {}, range(40)),
    ],
)
def test_a_sound_video_gives_its_frames_without_a_warning(tmp_path, caplog, name, keys, numbers):
    encode(tmp_path / name, numbered(40), **keys)
    assert numbers_in(tmp_path) == list(numbers)
    assert not caplog.text


@pytest.mark.parametrize('name', ['a.mkv', 'a.mp4'])
def test_damage_is_counted_and_the_frames_after_it_are_used(tmp_path, caplog, name):
    video = encode(tmp_path / name, noisy(60), max_b_frames=0, muxer=dict(cluster_time_limit='900'))
    whole = {still.seconds: still.pixels for still in Footage([video])}
    content = bytearray(video.read_bytes())
    start = len(content) * 2 // 5
    content[start : start + len(content) // 8] = bytes(len(content) // 8)
    video.write_bytes(content)

    stills = list(Footage([video]))
    assert 35 <= len(stills) < 60 and stills[-1].seconds == 5.9
    assert all(np.array_equal(still.pixels, whole[still.seconds]) for still in stills)
    assert 0 < int(re.search(r'is damaged: at least (\d+)', caplog.text)[1]) <= 60 - len(stills)
    assert 'cut short' not in caplog.text


@pytest.mark.parametrize('flags', ['faststart', 'frag_keyframe+empty_moov'])
def test_an_mp4_with_its_index_first_is_used_up_to_a_cut(tmp_path, caplog, flags):
    video = encode(tmp_path / 'a.mp4', noisy(40), max_b_frames=0, muxer=dict(movflags=flags))
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    numbers = numbers_in(video)
    assert numbers == list(range(len(numbers))) and 20 < len(numbers) < 30
    assert 'is cut short' in caplog.text


def test_a_clip_without_its_index_does_not_stop_its_folder(tmp_path, caplog):
    whole = encode(tmp_path / 'a.mp4', noisy(20)).read_bytes()
    (tmp_path / 'b.mp4').write_bytes(whole[: whole.rindex(b'moov') - 4])
    for name in ('c.heic', 'a.srt'):
        (tmp_path / name).write_text('other')
    assert numbers_in(tmp_path) == list(range(20))
    assert re.search(r'Left out 1 videos that give no frame: \S+b\.mp4 is cut short before its index', caplog.text)
    assert re.search(r'Left out 1 files whose names end like no image or video that is read: \S+c\.heic', caplog.text)
    (tmp_path / 'a.mp4').unlink()
    with pytest.raises(InputError, match='cut short before its index'):
        Footage([tmp_path])


@pytest.mark.parametrize('name', ['a.mp4', 'a.mkv'])
@pytest.mark.parametrize('other', ['thumbnail', 'preview', 'rear camera'])
def test_the_main_track_is_read_and_the_others_are_counted(tmp_path, caplog, name, other):
    main = numbered(20)
    tracks = {
        'thumbnail': (main[9:10], main),
        'preview': (main[::-1, ::2, ::2].copy(), main),
        'rear camera': (main, main[::-1]),
    }
    assert numbers_in(encode(tmp_path / name, *tracks[other])) == list(range(20))
    assert 'Left out 1 further video tracks' in caplog.text


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    video = encode(tmp_path / 'a.mp4', numbered(6)[:, :, ::2].copy(), sample_aspect_ratio=Fraction(2))
    assert {still.pixels.shape for still in Footage([video])} == {(32, 48, 3)}
    assert numbers_in(video) == list(range(6))


@pytest.mark.parametrize(('matrix', 'of_red', 'of_blue'), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)], ids=['709', '601'])
@pytest.mark.parametrize('is_full_range', [False, True])
def test_colours_follow_the_standard_that_the_video_names(tmp_path, matrix, of_red, of_blue, is_full_range):
    blue, green, red = colour = np.array([40, 180, 60])
    luma = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    values = np.array([luma, (blue - luma) / (2 - 2 * of_blue), (red - luma) / (2 - 2 * of_red)])
    values = values + np.array([0, 128, 128]) if is_full_range else values * [219, 224, 224] / 255 + [16, 128, 128]
    planes = np.repeat(values.round().astype(np.uint8), [32 * 48, 16 * 24, 16 * 24]).reshape(48, 48)
    with av.open(str(tmp_path / 'a.mp4'), 'w') as container:
        stream = container.add_stream('libx264', 10, width=48, height=32, options=dict(qp='0'))
        frame = av.VideoFrame.from_ndarray(planes, format='yuv420p')
        for tagged in (stream.codec_context, frame):
            tagged.colorspace = matrix
            tagged.color_range = 1 + is_full_range
        container.mux([*stream.encode(frame), *stream.encode()])
    (still,) = Footage([tmp_path])
    assert np.abs(still.pixels - colour).max() <= 3
