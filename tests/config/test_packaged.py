from contextlib import suppress

import pytest
from mmengine.registry import init_default_scope

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import load_experiment
from mmclad.detection.hooks import challenge_rules
from mmclad.detection.method_tasks import detection_methods
from mmclad.detection.update_plans import plan_kind
from mmclad.errors import InputError
from mmclad.models.building import ModelBuilder
from mmclad.models.pretrained import pretraining_of

FOLDERS = ('clad_d', 'bdd_mini', 'bdd100k', 'demo', 'own')
NAMES = sorted(f'{folder}/{path.stem}' for folder in FOLDERS for path in (PACKAGED_CONFIGS / folder).glob('*.py'))


def rules_of(name, **options):
    experiment = load_experiment(name, {'scenario.data_root': str(PACKAGED_CONFIGS), **options})
    settings, (methods, _) = experiment.settings, detection_methods(experiment)
    pretraining = pretraining_of(ModelBuilder.of(experiment).weight_sources(), settings.pretraining)
    plan = object.__new__(plan_kind(settings))
    with suppress(InputError):  # it notes the rules that it breaks, and then finds no data
        plan.__init__(settings, None)
    return challenge_rules(methods, pretraining, plan.broken_rules)


@pytest.mark.parametrize('name', NAMES)
def test_each_recipe_builds_and_says_whether_it_keeps_the_rules(name):
    init_default_scope('mmdet')
    has_footage = any(task.unlabelled for task in load_experiment(name).settings.scenario.tasks)
    assert has_footage or 'unlabelled' not in name
    assert rules_of(name)['kept'] == ('joint' not in name and not has_footage)
    experiment = load_experiment(name)
    assert ModelBuilder.of(detection_methods(experiment)[1]).architecture().with_rpn


@pytest.mark.parametrize(('pretraining', 'kept'), [('coco', True), ('ImageNet-22K', False), (None, None)])
def test_the_rules_go_by_the_declared_pretraining(pretraining, kept):
    assert rules_of('clad_d/finetune', pretraining=pretraining)['kept'] is kept


@pytest.mark.parametrize(
    ('model', 'pretraining'),
    [
        ('swin_base_patch4_window7_224', 'ImageNet-22K'),
        ('swin_base_patch4_window7_224.ms_in1k', 'ImageNet-1K'),
        ('convnext_tiny', 'the data of convnext_tiny.in12k_ft_in1k'),
        ('convnextv2_atto.fcmae_ft_in1k', 'ImageNet-1K'),
        ('tf_efficientnet_b0.ns_jft_in1k', 'the data of tf_efficientnet_b0.ns_jft_in1k'),
        ('resnet50_clip.openai', 'the data of resnet50_clip.openai'),
    ],
)
def test_timms_tag_overrules_the_declared_pretraining(model, pretraining):
    experiment = load_experiment('clad_d/finetune', {'model.backbone': dict(type='TimmBackbone', model_name=model)})
    assert pretraining_of(ModelBuilder.of(experiment).weight_sources(), 'ImageNet-1K') == pretraining
