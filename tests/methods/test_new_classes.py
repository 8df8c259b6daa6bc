import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from footage import export_footage
from forked import Forked, without_supervisor
from mmengine.registry import init_default_scope
from support import QUICK, edit, finish, read, same_weights, small_config, toy_batch, train_arguments, weights

from mmclad.boxes import Boxes
from mmclad.cli import main
from mmclad.config.experiment import load_experiment
from mmclad.datasets.frames import Frame
from mmclad.detection.update_plans import plan_kind
from mmclad.methods import TrainingData
from mmclad.methods.pseudo_labels import PseudoLabels
from mmclad.models.building import ModelBuilder, grown_model

OLD, NEW = ['Pedestrian', 'Cyclist', 'Car'], ['Truck', 'Tram', 'Tricycle']
TASKS = [dict(name='old', classes=OLD), dict(name='new', classes=[name.lower() for name in NEW])]
METHODS = [
    dict(type='Replay', capacity=4, per_batch=1),
    dict(type='PseudoLabels', min_score=0.001),
    dict(type='Distillation', losses=[dict(type='RoILoss')], on='all', guarded=True),
    dict(type='WeightAveraging'),
    dict(type='WeightMerging'),
    dict(type='EWC', images=1),
    dict(type='NewRows', images=2),
    dict(type='ParentLoss'),
]


def incremental(scenes, run, *options, tasks=TASKS, methods=METHODS):
    options = [f'scenario.tasks={tasks}', f'methods={methods}', *options]
    return train_arguments(scenes, run, '--resume', '--cfg-options', *options)


@pytest.fixture(scope='module')
def undisturbed(scenes, tmp_path_factory):
    run = tmp_path_factory.mktemp('incremental')
    assert main(incremental(scenes, run)) == 0
    return run


@pytest.mark.parametrize('name', ['faster-rcnn_r50', 'cascade-rcnn_r50', 'retinanet_r50', 'detr_r50'])
@torch.no_grad()
def test_grown_heads_find_the_old_classes_as_before(name):
    init_default_scope('mmdet')
    experiment, best = load_experiment(QUICK, dict(model=small_config(name).to_dict())), []
    narrow = ModelBuilder.of(experiment).with_classes(4).initial()
    for key, parameter in narrow.named_parameters():
        parameter += ('cls' in key) * 0.05 * torch.randn_like(parameter)
    for detector in (narrow, grown_model(ModelBuilder.of(experiment), narrow, 4)):
        found = detector.eval().predict(*toy_batch([False]))[0].pred_instances
        best.append(found[found.labels < 4][0])
    assert best[1].labels == best[0].labels
    assert best[1].scores.item() == pytest.approx(best[0].scores.item(), rel=0.02)
    torch.testing.assert_close(best[1].bboxes, best[0].bboxes, atol=0.01, rtol=0)


def test_pseudo_labels_are_the_confident_boxes_of_unlabelled_old_classes():
    truck, elsewhere = [0.0, 0, 10, 10], [50.0, 0, 10, 10]
    frame = Frame(1, Path('a.jpg'), None, {}, np.array([truck]), np.array([2]), np.array([False]))
    boxes, scores, labels = zip(
        (elsewhere, 0.9, 0),
        (elsewhere, 0.4, 0),  # unsure
        (elsewhere, 0.9, 1),  # the task has labels for this class, and none is here
        ([1.0, 0, 10, 10], 0.9, 0),  # the truck
        strict=True,
    )
    method, found = PseudoLabels(), [Boxes.from_xywh(boxes, scores, labels)]
    method.run = SimpleNamespace(detector=None)
    frames = [frame.only(np.array([False])), frame]  # the first has nothing new to teach
    method.start_task(SimpleNamespace(name='', frames=frames, old_classes=2, labelled=[1, 2], detect=lambda _: found))
    (labelled,) = method.training_data(TrainingData(frames)).frames
    assert (labelled.boxes.tolist(), labelled.labels.tolist()) == ([truck, elsewhere], [2, 0])


def test_the_heads_grow_and_each_task_is_scored_on_its_classes(mmclad, undisturbed):
    key, results = 'roi_head.bbox_head.fc_cls.bias', read(undisturbed / 'results.json')
    assert [len(weights(undisturbed / file)[key]) for file in ('models/after-0.pth', 'model.pth')] == [4, 7]
    scored = [
        {name for name, scores in cell['per_class'].items() if scores['mAP50'] is not None}
        for cell in results['scores'][1]
    ]
    assert scored == [set(OLD), set(NEW)]
    assert json.loads(mmclad('test', undisturbed, '--json').out)['matrix'] == results['matrix'][-1:]
    remembered = {
        name for image in read(undisturbed / 'memory/memory.json')['tasks']['new'] for name in image['classes']
    }
    assert remembered & set(OLD)  # or replay would teach those as background


