"""The gate's rules, on predictions whose scores can be worked out on paper."""

import re
from dataclasses import replace

import pytest
from support import edit, limits_of, read, write

from mmclad.config.schema import EvaluationSpec
from mmclad.errors import GateFailed
from mmclad.gate.clearance import clear
from mmclad.gate.evidence import stored_evidence
from mmclad.gate.judging import judge
from mmclad.gate.sentences import headline
from mmclad.gate.verdict import read_verdict, write_verdict
from mmclad.report.verdicts import verdict_text
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun

CLASSES = ['car', 'person']


def verdict_for(tmp_path, learned, parent, now, *max_drop, images=200, objects=None, crowds=(0, 0), old=None):
    """So many images have a car, and so many a person. A model is how many of each it finds, which sets its AP."""
    folder = RunFolder(tmp_path)

    def boxes(counts, **fields):
        return [
            dict(image_id=image, category_id=label, bbox=[0, 0, 9, 9], **fields)
            for label, count in enumerate(counts)
            for image in range(count)
        ]

    spec = EvaluationSpec(interpolation='voc')
    write(folder.results, dict(spec.model_dump(), format=1, classes=CLASSES, columns=['day'], known=1, run={}))
    truth = dict(
        images=[dict(id=image) for image in range(images)],
        annotations=boxes(objects or [images] * 2) + boxes(crowds, iscrowd=1),
        categories=[dict(id=label, name=name) for label, name in enumerate(CLASSES)],
    )
    write(folder.truth_file(0), truth)
    write(
        folder.check_file(0),
        dict(format=3, name='day', rounds=1, has_images=True, images=[], provenance=dict(classes=CLASSES)),
    )
    write(folder.learned_file(0), dict(images=old or images, annotations=boxes(learned, score=1)))
    write(folder.predictions_file(0, 0), boxes(parent, score=1))
    write(folder.predictions_file(1, 0), boxes(now, score=1))
    verdict = judge(stored_evidence(FinishedRun(tmp_path)), CLASSES, spec, limits_of(max_drop, CLASSES))
    write_verdict(folder, verdict)
    assert read_verdict(FinishedRun(tmp_path)) == verdict
    return verdict


def named(tmp_path, kind):
    return [(entry['footage'], entry['name'], entry['boxes']) for entry in read(tmp_path / 'gate.json')[kind]]


def test_a_bare_pass_means_that_all_was_measured(tmp_path):
    verdict = verdict_for(tmp_path, (20, 20), (40, 40), (40, 40), images=40, old=20)
    assert verdict_text(verdict).endswith('\nThe gate passed.')
    assert read(tmp_path / 'gate.json')['verdict'] == 'passed'
    assert verdict_for(tmp_path, (20, 20), (20, 20), (20, 20), images=20).outcome == 'passed with reservations'


def test_small_losses_cannot_add_up(tmp_path):
    verdict = verdict_for(tmp_path, (100, 100), (97, 97), (94, 94))
    whole = verdict.lines[0]
    assert (whole.since_parent.difference, whole.since_learned.difference) == pytest.approx((-1.5, -3))
    assert not read(tmp_path / 'gate.json')['passed']
    with pytest.raises(GateFailed, match='day fell'):
        clear(FinishedRun(tmp_path), force=False)
    assert verdict_for(tmp_path, (100, 100), (97, 97), (94, 94), '3.5').passed


def test_a_guarded_class_fails_although_the_domain_gains(tmp_path):
    models = (100, 100), (100, 100), (140, 98)
    assert verdict_for(tmp_path, *models).passed
    verdict = verdict_for(tmp_path, *models, 'Person=0.5')
    assert [line.subject for line in verdict.lines if line.failed] == ['person in day']


@pytest.mark.parametrize('max_drop', [[], ['2']])
def test_a_class_that_is_ruined_while_the_mean_holds_fails(tmp_path, max_drop):
    verdict = verdict_for(tmp_path, (80, 180), (80, 180), (200, 122), *max_drop)
    assert verdict.lines[0].since_parent.difference == pytest.approx(15.5)
    assert [(line.subject, line.drop) for line in verdict.failed_lines] == [('person in day', pytest.approx(29))]


@pytest.mark.parametrize('max_drop', ['100', 'person=61'])
def test_a_class_that_may_fall_so_far_passes(tmp_path, max_drop):
    verdict = verdict_for(tmp_path, (80, 200), (80, 200), (200, 80), max_drop)
    assert verdict.passed
    assert named(tmp_path, 'unguarded_falls') == [('old', 'person', 200)] * (max_drop == '100')


