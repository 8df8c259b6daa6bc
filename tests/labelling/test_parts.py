"""Fusion, calibration, the choice of teachers, and tracks, against values worked out on paper."""

from itertools import count
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, logit

from mmclad.boxes import Boxes
from mmclad.datasets.class_graph import ClassGraph
from mmclad.datasets.frames import Frame
from mmclad.labelling.calibration import ScoreCurves, Trial
from mmclad.labelling.fusion import fuse, one_class_each, sure_and_doubtful
from mmclad.labelling.panel import Member, Panel
from mmclad.labelling.tracks import follow

LEFT, RIGHT, NOWHERE = [0, 0, 10, 10], [50, 0, 60, 10], [100, 100, 110, 110]


def frame(number, *objects):
    """Each object is its corners and its label."""
    boxes = Boxes([corners for corners, _ in objects], [1] * len(objects), [label for _, label in objects])
    return Frame(number, Path(f'day-{number}'), (200, 200), {}, boxes.xywh, boxes.labels, np.zeros(len(boxes), bool))


def test_fusion_weighs_corners_by_score_and_counts_who_stayed_silent():
    first = Boxes([LEFT, RIGHT, [1, 0, 11, 10], NOWHERE], [0.9, 0.8, 0.5, 0.7], [0, 0, 0, 1])
    second = Boxes([[2, 0, 12, 10], RIGHT], [0.3, 0.9], [0, 1])
    fused = fuse([first, second], np.array([[True, True], [True, False]]))
    np.testing.assert_allclose(fused.xyxy, [NOWHERE, [0.5, 0, 10.5, 10], RIGHT])
    assert (fused.scores.tolist(), fused.labels.tolist()) == ([0.7, 0.6, 0.4], [1, 0, 0])


def test_an_object_gets_the_surer_class_and_no_doubtful_box_lies_on_a_label():
    assert one_class_each(Boxes([LEFT, LEFT, RIGHT], [0.4, 0.6, 0.5], [0, 1, 0])).scores.tolist() == [0.6, 0.5]
    found = Boxes([LEFT, [0, 0, 30, 30], RIGHT, NOWHERE, [0, 50, 9, 59]], [0.6, 0.4, 0.3, 0.2, 0.9], [0] * 5)
    sure, doubtful = sure_and_doubtful(found, np.array([0.5]), drawn=np.array([[0, 50, 9, 59]]))
    assert (sure.xyxy.tolist(), doubtful.xyxy.tolist()) == ([LEFT], [RIGHT])


@pytest.mark.parametrize(('slope', 'offset'), [(1, -2.5), (2, 3), (0.6, 0)])
def test_calibrated_scores_are_the_chances_that_made_the_boxes(slope, offset):
    random = np.random.default_rng(0)
    scores = expit(random.normal(-offset / slope, 2, 3000))
    chances = expit(slope * logit(scores) + offset)
    frames = [frame(at, (LEFT if is_right else RIGHT, 0)) for at, is_right in enumerate(random.random(3000) < chances)]
    curves = ScoreCurves.fit(Trial.of(frames, [Boxes([LEFT], [score], [0]) for score in scores], 1))
    assert abs(curves(Boxes([LEFT] * 3000, scores, [0] * 3000)).scores - chances).max() < 0.04


def test_without_labels_a_kind_of_model_keeps_its_usual_threshold():
    trial = Trial.of([], [], 1)
    assert ScoreCurves.fit(trial, even_odds_at=0.15)(Boxes([LEFT], [0.15], [0])).scores == pytest.approx(0.5)
    assert (trial.thresholds.tolist(), trial.precision_and_recall(0, 0.5)) == ([0.5], (None, None))


