"""Which images the thresholds are chosen on, and what runs store for slices."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import REPOSITORY, annotations, edit, read, train_arguments

from mmclad.api import Run, load_run
from mmclad.cli import main
from mmclad.deploy import thresholds
from mmclad.evaluation.matching import ClassMatches
from mmclad.evaluation.operating_points import ThresholdRule

LABELS = ['--data-root', 'scenes/SSLAD-2D/labeled', '--data', 'annotations/instance_val.json', '--images', 'val']


@pytest.fixture
def released(tmp_path, monkeypatch):
    with tarfile.open(REPOSITORY / 'tests' / 'released' / 'format-1.tar.xz') as archive:
        archive.extractall(tmp_path, filter='data')
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def passes(monkeypatch):
    """The images of each pass that a run makes."""
    seen, detect = [], Run.detect
    monkeypatch.setattr(Run, 'detect', lambda self, paths, *rest: seen.append(paths) or detect(self, paths, *rest))
    return seen


def checked_cars(run, *columns):
    images = [image for column in columns for image in read(f'{run}/check/domain-{column}.json')['images']]
    return f'Car ({sum(image["classes"].count("Car") for image in images)})'


def test_a_pass_is_made_only_where_the_stored_predictions_are_of_an_earlier_model(released, passes, caplog):
    assert set(load_run('finished').thresholds().values()) == {None}
    assert [[path.name for path in paths] for paths in passes] == [
        [image['file'] for image in read('finished/check/domain-0.json')['images']]
    ]
    assert checked_cars('finished', 0, 1) in caplog.text
    load_run('updated').thresholds()
    assert (len(passes), 'test split' in caplog.text) == (1, False)


def test_a_run_without_images_uses_its_data_while_that_is_there(released, passes, caplog):
    shutil.rmtree('finished/check/images')
    config = Path('finished/config.py')
    config.write_text(re.sub("data_root='.*'", "data_root='scenes'", config.read_text()))
    load_run('finished').thresholds()
    assert [path.is_relative_to(Path('scenes').resolve()) for path in passes[0]] == [True] * len(passes[0])
    shutil.rmtree('scenes')
    load_run('finished').thresholds()
    assert f'leave out {read("finished/results.json")["columns"][0]},' in caplog.text
    assert checked_cars('finished', 1) in caplog.messages[-1]
    assert (len(passes), 'test split' in caplog.text) == (1, False)


def test_the_test_split_is_a_last_resort_also_for_an_update(mmclad, scenes, tmp_path, caplog):
    options = ['scenario.order=city', 'scenario.train_fraction=None', 'train_cfg.max_iters=1']
    assert main(train_arguments(scenes, tmp_path / 'run', '--cfg-options', *options)) == 0
    load_run(tmp_path / 'run').thresholds()
    assert 'chosen on its test split' in caplog.text
    data = ['--data', annotations(scenes, 'val'), '--images', annotations(scenes, 'val').parents[1] / 'val']
    done = mmclad(
        'update', tmp_path / 'run', *data, '--name', 'later', '--work-dir', tmp_path / 'new', '--max-drop', 100
    )
    assert 'chosen on its test split' in done.out
    load_run(tmp_path / 'new').thresholds()
    assert 'thresholds leave out city' in caplog.text

    # The check sets carry their attributes on, from run to run.
    slices = json.loads(mmclad('test', tmp_path / 'new', '--by', 'period', '--json').out)['slices']['period']
    images = [image for file in (tmp_path / 'new/check').glob('*.json') for image in read(file)['images']]
    assert '(none)' not in slices
    assert sum(part['boxes'] for part in slices.values()) == sum(len(image['boxes']) for image in images)


def test_a_run_of_format_1_has_no_attributes(mmclad, refused, released):
    assert 'No scored image has the attribute' in refused('test', 'imported', '--by', 'period')
    assert list(json.loads(mmclad('test', 'imported', '--by', 'size', '--json').out)['slices']) == ['size']
    assert mmclad('report', 'imported').status == 0
    assert 'attributes not stored' not in Path('report.html').read_text()
    assert 'needs a detector' in refused('test', 'stream', '--by', 'size')

    update = ['update', 'imported', *LABELS, '--name', 'later', '--work-dir', 'new', '--limit', 4, '--max-drop', 100]
    assert 'cannot be measured' in refused(*update, '@period:daytime=100')
    assert not Path('new').exists()
    assert mmclad(*update).status == 0
    assert 'The images of base have no attributes' in mmclad('test', 'new', '--by', 'period').err


def test_a_released_run_compares_with_a_new_one_on_the_same_images(mmclad, refused, released):
    config = REPOSITORY / 'tests' / 'released' / 'configs' / 'detector.py'
    assert main(train_arguments('scenes', 'again', config=config)) == 0
    assert read('again/predictions/truth-0.json')['images'][0]['attributes']['period'] == 'Daytime'
    assert mmclad('compare', 'finished', 'again', '--resamples', 5).status == 0
    edit(Path('again/predictions/truth-0.json'), lambda truth: truth['annotations'].pop())
    assert 'other images or boxes' in refused('compare', 'finished', 'again')


@pytest.mark.parametrize(('false_score', 'threshold'), [(0.5, 0.7), (0.1, None)])
def test_a_scarce_class_gets_a_threshold_only_where_the_usual_cut_would_lose_much(false_score, threshold):
    is_hit = np.arange(20) < 10
    found = ClassMatches(
        np.arange(20) % 10, np.where(is_hit, 0.9, false_score), is_hit[None], ~is_hit[None], np.ones(10)
    )
    assert thresholds._if_clearly_needed(found, ThresholdRule.parse('f1')) == (threshold and pytest.approx(threshold))
