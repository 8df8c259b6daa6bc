from contextlib import suppress

import pytest
from mmengine.registry import init_default_scope
from support import REPOSITORY

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import load_experiment
from mmclad.detection.hooks import challenge_rules
from mmclad.detection.method_tasks import detection_methods
from mmclad.detection.update_plans import plan_kind
from mmclad.errors import InputError
from mmclad.models.building import ModelBuilder
from mmclad.models.pretrained import pretraining_of

FOLDERS = ('clad_d', 'voc', 'bdd_mini', 'bdd_night', 'bdd100k', 'demo', 'own')
CONFIGS = [
    *(path for folder in FOLDERS for path in sorted(PACKAGED_CONFIGS.glob(f'{folder}/*.py'))),
    *sorted(REPOSITORY.glob('ablations/bdd_mini/*.py')),
    *sorted(REPOSITORY.glob('ablations/bdd_night/*.py')),
]


def rules_of(name, **options):
    experiment = load_experiment(name, {'scenario.data_root': str(PACKAGED_CONFIGS), **options})
    settings, (methods, _) = experiment.settings, detection_methods(experiment)
    pretraining = pretraining_of(ModelBuilder.of(experiment).weight_sources(), settings.pretraining)
    plan = object.__new__(plan_kind(settings))
    with suppress(InputError):  # it notes the rules that it breaks, and then finds no data
        plan.__init__(settings, None)
    return challenge_rules(methods, pretraining, plan.broken_rules)


@pytest.mark.slow
@pytest.mark.parametrize('path', CONFIGS, ids=lambda path: f'{path.parent.name}/{path.stem}')
def test_each_config_builds_and_says_whether_it_keeps_the_rules(path):
    init_default_scope('mmdet')
    experiment = load_experiment(path)
    has_footage = any(task.unlabelled for task in experiment.settings.scenario.tasks)
    assert has_footage == ('unlabelled' in path.stem and 'all_labels' not in path.stem)
    assert rules_of(path)['kept'] == ('joint' not in path.stem and not has_footage)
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