@pytest.mark.slow
def test_kills_around_the_growth_change_nothing(mmclad, scenes, undisturbed, tmp_path):
    for place in ('step 0 5', 'step 1 0', 'step 1 2'):
        assert finish(Forked(incremental(scenes, tmp_path), PROBE_AT=place, PROBE_DO='SIGKILL')).returncode == -9
    assert mmclad(*incremental(scenes, tmp_path)).status == 0
    assert same_weights(tmp_path, undisturbed)


@pytest.mark.slow
def test_two_ranks_agree(scenes, tmp_path):
    ranks = without_supervisor(incremental(scenes, tmp_path / 'run'), PROBE_DIR=tmp_path)
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    assert same_weights(tmp_path / 'after-1-rank0.pth', tmp_path / 'after-1-rank1.pth')


def test_joint_training_has_both_tasks_labels(scenes):
    counts = []
    for tasks in (TASKS, [dict(name='all')]):
        settings = load_experiment(
            QUICK, {'scenario.data_root': str(scenes), 'scenario.tasks': tasks, 'joint': True}
        ).settings
        (stage,) = plan_kind(settings)(settings, None).stages
        counts.append([sorted(frame.labels) for frame in stage.data.frames])
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ('changes', 'cause'),
    [
        (dict(tasks=TASKS[::-1]), 'in which the tasks bring them: Truck, Tram, Tricycle, Pedestrian'),
        (dict(tasks=[dict(name='old', classes=['Cars'])]), 'Did you mean "Car"'),
        (dict(methods=[dict(type='Adapters')]), 'Adapters cannot learn new classes'),
    ],
)
def test_a_mistake_is_refused(refused, scenes, tmp_path, changes, cause):
    assert cause in refused(*incremental(scenes, tmp_path, **changes))


def test_an_update_adds_classes(mmclad, refused, scenes, tmp_path):
    first = incremental(scenes, tmp_path / 'old', f'scenario.classes={OLD}', tasks=TASKS[:1], methods=METHODS[:5:2])
    assert mmclad(*first).status == 0
    footage = export_footage(tmp_path / 'footage', 'city', 15, seed=1)
    edit(
        footage / 'annotations/instances_default.json',
        lambda content: content.update(annotations=[box for box in content['annotations'] if box['category_id'] > 3]),
    )

    def update(new, *flags, name='large'):
        return 'update', tmp_path / 'old', '--data', footage, '--name', name, '--work-dir', tmp_path / new, *flags

    assert 'knows already' in refused(*update('new', '--add-classes', 'car'))
    assert 'Did you mean "Truck"' in refused(*update('new', '--add-classes', 'Trucks'))
    assert 'another --name' in refused(*update('new', '--add-classes', name='old'))
    for new, names, added in (('all', [], NEW), ('some', ['Tram,truck'], ['Tram', 'truck'])):
        done = mmclad(*update(new, '--max-drop', 100, '--add-classes', *names))
        assert (done.status, 'old objects in large' in done.err) == (0, True), done.err
        results = read(tmp_path / new / 'results.json')
        assert results['classes'] == OLD + added
        assert results['matrix'][0][1] == 0
    assert mmclad('export', tmp_path / 'all', '--out', tmp_path / 'shipped').status == 0


def test_an_update_distils_only_while_it_adds_classes(mmclad, scenes, tmp_path):
    first = incremental(scenes, tmp_path / 'old', f'scenario.classes={OLD}', tasks=TASKS[:1], methods=[])
    assert mmclad(*first).status == 0
    footage = {
        parent: export_footage(tmp_path / f'for-{parent}', 'city', 10, seed)
        for seed, parent in enumerate(['old', 'large'], 1)
    }

    def is_distilled(parent, name, *flags):
        data = '--data', footage[parent], '--name', name, '--max-drop', 100
        done = mmclad('update', tmp_path / parent, *data, '--work-dir', tmp_path / name, '--resume', *flags)
        assert done.status == 0, done.err
        return any('loss_distill_roi_new' in log.read_text() for log in (tmp_path / name).glob('logs/*.log'))

    assert is_distilled('old', 'large', '--add-classes')
    assert not is_distilled('large', 'more')
    # One that began without distillation, as in an earlier release, goes on without it.
    assert not is_distilled('old', 'plain', '--add-classes', '--cfg-options', "methods=[dict(type='PseudoLabels')]")
    assert not is_distilled('old', 'plain', '--add-classes')
