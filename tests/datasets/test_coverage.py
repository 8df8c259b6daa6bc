from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import cover, covering_sample, hold_out_each_class, spread


def footage(*labels, crowds=()):
    """A frame for each list of labels. The boxes of the frames in `crowds` are crowds."""
    return [
        Frame(at, Path(f'{at}.jpg'), None, {}, np.ones((len(of), 4)), np.array(of, int), np.full(len(of), at in crowds))
        for at, of in enumerate(labels)
    ]


def boxes(frames):
    return Counter(label for frame in frames for label in frame.labels.tolist())


def test_footage_that_is_covered_anyway_is_sampled_evenly():
    frames = footage(*[[0, 1]] * 99)
    assert sorted(frame.id for frame in covering_sample(frames, 50, 2)) == list(range(0, 99, 2))


def test_a_rare_class_gets_all_its_images_up_to_enough():
    frames = footage(*([0, 1] if at in (1, 2, 3) else [0, 2] if 500 < at < 540 else [0] for at in range(1000)))
    assert boxes(spread(frames, 50))[1] == 0
    assert boxes(covering_sample(frames, 50, 3)) == {0: 50, 1: 3, 2: 20}


def test_with_little_room_the_rarest_come_first_and_crowds_do_not_count():
    frames = footage([0], [0], [0], [1], [1], [2], [2], crowds=[5])
    assert [frame.id for frame in cover(frames, 2, 3)] == [3, 6]


def test_an_image_with_several_missing_classes_is_preferred():
    assert [frame.id for frame in cover(footage([0], [1], [2], [0, 1, 2]), 1, 3)] == [3]


def test_a_full_set_is_joined_only_by_what_it_lacks():
    joining = cover(footage([0], [1], [0]), 30, 2, beside=footage(*[[0]] * 30))
    assert [frame.id for frame in joining] == [1]


def test_crowded_old_footage_leaves_the_newest_its_share():
    frames = footage(*[[0, 1, 1, 1], [0]] * 4, *[[0, 1, 1, 1], [0, 1]] * 4)
    assert [frame.id % 2 for frame in cover(frames, 6, 2, newest=set(frames[1::2]))].count(1) == 3


@pytest.mark.parametrize('seed', range(20))
def test_every_class_is_covered_where_there_is_room(seed):
    random = np.random.default_rng(seed)
    chances = 0.3 ** np.arange(6) / (0.3 ** np.arange(6)).sum()
    frames = footage(*(random.choice(6, random.integers(5), p=chances) for _ in range(random.integers(1, 500))))
    for size, wanted in ((6, 1), (120, 20)):
        chosen = covering_sample(frames, size, 6)
        assert len(set(chosen)) == len(chosen) == min(size, len(frames))
        assert all(boxes(chosen)[label] >= min(count, wanted) for label, count in boxes(frames).items())


def test_a_class_that_the_held_out_end_lacks_gives_the_end_of_its_images():
    frames = footage(*[[0, 1]] * 10, [0, 2], *[[0]] * 39)
    train, held = hold_out_each_class(frames[:40], frames[40:], 0.2, 3)
    assert [frame.id for frame in held] == [8, 9, *range(40, 50)]
    assert [frame.id for frame in train] == [*range(8), *range(10, 40)]


def test_no_class_loses_its_last_training_image():
    frames = footage(*[[1]] * 4, [1, 2], *[[0]] * 5)
    assert hold_out_each_class(frames[:8], frames[8:], 0.2, 3) == (frames[:8], frames[8:])
