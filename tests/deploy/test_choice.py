"""The choice and the verdict on novelty, on made-up features."""

import numpy as np
import pytest

from mmclad.deploy.survey import UnlabelledPool, choose, informativeness, judge_novelty


def candidates(worth, features=None, prints=None, known=()):
    """Unless told otherwise, all frames are equally far apart."""
    apart = np.eye(len(worth), dtype=np.float32)
    features, prints = (apart if rows is None else np.array(rows, np.float32) for rows in (features, prints))
    return UnlabelledPool(np.array(worth), features, prints, np.isin(range(len(worth)), known))


def test_a_doubtful_box_is_worth_more_than_a_sure_one_or_a_stray_one():
    worth = informativeness(np.array([0.5, 1, 0.01, 0.5, 0.5]), np.array([0, 1, 2, 4, 4]), 5)
    assert worth == pytest.approx([1.25, 0.5, 0.0446, 0, 2.5])


def test_the_most_uncertain_frames_come_first_and_known_ones_last():
    assert choose(candidates([[1], [4], [2], [3], [9]], known=[4]), 9) == [1, 3, 2, 0, 4]


def test_a_rare_class_comes_before_more_of_a_common_one():
    # After the first pick, 9 cars count 9 / 15 and 4 buses 4 / 5.
    assert choose(candidates([[10, 0], [9, 0], [8, 0], [0, 4]]), 3) == [0, 3, 1]


@pytest.mark.parametrize('most', [0, 3])
def test_each_kind_of_scene_is_picked_before_any_is_picked_twice(most):
    random, kinds = np.random.default_rng(0), np.repeat(range(5), [80, 5, 5, 5, 5])
    features = np.eye(5, 100)[kinds] + random.normal(0, 0.003, (100, 100))
    picked = choose(candidates(random.uniform(most / 2, most, (100, 1)), features), 5)
    assert sorted(kinds[picked]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize('seed', range(5))
def test_no_two_picks_are_near_duplicates_and_fewer_picks_are_the_first_of_more(seed):
    random = np.random.default_rng(seed)
    pictures = random.integers(12, size=60)
    prints = np.eye(12)[pictures] + random.normal(0, 0.01, (60, 12))
    frames = candidates(random.exponential(size=(60, 3)), random.normal(size=(60, 9)), prints)
    picked = choose(frames, 30)
    assert sorted(pictures[picked]) == sorted(set(pictures)) and choose(frames, 4) == picked[:4]


def test_one_frame_or_frames_of_equal_features_can_be_picked():
    assert choose(candidates([[0]]), 3) == [0]
    assert choose(candidates([[0], [0]], np.ones((2, 4))), 3) == [0, 1]


@pytest.mark.parametrize('scale', [1e-3, 50])
def test_footage_is_new_only_if_it_is_unlike_every_domain_at_any_scale(scale):
    random = np.random.default_rng(0)

    def images(centre, count, spread=1):
        return (scale * random.normal(centre, spread, (count, 200))).astype(np.float32)

    domains = dict(day=images(0, 80), night=images(3, 40))
    unseen = judge_novelty(images(3, 500), domains)
    assert (unseen.is_new, unseen.nearest, unseen.familiar_shares['day']) == (False, 'night', 0)
    assert unseen.unfamiliar_share == pytest.approx(0.1, abs=0.09)
    dawn = judge_novelty(images(1, 50), domains)
    assert (dawn.is_new, dawn.nearest) == (True, 'day')
    one_drive = np.concatenate([images(0, 1) + images(0, 30, spread=0.1) for _ in range(5)])
    assert judge_novelty(one_drive, domains).is_new is False


def test_footage_is_not_called_new_while_a_domain_has_no_images(caplog):
    day, unseen = np.random.default_rng(0).normal(size=(2, 40, 20)).astype(np.float32)
    domains = dict(day=day, night=np.empty(0))
    assert judge_novelty(unseen, domains).is_new is False
    assert judge_novelty(unseen + 5, domains).is_new is None and '--check-data night=PATH' in caplog.text
