import numpy as np
import pytest

from mmclad.evaluation.detections import Detections


@pytest.mark.parametrize(('count', 'scores'), [(0, []), (2, [[0.2, 0.4], []]), (4, [[0.2, 0.4], [], [0.1, 0.3], []])])
def test_each_image_gets_its_own_detections_and_none_of_a_later_one(count, scores):
    found = Detections(np.array([2, 0, 2, 0]), np.ones((4, 4)), np.array([0.1, 0.2, 0.3, 0.4]), np.zeros(4, int))
    assert [boxes.scores.tolist() for boxes in found.per_image(count)] == scores
