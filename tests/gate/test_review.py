"""Disagreements, their sample and the estimate, on boxes whose truth is known."""

from pathlib import Path

import numpy as np
import pytest

from mmclad.datasets.video import Still
from mmclad.evaluation.detections import Detections
from mmclad.gate.disagreements import Disagreements, flicker
from mmclad.gate.review import Estimate, Sampling, Stratum, draw, estimate

HALF = [np.array([0.5, 0.5])] * 2


def boxes(*rows):
    """From each one's image, left edge, score and label. All are 10 pixels square."""
    images, lefts, scores, labels = np.array(rows, float).reshape(-1, 4).T
    return Detections(
        images.astype(int), np.c_[lefts, np.tile([0, 10, 10], (len(lefts), 1))], scores, labels.astype(int)
    )


def video(frames, rate=10):
    return [Still(f'{number}.jpg', Path('drive.mp4'), number, number / rate) for number in range(frames)]


def test_only_boxes_without_a_partner_of_their_class_disagree():
    old = boxes((0, 0, 0.9, 0), (0, 20, 0.8, 0), (0, 40, 0.4, 0), (0, 60, 0.7, 1))
    new = boxes((0, 1, 0.6, 0), (0, 2, 0.7, 0), (0, 40, 0.9, 0), (0, 60, 0.6, 0))
    found = Disagreements.of([Still('a.jpg', Path('a.jpg'))], [old, new], HALF)
    assert found.boxes.boxes[:, 0].tolist() == [20, 60, 40, 60]
    assert found.support.tolist() == pytest.approx([0.8, 0.7, 1.3, 0.6])
    assert found.counts(['car', 'bus']) == dict(car=dict(gained=2, lost=1), bus=dict(gained=0, lost=1))
    # The box at 2 repeats that at 1, which has an IoU of 9/11 with the old model's.
    assert (found.repeats, found.unasked_variance) == ((0, 1), pytest.approx(1.2 * (2 / 11) ** 2 + 0.11, abs=1e-3))


@pytest.mark.parametrize(('rate', 'tracks'), [(10, [0, 0, 0, 0, 1, 2]), (1, [0, 1, 2, 3, 4, 5])])
def test_a_track_follows_a_box_across_a_short_gap(rate, tracks):
    new = boxes(*((frame, frame, 0.9, 0) for frame in (0, 1, 2, 5)), (11, 5, 0.9, 0), (1, 50, 0.9, 0))
    assert Disagreements.of(video(12, rate), [boxes(), new], HALF).tracks.tolist() == tracks


def test_flicker_counts_gaps_and_lone_boxes():
    kept = boxes(*((frame, 0, 1, 0) for frame in (0, 1, 3, 4, 5)), (2, 50, 1, 0))
    assert flicker(kept, video(6)) == dict(boxes=4, gaps=1, lone=1, percent=50)
    assert flicker(kept, video(6, rate=1)) is None
    assert flicker(boxes((0, 0, 1, 0)), video(1)) is None


def sampling(*strata, repeats=(0, 0), variance=0):
    tracks = sum(stratum.boxes for stratum in strata)
    counts = dict(frames=9, old_boxes=100, tracks=tracks, repeats=repeats, unasked_variance=variance)
    return Sampling(models=('a', 'b'), strata=list(strata), **counts)


def stratum(direction, size, questions):
    return Stratum(
        direction=direction, boxes=size, weights={f'{direction}{at}': size / questions for at in range(questions)}
    )


def answers(direction, *given):
    return {f'{direction}{at}': answer for at, answer in enumerate(given)}


def test_answers_to_everything_are_exact_and_unsure_ones_may_go_either_way():
    asked = sampling(stratum('gained', 4, 4), stratum('lost', 2, 2))
    review = estimate(asked, answers('gained', True, True, True, False) | answers('lost', True, False), 2)
    assert (review.found, review.false_alarms, review.more_answers) == (Estimate(2, 2, 2), Estimate(0, 0, 0), 0)
    review = estimate(asked, answers('gained', True, True, True, None) | answers('lost', None, False), 2)
    assert (review.found, review.answered, review.unsure) == (Estimate(3, 2, 4), 4, 2)


def test_repeats_are_false_alarms_and_what_is_not_asked_widens_the_interval():
    review = estimate(sampling(stratum('gained', 2, 2), repeats=(5, 1), variance=4), answers('gained', True, False), 2)
    assert (review.found, review.false_alarms.difference) == (Estimate(1, -2.92, 4.92), -3)


def test_the_interval_is_that_of_a_sample_without_replacement():
    review = estimate(sampling(stratum('gained', 200, 20)), answers('gained', *[True, False] * 10), 2)
    margin = 1.96 * 200 * (0.25 / 20 * 0.9) ** 0.5
    assert vars(review.found) == pytest.approx(dict(difference=100, low=100 - margin, high=100 + margin))


def test_it_asks_for_more_answers_until_it_can_tell():
    asked = sampling(stratum('gained', 200, 20), stratum('lost', 200, 20))
    even = answers('gained', *[True, False] * 10) | answers('lost', *[True, False] * 9, True, True)
    assert estimate(asked, even, 2).more_answers == 360  # there are no others
    assert estimate(asked, dict.fromkeys(even), 2).found == Estimate(0, -200, 200)
    assert estimate(asked, even | answers('lost', *[False] * 20), 2).more_answers == 0


@pytest.mark.parametrize(
    ('gained', 'lost', 'failures'),
    [
        ([True] * 5 + [False] * 5, [], []),
        ([], [True] * 5 + [False] * 9, ['objects found']),
        ([False] * 5, [], ['false alarms']),
        ([False] * 2, [True] * 2, []),
    ],
)
def test_what_fails_a_review(gained, lost, failures):
    strata = [stratum(side, len(given), len(given)) for side, given in dict(gained=gained, lost=lost).items() if given]
    assert estimate(sampling(*strata), answers('gained', *gained) | answers('lost', *lost), 2).failures == failures


@pytest.mark.parametrize('longest_track', [1, 30])
def test_the_estimate_is_unbiased_and_its_interval_holds(longest_track):
    random = np.random.default_rng(0)
    lengths = np.ceil(longest_track * random.random(300) ** 3).astype(int)
    support, is_gained, labels = random.random(300), random.random(300) < 0.6, random.geometric(0.6, 300)
    tracks = np.repeat(np.arange(300), lengths)
    is_object = (random.random(300) < support)[tracks] ^ (random.random(len(tracks)) < 0.1)
    found = Detections(tracks, np.zeros((len(tracks), 4)), support[tracks], labels[tracks])
    disagreements = Disagreements(found, is_gained[tracks], support[tracks], tracks)
    truth = np.where(is_gained[tracks], 1, -1)[is_object].sum()
    estimates = []
    for seed in range(200):
        drawn = draw(disagreements, 60, seed)
        rows = np.concatenate([part.rows for part in drawn]).tolist()
        assert len(set(tracks[rows])) == len(rows) == 60
        strata = [part.as_stratum({row: str(row) for row in rows}) for part in drawn]
        estimates.append(estimate(sampling(*strata), {str(row): bool(is_object[row]) for row in rows}, 2).found)
    differences = [change.difference for change in estimates]
    assert abs(np.mean(differences) - truth) < 3 * np.std(differences) / 200**0.5
    assert np.mean([change.low <= truth <= change.high for change in estimates]) >= 0.92
    fewer, more = ({row for part in draw(disagreements, count, 0) for row in part.rows} for count in (60, 120))
    assert len(fewer & more) >= 54
