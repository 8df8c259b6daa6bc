import pytest
import timm
import torch
from mmengine.registry import init_default_scope
from safetensors.torch import save_file
from support import QUICK, packaged_model

from mmclad.config.experiment import load_experiment
from mmclad.detection.method_setup import detection_methods
from mmclad.errors import InputError
from mmclad.models.backbones.neck_fitting import fit_neck
from mmclad.models.building import ModelBuilder


def with_backbone(**backbone):
    init_default_scope('mmdet')
    experiment = load_experiment(
        QUICK, {'model': packaged_model('faster-rcnn_r50').to_dict(), 'model.backbone': backbone}
    )
    return detection_methods(experiment)[1]


@pytest.mark.parametrize('detector', ['faster', 'cascade'])
@pytest.mark.parametrize(('backbone', 'narrowest'), [('r50', 256), ('r101', 256), ('swin-t', 96), ('swin-b', 128)])
def test_the_neck_follows_each_packaged_backbone(detector, backbone, narrowest):
    init_default_scope('mmdet')
    model = packaged_model(f'{detector}-rcnn_{backbone}')
    fit_neck(model)
    assert model.neck.in_channels == [narrowest * 2**level for level in range(4)]


@pytest.mark.parametrize('name', ['test_resnet', 'test_convnext', 'test_efficientnet', 'swin_tiny_patch4_window7_224'])
def test_a_timm_classifiers_weights_give_its_features(tmp_path, caplog, name):
    classifier = timm.create_model(name).eval()
    save_file(classifier.state_dict(), tmp_path / 'weights.safetensors')
    weights = dict(type='Pretrained', checkpoint=str(tmp_path / 'weights.safetensors'))
    backbone = (
        ModelBuilder.of(with_backbone(type='TimmBackbone', model_name=name, init_cfg=weights)).initial().backbone.eval()
    )
    images = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        torch.testing.assert_close(
            backbone(images)[-1], classifier.forward_intermediates(images, intermediates_only=True)[-1]
        )
        assert backbone(torch.randn(1, 3, 96, 160))[-1].shape[2:] == (3, 5)
    assert 'Unexpected keys' not in caplog.text


def test_timm_names_its_own_weights():
    experiment = with_backbone(type='TimmBackbone', model_name='resnet18.a1_in1k')
    assert ModelBuilder.of(experiment).weight_sources() == ['hf://timm/resnet18.a1_in1k']


def test_a_backbone_with_other_strides_is_refused():
    with pytest.raises(InputError, match=r'strides \[2, 4, 8, 16\]'):
        with_backbone(type='TimmBackbone', model_name='test_resnet', pretrained=False, out_indices=(0, 1, 2, 3))
