"""Adding classes to public weights, with no old data."""

import numpy as np
import pytest
import torch
from footage import export_footage
from forked import without_supervisor
from mmengine.config import Config
from support import edit, read, same_weights, small_config, small_detector, weights

from mmclad import api
from mmclad.datasets.images import open_rgb
from mmclad.deploy.public_models import trained_classes

hub_models = pytest.importorskip('hub_models')
pytest.importorskip('onnxruntime')
SHORT = {'train_cfg.max_epochs': 1}


def labelled(folder, *names, seed):
    """Scenes of all classes, with the boxes of only these."""

    def keep(content):
        ids = {category['id'] for category in content['categories'] if category['name'] in names}
        content['annotations'] = [box for box in content['annotations'] if box['category_id'] in ids]
        content['images'] = [image for image in content['images'] if image['id'] in boxed(content)]

    def boxed(content):
        return {box['image_id'] for box in content['annotations']}

    edit(export_footage(folder, 'city', 24, seed) / 'annotations/instances_default.json', keep)
    return folder


@pytest.fixture(scope='module')
def trams(tmp_path_factory):
    return labelled(tmp_path_factory.mktemp('trams') / 'data', 'Tram', seed=1)


@pytest.fixture(scope='module')
def detr(tmp_path_factory):
    return hub_models.save_model('detr', tmp_path_factory.mktemp('detr'))


def add(model, data, work_dir, name='trams', options=SHORT, **keywords):
    return api.update(model, data=data, add_classes=True, name=name, work_dir=work_dir, cfg_options=options, **keywords)


@pytest.fixture(scope='module')
def with_trams(detr, trams, tmp_path_factory):
    return add(detr, trams, tmp_path_factory.mktemp('update') / 'run')


def assert_old_boxes_stay(old, new, data, classes):
    image = np.asarray(open_rgb(next((data / 'images').iterdir())))
    (before,), (after,) = api.load_model(old)([image]), api.load_model(new)([image])
    before, after = (found[found.labels < classes].surest_first() for found in (before, after))
    assert len(before)
    np.testing.assert_array_equal(after.labels, before.labels)
    np.testing.assert_allclose(np.c_[after.xyxy, after.scores], np.c_[before.xyxy, before.scores], atol=1e-4)


@pytest.mark.parametrize(
    'kind', [pytest.param(kind, marks=pytest.mark.slow) for kind in ('rt_detr', 'd_fine', 'yolos')]
)
def test_every_hub_family_keeps_its_boxes(kind, trams, tmp_path):
    model = hub_models.save_model(kind, tmp_path / 'model', has_statistics=kind == 'd_fine')
    run = add(model, trams, tmp_path / 'run')
    assert (run.classes, run.gate.passed) == ([*hub_models.CLASSES, 'Tram'], True)
    assert_old_boxes_stay(model, run, trams, 5)
    assert api.export(run, format='onnx', out=tmp_path / 'shipped').check.percent_within_a_pixel > 99


def test_the_old_boxes_stay_and_the_gate_names_what_it_could_not_see(with_trams, detr, trams, mmclad):
    assert with_trams.classes == [*hub_models.CLASSES, 'Tram']
    assert_old_boxes_stay(detr, with_trams, trams, 5)
    gate = with_trams.gate
    shown = {line.name for line in gate.kept_lines if line.boxes and line.name}
    unseen = {entry.name for entry in gate.not_measured if entry.domain == 'base' and entry.name}
    assert (gate.passed, gate.gain_measured, unseen) == (True, True, set(hub_models.CLASSES) - shown)
    assert unseen
    assert 'never finds these in the check images' in mmclad('gate', with_trams.path).out


def test_an_image_that_two_check_sets_have_is_predicted_once(with_trams):
    sets = [read(with_trams.path / f'check/domain-{column}.json')['images'] for column in range(2)]
    assert len(sets[0]) == len(sets[1]) > 0
    assert f'and {len(sets[0])} held out to check on' in (with_trams.path / 'logs/train.log').read_text()


def test_it_ships_as_one_graph(with_trams, tmp_path):
    export = api.export(with_trams, format='onnx', out=tmp_path)
    assert export.classes == with_trams.classes
    assert export.check.percent_within_a_pixel > 99


def test_further_updates_train_only_the_parts_whose_classes_they_label(with_trams, trams, tmp_path):
    def changed(before, after):
        before, after = weights(before.path), weights(after.path)
        keys = (key for key in after if key not in before or not torch.equal(before[key], after[key]))
        return {'.'.join(key.split('.')[:2]) if key.startswith('branches') else key.split('.')[0] for key in keys}

    second = add(
        with_trams, labelled(tmp_path / 'a', 'Tricycle', 'Tram', seed=2), tmp_path / 'second', name='tricycles'
    )
    assert (second.classes[5:], changed(with_trams, second)) == (['Tram', 'Tricycle'], {'branches.1'})
    assert_old_boxes_stay(with_trams, second, trams, 6)
    for seed, (name, parts) in enumerate(dict(Tram={'branches.0'}, Car={'network'}).items(), 3):
        data = labelled(tmp_path / name, name, seed=seed)
        later = api.update(
            second, data=data, name=name, work_dir=tmp_path / f'{name}-run', cfg_options=SHORT, force=True
        )
        assert changed(second, later) == parts


