"""Limits on slices and at the parent's thresholds, on predictions whose scores can be worked out on paper."""

from pathlib import Path

import numpy as np
import pytest
from support import read, write

from mmclad.config.schema import EvaluationSpec
from mmclad.datasets.frames import Frame
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections
from mmclad.gate.judging import Evidence, judge
from mmclad.gate.limits import check_measurable, parse_limits
from mmclad.gate.verdict import ChosenThresholds, read_verdict, write_verdict
from mmclad.report.verdicts import verdict_text
from mmclad.runs.folder import RunFolder

CLASSES = ['car', 'person']
RESULTS = dict(EvaluationSpec(interpolation='voc').model_dump(), format=1, classes=CLASSES)
BOXES, LABELS = np.array([[0, 0, 50, 50], [100, 0, 10, 10], [200, 0, 99, 99]], float), np.array([0, 1, 1])
# Each has a medium car, a small person and a large person. It rains in the first quarter.
FRAMES = [
    Frame(at, Path(), None, dict(weather='Rainy' if at < 25 else 'clear'), BOXES, LABELS, np.zeros(3, bool))
    for at in range(100)
]


def model(scale=1.0, lost_small=0):
    """Finds all but the first ``lost_small`` small persons, with scores from 0.5 in the first image up to 0.995."""
    images = np.repeat(np.arange(100), 3)
    found = Detections(images, np.tile(BOXES, (100, 1)), scale * (100 + images) / 200, np.tile(LABELS, 100))
    return found.only((found.boxes[:, 2] > 10) | (images >= lost_small))


def verdict_for(tmp_path, now, max_drop=(), **limits):
    thresholds = ChosenThresholds('f1', dict(car=None, person=0.45), [])
    evidence = [Evidence('day', 'old', FRAMES, now, model(), model())]
    verdict = judge(evidence, RESULTS, parse_limits(max_drop, CLASSES, **limits), thresholds)
    write(tmp_path / 'results.json', RESULTS)
    write_verdict(RunFolder(tmp_path), verdict)
    assert read_verdict(RunFolder(tmp_path)) == verdict
    return verdict


def falls(lines):
    return {line.subject: pytest.approx(line.drop) for line in lines}


def test_a_slice_fails_although_its_class_and_domain_hold(tmp_path):
    limits = ['person=4', 'Person@Small=4', 'person@large=0', 'person@small,weather:rainy=30', '@weather:rainy=5']
    verdict = verdict_for(tmp_path, model(lost_small=6), limits)
    assert falls(verdict.failed_lines) == {'person@small in day': 6, '@weather:rainy in day': 6}
    assert [(line.boxes, line.drop) for line in verdict.slice_lines] == [
        (boxes, pytest.approx(drop)) for boxes, drop in [(100, 6), (100, 0), (25, 24), (75, 6)]
    ]
    assert 'person@small,weather:rainy' in verdict_text(verdict)
    assert [line['name'] for line in read(tmp_path / 'gate.json')['lines']] == [None, 'car', 'person']


def test_halved_scores_keep_ap_and_are_noticed(tmp_path):
    assert not any(verdict_for(tmp_path, model()).reservations.values())
    verdict = verdict_for(tmp_path, model(scale=0.5))
    assert (verdict.outcome, [line.drop for line in verdict.lines]) == ('passed with reservations', [0, 0, 0])
    # Persons need 0.9 before the halving. Cars have no threshold, so they are cut at 0.3 and need 0.6.
    assert falls(verdict.reservations['falls_at_thresholds']) == {
        'recall of car in day': 20,
        'recall of person in day': 80,
    }
    assert 'A class without a threshold is cut at 0.3' in verdict_text(verdict)


@pytest.mark.parametrize(
    ('limits', 'failed'),
    [
        (dict(recall=['49']), {'recall in day': 50}),
        (dict(recall=['51', 'car=21'], precision=['0']), {}),
        (dict(recall=['person@weather:rainy=90']), {'recall of person@weather:rainy in day': 100}),
        (dict(precision=['person@weather:rainy=90']), {'precision of person@weather:rainy in day': 100}),
    ],
)
def test_precision_and_recall_can_be_guarded(tmp_path, limits, failed):
    verdict = verdict_for(tmp_path, model(scale=0.5), **limits)
    assert (falls(verdict.failed_lines), verdict.passed) == (failed, not failed)
    assert verdict_text(verdict).count('FAILED') == len(failed)


@pytest.mark.parametrize(
    ('limits', 'cause'),
    [
        (dict(texts=['car@small=1']), '--max-drop guards car@small, which cannot be measured'),
        (dict(texts=['@weather:snowy=1']), 'values of weather are: clear, Rainy'),
        (dict(texts=[], recall=['car@wether:rainy=1']), '--max-recall-drop guards .* attributes are: weather'),
        (dict(texts=['car@tiny=1']), 'no slice'),
        (dict(texts=['bus@small=1']), 'has "bus", which the model lacks'),
    ],
)
def test_a_slice_that_cannot_be_measured_is_refused(limits, cause):
    check_measurable(parse_limits(['car@medium,weather:rainy=1'], CLASSES), dict(day=FRAMES), CLASSES)
    with pytest.raises(InputError, match=cause):
        check_measurable(parse_limits(classes=CLASSES, **limits), dict(day=FRAMES), CLASSES)
