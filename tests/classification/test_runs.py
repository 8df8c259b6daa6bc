import json
import shutil

import numpy as np
import pytest
from forked import Forked, without_supervisor
from streams import PLAIN, Hoarder, stream_arguments
from support import REPOSITORY, annotations, edit, finish, read, same_weights

from mmclad.classification import learner
from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import load_experiment

RECIPES = sorted(f'{path.parent.name}/{path.stem}' for path in PACKAGED_CONFIGS.glob('[bc]*_c*/*.py'))
RECIPES += sorted(str(path.relative_to(REPOSITORY)) for path in REPOSITORY.glob('ablations/bdd_mini_c*/*.py'))
PROBED = ['custom_imports.imports=[probes]', "custom_hooks=[{'type':'StreamProbe'}]", 'checkpoint.every_steps=2']
AUGMENTED = "augmentations=[{'type':'RandomRotation','degrees':20}]"
MIXES = dict(
    c1=[dict(type='ClassReservoirs', per_class=4), dict(type='Mirror'), dict(type='CWR'), dict(type='LwF')],
    c3=[
        dict(type='UncertaintyMemory', capacity=12, views=2, balanced=True),
        dict(type='BalancedFocal'),
        dict(type='Contrastive'),
        dict(type='LogitDistillation'),
    ],
    rivals=[
        dict(type='ExperienceReplay', capacity=12, per_batch=4),
        dict(type='ERACE'),
        dict(type='DERPP'),
        dict(type='StreamingLDA'),
    ],
    others=[
        dict(type='Oversampling', capacity=12),
        dict(type='WeightedAdmission', capacity=9, chances=dict(car=0.5)),
        dict(type='AnalyticHead'),
    ],
)


def trained(mmclad, drives, run, *options, **variables):
    done = mmclad(*stream_arguments(drives, run, *options), **variables)
    assert done.status == 0, done.err
    return read(run / 'results.json')


