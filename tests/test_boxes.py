from types import SimpleNamespace

import numpy as np
import pytest

from mmclad.boxes import Boxes

THREE = Boxes([[0, 0, 4, 2], [1, 2, 4, 6], [5, 5, 6, 6]], [0.2, 0.9, 0.5], [0, 1, 0], track_ids=[7, 8, 9])


def test_corners_and_sides_are_the_same_boxes():
    assert THREE.xywh.tolist() == [[0, 0, 4, 2], [1, 2, 3, 4], [5, 5, 1, 1]]
    assert np.array_equal(Boxes.from_xywh(THREE.xywh, THREE.scores, THREE.labels).xyxy, THREE.xyxy)


def test_cutting_and_sorting_keep_each_boxs_track():
    assert THREE.above(0.5).track_ids.tolist() == [8, 9]
    assert THREE.above([0.2, 0.95]).track_ids.tolist() == [7, 9]
    assert THREE.surest_first().track_ids.tolist() == [8, 9, 7]
    assert len(Boxes().above([0.5, 0.5]).surest_first()) == 0


def test_the_fields_of_supervision_are_taken():
    theirs = SimpleNamespace(xyxy=THREE.xyxy, confidence=THREE.scores, class_id=THREE.labels, tracker_id=None)
    assert (Boxes.of(theirs).labels.tolist(), Boxes.of(theirs).track_ids) == ([0, 1, 0], None)
    assert len(Boxes.of(SimpleNamespace(xyxy=np.empty((0, 4)), confidence=None, class_id=None))) == 0


def test_each_box_needs_a_score_and_a_label():
    with pytest.raises(ValueError, match='3 boxes have 2 scores'):
        Boxes(THREE.xyxy, [1, 1], THREE.labels)
