"""`gate OLD NEW` on detectors and on files of predictions, as a CI job uses it."""

import json
import shutil

import pytest
from squares import Squares, write_squares
from support import edit, python, read, write

from mmclad import api


@pytest.fixture(scope='module')
def desk(tmp_path_factory):
    """Two domains, and what a sharp and a half-blind detector find in both."""
    root = tmp_path_factory.mktemp('pairs')
    footage = [write_squares(root / name, seed=seed) for seed, name in enumerate(['day', 'night'])]
    for name, detector in dict(sharp=Squares(), blind=Squares(blind_to='person')).items():
        api.predict(detector, footage, out=root / name, no_pictures=True).path.rename(root / f'{name}.json')
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        yield root


BOTH = ['--data', 'day=day', 'night=night']


@pytest.mark.parametrize(
    ('new', 'failed', 'dropped'),
    [
        (Squares(classes=['person', 'bus', 'car']), set(), []),
        (Squares(blind_to='person'), {None, 'person'}, []),
        (Squares(classes=['person']), set(), ['car']),
    ],
    ids=['other order', 'blind', 'class dropped'],
)
def test_two_detectors_are_judged_on_the_classes_that_they_share(desk, new, failed, dropped):
    gate = api.gate(Squares(), new, data=dict(day='day'))
    assert ({line.name for line in gate.lines if line.failed}, gate.passed) == (failed, not failed)
    assert (gate.dropped_classes, gate.lines[0].boxes) == (dropped, 25 if dropped else 50)
    assert (gate.verdict == 'passed') == (not failed and not dropped)


def test_files_of_predictions_get_the_verdict_of_their_models_with_no_images_and_no_torch(desk, tmp_path):
    of_models = api.gate(Squares(), Squares(blind_to='person'), data=dict(day='day', night='night'))
    data = [f'{name}={shutil.copy(f"{name}/labels.json", tmp_path / f"{name}.json")}' for name in ('day', 'night')]
    command = ['gate', 'sharp.json', 'blind.json', '--json', '--data', *data]
    printed = python(f'import sys; from mmclad.cli import main; print(main({command}), "torch" in sys.modules)')
    assert printed.endswith('\n3 False')
    assert json.loads(printed.splitlines()[0])['lines'] == of_models['lines']


def test_a_bare_list_goes_by_the_ids_of_the_labels(desk, mmclad, refused, tmp_path):
    truth = read('day/labels.json')['annotations']
    whole = write(tmp_path / 'whole.json', [dict(box, score=0.9) for box in truth])
    cars = write(tmp_path / 'cars.json', [dict(box, score=0.9) for box in truth if box['category_id'] == 0])
    done = mmclad('gate', whole, cars, '--data', 'day')
    assert (done.status, done.out.split(' (')[0]) == (3, 'data got worse: mAP50 went from 100.0 to 50.0')
    assert mmclad('gate', 'blind.json', cars, '--data', 'day').status == 0
    assert 'mean different things' in refused('gate', whole, cars, *BOTH)


def test_boxes_that_became_twice_too_wide_fail_although_they_still_count_as_hits(desk, tmp_path):
    truth = [dict(box, score=0.9) for box in read('day/labels.json')['annotations']]
    wide = [dict(box, bbox=[*box['bbox'][:2], 59, 30]) if box['category_id'] else box for box in truth]
    gate = api.gate(write(tmp_path / 'old.json', truth), write(tmp_path / 'new.json', wide), data='day')
    assert [line.since_parent.difference for line in gate.lines] == [0, 0, 0]
    assert (gate.passed, [line.name for line in gate.tight_lines if line.failed]) == (False, [None, 'person'])


def test_a_gain_can_be_demanded(desk, mmclad, refused):
    command = ['gate', 'blind.json', 'sharp.json', *BOTH, '--min-gain']
    assert mmclad(*command, 'Night=50').status == 0
    done = mmclad(*command, 'night=50.1')
    assert (done.status, 'night gained too little' in done.err, 'fell' in done.out) == (3, True, False)
    assert 'Those are: day, night' in refused(*command, 'rain=1')
    assert 'NAME=POINTS' in refused(*command, '1')


@pytest.mark.parametrize(
    'text',
    [
        'max_drop: 60\nmax-recall-drop:\n  person: 100\n',
        '\ufeffMax-Drop: [60, car=1]\r\n\r\n--max-recall-drop: person=100\r\nthresholds: recall=0.5\r\n',
        '{"max_drop": {"": 60}, "max_recall_drop": {"person": 100}}',
    ],
)
def test_limits_come_from_a_file_and_a_flag_wins(desk, tmp_path, text):
    (limits := tmp_path / 'limits.yaml').write_text(text, newline='')
    stored = api.gate('sharp.json', 'sharp.json', data='day', limits=limits)['max_drop']
    assert (stored['domain'], [guard['points'] for guard in stored['guards']]) == (60, [100])
    assert api.gate('sharp.json', 'sharp.json', data='day', limits=limits, max_drop=3)['max_drop']['domain'] == 3


@pytest.mark.parametrize(
    ('text', 'cause'),
    [
        ('max_dorp: 1', 'max-drop'),
        ('max_drop: a lot', 'takes POINTS'),
        ('', 'keys with values'),
        ('max_drop: 1\nmax_drop: 9', 'twice'),
        ('max_drop: 1\nmax-drop: 9', 'twice'),
    ],
)
def test_a_mistake_in_the_limits_is_named(desk, refused, tmp_path, text, cause):
    (tmp_path / 'limits.yaml').write_text(text)
    assert cause in refused('gate', 'sharp.json', 'sharp.json', *BOTH, '--limits', tmp_path / 'limits.yaml')


def test_the_verdict_as_markdown_and_as_a_page_keeps_names_as_text(desk, mmclad, refused, tmp_path):
    command = ['gate', 'sharp.json', 'blind.json', '--data', '<b>@day|*=day', '--out', tmp_path]
    done = mmclad(*command, '--markdown', '--max-drop', 'person@small=1')
    assert (done.status, done.out) == (3, (tmp_path / 'verdict.md').read_text())
    assert done.out.startswith('## The gate failed\n\n- \\<b\\>@&zwj;day\\|\\* got worse')
    assert '| | person | | 25 | 100.0 | 0.0 |' in done.out.replace('  ', ' ')
    page = (tmp_path / 'report.html').read_text()
    assert 'A close look at &lt;b&gt;@day' in page and 'person@small' in page
    edit(tmp_path / 'gate.json', lambda gate: gate.update(passed=True))
    assert 'already has gate.json' in refused(*command)
