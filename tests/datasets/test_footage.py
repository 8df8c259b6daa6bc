import tracemalloc

import cv2
import numpy as np
import pytest
from support import shared, write
from videos import number_of, numbered, speed_up_start, turn_clockwise, write_video

from mmclad.config.schema import TaskSpec
from mmclad.datasets.footage import Footage, spool_footage
from mmclad.datasets.frames import Frame
from mmclad.datasets.near_duplicates import fingerprint, is_near, without_near_duplicates
from mmclad.datasets.unlabelled import unlabelled_frames
from mmclad.errors import InputError


def frames_of(paths):
    return [Frame.unlabelled(number, path) for number, path in enumerate(paths)]


def tagged(folder, night, day=()):
    """The frames of two clips that a task on night takes, when the tags name these as night and day."""
    for name in ('a/0.jpg', 'a/1.jpg', 'b/0.jpg'):
        (folder / name).parent.mkdir(exist_ok=True)
        cv2.imwrite(str(folder / name), np.zeros((8, 8, 3), np.uint8))
    records = [dict(file_name=name, attributes=dict(Period='night')) for name in night]
    write(folder / 'tags.json', dict(images=[*records, *(dict(file_name=name, period='Day') for name in day)]))
    task = TaskSpec(name='night', where=dict(period='Night'), unlabelled=dict(footage=['a', 'b'], tags='tags.json'))
    return [frame.path.relative_to(folder).as_posix() for frame in unlabelled_frames(task, folder, folder / 'spool')]


def test_tags_find_their_files_by_name_and_folder(tmp_path):
    assert tagged(tmp_path, ['C:\\old\\1.JPG', 'B\\0.jpg'], ['a/0.jpg']) == ['a/1.jpg', 'b/0.jpg']
    assert tagged(tmp_path, ['a/0.jpg', 'c/1.jpg'], ['a/1.jpg']) == ['a/0.jpg']
    with pytest.raises(InputError, match=r'images\[0\] could be of .*a/0.jpg.*b/0.jpg'):
        tagged(tmp_path, ['0.jpg'])


@pytest.mark.parametrize('name', ['a.mp4', 'a.MOV', 'a.mkv', 'Straße 1%d.avi'])
def test_a_video_gives_all_its_frames_or_one_in_so_many_seconds(tmp_path, caplog, name):
    video = write_video(tmp_path / name, numbered(25))
    assert [(still.number, number_of(still.pixels)) for still in Footage([video])] == [(at, at) for at in range(25)]
    thinned = Footage([tmp_path], every=0.7)
    assert [(still.number, still.seconds) for still in thinned] == [(0, 0), (7, 0.7), (14, 1.4), (21, 2.1)]
    assert thinned.expected_stills == 4 and not caplog.text


def test_a_varying_frame_rate_is_thinned_by_time_and_its_frames_are_found_again(tmp_path, caplog):
    speed_up_start(video := write_video(tmp_path / 'a.mp4', numbered(40)))  # 20 frames in 1 s, and 20 in 3 s
    stills = list(footage := Footage([video], every=1))
    assert [number_of(still.pixels) for still in stills] == [0, 20, 27, 34] and not caplog.text
    again = footage.again(still.without_pixels() for still in stills[:1:-1])
    assert {still.name: still.content() for still in again} == {still.name: still.content() for still in stills[2:]}


def test_a_phone_clip_comes_upright(tmp_path):
    turn_clockwise(video := write_video(tmp_path / 'a.mov', numbered(2)))
    pixels = next(iter(Footage([video]))).pixels
    assert pixels.shape == (48, 32, 3) and pixels[:6, -6:].min() > 200 and pixels[:6, :6].max() < 50


