"""``compare`` on a run and its descendants, and the other commands on an update that had no labels."""

import json
import shutil

import pytest
from footage import export_footage
from support import edit, read, train_arguments

from mmclad.cli import main


@pytest.fixture(scope='module')
def runs(scenes, tmp_path_factory):
    """day, its update snow from unlabelled footage, and the update of that, night."""
    root = tmp_path_factory.mktemp('lineage')
    options = ['scenario.order=[city]', 'train_cfg.max_iters=80', 'evaluation.split=val', 'scenario.train_fraction=0.6']
    assert main(train_arguments(scenes, root / 'day', '--cfg-options', *options, config='demo/best')) == 0
    steps = dict(
        snow=['day', '--unlabelled', export_footage(root / 'footage', 'rain', 12, seed=1)],
        night=['snow', '--data', export_footage(root / 'labels', 'night', 12, seed=2), '--force'],
    )
    for name, (parent, *flags) in steps.items():
        flags += ['--name', name, '--work-dir', root / name, '--cfg-options', 'train_cfg.max_iters=4']
        assert main(list(map(str, ['update', root / parent, *flags]))) in (0, 3)
    return root


def compare(mmclad, *folders):
    done = mmclad('compare', *folders, '--resamples', 20, '--json')
    assert done.status == 0, done.err
    return json.loads(done.out)


def final(run, domain):
    results = read(run / 'results.json')
    return results['matrix'][-1][results['columns'].index(domain)]


@pytest.mark.parametrize('names', [('day', 'snow'), ('snow', 'day'), ('day', 'night')])
def test_a_run_compares_with_its_descendants_on_the_labelled_domain(mmclad, runs, names):
    gaps = compare(mmclad, *(runs / name for name in names))
    expected = [final(runs / name, 'city') for name in names]
    assert list(gaps['per_domain']) == ['city'] and min(expected) > 0 and expected[0] != expected[1]
    for gap in (gaps['per_domain']['city'], gaps['summary']['average']):
        assert [gap['baseline'], gap['other']] == pytest.approx(expected)


def test_an_update_compares_with_its_parent_on_its_new_domain_too(mmclad, runs):
    gap = compare(mmclad, runs / 'snow', runs / 'night')['per_domain']['night']
    assert [gap['baseline'], gap['other']] == pytest.approx(
        [row[-1] for row in read(runs / 'night/results.json')['matrix']]
    )
    assert 'city (final)' in mmclad('compare', runs / 'snow', runs / 'night', '--resamples', 5).out


def test_images_are_paired_in_any_order_but_not_with_other_boxes(mmclad, refused, runs, tmp_path):
    truth = shutil.copytree(runs / 'night', tmp_path / 'night') / 'predictions' / 'truth-0.json'
    edit(truth, lambda content: content['images'].reverse())
    assert compare(mmclad, runs / 'day', tmp_path / 'night') == compare(mmclad, runs / 'day', runs / 'night')
    edit(truth, lambda content: content['annotations'].pop())
    assert 'other images or boxes' in refused('compare', runs / 'day', tmp_path / 'night')


def test_a_domain_without_labels_stops_no_command(mmclad, runs, tmp_path):
    snow = runs / 'snow'
    commands = [
        ['compare', snow, snow, '--resamples', 5],
        ['report', snow, '--out', tmp_path / 'page.html'],
        ['select', snow, runs / 'labels', '--count', 2, '--out', tmp_path],
        ['export', snow, '--force', '--out', tmp_path],
    ]
    for command in commands:
        done = mmclad(*command)
        assert done.status == 0, done.err
    pytest.importorskip('onnxruntime')
    done = mmclad(*commands[-1], '--format', 'onnx', '--int8', '--max-drop', 100)
    assert done.status in (0, 3) and 'snow' in done.out + done.err, done.err
