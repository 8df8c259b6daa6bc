"""Limits on slices and at the parent's thresholds, on predictions whose scores can be worked out on paper."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import limits_of, read

from mmclad.config.schema import EvaluationSpec
from mmclad.datasets.frames import Frame
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections
from mmclad.gate.evidence import Evidence
from mmclad.gate.judging import judge
from mmclad.gate.limits import check_measurable
from mmclad.gate.verdict import ChosenThresholds, Verdict, write_verdict
from mmclad.report.verdicts import verdict_text
from mmclad.runs.check_sets import Provenance
from mmclad.runs.folder import RunFolder

CLASSES = ['car', 'person']
SPEC = EvaluationSpec(interpolation='voc')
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
    verdict = judge(evidence, CLASSES, SPEC, limits_of(max_drop, CLASSES, **limits), thresholds)
    write_verdict(RunFolder(tmp_path), verdict)
    assert Verdict.from_json(read(tmp_path / 'gate.json')) == verdict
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
    check_measurable(limits_of(['car@medium,weather:rainy=1'], CLASSES), dict(day=FRAMES), CLASSES, '--data')
    with pytest.raises(InputError, match=cause):
        check_measurable(limits_of(classes=CLASSES, **limits), dict(day=FRAMES), CLASSES, '--data')


def shipped(now, own, evidence=None):
    parents = ChosenThresholds('f1', dict(car=0.45, person=0.45), [])
    evidence = evidence or [Evidence('day', 'old', FRAMES, now, model(), model())]
    return judge(evidence, CLASSES, SPEC, limits_of([], CLASSES), parents, ChosenThresholds('f1', own, []))


def with_scores(found, label, factor):
    return replace(found, scores=np.where(found.labels == label, factor, 1) * found.scores)


def test_a_class_whose_scores_sink_fails_unless_its_new_threshold_brings_it_back():
    sunk = with_scores(model(), 0, 0.1)
    lost = shipped(sunk, dict(car=None, person=0.45))  # so it would be cut at 0.3
    assert [line.drop for line in lost.lines] == [0, 0, 0]
    assert falls(lost.failed_lines) == {'F1 in day': 50, 'F1 of car in day': 100}
    recovered = shipped(sunk, dict(car=0.04, person=0.45))
    assert (recovered.passed, recovered.replace_thresholds) == (True, True)
    assert 'The thresholds must be replaced' in verdict_text(recovered)
    assert not shipped(model(), dict(car=0.45, person=0.45)).replace_thresholds


def test_a_doubtful_fall_of_the_new_domain_fails_if_its_recall_collapses_with_it():
    def verdict(scale):
        missing_one = model(scale).only(np.arange(300) >= 3)
        missing_one = missing_one.only(missing_one.images < 25)
        before = model().only(model().images < 25)
        return shipped(None, dict(car=0.2, person=0.2), [Evidence('dusk', 'new', FRAMES[:25], missing_one, before)])

    assert (verdict(1).passed, verdict(1).lines[0].drop) == (True, pytest.approx(4))
    assert (falls(verdict(0.75).failed_lines), verdict(0.75).new_domain) == ({'dusk (new)': 4}, 'worse')


@pytest.mark.parametrize('footage', ['old', 'memory', 'new'])
def test_a_class_without_check_boxes_must_not_vanish(footage):
    cars = [frame.only(frame.labels == 0) for frame in FRAMES]

    def verdict(now):
        return shipped(None, dict(car=0.45, person=None), [Evidence('day', footage, cars, now, model())])

    assert verdict(model(lost_small=40)).passed
    gone = verdict(model().only(model().labels == 0))
    assert [(line.label, line.boxes, line.drop) for line in gone.failed_lines] == [('kept boxes of person', 200, 100)]


@pytest.mark.parametrize(('parent', 'now', 'failed'), [(0, 30, {}), (0, 90, 30), (60, 90, 30)])
def test_a_domain_without_labels_is_guarded_by_the_boxes_that_were_found_when_it_was_learned(parent, now, failed):
    bare = [frame.only(np.zeros(3, bool)) for frame in FRAMES]
    found = model(lost_small=now), model(lost_small=parent), model()
    verdict = shipped(None, {}, [Evidence('night', 'old', bare, *found, Provenance([]))])
    assert falls(verdict.failed_lines) == ({'kept boxes in night': failed} if failed else {})
    assert 'Judged without labels, by what the earlier models found: 300 confident boxes in night' in verdict_text(
        verdict
    )
