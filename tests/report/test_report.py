import csv
import json
import os
import re
import shutil
import subprocess
import tarfile
from urllib.parse import unquote

import numpy as np
import pytest
from support import REPOSITORY, edit, read, train_arguments

from mmclad.cli import main
from mmclad.datasets.frames import Frame
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.error_kinds import lost_objects

NAMES = ['<b>bold</b> & co', '=SUM(A1)_x', '夜间|%', '<script>document.title=1</script>']
CLASS = '<i>car_</i>'


@pytest.fixture(scope='module')
def odd_run(scenes, tmp_path_factory):
    run = tmp_path_factory.mktemp('odd') / 'run'
    options = [f'scenario.tasks.{index}.name={name!r}' for index, name in enumerate(NAMES)]
    options += [f"scenario.classes=[{CLASS!r},'Truck']", f"scenario.class_map={{'Car':{CLASS!r}}}"]
    options += ["methods=[{'type':'Replay','capacity':4}]", f'scenario.origin={NAMES[1]!r}']
    assert main(train_arguments(scenes, run, '--cfg-options', *options)) == 0
    return run


def variant(run, place, average, seed=0, **replaced):
    """A copy of a run, as if it had another seed, score or config."""
    shutil.copytree(run, place, ignore=shutil.ignore_patterns('*.pth'))
    edit(place / 'config.json', lambda content: content['config'].update(replaced, seed=seed))
    edit(
        place / 'results.json',
        lambda results: [results['run'].update(seed=seed), results['summary'].update(average=average)],
    )
    return place


@pytest.fixture(scope='module')
def page(odd_run, tmp_path_factory):
    root = tmp_path_factory.mktemp('several')
    runs = [variant(odd_run, root / f'seed{seed}', average, seed) for seed, average in enumerate((10.0, 12.0, 17.0))]
    plain = variant(odd_run, root / 'plain', 5.0, methods=[])
    named = variant(odd_run, root / 'named', 6.0, methods=[], pretraining=NAMES[0] + NAMES[2])
    assert main(['report', *map(str, [*runs, named]), '--baseline', str(plain), '--out', str(root / 'page.html')]) == 0
    return root / 'page.html'


def test_seeds_are_grouped_and_variants_named_by_what_differs(page):
    rows = list(csv.DictReader(page.with_suffix('.table.csv').read_text().splitlines()))
    assert [(row['variant'], row['seeds']) for row in rows] == [
        ('fine-tuning', '1'),
        ('Replay', '3'),
        (f'fine-tuning, pretraining={NAMES[0]}{NAMES[2]}', '1'),
    ]
    assert (float(rows[1]['average']), float(rows[1]['average sd'])) == pytest.approx((13, 13**0.5))
    assert [float(rows[1][f'average {end}']) for end in ('low', 'high')] == pytest.approx([0, 0])  # equal predictions
    assert rows[0]['average low'] == ''


def test_names_stay_text_in_markdown_and_latex(page):
    assert r'\<b\>bold\</b\> \& co夜间\|%' in page.with_suffix('.table.md').read_text()
    latex = page.with_suffix('.table.tex').read_text()
    assert r'\textless{}/b\textgreater{} \& co夜间\textbar{}\%' in latex
    assert r'worst\_drop' in latex


def test_a_name_is_no_formula_in_csv(mmclad, odd_run, tmp_path):
    runs = [variant(odd_run, tmp_path / cell, 1.0, methods=[dict(type=f'=SUM({cell})')]) for cell in ('A1', 'A2')]
    assert mmclad('report', *runs, '--out', tmp_path / 'page.html').status == 0
    assert [row[0] for row in csv.reader((tmp_path / 'page.table.csv').open())][1:] == ["'=SUM(A1)", "'=SUM(A2)"]


@pytest.mark.parametrize(
    ('change', 'cause'),
    [
        (lambda results: results.update(split='val'), '"split" is test in one and val'),
        (lambda results: results.update(metric='mAP'), '"metric" is mAP50 in one and mAP'),
        (lambda results: results['run'].update(limit=5), 'A trial does not compare with a full run'),
        (lambda results: results['run'].update(seed=0), 'one config and seed'),
    ],
)
def test_runs_that_do_not_compare_are_refused(refused, odd_run, tmp_path, change, cause):
    other = variant(odd_run, tmp_path / 'other', 1.0, seed=1)
    edit(other / 'results.json', change)
    assert cause in refused('report', odd_run, other, '--out', tmp_path / 'page.html')
    assert not (tmp_path / 'page.html').exists()


