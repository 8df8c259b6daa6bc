from pathlib import Path

import numpy as np
import pytest

from mmclad.boxes import Boxes
from mmclad.datasets.frames import Frame
from mmclad.evaluation.own_predictions import OwnPredictions

RANDOM = np.random.default_rng(0)
FOUND = [Boxes.from_xywh(RANDOM.uniform(10, 90, (6, 4)), RANDOM.random(6), np.arange(6) % 2) for _ in range(10)]


def labelled(changes, count=3):
    """The first boxes of each image as labels, with their corners changed."""
    frames = []
    for found, change in zip(FOUND, changes, strict=True):
        corners = change(found.xyxy[:count].copy())
        sides = np.c_[corners[:, :2], corners[:, 2:] - corners[:, :2]]
        frames.append(Frame(0, Path(), None, {}, sides, found.labels[:count], np.zeros(count, bool)))
    return OwnPredictions.of(frames, FOUND)


def drawn(corners):
    return (corners + np.random.default_rng(int(corners.sum())).normal(0, 0.7, corners.shape)).round()


@pytest.mark.parametrize('export', [lambda c: c, lambda c: c.round(2), np.round, np.floor, lambda c: c.round() + 1])
def test_predictions_are_known_however_an_export_rounds_them(export):
    own = labelled([export] * 10)
    assert own.is_all and own.is_own.all()


def test_a_persons_boxes_are_not_taken_for_those_of_a_good_model():
    own = labelled([drawn] * 10)
    assert not own.is_all and not own.is_own.any()


def test_untouched_frames_are_told_from_corrected_ones():
    own = labelled([drawn, lambda corners: corners.round(2)] * 5)
    assert (own.is_all, own.is_own.tolist()) == (False, [False, True] * 5)


def test_one_correction_in_every_image_is_a_review_and_one_in_a_few_is_none():
    def wider(corners):
        corners[0, 2] += corners[0, 2] - corners[0, 0]
        return corners

    assert not labelled([wider] * 10, count=6).is_own.any()
    assert labelled([wider, np.round] * 5, count=6).is_all
