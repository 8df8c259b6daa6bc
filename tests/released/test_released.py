"""The two promises: what a release stored still opens, and what was written against it still runs."""

import json
import math
import tarfile
from pathlib import Path

import pytest
from make_runs import NIGHT, train
from mmengine.config import Config
from support import python, read

from mmclad.api import load_run

DETECTORS = ['finished', 'adapters', 'imported', 'updated']


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob('format-*.tar.xz')), ids=lambda path: path.name)
def stored_runs(request, tmp_path, monkeypatch):
    """Each test works in a folder with the runs of one release."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter='data')
    monkeypatch.chdir(tmp_path)


def approximately(matrix):
    return [pytest.approx(row, abs=0.5) for row in matrix]


@pytest.mark.parametrize('run', [*DETECTORS, 'stream'])
def test_a_finished_run_is_reported_and_scores_as_it_did(mmclad, run):
    assert mmclad('report', run).status == mmclad('compare', run, run, '--resamples', 5).status == 0
    stored = load_run(run).results
    assert all(f'<th>{row}</th>' in Path('report.html').read_text() for row in stored['rows'])
    import released_parts  # noqa: F401

    done = mmclad('test', run, '--json', '--data-root', 'drives' if run == 'stream' else 'scenes')
    assert json.loads(done.out)['matrix'] == approximately(stored['matrix'][-1:])


def test_a_stored_update_shows_what_is_known_of_its_history(mmclad):
    scores = read('updated/results.json')['matrix']
    own, parent = json.loads(mmclad('inspect', 'updated', '--json').out)['lineage']
    assert (own['data'], own['scores'], own['date'], own['images']) == (['instance_val.json'], scores[1], None, None)
    assert (parent['name'], parent['scores']) == ('imported', read('imported/results.json')['matrix'][0])
    assert json.loads(mmclad('compare', 'imported', 'updated', '--resamples', 5, '--json').out)['images']['base'] > 0
    Path('imported').rename('elsewhere')
    row = mmclad('inspect', 'updated').out.splitlines()[-2].split()
    assert row == ['imported', '-', '-', '-', '-', *(f'({score:.1f})' for score in scores[0])]


@pytest.mark.parametrize('run', ['finished', 'adapters'])
def test_a_stored_model_finds_the_boxes_that_it_found(run):
    first_image = read(f'{run}/predictions/truth-1.json')['images'][0]
    stored = [box for box in read(f'{run}/predictions/after-1-on-1.json') if box['image_id'] == first_image['id']]
    (boxes,) = load_run(run).predict(f'scenes/SSLAD-2D/labeled/test/{first_image["file_name"]}', min_score=0)
    assert stored
    assert [box.score for box in boxes] == pytest.approx([box['score'] for box in stored], abs=1e-3)


@pytest.mark.slow
def test_a_stored_config_and_model_open_in_mmdetection():
    code = """
import mmclad
from mmdet.apis import init_detector
for run in ('finished', 'adapters'):
    detector = init_detector(f'{run}/config.py', f'{run}/model.pth', device='cpu')
    print('>', type(detector).__name__, type(detector.roi_head.bbox_head).__name__)
"""
    built = [line for line in python(code).splitlines() if line.startswith('>')]
    assert built == ['> ExpandingRCNN TemperedBBoxHead', '> FasterRCNN Shared2FCBBoxHead']


@pytest.mark.parametrize('run', DETECTORS)
def test_a_stored_run_is_updated(mmclad, run):
    done = mmclad('update', run, *NIGHT, '--name', 'newest', '--val-data', 'annotations/instance_test.json',
                  '--images', '.', '--work-dir', 'new', '--max-drop', 100, '--limit', 2)  # fmt: skip
    assert done.status == 0, done.err
    parent, updated = read(f'{run}/results.json'), read('new/results.json')
    assert updated['columns'] == [*parent['columns'], 'newest']
    assert updated['run']['parent'] == parent['run']['id']
    if run != 'adapters':
        assert list(read('new/memory/memory.json')['tasks']) == [*read(f'{run}/memory/memory.json')['tasks'], 'newest']


@pytest.mark.parametrize('run', DETECTORS)
def test_a_stored_run_selects_frames(mmclad, run):
    done = mmclad('select', run, 'scenes/SSLAD-2D/labeled/test', '--count', 2, '--out', 'picks', '--json')
    assert sorted(json.loads(done.out)['selected']) == sorted(path.name for path in Path('picks/images').iterdir())
    assert len(read('picks/annotations.json')['images']) == 2


def test_a_stopped_run_resumes_with_the_state_and_the_draws_of_its_methods(mmclad):
    run_id = read('stopped/run.json')['id']
    assert mmclad(*train('extended', 'stopped'), '--resume').status == 0
    resumed, undisturbed = read('stopped/results.json'), read('extended/results.json')
    assert (resumed['run']['id'], resumed['run']['resumed_from']) == (run_id, [[1, 1]])
    assert resumed['scores'][0] == undisturbed['scores'][0]
    assert resumed['extra_rows']['steps'] == [6, 6]
    assert resumed['extra_rows']['draws'] == undisturbed['extra_rows']['draws']


def test_a_stopped_stream_resumes(mmclad):
    assert mmclad(*train('stream', 'stopped-stream', 'drives'), '--resume').status == 0
    resumed, undisturbed = read('stopped-stream/results.json'), read('stream/results.json')
    assert len(resumed['run']['resumed_from']) == 1
    assert resumed['run']['steps'] == undisturbed['run']['steps']
    assert read('stopped-stream/memory/memory.json') == read('stream/memory/memory.json')


def test_a_released_config_is_still_the_config_of_its_finished_run(mmclad):
    assert 'already finished' in mmclad(*train('detector', 'finished'), '--resume').err


def test_a_users_parts_run_and_draw_as_they_did(mmclad):
    assert mmclad(*train('extended', 'again')).status == 0
    rows = read('again/results.json')['extra_rows']
    assert rows['draws'] == read('extended/results.json')['extra_rows']['draws']
    assert all(map(math.isfinite, rows['score']))
    assert Path('again/ended-night').exists()


def test_our_methods_choose_the_memory_that_they_chose(mmclad):
    assert mmclad(*train('detector', 'again')).status == 0
    assert read('again/memory/memory.json') == read('finished/memory/memory.json')


def test_packaged_bases_load_in_a_plain_config():
    Path('mine.py').write_text("_base_ = 'mmclad::bdd_mini/best.py'")
    assert [method.type for method in Config.fromfile('mine.py').methods] == ['Replay', 'WeightMerging']