def test_every_run_ends_with_a_page_that_needs_nothing_else(odd_run):
    html = (odd_run / 'report.html').read_text()
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', html)} == {'data:'}
    shown = re.findall(r'color: #\w+">([\d.]+)</td>', html)[:16]
    assert shown == [f'{value:.1f}' for row in read(odd_run / 'results.json')['matrix'] for value in row]
    assert not re.search(r'<script|<i>car|<b>bold', html)


def test_the_page_in_chromium(page, tmp_path):
    if not (chromium := shutil.which('chromium') or shutil.which('google-chrome')):
        pytest.skip('needs Chromium on the PATH')
    quiet = ['--disable-gpu', '--disable-quic', '--no-first-run', '--disable-background-networking']
    quiet += ['--disable-component-update', '--disable-sync', *(['--no-sandbox'] if os.geteuid() == 0 else [])]
    # A page of ours frames the report and writes down what the browser made of it.
    (tmp_path / 'probe.html').write_text(f"""<meta charset="utf-8"><iframe width=1200 src="{page.as_uri()}" onload="
        const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
        all('details').forEach(part => part.open = true);
        document.body.textContent = encodeURIComponent(JSON.stringify({{
            headings: all('th').map(cell => cell.textContent),
            scripts: all('script').length,
            widths: all('img').map(image => image.naturalWidth),
            lines: all('polyline').filter(line => line.getBBox().width > 100).length,
            overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth}}))"></iframe>""")
    flags = ['--headless', *quiet, '--allow-file-access-from-files', f'--user-data-dir={tmp_path / "profile"}']
    done = subprocess.run(
        [chromium, *flags, '--dump-dom', (tmp_path / 'probe.html').as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    seen = json.loads(unquote(re.search(r'<body>(.*)</body>', done.stdout, re.DOTALL)[1]))
    assert {*NAMES, CLASS} <= set(seen['headings'])
    assert (seen['scripts'], seen['overflow']) == (0, 0)
    assert min(seen['widths']) > 0
    assert seen['lines'] >= 4


def test_the_gallery_has_what_was_found_and_is_missed():
    boxes = np.array([[0, 0, 9, 9], [20, 0, 9, 9], [40, 0, 9, 9], [60, 0, 9, 9]], float)
    frame = Frame(1, None, None, {}, boxes, np.zeros(4, int), np.zeros(4, bool))

    def found(scores, labels=(0, 0, 0, 0)):
        return Detections(np.zeros(4, int), boxes, np.array(scores), np.array(labels))

    rows = [found([0.6, 0.9, 0.4, 0.9]), found([0.7, 0.8, 0.3, 0.9]), found([0.1, 0.3, 0.0, 0.9], (0, 0, 0, 1))]
    assert lost_objects([frame], rows) == [(0, frame, 3, 0.9, 0.0), (1, frame, 0, 0.7, 0.1)]


def test_a_verdict_of_format_1_shows_what_it_did_not_measure(mmclad, tmp_path):
    with tarfile.open(REPOSITORY / 'tests' / 'released' / 'format-1.tar.xz') as archive:
        archive.extractall(tmp_path, filter='data')
    stored, truth = read(tmp_path / 'updated/gate.json'), read(tmp_path / 'updated/predictions/truth-0.json')
    assert (stored['format'], stored['passed']) == (1, True)
    assert mmclad('report', tmp_path / 'updated', '--out', tmp_path / 'page.html').status == 0
    text = (tmp_path / 'page.html').read_text()
    assert 'The gate passed with reservations' in text
    absent, few = (re.search(f'<li>{start}.*?: (.*?) in base', text)[1] for start in ('Not measured', 'Too few'))
    boxes = {
        kind['name']: sum(box['category_id'] == kind['id'] for box in truth['annotations'])
        for kind in truth['categories']
    }
    assert absent == ', '.join(name for name, count in boxes.items() if not count)
    assert few == ', '.join(f'{name} ({count})' for name, count in boxes.items() if count)
