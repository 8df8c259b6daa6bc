"""No held-out frame has a twin in training. Which frames are twins is known from how they were drawn."""

import hashlib
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from support import shared

from mmclad.datasets.footage import Footage
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import hold_out, hold_out_each_class
from mmclad.datasets.near_duplicates import Fingerprints, unseen_frames
from mmclad.datasets.separation import Division, separated

WIDTH, HEIGHT = 96, 56


def scenery(random, width=WIDTH):
    return cv2.resize(random.uniform(0, 255, (7, width // 8, 3)), (width, HEIGHT), interpolation=cv2.INTER_CUBIC)


def frame_of(folder, name, pixels, boxes, scene, random, label=0):
    pixels = pixels + random.normal(0, 3, pixels.shape)
    for x, y, width, height in boxes:
        pixels[y : y + height, x : x + width] = (0, 0, 255)
    cv2.imwrite(str(folder / f'{name}.jpg'), pixels.clip(0, 255).astype(np.uint8))
    labels, crowd = np.full(len(boxes), label), np.zeros(len(boxes), bool)
    return Frame(
        name, folder / f'{name}.jpg', (WIDTH, HEIGHT), dict(scene=scene), np.array(boxes, float), labels, crowd
    )


def named(number, is_hashed):
    return hashlib.md5(str(number).encode()).hexdigest() + 'x' if is_hashed else f'frame_{number:05}'


def bursts(folder, seed, is_hashed, scenes=20, length=6):
    """Each scene is filmed for a moment, while the camera pans. Every seventh has the rare class."""
    random, frames = np.random.default_rng(seed), []
    for scene in range(scenes):
        wide, left = scenery(random, WIDTH + 8), int(random.integers(10, 70))
        for step in range(length):
            pixels, boxes = wide[:, step : step + WIDTH], [[left - step, 30, 10, 10]]
            name = named(seed * 1000 + len(frames), is_hashed)
            frames.append(frame_of(folder, name, pixels, boxes, scene, random, int(scene % 7 == 1)))
    return frames


def fixed_camera(folder, seed, count=60, parked=(), camera=0):
    background, random = scenery(np.random.default_rng(camera)), np.random.default_rng(seed)
    places = [(x, y) for x in range(0, 90, 8) for y in range(0, 40, 8)]
    return [
        frame_of(folder, f'{camera}-{seed}_{at}', background, [[*places[place], 5, 5], *parked], at, random)
        for at, place in enumerate(random.permutation(len(places))[:count])
    ]


def cut(frames, trained=None):
    division = Division(*hold_out_each_class(*hold_out(frames, 0.2), 0.2, 2))
    return separated(division, 2, 0.2, trained)


def scenes_of(frames):
    return {frame.attributes['scene'] for frame in frames}


@pytest.mark.parametrize('seed', range(3))
@pytest.mark.parametrize('is_hashed', [True, False])
def test_scenes_are_held_out_whole_whatever_their_names(tmp_path, seed, is_hashed):
    frames = bursts(tmp_path, seed, is_hashed)
    division = cut(frames)
    assert not scenes_of(division.train) & scenes_of(division.held)
    assert len(division.train) + len(division.held) == 120
    assert 18 <= len(division.held) <= 36
    assert [{frame.labels[0] for frame in side} for side in (division.train, division.held)] == [{0, 1}] * 2


def test_a_split_that_was_dealt_at_random_is_regrouped_and_its_val_frames_never_trained_on(tmp_path):
    frames = bursts(tmp_path, 0, is_hashed=True)
    val = list(np.random.default_rng(0).choice(frames, 24, replace=False))
    division = separated(Division([frame for frame in frames if frame not in val], val), 2, None)
    assert not scenes_of(division.train) & scenes_of(division.held)
    assert not set(val) & set(division.train)
    assert 24 <= len(division.held) <= 36
    assert len(division.train) >= 66


@pytest.mark.parametrize('clip', ['kitti-0005', 'kitti-0095'])
@pytest.mark.parametrize('is_hashed', [True, False])
def test_a_real_drive_is_cut_with_a_gap(tmp_path, clip, is_hashed):
    frames = []
    for still in Footage([shared('video') / f'{clip}.mp4']):
        path = tmp_path / f'{named(still.number, is_hashed)}.jpg'
        cv2.imwrite(str(path), cv2.resize(still.pixels, (310, 94), interpolation=cv2.INTER_AREA))
        frames.append(Frame.unlabelled(still.number, path))
    division = cut(frames)
    train, held = (np.array([frame.id for frame in side]) for side in (division.train, division.held))
    assert abs(train[:, None] - held).min() >= (2 if is_hashed else 3)
    assert len(held) >= 0.15 * len(frames)
    assert len(train) >= 0.6 * len(frames)


@pytest.mark.parametrize('parked', [(), [[0, 44, 90, 10]]])
def test_a_fixed_camera_is_usable_month_after_month(tmp_path, parked):
    first = cut(fixed_camera(tmp_path, 1, 30, parked))
    assert len(first.held) >= 4
    assert len(first.train) >= 20
    second = cut(fixed_camera(tmp_path, 2, 60, parked), Fingerprints.of(first.train))
    assert len(second.held) >= 4
    places = [{tuple(frame.boxes[0]) for frame in side} for side in (first.train, second.held)]
    assert not places[0] & places[1]


def test_another_frame_is_held_out_where_the_last_is_a_copy_of_the_first(tmp_path):
    frames = bursts(tmp_path, 0, False, 5, 1)
    shutil.copy(frames[0].path, frames[4].path)
    assert cut(frames).held == [frames[3]]


def test_one_scene_cannot_be_divided(tmp_path):
    random = np.random.default_rng(0)
    pixels = scenery(random)
    assert cut([frame_of(tmp_path, f'a{at}', pixels, [[9, 9, 9, 9]], 0, random) for at in range(10)]) is None


def test_a_folder_that_grew_holds_out_only_what_was_added(tmp_path):
    old, added = bursts(tmp_path, 5, False, 40, 1), bursts(tmp_path, 1, False, 20, 1)
    trained = Fingerprints.of(old)
    for frame in old:  # the tool has exported them again, larger and under other names
        cv2.imwrite(str(frame.path.with_suffix('.png')), cv2.resize(cv2.imread(str(frame.path)), None, fx=2, fy=2))
    again = [replace(frame, path=frame.path.with_suffix('.png')) for frame in old]
    division = cut([*added, *again], trained)
    assert 4 <= len(division.held) <= 6
    assert set(division.held) <= set(added)
    assert cut(again, trained).held == []


def test_distinct_real_images_are_seldom_twins():
    train, val = (sorted((shared('bdd-mini') / split).iterdir()) for split in ('train', 'val'))
    frames = [[Frame.unlabelled(0, path) for path in paths] for paths in (train[::4], val[::2])]
    assert len(unseen_frames(frames[1], Fingerprints.of(frames[0]))) >= 0.97 * len(frames[1])


def test_a_fingerprint_is_small(tmp_path):
    prints = Fingerprints.of(bursts(tmp_path, 0, False, 1, 1))
    assert sum(array.nbytes for array in prints.arrays.values()) <= 330


def test_one_scene_that_was_dealt_at_random_is_refused(mmclad, refused, finished_run, tmp_path):
    data = shutil.copytree(shared('faults') / 'frames-split-at-random', tmp_path / 'data')
    assert 'Training would stop: Every image of "data"' in mmclad('inspect', '--data', data).err
    assert 'near-duplicate' in refused(
        'update', finished_run, '--data', data, '--name', 'x', '--work-dir', tmp_path / 'x'
    )