def test_a_default_limit_names_a_fall_that_may_be_chance_and_a_set_one_fails_it(tmp_path):
    models = (200, 10), (200, 10), (200, 8)
    verdict = verdict_for(tmp_path, *models, objects=(200, 12))
    assert (verdict.passed, verdict.lines[0].too_small) == (True, True)
    assert 'not surely past their limit: person by 16.7 in day.' in verdict_text(verdict)
    assert not verdict_for(tmp_path, *models, 'person=10', objects=(200, 12)).passed
    assert not verdict_for(tmp_path, *models, '2', objects=(200, 12)).passed


def test_a_domain_that_falls_far_fails_on_however_few_images(tmp_path):
    assert not verdict_for(tmp_path, (2, 2), (2, 2), (1, 1), images=2).passed


@pytest.mark.parametrize(
    ('now', 'new_domain', 'words', 'passed'),
    [
        (200, 'better', 'got better', True),
        (179, 'not surely changed', 'did not surely', True),
        (170, 'worse', 'got worse', False),
    ],
)
def test_the_new_domain_is_judged_too_and_named_first(tmp_path, now, new_domain, words, passed):
    verdict = verdict_for(tmp_path, (100, 100), (180, 180), (now, now), old=100)
    assert (read(tmp_path / 'gate.json')['new_domain'], verdict.passed) == (new_domain, passed)
    assert headline(verdict, 'dusk').startswith(f'The new domain, dusk, {words}')
    assert 'was not measured' in headline(verdict_for(tmp_path, (9, 9), (9, 9), (9, 9)), 'dusk')


def test_limits_are_inherited_until_a_flag_changes_them():
    first = limits_of(['1.5', 'person=0.5', 'car@small=3'], CLASSES, recall=['4'])
    assert limits_of([], CLASSES, inherited=first) == first
    later = limits_of(['person=2'], CLASSES, precision=['car=1'], inherited=first)
    assert later.as_flags() == '--max-drop 1.5 person=2 car@small=3 --max-recall-drop 4 --max-precision-drop car=1'


@pytest.mark.parametrize('max_drop', [[], ['person=1']])
def test_a_class_without_boxes_is_named_and_never_ok(tmp_path, max_drop):
    verdict = verdict_for(tmp_path, (200, 0), (200, 0), (200, 0), *max_drop, objects=(200, 0), crowds=(0, 50))
    text, stored = verdict_text(verdict), read(tmp_path / 'gate.json')
    assert 'The gate passed with reservations:\n- Not measured' in text
    assert 'no check image has a box of them: person in day.' in text
    assert text.count(' ok') == 2  # the mean and the cars
    assert (stored['format'], stored['passed'], named(tmp_path, 'not_measured')) == (4, True, [('old', 'person', 0)])
    assert [line['name'] for line in stored['lines']] == [None, 'car', *['person'] * len(max_drop)]


def test_a_class_with_few_boxes_is_named_however_many_images_there_are(tmp_path):
    text = verdict_text(verdict_for(tmp_path, (200, 3), (200, 3), (200, 3), 'person=1', objects=(200, 3)))
    assert 'Too few boxes to judge (under 20): person (3) in day.' in text
    assert re.search(r'person +3 .* 1.0 +ok\?', text)
    assert named(tmp_path, 'too_few_boxes') == [('old', 'person', 3)]


def test_format_1_is_read_with_what_it_left_unsaid(tmp_path):
    verdict = verdict_for(tmp_path, (150, 3), (150, 3), (155, 3), objects=(155, 3), old=150)
    assert named(tmp_path, 'not_measured') == [('new', 'person', 0)]
    assert named(tmp_path, 'too_few_boxes') == [('old', 'person', 3), ('new', 'car', 5)]
    released = {key: read(tmp_path / 'gate.json')[key] for key in ('passed', 'metric', 'max_drop', 'lines')}
    write(tmp_path / 'gate.json', dict(released, format=1))
    edit(tmp_path / 'gate.json', lambda content: [line.pop('boxes') for line in content['lines']])
    assert read_verdict(FinishedRun(tmp_path)) == replace(verdict, kept_lines=[], tight_lines=[])


@pytest.mark.parametrize(
    ('now', 'images', 'failed', 'too_small'),
    [(15, 200, False, False), (0, 200, True, False), (12, 200, False, True), (15, 19, False, True)],
)
def test_it_says_when_the_check_set_is_too_small_to_tell(tmp_path, now, images, failed, too_small):
    verdict = verdict_for(tmp_path, (15, 15), (15, 15), (now, now), '2', images=images)
    whole, is_said = verdict.lines[0], 'too small to tell' in verdict_text(verdict)
    assert (whole.failed, whole.too_small, is_said) == (failed, too_small, too_small)
