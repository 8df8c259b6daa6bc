"""The table of a run's lineage, in ``inspect`` and in the report."""

import json
import re
import shutil
from datetime import UTC, datetime, timedelta

import pytest
from support import edit, read

from mmclad import api
from mmclad.report.history import History


@pytest.fixture
def orphan(runs, tmp_path):
    """The run night, without its ancestors and its data."""
    run = shutil.copytree(runs / 'night', tmp_path / 'night')
    config = run / 'config.json'
    config.write_text(config.read_text().replace(str(runs), str(tmp_path / 'gone')))
    return run


def test_each_version_has_its_date_data_verdict_and_scores(runs):
    lineage = api.inspect(runs / 'night').lineage
    assert [(entry.name, entry.data) for entry in lineage] == [
        ('night', ['labels']),
        ('snow', ['footage']),
        ('day', ['instance_train.json']),
    ]
    for entry in lineage:
        assert entry.scores == read(runs / entry.name / 'results.json')['matrix'][-1]
        assert timedelta(0) <= datetime.now(UTC) - datetime.fromisoformat(entry.date) < timedelta(days=1)
    assert lineage[0].verdict == read(runs / 'night' / 'gate.json')['verdict']
    assert lineage[0].images == 12 - len(read(runs / 'night' / 'predictions' / 'truth-2.json')['images'])
    assert '/' not in json.dumps(lineage)


def test_the_table_outlives_the_ancestors_and_the_data(mmclad, runs, orphan):
    whole, left = (mmclad('inspect', run) for run in (runs / 'night', orphan))
    assert (left.status, 'only its history is shown' in left.err) == (0, True)
    assert whole.out.startswith('task') and whole.out.endswith(f'\n\n{left.out}')
    header, *rows = (line.split() for line in left.out.splitlines()[1:])
    assert header == ['version', 'date', 'data', 'verdict', 'images', 'city', 'snow', 'night']
    before, after = read(orphan / 'results.json')['matrix']
    assert [(row[0], row[-1]) for row in rows] == [
        ('day', '-'),
        ('snow', f'({before[-1]:.1f})'),
        ('night', f'{after[-1]:.1f}'),
    ]
    listed = json.loads(mmclad('inspect', orphan, '--json').out)
    assert (listed['tasks'], listed['lineage']) == ([], api.load_run(runs / 'night').lineage)


def test_data_that_is_asked_for_must_be_there(refused, orphan, tmp_path):
    assert 'gone' in refused('inspect', orphan, '--draw', tmp_path / 'drawn')


def test_the_report_has_the_table_with_names_as_text(runs, orphan, tmp_path):
    edit(orphan / 'config.json', lambda content: content['config']['gate']['ancestors'][1].update(data=['<b>x']))
    page = api.report(orphan, out=tmp_path / 'page.html').path.read_text()
    (section,) = re.findall(r'<h2>History</h2>.*?</section>', page, re.DOTALL)
    assert re.findall(r'<tr><th>(\w+)</th><td>', section) == ['day', 'snow', 'night']
    assert '<td>&lt;b&gt;x</td>' in section
    assert '<h2>History' not in (runs / 'day' / 'report.html').read_text()


def test_the_caption_names_a_version_that_has_another_metric(runs):
    lineage = api.load_run(runs / 'night').lineage
    lineage[-1]['metric'] = 'mAP'
    assert History.of(lineage).caption.startswith('mAP50 (but mAP for day) on each domain.')