def test_a_model_of_the_zoo_keeps_its_80_classes(trams, tmp_path):
    config = small_config('faster-rcnn_r50')
    torch.save(dict(state_dict=small_detector('faster-rcnn_r50').state_dict()), tmp_path / 'zoo.pth')
    sizes = {'train_pipeline.2.scale': (160, 96), 'test_pipeline.1.scale': (160, 96)}
    options = dict(SHORT, **sizes, model=Config(config).to_dict(), load_from=tmp_path / 'zoo.pth')
    run = add('mmdet://faster-rcnn_r50_fpn_1x_coco', trams, tmp_path / 'run', options=options)
    assert (len(run.classes), run.gate.passed) == (81, True)
    assert_old_boxes_stay(run.path / 'parent', run, trams, 80)
    assert api.export(run, format='onnx', out=tmp_path / 'shipped').classes == run.classes


def test_labels_of_the_old_classes_judge_them_and_synonyms_are_no_new_classes(detr, tmp_path):
    data = labelled(tmp_path / 'data', 'Tram', 'Pedestrian', seed=1)
    old = labelled(tmp_path / 'old', 'Car', 'Truck', seed=2)
    run = add(detr, data, tmp_path / 'run', check_data={'streets': old})
    assert run.classes[5:] == ['Tram']
    lines = [line for line in run.gate.lines if line.domain == 'streets' and line.boxes]
    assert {line.name: line.since_parent.difference for line in lines} == {None: 0, 'car': 0, 'truck': 0}


def test_further_footage_joins_the_check_images(with_trams, detr, trams, tmp_path):
    footage = export_footage(tmp_path / 'footage', 'rain', 4, seed=3) / 'images'
    run = add(detr, trams, tmp_path / 'run', check_data=footage)
    counts = [len(read(each.path / 'check/domain-0.json')['images']) for each in (with_trams, run)]
    assert counts[1] == counts[0] + 4


def test_a_stopped_update_goes_on_to_the_same_weights(mmclad, refused, detr, trams, with_trams, tmp_path):
    probe = ["custom_imports.imports=['probes']", "custom_hooks=[dict(type='Probe')]", 'train_cfg.max_epochs=1']
    command = ['update', detr, '--data', trams, '--add-classes', '--name', 'trams', '--work-dir', tmp_path]
    command += ['--cfg-options', *probe]
    assert mmclad(*command, PROBE_AT='step 1 2', PROBE_DO='SIGTERM').status == 143
    assert 'already holds a run' in refused(*command)
    assert mmclad(*command, '--resume').status == 0
    assert same_weights(tmp_path, with_trams.path)


@pytest.mark.slow
def test_two_ranks_add_a_class(detr, trams, tmp_path):
    command = ['update', detr, '--data', trams, '--add-classes', '--name', 'trams', '--work-dir', tmp_path / 'run']
    ranks = without_supervisor([*map(str, command), '--cfg-options', 'train_cfg.max_epochs=1'])
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    assert_old_boxes_stay(detr, tmp_path / 'run', trams, 5)


@pytest.mark.slow
def test_a_branch_learns_its_class_even_on_a_random_backbone(detr, tmp_path):
    data = export_footage(tmp_path / 'data', 'city', 100, seed=1)
    sizes = {'train_pipeline.2.scale': (480, 288), 'test_pipeline.1.scale': (480, 288), 'train_cfg.max_epochs': 4}
    keywords = dict(name='trams', work_dir=tmp_path / 'run', cfg_options=sizes, map=dict(Cyclist=None, Tricycle=None))
    run = api.update(detr, data=data, add_classes='Tram', **keywords)
    assert run.results.scores[1][1]['per_class']['Tram']['mAP50'] > 30


@pytest.mark.parametrize(
    ('flags', 'cause'),
    [
        ([], 'with --add-classes'),
        (['--add-classes', 'car'], 'knows already'),
        (['--add-classes', '--no-images'], 'forbids'),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(refused, detr, trams, tmp_path, flags, cause):
    assert cause in refused('update', detr, '--data', trams, '--name', 'x', '--work-dir', tmp_path / 'run', *flags)
    assert not (tmp_path / 'run').exists()


def test_the_gaps_in_cocos_numbering_are_no_classes():
    from mmdet.evaluation import coco_classes

    names = iter(coco_classes())
    ids = {
        *range(1, 12),
        *range(13, 26),
        27,
        28,
        *range(31, 45),
        *range(46, 66),
        67,
        70,
        *range(72, 83),
        *range(84, 91),
    }
    rows = [next(names) if number in ids else f'unused {number}' for number in range(91)]
    assert trained_classes(rows) == coco_classes()
    assert trained_classes(rows[:90]) == rows[:90]
