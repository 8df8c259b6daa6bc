"""``compare`` on any two versions, and the other commands on an update that had no labels."""

import json
import shutil

import pytest
from support import edit, read, write

from mmclad import api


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


def score_on(run, column, names, folder):
    """The final model's score on the images of these names, by another way than that of ``compare``."""
    truth = read(run / 'predictions' / f'truth-{column}.json')
    found = read(run / 'predictions' / f'after-{len(read(run / "results.json")["rows"]) - 1}-on-{column}.json')
    truth['images'] = [image for image in truth['images'] if image['file_name'] in names]
    kept = {image['id'] for image in truth['images']}
    truth['annotations'] = [box for box in truth['annotations'] if box['image_id'] in kept]
    found = [box for box in found if box['image_id'] in kept]
    return api.score(write(folder / 'truth.json', truth), write(folder / 'found.json', found)).mAP50


def test_a_check_set_that_was_blended_and_cut_compares_on_the_images_that_are_left(mmclad, runs, tmp_path):
    first, last = (read(runs / name / 'check' / 'domain-0.json')['images'] for name in ('day', 'bus'))
    left = [image for image in first if image['file'] in {image['file'] for image in last}]
    assert 0 < len(left) < min(len(first), len(last))
    expected = [
        score_on(runs / 'day', 0, {image['source'] for image in left}, tmp_path),
        score_on(runs / 'bus', 0, {image['file'] for image in left}, tmp_path),
    ]
    for name in ('day', 'bus'):  # without the version between them
        shutil.copytree(runs / name, tmp_path / name)
    edit(tmp_path / 'bus' / 'config.json', lambda content: content['config'].update(parent='gone'))
    gaps = compare(mmclad, tmp_path / 'day', tmp_path / 'bus')
    assert gaps['images'] == {'city': len(left)}
    assert [gaps['per_domain']['city'][side] for side in ('baseline', 'other')] == pytest.approx(expected)
    assert min(expected) > 0
    assert f'same labels: {len(left)} of city.' in mmclad('compare', tmp_path / 'day', tmp_path / 'bus').out


@pytest.mark.parametrize('names', [('snow', 'more'), ('night', 'bus'), ('more', 'bus'), ('day', 'bus')])
def test_siblings_cousins_and_grown_classes_compare_alike_in_either_order(mmclad, runs, names):
    forth, back = (compare(mmclad, *(runs / name for name in order)) for order in (names, names[::-1]))
    assert forth['images'] == back['images'] and forth['images']['city'] > 0
    assert ('Bus' in forth['per_class']) == ('bus' in names)
    gap, reverse = forth['summary']['average'], back['summary']['average']
    assert [gap['baseline'], gap['low']] == pytest.approx([reverse['other'], -reverse['high']])


def test_a_domain_of_one_name_on_other_footage_is_left_out(mmclad, runs):
    assert all(read(runs / name / 'results.json')['columns'][-1] == 'night' for name in ('night', 'bus'))
    assert list(compare(mmclad, runs / 'night', runs / 'bus')['images']) == ['city']


def test_images_are_paired_in_any_order_but_not_with_other_boxes(mmclad, refused, runs, tmp_path):
    truth = shutil.copytree(runs / 'night', tmp_path / 'night') / 'predictions' / 'truth-0.json'
    whole = compare(mmclad, runs / 'day', runs / 'night')
    edit(truth, lambda content: content['images'].reverse())
    assert compare(mmclad, runs / 'day', tmp_path / 'night') == whole
    edit(truth, lambda content: content['annotations'].pop())
    assert compare(mmclad, runs / 'day', tmp_path / 'night')['images'] == {'city': whole['images']['city'] - 1}
    edit(truth, lambda content: [box.update(bbox=[1, 1, 9, 9]) for box in content['annotations']])
    assert 'in no domain were both scored' in refused('compare', runs / 'day', tmp_path / 'night')


def test_an_image_with_the_same_boxes_and_other_pixels_is_not_paired(mmclad, runs, tmp_path):
    truth = shutil.copytree(runs / 'night', tmp_path / 'night') / 'predictions' / 'truth-0.json'
    edit(truth, lambda content: content['images'][0].update(file_name=f'{"0" * 32}.jpg'))
    whole, changed = (compare(mmclad, runs / 'day', place / 'night')['images']['city'] for place in (runs, tmp_path))
    assert changed == whole - 1


def test_a_run_that_was_scored_on_other_images_compares_on_its_check_images(mmclad, runs, tmp_path):
    day, night = (shutil.copytree(runs / name, tmp_path / name) for name in ('day', 'night'))
    edit(night / 'config.json', lambda content: content['config'].update(parent='gone'))
    truth = day / 'predictions' / 'truth-0.json'
    edit(truth, lambda content: [image.update(file_name=f'test-{image["id"]}.jpg') for image in content['images']])
    gaps, expected = compare(mmclad, day, night), compare(mmclad, runs / 'day', runs / 'night')
    assert gaps['images'] == expected['images']
    assert gaps['summary']['average']['baseline'] == pytest.approx(final(day, 'city'))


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
