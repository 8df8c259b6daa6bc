"""MMDetection's own configs, narrowed, through two tasks of a packaged scenario."""

import re

import pytest
from mmengine.config import Config
from support import QUICK, REPOSITORY, read, same_weights, train_arguments, weights
from zoo import STOCK, narrowed

from mmclad.config.experiment import load_experiment, read_config
from mmclad.config.options import entries
from mmclad.errors import InputError
from mmclad.runs.folder import RunFolder

REPLAY = dict(type='Replay', capacity=4, per_batch=1)
FEATURES = dict(type='Distillation', losses=[dict(type='FeatureLoss')])
METHODS = dict(
    rtmdet=[REPLAY, FEATURES],
    yolox=[REPLAY, dict(type='EWC', images=2)],
    gfl=[REPLAY],
    fcos=[dict(type='EWC', images=2)],
    dino=[REPLAY, FEATURES],
    sparse_rcnn=[REPLAY, dict(type='Distillation', losses=[dict(type='RoILoss')], guarded=True)],
)
SCENARIO = 'mmclad::_base_/scenarios/clad_d.py'


def config_file(folder, *bases, lines=''):
    (path := folder / 'config.py').write_text(f'_base_ = {list(bases)}\n{lines}')
    return path


def shrink_images(config):
    def tenth(size):
        return tuple(max(side // 320, 1) * 32 * (1 if side > 0 else -1) for side in size)

    for _, node in entries([config.train_pipeline, config.test_pipeline, config.custom_hooks, config.model]):
        for key in node.keys() & {'scale', 'img_scale', 'size', 'crop_size'} if isinstance(node, dict) else ():
            node[key] = tenth(node[key]) if isinstance(node[key], tuple) else node[key]
        if isinstance(node, dict) and 'scales' in node and node.get('type') == 'RandomChoiceResize':
            node['scales'] = list(map(tenth, node['scales']))
        if isinstance(node, dict) and 'border' in node:
            node['border'] = (-32, -32)
        if isinstance(node, dict) and 'random_size_range' in node:
            node.update(random_size_range=(64, 128), interval=1)


def training(name, scenes, folder, *flags, **changes):
    """The command for a stock config. Only the sizes of its model, images, batches and schedule are changed."""
    folder.mkdir(exist_ok=True)
    path = config_file(folder, SCENARIO, f'mmdet::{STOCK[name]}')
    config = load_experiment(path).config
    narrowed(config.model)
    shrink_images(config)
    options = {key: config[key] for key in ('model', 'train_pipeline', 'test_pipeline')}
    options |= dict(
        scenario=load_experiment(QUICK).config.scenario | dict(order=['city', 'night']),
        custom_hooks=[*config.custom_hooks, dict(type='Probe')],
        custom_imports=dict(imports=['probes']),
        methods=METHODS[name],
        train_cfg=dict(max_iters=3),
        train_dataloader=dict(batch_size=2),
        test_dataloader=dict(batch_size=2),
    )
    words = [f'{key}={value!r}' for key, value in Config(options | changes).to_dict().items()]
    return train_arguments(scenes, folder / 'run', *flags, '--cfg-options', *words, config=path)


@pytest.mark.slow
@pytest.mark.parametrize('name', METHODS)
def test_a_stock_config_trains_through_two_tasks(mmclad, scenes, tmp_path, name):
    done = mmclad(*training(name, scenes, tmp_path, '--cfg-options', 'default_hooks.logger.interval=1'))
    assert done.status == 0, done.err
    run = tmp_path / 'run'
    assert read(run / 'results.json')['run']['steps'] == [3, 3]
    assert not same_weights(run / 'models/after-0.pth', run / 'models/after-1.pth')
    assert all(tensor.isfinite().all() for tensor in weights(run).values())
    assert RunFolder(run).read_experiment().config.model.type == read_config(tmp_path / 'config.py').model.type
    if name == 'sparse_rcnn':
        terms = re.findall(r'loss_distill_roi_replayed: ([\d.]+)', (run / 'logs/train.log').read_text())
        assert len(terms) == 3
        assert float(terms[0]) == 0  # the student starts as its teacher


@pytest.mark.slow
def test_yolox_resumes_exactly_with_its_mosaics_and_its_random_sizes(mmclad, scenes, tmp_path):
    # The first task's first epoch has mosaics, and the others have the L1 loss.
    hooks = [dict(type='YOLOXModeSwitchHook', num_last_epochs=0), dict(type='Probe')]
    changes = dict(custom_hooks=hooks, train_cfg=dict(max_iters=[8, 2]))
    assert mmclad(*training('yolox', scenes, tmp_path / 'whole', **changes)).status == 0
    resumed = training('yolox', scenes, tmp_path / 'resumed', '--resume', **changes)
    for place in ('step 0 2', 'step 0 7'):
        assert mmclad(*resumed, PROBE_AT=place, PROBE_DO='SIGTERM').status == 143
    assert mmclad(*resumed).status == 0
    assert same_weights(tmp_path / 'whole/run', tmp_path / 'resumed/run')


@pytest.mark.slow
def test_yolox_learns_from_unlabelled_footage(mmclad, scenes, tmp_path):
    scenario = load_experiment(QUICK).config.scenario.to_dict() | dict(order=['city', 'night'])
    scenario['tasks'][2]['unlabelled'] = dict(footage=['SSLAD-2D/labeled/val'], max_frames=4)
    methods = [REPLAY, dict(type='Restyle'), dict(type='MeanTeacher')]
    done = mmclad(*training('yolox', scenes, tmp_path, scenario=scenario, methods=methods))
    assert done.status == 0, done.err


def test_sparse_rcnn_has_no_rpn_to_distil(refused, scenes, tmp_path):
    methods = [dict(type='Distillation', on='new', losses=[dict(type='RPNLoss')])]
    assert 'RPNLoss needs an RPN' in refused(*training('sparse_rcnn', scenes, tmp_path, methods=methods))


def test_the_documented_line_takes_the_model_with_its_pipelines_and_its_average(tmp_path):
    (line,) = re.findall(r"^_base_ = .*'mmdet::rtmdet.*", (REPOSITORY / 'docs/models.md').read_text(), re.MULTILINE)
    (tmp_path / 'config.py').write_text(line)
    config = load_experiment(tmp_path / 'config.py').config
    assert config.model.backbone.init_cfg.checkpoint.endswith('cspnext-tiny_imagenet_600e.pth')
    assert config.train_pipeline[2].type == 'CachedMosaic'
    assert (config.methods, [hook.type for hook in config.custom_hooks]) == (
        [dict(type='WeightAveraging')],
        ['PipelineSwitchHook'],
    )


@pytest.mark.parametrize('order', [1, -1])
def test_a_packaged_schedule_replaces_a_stock_one_in_either_order(tmp_path, order):
    bases = [SCENARIO, f'mmdet::{STOCK["yolox"]}', 'mmclad::_base_/schedules/12e.py'][::order]
    experiment = load_experiment(config_file(tmp_path, *bases, lines='randomness = dict(seed=7)'))
    assert (experiment.settings.train_cfg.max_epochs, experiment.settings.seed) == ([12], 7)
    steps = [step.type for step in experiment.config.train_pipeline]
    assert steps[:3] == ['LoadImageFromFile', 'LoadAnnotations', 'Mosaic']


def test_two_stock_bases_still_may_not_share_a_key(tmp_path):
    with pytest.raises(InputError, match='Duplicate key'):
        load_experiment(config_file(tmp_path, SCENARIO, f'mmdet::{STOCK["gfl"]}', f'mmdet::{STOCK["fcos"]}'))
