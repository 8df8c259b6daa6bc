"""The rule of the export's self-check, on boxes that are made for it."""

from dataclasses import replace

import numpy as np
import pytest

from mmclad.evaluation.detections import Detections

pytest.importorskip('onnxruntime')

from mmclad.deploy.onnx.checks import Agreement, ExportMismatch, ImageSet

COUNT = 200
ROWS = np.arange(COUNT)
FOUND = Detections(ROWS % 4, np.c_[20.0 * ROWS, np.full((COUNT, 3), 10)], np.linspace(0.9, 0.5, COUNT), ROWS % 3)


def agreement(model, graph, scale=1):
    return Agreement.of([ImageSet('supplied images', None, [])], [model], [graph], np.full(4, scale), None)


def moved(count, offsets):
    return replace(FOUND, boxes=FOUND.boxes + (count > ROWS)[:, None] * offsets)


def test_two_percent_of_the_boxes_may_differ():
    agreement(FOUND, moved(4, [1.1, 0, 0, 0])).enforce()
    with pytest.raises(ExportMismatch, match=r'only 97\.5% of 400'):
        agreement(FOUND, moved(5, [1.1, 0, 0, 0])).enforce()


def test_a_pixel_is_one_of_the_graphs_input_at_any_corner():
    assert agreement(FOUND, moved(COUNT, [0.9, 0.9, 0, 0])).percent == 100
    assert agreement(FOUND, moved(COUNT, [0.6, 0, 0.6, 0])).percent == 0
    assert agreement(FOUND, moved(COUNT, [0.9, 0, 0, 0]), scale=2).percent == 0


@pytest.mark.parametrize(
    'change', [dict(labels=FOUND.labels + 1), dict(scores=FOUND.scores - 0.02), dict(scores=FOUND.scores * np.nan)]
)
def test_a_box_needs_the_same_class_and_score(change):
    assert agreement(FOUND, replace(FOUND, **change)).percent == 0


def test_missing_and_invented_boxes_both_count():
    half, none = FOUND.only(ROWS < 100), FOUND.only(ROWS < 0)
    assert agreement(FOUND, half).percent == agreement(half, FOUND).percent == pytest.approx(100 * 200 / 300)
    assert agreement(none, FOUND).percent == 0
    assert agreement(none, none).percent is None


def test_a_model_that_is_never_confident_is_compared_on_its_best_boxes():
    weak = replace(FOUND, scores=FOUND.scores / 10)
    assert agreement(weak, weak).boxes == 200