def member(name, by_day, at_night=None, score=0.9):
    """``by_day`` and ``at_night`` say of each of two classes in how many of ten images it finds the object."""

    def find(path):
        kind, number = path.name.split('-')
        shares = by_day if kind == 'day' else at_night or by_day
        labels = [label for label in (0, 1) if shares[label] is not None]
        corners = [(LEFT, RIGHT)[label] if int(number) % 10 < shares[label] else None for label in labels]
        kept = [(box, label) for box, label in zip(corners, labels, strict=True) if box]
        return Boxes([box for box, _ in kept], [score] * len(kept), [label for _, label in kept])

    return Member(name, np.array([share is not None for share in by_day]), lambda paths: list(map(find, paths)))


@pytest.mark.parametrize(
    ('teacher', 'student', 'speakers'),
    [
        (member('teacher', [9, 3]), member('student', [5, 6]), [['teacher'], ['student']]),
        (member('teacher', [9, None]), member('student', [5, 1]), [['teacher'], ['student']]),
        (member('teacher', [8, 8]), member('student', [8, 8]), [['student'], ['student']]),
        # The student is the better one by day, and blind at night.
        (member('teacher', [8, 8]), member('student', [10, 10], [0, 10]), [['teacher'], ['student']]),
        (member('teacher', [10, 10], [0, 10]), member('student', [8, 8]), [['student'], ['teacher']]),
    ],
)
def test_a_class_goes_to_who_is_better_at_it(teacher, student, speakers):
    frames = [frame(number, (LEFT, 0), (RIGHT, 1)) for number in range(40)]
    panel = Panel.choose([teacher], student, frames, [Path(f'night-{number}') for number in range(40)])
    assert [panel.describe(label)['labelled_by'] for label in (0, 1)] == speakers


def test_teachers_that_find_other_objects_are_fused_whatever_their_scores():
    frames = [frame(number, (LEFT, 0), (RIGHT, 0)) for number in range(20)]

    def half(name, corners, score):
        found = Boxes([corners, NOWHERE], [score, score / 4], [0, 0])
        return Member(name, np.array([True]), lambda paths: [found] * len(paths))

    panel = Panel.choose([half('shy', LEFT, 0.2), half('bold', RIGHT, 0.99)], None, frames, [Path('night')])
    figures = panel.describe(0)
    assert (figures['labelled_by'], figures['precision'], figures['recall']) == (['shy', 'bold'], 100, 100)


def test_a_teachers_class_counts_as_ours_or_as_the_nearest_that_it_is_a_kind_of():
    labels = ClassGraph.load().labels_among(['person', 'taxi', 'bus', 'dog', 'CAR'], ['Pedestrian', 'car', 'vehicle'])
    assert labels.tolist() == [0, 1, 2, -1, 1]


def moving(frames=20):
    """An object that drives right. It is missed in frame 8, miscalled in 12, and faint in the first two."""
    found = []
    for at in range(frames):
        box = Boxes([[10 + 3 * at, 50, 50 + 3 * at, 80]], [0.4 if at < 2 else 0.95], [int(at == 12)])
        found.append(Boxes() if at == 8 else box)
    found[5] = Boxes.join([found[5], Boxes([[150, 150, 170, 170]], [0.95], [0])])
    return found


def test_a_track_fills_gaps_drops_flicker_and_has_one_class():
    pytest.importorskip('trackers')
    mended = [found.above(0.5) for found in follow(moving(), np.arange(20) / 10, np.full(2, 0.5), count(1))]
    np.testing.assert_allclose(
        [found.xyxy[0] for found in mended], [[10 + 3 * at, 50, 50 + 3 * at, 80] for at in range(20)]
    )
    assert {(*found.labels, *found.track_ids) for found in mended} == {(0, 1)}


def test_frames_that_are_far_apart_only_get_ids():
    pytest.importorskip('trackers')
    for before, after in zip(moving(), follow(moving(), np.arange(20) / 2, np.full(2, 0.5), count(1)), strict=True):
        assert sorted(zip(before.scores, before.labels, strict=True)) == sorted(
            zip(after.scores, after.labels, strict=True)
        )
        assert not len(after) or len(set(after.track_ids)) == len(after)
