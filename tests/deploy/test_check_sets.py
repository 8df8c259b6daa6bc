"""Check sets cover every class, and a limit that they cannot measure is refused."""

import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from footage import digests, export_footage, image_digests
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope
from support import REPOSITORY, annotations, edit, read, train_arguments

from mmclad.api import load_run
from mmclad.cli import main
from mmclad.config.experiment import read_config
from mmclad.deploy import gating
from mmclad.report import page

PERSON, GUARD = 1, 'Pedestrian=100'  # its category id, and a limit that names it
SHORT = ['--cfg-options', 'train_cfg.max_iters=1']


def keep_persons(labels, images):
    """Only the images with these ids have a person."""

    def change(content):
        boxes = [box for box in content['annotations'] if box['category_id'] != PERSON]
        for number, image in enumerate(images):
            boxes.append(dict(image_id=image, category_id=PERSON, bbox=[4 + number, 40, 12, 28], iscrowd=0))
        content['annotations'] = [dict(box, id=number) for number, box in enumerate(boxes, 1)]

    edit(labels, change)


def footage(folder, domain, count, seed, persons):
    export_footage(folder, domain, count, seed)
    keep_persons(folder / 'annotations' / 'instances_default.json', persons)
    return folder


def persons_checked(run, column):
    return sum('Pedestrian' in image['classes'] for image in read(run / 'check' / f'domain-{column}.json')['images'])


def person_boxes(run, domain):
    (line,) = (
        line for line in read(run / 'gate.json')['lines'] if line['name'] == 'Pedestrian' and line['domain'] == domain
    )
    return line['boxes']


def update(run, data, new, *flags, name='night'):
    return list(
        map(str, ['update', run, '--data', data, '--name', name, '--work-dir', new, *SHORT, '--max-drop', 100, *flags])
    )


@pytest.fixture(scope='module')
def blind(scenes, tmp_path_factory):
    """A run that learned persons, and has none in its check set."""
    root = tmp_path_factory.mktemp('blind')
    data = shutil.copytree(scenes, root / 'data')
    keep_persons(annotations(data, 'train'), [*range(1, 11)] * 2)
    options = ['scenario.order=city', 'check.size=3', 'train_cfg.max_iters=1']
    assert main(train_arguments(data, root / 'run', '--cfg-options', *options)) == 0
    assert persons_checked(root / 'run', 0) == 0
    assert 'have Pedestrian' in (root / 'run' / 'logs' / 'train.log').read_text()
    return root / 'run'


@pytest.fixture(scope='module')
def night(tmp_path_factory):
    """Its persons are all before the last fifth."""
    return footage(tmp_path_factory.mktemp('night'), 'night', 15, seed=1, persons=range(1, 6))


@pytest.fixture(scope='module')
def city(tmp_path_factory):
    return footage(tmp_path_factory.mktemp('city'), 'city', 9, seed=7, persons=[2])


@pytest.fixture(scope='module')
def updated(blind, night, tmp_path_factory):
    new = tmp_path_factory.mktemp('updated')
    assert main(update(blind, night, new)) == 0
    return new


def test_an_update_writes_its_report_once(mmclad, blind, night, tmp_path, monkeypatch):
    monkeypatch.setattr(page, 'write_text', writes := Mock(wraps=page.write_text))
    assert mmclad(*update(blind, night, tmp_path)).status == 0
    assert [call.args[0] for call in writes.call_args_list] == [tmp_path / 'report.html']


def test_training_keeps_the_one_image_of_a_rare_class(mmclad, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / 'data')
    keep_persons(annotations(data, 'train'), [9])
    options = ['scenario.order=city', 'scenario.train_fraction=0.5', 'check.size=3', 'train_cfg.max_iters=1']
    assert mmclad(*train_arguments(data, tmp_path / 'run', '--cfg-options', *options)).status == 0
    assert persons_checked(tmp_path / 'run', 0) == 1


def test_the_verdict_names_the_class_that_it_could_not_measure(mmclad, blind, night, updated):
    done, stored = mmclad(*update(blind, night, updated, '--resume')), read(updated / 'gate.json')
    assert (done.status, stored['passed'], stored['verdict']) == (0, True, 'passed with reservations')
    assert dict(domain='city', footage='old', name='Pedestrian', boxes=0) in stored['not_measured']
    for text in (done.out, (updated / 'report.html').read_text()):
        assert 'The gate passed with reservations' in text
        assert 'has a box of them: Pedestrian' in text


def test_a_class_outside_the_last_fifth_is_held_out_too_and_outlasts_later_footage(mmclad, updated, tmp_path):
    assert persons_checked(updated, 1) == person_boxes(updated, 'night') == 1
    more = footage(tmp_path / 'more', 'night', 15, seed=2, persons=[])
    assert mmclad(*update(updated, more, tmp_path / 'new', GUARD, '--cfg-options', 'check.size=2')).status == 0
    assert len(read(tmp_path / 'new' / 'check' / 'domain-1.json')['images']) == 2
    assert persons_checked(tmp_path / 'new', 1) == 1


def test_a_limit_that_cannot_be_measured_is_refused_until_images_are_supplied(
    mmclad, refused, blind, night, city, tmp_path
):
    new = tmp_path / 'new'
    assert '--check-data city=PATH' in refused(*update(blind, night, new, GUARD))
    empty = footage(tmp_path / 'empty', 'city', 3, seed=8, persons=[])
    assert 'cannot be measured' in refused(*update(blind, night, new, GUARD, '--check-data', empty))
    assert not new.exists()

    done = mmclad(*update(blind, night, new, GUARD, '--check-data', f'city={city}'))
    assert (done.status, done.err.count('join the check set of "city"')) == (0, 1)
    assert person_boxes(new, 'city') == persons_checked(new, 0) == 1
    assert len(read(new / 'check' / 'domain-0.json')['images']) == 3
    assert mmclad('test', new).status == 0

    later = shutil.copytree(new, tmp_path / 'later')
    assert mmclad(*update(blind, night, later, GUARD, '--resume', '--check-data', city)).status == 0
    assert read(later / 'gate.json') == read(new / 'gate.json')