@pytest.mark.parametrize('name', ['a.avi', 'a.mkv'])
def test_a_clip_that_is_cut_short_gives_its_whole_frames_and_a_warning(tmp_path, caplog, name):
    video = write_video(tmp_path / name, np.random.default_rng(0).integers(255, size=(30, 32, 48, 3), dtype=np.uint8))
    whole = [still.pixels for still in Footage([video])]
    video.write_bytes(video.read_bytes()[: 2 * video.stat().st_size // 3])
    good = [still.pixels for still in Footage([video])]
    assert 9 < len(good) < 22 and np.array_equal(good, whole[: len(good)])
    assert f'{video} is cut short' in caplog.text


def test_what_is_no_footage_is_refused_before_any_frame_is_read(tmp_path):
    video = write_video(tmp_path / 'good.mp4', numbered(20))
    contents = {'empty.mp4': b'', 'text.mkv': b'ffconcat version 1.0\nfile good.mp4', 'notes.txt': b'night' * 999}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f'{name} is not a video'):
            Footage([video, tmp_path / name])
    (tmp_path / 'half.mp4').write_bytes(video.read_bytes()[:600])
    (tmp_path / 'bare').mkdir()
    for name, message in {'half.mp4': 'cut short before', 'bare': 'no images or videos', 'x': 'does not exist'}.items():
        with pytest.raises(InputError, match=message):
            Footage([tmp_path / name])


def test_memory_does_not_grow_with_a_video(tmp_path):
    def peak(count):
        video = write_video(tmp_path / f'{count}.avi', [numbered(1)[0]] * count)
        tracemalloc.start()
        assert sum(1 for _ in Footage([video])) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(600) < 1.5 * peak(10)


def test_stills_have_distinct_names_although_cameras_reuse_them(tmp_path):
    for name in ('front/clip.avi', 'rear/CLIP.avi', 'drive.avi'):
        write_video(tmp_path / name, numbered(1))
    for name in ('front/1.jpg', 'front/1.png', 'rear/1.jpg', 'rear/2.jpg', 'rear/drive_000000.jpg'):
        cv2.imwrite(str(tmp_path / name), numbered(1)[0])
    assert [still.name for still in Footage([tmp_path, tmp_path / 'rear'])] == [
        f'{tmp_path.name}-drive_000000.jpg',
        *('front-1.jpg', 'front-1-2.png', 'front-clip_000000.jpg'),
        *('rear-1.jpg', '2.jpg', 'rear-CLIP_000000.jpg', 'drive_000000.jpg'),
    ]


@pytest.mark.parametrize('most', [1, 3, 7, 24, 60])
def test_spooling_spreads_over_the_footage_and_leaves_only_what_it_gives(tmp_path, most):
    video = write_video(tmp_path / 'a.avi', numbered(50))
    frames = spool_footage([video], tmp_path / 'spool', every=None, most=most)
    numbers = [frame.attributes['frame'] for frame in frames]
    assert len(frames) == min(most, 50) and np.diff([*numbers, 50]).max() <= 2 * 50 / len(frames)
    assert sorted((tmp_path / 'spool').iterdir()) == [frame.path for frame in frames]
    assert [number_of(cv2.imread(str(frame.path))) for frame in frames] == numbers


def test_spooling_leaves_images_where_they_are_and_broken_ones_out(tmp_path, caplog):
    cv2.imwrite(str(tmp_path / 'a.png'), numbered(1)[0])
    (tmp_path / 'b.jpg').touch()
    (tmp_path / 'c.png').write_bytes((tmp_path / 'a.png').read_bytes()[:-40])
    (frame,) = spool_footage([tmp_path], tmp_path / 'spool', every=None, most=9)
    assert (frame.path, frame.size) == (tmp_path / 'a.png', (48, 32)) and 'Left out 2 images' in caplog.text


@pytest.mark.parametrize('source', ['generated', 'night'])
def test_copies_and_neighbours_are_near_duplicates_and_other_scenes_are_not(scenes, tmp_path, source):
    images = sorted((scenes if source == 'generated' else shared('night-pool')).rglob('*.jpg'))[:58]
    checked, others = images[::6], [image for image in images if image not in images[::6]]
    for number, image in enumerate(checked):
        pixels = cv2.imread(str(image))
        height, width = pixels.shape[:2]
        cv2.imwrite(str(tmp_path / f'copy-{number}.jpg'), cv2.resize(pixels, None, fx=0.7, fy=0.7), (1, 50))
        nearer = pixels[height // 90 : -(height // 90), width // 80 : -(width // 80)]
        cv2.imwrite(str(tmp_path / f'next-{number}.png'), cv2.resize(nearer, (width, height)))
    kept = without_near_duplicates(frames_of([*tmp_path.iterdir(), *images]), frames_of(checked))
    assert [frame.path for frame in kept] == others


def test_blank_pictures_are_alike_only_if_their_colour_is():
    noise = np.random.default_rng(0).integers(3, size=(2, 96, 160, 3), dtype=np.uint8)
    black = fingerprint(noise[0])[None]
    assert is_near(fingerprint(noise[1]), black) and not is_near(fingerprint(noise[1] + 60), black)
