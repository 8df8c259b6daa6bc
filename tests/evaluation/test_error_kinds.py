"""Kinds of error, calibration and thresholds, on cases worked out on paper."""

from pathlib import Path

import numpy as np
import pytest

from mmclad.datasets.frames import Frame
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.error_kinds import ERROR_KINDS, lost_precision
from mmclad.evaluation.matching import Matcher
from mmclad.evaluation.operating_points import Calibration, OperatingPoints, ThresholdRule, precision_and_recall

CAR, BUS = 0, 1


def matcher(objects, found, crowds=()):
    """Every box is 10 pixels square, and is given by its left edge. One that is 5 pixels off has an IoU of a third."""

    def boxes(rows):
        return np.array([[row[0], 0, 10, 10] for row in rows], float).reshape(-1, 4)

    everything = [*objects, *crowds]
    is_crowd = np.arange(len(everything)) >= len(objects)
    frame = Frame(1, Path(), None, {}, boxes(everything), np.array([row[1] for row in everything]), is_crowd)
    scores, labels = np.array([row[2] for row in found], float), np.array([row[1] for row in found], int)
    return Matcher([frame], Detections(np.zeros(len(found), int), boxes(found), scores, labels), 2, 0.5)


TWO_CARS, CAR_AND_BUS = [(0, CAR), (50, CAR)], [(0, CAR), (50, BUS)]


@pytest.mark.parametrize(
    ('objects', 'found', 'lost'),
    [
        (TWO_CARS, [(0, CAR, 0.9), (50, CAR, 0.8)], {}),
        (TWO_CARS, [(0, CAR, 0.9)], {'missed': 50}),
        (TWO_CARS, [(0, CAR, 0.9), (55, CAR, 0.8)], {'loose box': 50}),
        (TWO_CARS, [(0, CAR, 0.9), (50, BUS, 0.8)], {'wrong class': 50}),
        (TWO_CARS, [(0, CAR, 0.9), (1, CAR, 0.8), (50, CAR, 0.7)], {'duplicate': 50 / 3}),
        (TWO_CARS, [(100, CAR, 0.9), (0, CAR, 0.8), (50, CAR, 0.7)], {'background': 100 / 3}),
        (CAR_AND_BUS, [(55, CAR, 0.9), (0, CAR, 0.8), (50, BUS, 0.7)], {'wrong class and loose': 25}),
        # Only one of two loose boxes can become a hit, and a loose box on a found object is only removed.
        (TWO_CARS, [(55, CAR, 0.9), (56, CAR, 0.8), (0, CAR, 0.7)], {'loose box': 100 - 50 / 3}),
        (TWO_CARS, [(5, CAR, 0.9), (0, CAR, 0.8)], {'loose box': 25, 'missed': 25}),
        # A model that is blind, to one class or to all, and one that is only confused.
        (CAR_AND_BUS, [(0, CAR, 0.9)], {'missed': 50}),
        (CAR_AND_BUS, [], {'missed': 100}),
        (CAR_AND_BUS, [(0, BUS, 0.9), (50, CAR, 0.8)], {'wrong class': 100}),
    ],
)
def test_each_kind_of_error_costs_what_it_does_on_paper(objects, found, lost):
    assert lost_precision(matcher(objects, found), 2, 'voc') == pytest.approx(dict.fromkeys(ERROR_KINDS, 0) | lost)


def test_a_crowd_is_no_error():
    found = matcher([(0, CAR)], [(50, CAR, 0.9), (0, CAR, 0.8)], crowds=[(50, CAR)])
    assert not any(lost_precision(found, 2, 'coco').values())


def cars(*scored):
    """Four cars, and detections that are on one in turn (True) or on nothing."""
    found = [
        (50 * sum(hit for _, hit in scored[:at]) if is_hit else 900, CAR, score)
        for at, (score, is_hit) in enumerate(scored)
    ]
    return matcher([(50 * car, CAR) for car in range(4)], found).match(np.full((1, 2), 0.5))[CAR]


RANKED = (0.9, True), (0.8, True), (0.6, False), (0.5, True), (0.3, False), (0.1, False)


@pytest.mark.parametrize(
    ('rule', 'threshold'),
    [
        ('f1', 0.4),
        (' Precision = .9', 0.7),
        ('precision=0.75', 0.4),
        ('recall=0.25', 0.85),
        ('recall=0.6', 0.4),
        ('recall=0.8', None),
    ],
)
def test_a_threshold_lies_halfway_below_the_last_box_that_the_rule_keeps(rule, threshold):
    assert ThresholdRule.parse(rule).choose(OperatingPoints.of(cars(*RANKED))) == pytest.approx(threshold)


@pytest.mark.parametrize('scored', [[], [(0.9, False)], [(0.9, True), (0.9, False)]])
def test_no_threshold_parts_equal_scores_or_keeps_nothing(scored):
    assert ThresholdRule.parse('precision=0.9').choose(OperatingPoints.of(cars(*scored))) is None


@pytest.mark.parametrize('rule', ['', 'f2', 'precision', 'recall=80', 'recall=0', 'recall=nan'])
def test_other_rules_are_refused(rule):
    with pytest.raises(InputError, match='--thresholds takes'):
        ThresholdRule.parse(rule)


@pytest.mark.parametrize(('threshold', 'expected'), [(0.6, (2 / 3, 0.5)), (0, (0.5, 0.75)), (1, (0, 0))])
def test_precision_and_recall_at_a_threshold(threshold, expected):
    assert np.ravel(precision_and_recall(cars(*RANKED), threshold, np.ones((1, 1), int))) == pytest.approx(expected)


def test_calibration():
    calibration = Calibration.of([cars((1.0, True), (0.9, True), (0.95, False), (0.25, True))])
    assert (calibration.scores, calibration.precision) == (pytest.approx([0.25, 0.95]), pytest.approx([1, 2 / 3]))
    assert calibration.expected_error == pytest.approx(100 * (0.75 + 3 * (0.95 - 2 / 3)) / 4)
    assert Calibration.of([cars()]).expected_error is None