def test_a_finished_update_is_judged_on_images_that_are_supplied_afterwards(
    mmclad, refused, blind, night, city, updated, tmp_path
):
    run = shutil.copytree(updated, tmp_path / 'run')
    before = digests(run)
    assert '--check-data city=PATH' in refused(*update(blind, night, run, GUARD, '--resume'))
    assert digests(run) == before
    assert mmclad(*update(blind, night, run, GUARD, '--resume', '--check-data', city)).status == 0
    assert (person_boxes(run, 'city'), read(run / 'gate.json')['rechecked_on']) == (1, dict(city=str(city)))
    changed = {
        path.name for path, digest in digests(run).items() if before.get(path) != digest and path.suffix != '.jpg'
    }
    assert changed - {'.lock'} == {'gate.json', 'report.html', 'late-0.json', 'domain-0.json', 'scalars.json'}
    assert persons_checked(run, 0) == 1

    # Without any flag, it is judged on the same images and by the same limits.
    judged = read(run / 'gate.json')
    assert (
        mmclad('update', blind, '--data', night, '--name', 'night', '--work-dir', run, *SHORT, '--resume').status == 0
    )
    assert read(run / 'gate.json') == judged
    assert 'started from another run' in refused(*update(updated, night, run, '--resume'))


def test_a_domain_without_any_check_box_is_refused(refused, blind, night, tmp_path):
    run = shutil.copytree(blind, tmp_path / 'run')
    edit(
        run / 'check' / 'domain-0.json',
        lambda check: [image.update(boxes=[], classes=[], crowd=[]) for image in check['images']],
    )
    assert 'No check image of "city" has a box' in refused(*update(run, night, tmp_path / 'new', name='city'))


def test_an_update_that_dies_before_its_gate_has_no_verdict(mmclad, blind, night, city, updated, tmp_path, monkeypatch):
    run = shutil.copytree(updated, tmp_path / 'run')
    for name in ('results.json', 'model.pth'):
        (run / name).unlink()  # so that the update is made again, beside an earlier verdict
    with monkeypatch.context() as patch:
        patch.setattr(gating, 'judge', Mock(side_effect=KeyboardInterrupt))
        assert mmclad(*update(blind, night, run, '--resume')).status == 130
    assert [(run / name).exists() for name in ('results.json', 'gate.json', 'report.html')] == [True, False, False]
    assert mmclad('report', run, '--out', tmp_path / 'page.html').status == 0
    assert 'The gate has not judged this update' in (tmp_path / 'page.html').read_text()
    for command in (update(run, city, tmp_path / 'next', name='town'), ['export', run, '--out', tmp_path / 'next']):
        done = mmclad(*command)
        assert (done.status, 'The gate never judged' in done.err, (tmp_path / 'next').exists()) == (3, True, False)
    assert mmclad(*update(blind, night, run, '--resume')).status == 0
    assert read(run / 'gate.json') == read(updated / 'gate.json')


def test_an_import_holds_out_a_class_that_its_last_fifth_lacks(mmclad, blind, night, tmp_path):
    config, run = REPOSITORY / 'tests' / 'stock_config.py', tmp_path / 'run'
    init_default_scope('mmdet')
    torch.save(MODELS.build(read_config(config).model).state_dict(), tmp_path / 'random.pth')
    done = mmclad('import', config, tmp_path / 'random.pth', '--data', night, '--work-dir', run)
    assert done.status == 0, done.err
    assert persons_checked(run, 0) == 1
    assert read(run / 'check' / 'domain-0.json')['provenance']['maybe_trained_on']
    checked, remembered = (image_digests(run / store) for store in ('check', 'memory'))
    assert len(checked | remembered) == len(checked) + len(remembered) == 15


def test_nothing_is_built_on_a_failed_update_unless_that_is_forced(mmclad, updated, city, tmp_path):
    run = shutil.copytree(updated, tmp_path / 'run')
    edit(run / 'gate.json', lambda verdict: verdict['lines'][0].update(failed=True))
    for command in (update(run, city, tmp_path / 'next', name='town'), ['export', run, '--out', tmp_path / 'next']):
        done = mmclad(*command)
        assert (done.status, 'failed its gate' in done.err, (tmp_path / 'next').exists()) == (3, True, False)
    done = mmclad(*update(run, city, tmp_path / 'next', '--force', name='town'))
    assert (done.status, 'overruled by --force' in done.err) == (0, True)
    shutil.rmtree(run)
    lineage = load_run(tmp_path / 'next').lineage
    assert [(entry['verdict'], entry['forced']) for entry in lineage] == [
        ('passed with reservations', True),
        ('failed', False),
        ('no update', False),
    ]


def test_a_public_model_is_checked_on_a_class_that_its_last_fifth_lacks(mmclad, night, tmp_path):
    hub_models = pytest.importorskip('hub_models')
    model, run = hub_models.save_model('detr', tmp_path / 'detr'), tmp_path / 'run'
    done = mmclad('train', model, '--data', night, '--work-dir', run, '--cfg-options', 'train_cfg.max_epochs=1')
    assert done.status == 0, done.err
    assert persons_checked(run, 0) == 1
    ((scores,),) = json.loads(mmclad('test', run, '--json').out)['scores']
    assert scores['per_class']['Pedestrian']['mAP50'] is not None
