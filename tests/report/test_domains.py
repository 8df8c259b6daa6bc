"""The close look at each domain, on predictions whose scores can be worked out on paper."""

import pytest
from support import write

from mmclad.config.schema import EvaluationSpec
from mmclad.report.sections import Change, domain_sections
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun


def test_a_domain_is_shown_from_when_it_was_learned_to_the_end(tmp_path):
    """Four images have a small car and a large one. The last model is blind to the small cars in the rain."""
    folder, rows = RunFolder(tmp_path), ['day', 'dusk', 'night']
    images = [dict(id=at, attributes=dict(weather='rainy' if at < 2 else 'clear', camera='one')) for at in range(4)]
    cars = [dict(image_id=at, category_id=1, bbox=[side, 0, side, side]) for at in range(4) for side in (10, 100)]
    kept = [car for car in cars if car['image_id'] >= 2 or car['bbox'][2] == 100]
    truth = dict(format=2, images=images, annotations=cars, categories=[dict(id=1, name='car'), dict(id=2, name='bus')])
    for column in range(3):
        write(folder.truth_file(column), truth)
        for row, found in enumerate([cars, [], kept]):
            write(folder.predictions_file(row, column), [dict(car, score=0.75) for car in found])
    results = dict(EvaluationSpec(interpolation='voc').model_dump(), rows=rows, columns=rows, known=1)
    write(folder.results, dict(results, format=1, classes=['car', 'bus'], matrix=[[0] * 3] * 3, run={}))
    day, dusk, night = domain_sections(FinishedRun(tmp_path))

    assert [(part['before'], part['after']) for part in (day, dusk, night)] == [
        ('day', 'night'),
        *[('dusk', 'night')] * 2,
    ]
    assert day['classes'] == ['car']
    assert {value: cells[0] for _, value, cells in day['slices']} == dict(
        all=Change(100, 75, 8),
        small=Change(100, 50, 4),
        medium=Change(None, None, 0),
        large=Change(100, 100, 4),
        clear=Change(100, 100, 4),
        rainy=Change(100, 50, 4),
    )
    assert (day['errors']['missed'], night['errors']['missed']) == (Change(0, 25), Change(100, 25))
    assert (day['calibration_error'], night['calibration_error']) == (Change(25, 25), Change(None, 25))
    chart, (curve,) = day['curves'], day['curves'].lines
    ends = [(x - chart.left) / (chart.right - chart.left) for x, _ in (curve.before[-1], curve.points[-1])]
    assert ends == pytest.approx([1, 0.75], abs=1e-3)
