"""What stock MMDetection configs bring along, in mmclad's trainer."""

from mmengine.config import ConfigDict
from probes import steps_seen
from support import QUICK, same_weights, train_arguments

from mmclad.config.experiment import load_experiment

CITY = ['--cfg-options', 'scenario.order=[city]']


def test_a_one_cycle_schedule_and_a_pipeline_that_loads_masks_resume(mmclad, scenes, tmp_path):
    options = [*CITY, "param_scheduler=[{'type':'OneCycleLR','eta_max':0.01,'by_epoch':False}]"]
    options += ['train_pipeline.1.with_mask=True', 'train_cfg.max_iters=4', '--resume']
    assert mmclad(*train_arguments(scenes, tmp_path / 'whole', *options)).status == 0
    resumed = train_arguments(scenes, tmp_path / 'resumed', *options)
    assert mmclad(*resumed, PROBE_AT='step 0 1', PROBE_DO='SIGTERM').status == 143
    assert mmclad(*resumed).status == 0
    assert same_weights(tmp_path / 'whole', tmp_path / 'resumed')


def test_a_hook_switches_the_pipeline_of_the_workers(mmclad, scenes, tmp_path):
    pipeline = [dict(type=name) for name in ('LoadImageFromFile', 'LoadAnnotations', 'PackDetInputs')]
    pipeline.insert(2, dict(type='FilterAnnotations', min_gt_bbox_wh=(999, 999), keep_empty=False))
    hooks = [dict(type='Probe'), dict(type='PipelineSwitchHook', switch_epoch=1, switch_pipeline=pipeline)]
    options = [*CITY, f'custom_hooks={hooks}', 'train_dataloader.num_workers=1', 'train_cfg.max_iters=5']
    assert mmclad(*train_arguments(scenes, tmp_path / 'run', *options), PROBE_DIR=tmp_path).status == 0
    assert [step['boxes'] > 0 for step in steps_seen(tmp_path)] == [True] * 3 + [False] * 2


def test_an_assigner_that_can_ignore_boxes_does_so_without_being_told():
    config = load_experiment(QUICK, {'model.train_cfg.rcnn.assigner': ConfigDict(type='ATSSAssigner', topk=9)}).config
    assert config.model.train_cfg.rcnn.assigner.ignore_iof_thr == 0.5