def test_methods_see_the_stream_once_in_order_and_no_boundary(mmclad, drives, tmp_path):
    results = trained(mmclad, drives, tmp_path, "methods=[{'type':'Hoarder','keeps':False}]")
    listed = json.loads(mmclad('inspect', PLAIN, '--data-root', drives, '--json').out)
    stream = [(sample['file'], sample['label']) for task in listed['tasks'] for sample in task['train']]
    seen = [sample for batch in Hoarder.seen for sample in batch]
    assert [(file, listed['classes'][label]) for _, file, label in seen] == stream
    assert (max(map(len, Hoarder.seen)), Hoarder.ends) == (10, 0)
    assert results['run']['steps'] == [-(-len(task['train']) // 10) for task in listed['tasks']]
    assert {key: results['rules'][key] for key in ('kept', 'memory', 'uses_boundaries')} == dict(
        kept=True, memory=0, uses_boundaries=False
    )


def test_the_scores_follow_from_the_kept_predictions(mmclad, drives, tmp_path):
    results = trained(mmclad, drives, tmp_path, f'methods={MIXES["c1"]}')
    truth = read(tmp_path / 'predictions' / 'truth.json')
    labels, is_night = np.array(truth['labels']), np.array(truth['domains']) == 'Night'
    rights = [np.array(read(tmp_path / 'predictions' / f'after-{row}.json')) == labels for row in range(6)]
    matrix = [[100 * right[labels == label].mean() for label in range(6)] for right in rights]
    assert np.array(results['matrix']) == pytest.approx(np.array(matrix))
    assert results['summary']['amca'] == pytest.approx(np.mean(matrix))
    final = results['scores'][-1]
    assert final['per_domain']['Night']['accuracy'] == pytest.approx(100 * rights[-1][is_night].mean())
    assert np.sum(final['confusion'], axis=1).tolist() == np.bincount(labels).tolist()
    assert np.trace(final['confusion']) == rights[-1].sum()
    assert json.loads(mmclad('test', tmp_path, '--json').out)['matrix'] == results['matrix'][-1:]
    assert results['rules']['uses_boundaries']
    assert 0 < sum(map(len, read(tmp_path / 'memory' / 'memory.json')['tasks'].values())) <= 24


@pytest.mark.slow
@pytest.mark.parametrize('mix', MIXES)
def test_neither_stops_nor_extra_tests_change_the_result(mmclad, drives, tmp_path, mix):
    options = [
        *PROBED,
        AUGMENTED,
        f'methods={MIXES[mix]}',
        "param_scheduler=[{'type':'CosineAnnealingLR','by_epoch':False}]",
    ]
    calm = trained(mmclad, drives, tmp_path / 'calm', *options)
    arguments = stream_arguments(drives, tmp_path / 'run', *options, 'stream.test_every=2')
    assert finish(Forked(arguments, PROBE_AT='batch 5', PROBE_DO='SIGKILL')).returncode == -9
    for batch in (6, 11):
        assert mmclad(*arguments, PROBE_AT=f'batch {batch}', PROBE_DO='SIGTERM').status == 143
    assert mmclad(*arguments).status == 0
    results = read(tmp_path / 'run' / 'results.json')
    assert same_weights(tmp_path / 'run', tmp_path / 'calm')
    assert [results[key] for key in ('matrix', 'rules')] == [calm[key] for key in ('matrix', 'rules')]
    assert results['run']['steps'] == calm['run']['steps']
    assert {2, 4, 6} < {point['batch'] for point in results['curve']}


@pytest.mark.parametrize(
    ('option', 'rule'),
    [
        ('train_dataloader.batch_size=11', 'batch_size'),
        ('train_cfg.max_epochs=2', 'one_pass'),
        ('joint=True', 'order'),
        ("methods=[{'type':'Hoarder'}]", 'memory'),
        ("methods=[{'type':'LwF'}]", 'parameters'),
    ],
)
def test_a_rule_holds_unless_it_is_lifted(mmclad, refused, drives, tmp_path, monkeypatch, option, rule):
    monkeypatch.setattr(learner, 'MOST_HELD', 50)
    monkeypatch.setattr(learner, 'MOST_PARAMETERS', 5000)  # the model has 3,500
    assert f"add '{rule}' to stream.lift" in refused(*stream_arguments(drives, tmp_path / 'kept', option))
    verdict = trained(mmclad, drives, tmp_path / 'lifted', option, f'stream.lift={rule}')['rules']
    assert (verdict['kept'], verdict['lifted'], len(verdict['broken'])) == (False, [rule], 1)


def test_a_batch_that_is_trained_on_again_counts_as_held(mmclad, drives, tmp_path):
    options = ["methods=[{'type':'ClassReservoirs','per_class':1}]", "scenario.order=['day 1']"]
    assert trained(mmclad, drives, tmp_path, *options)['rules']['memory'] > 10


@pytest.mark.parametrize(
    ('option', 'cause'),
    [
        ("methods=[{'type':'Oversampling','capacity':1001}]", 'up to 1001 samples'),
        ("methods=[{'type':'Replay'}]", 'Replay is not for classification'),
        ("methods=[{'type':'LogitDistillation'}]", 'LogitDistillation cannot run'),
        ("methods=[{'type':'CWR'},{'type':'AnalyticHead'}]", 'AnalyticHead cannot run'),
        ("augmentations=[{'type':'RandomFlipp'}]", 'RandomFlipp'),
        ('stream.min_area=99999', 'stream.min_area'),
    ],
)
def test_a_mistake_in_the_config(refused, drives, tmp_path, option, cause):
    assert cause in refused(*stream_arguments(drives, tmp_path / 'run', option))


def test_an_unlabelled_test_file_is_scored_on_val(mmclad, drives, tmp_path):
    root = shutil.copytree(drives, tmp_path / 'drives')
    edit(annotations(root, 'test'), lambda content: content.pop('annotations'))
    assert trained(mmclad, root, tmp_path / 'run')['split'] == 'val'


@pytest.mark.slow
def test_several_processes_are_refused(drives, tmp_path):
    first, second = without_supervisor(stream_arguments(drives, tmp_path / 'run'))
    assert (first.returncode, second.returncode, second.stderr) == (2, 2, '')
    assert 'error: Online classification runs in one process' in first.stderr


@pytest.mark.slow
@pytest.mark.parametrize('name', RECIPES)
def test_each_recipe_runs_and_keeps_the_rules(mmclad, drives, tmp_path, name):
    """Its own methods and model, from random weights, on two samples of generated scenes."""
    experiment = load_experiment(REPOSITORY / name if name.endswith('.py') else name)
    demo = load_experiment(PLAIN)
    config = experiment.as_config()
    config.scenario, config.stream.min_area = demo.section('scenario'), 0
    config.scenario.update(order=['day 1'], classes=experiment.settings.scenario.classes)
    config.scenario.class_map = dict(zip(demo.settings.scenario.classes, config.scenario.classes, strict=True))
    config.stream.held_out = dict(test=demo.section('stream').held_out.test)
    config.model.backbone.pretrained = False
    if config.model.backbone.type == 'HubBackbone':
        config.model.backbone.architecture = dict(model_type='dinov2', hidden_size=24, num_hidden_layers=1)
    config.dump(tmp_path / 'recipe.py')
    done = mmclad('train', tmp_path / 'recipe.py', '--data-root', drives, '--work-dir', tmp_path / 'run', '--limit', 2)
    assert done.status == 0, done.err
    assert read(tmp_path / 'run' / 'results.json')['rules']['kept'] == (name != 'clad_c/lwf')


@pytest.mark.parametrize('scenario', ['clad_c', 'bdd_mini_c'])
@pytest.mark.parametrize('name', ['finetune', 'lwf', 'oversampling', 'c1', 'c2', 'er_ace', 'derpp', 'ncm', 'slda'])
def test_a_published_recipe_starts_from_the_weights_that_its_learning_rate_suits(scenario, name):
    assert load_experiment(f'{scenario}/{name}').section('model').backbone.model_name.endswith('.tv_in1k')


def test_a_detection_scenario_with_a_transformer(mmclad, scenes, tmp_path):
    (tmp_path / 'config.py').write_text("""
_base_ = ['mmclad::_base_/scenarios/clad_d.py', 'mmclad::_base_/models/classifier_r18.py']
stream = dict(size=16, min_area=0)
model = dict(backbone=dict(model_name='test_vit', pretrained=False, model_args=dict(img_size=16)))
train_dataloader = dict(batch_size=10)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.01))
""")
    done = mmclad('train', tmp_path / 'config.py', '--data-root', scenes, '--work-dir', tmp_path / 'run', '--amp')
    assert done.status == 0, done.err
    assert list(read(tmp_path / 'run' / 'results.json')['scores'][0]['per_domain']) == [
        'city',
        'highway',
        'night',
        'rain',
    ]


@pytest.mark.slow
def test_the_demo_forgets_less_with_replay(mmclad, tmp_path):
    done = mmclad('demo', '--track', 'classification', '--work-dir', tmp_path)
    plain, replay = (
        read(tmp_path / f'classification-{name}' / 'results.json') for name in ('finetune', 'oversampling')
    )
    assert replay['summary']['amca'] > max(plain['summary']['amca'] + 10, 55)
    assert 'accuracy on generated scenes' in done.out
    assert 'Confusion at the end' in (tmp_path / 'classification-report.html').read_text()
