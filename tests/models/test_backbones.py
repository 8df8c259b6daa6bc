import pytest
import timm
import torch
from mmdet.models import DetDataPreprocessor
from mmengine.registry import init_default_scope
from safetensors.torch import save_file
from support import QUICK, assert_near, packaged_model
from torchvision.transforms.functional import normalize

from mmclad.config.experiment import load_experiment
from mmclad.detection.method_tasks import detection_methods
from mmclad.errors import InputError
from mmclad.models.backbones import TimmBackbone
from mmclad.models.building import ModelBuilder
from mmclad.models.necks import fit_neck


def with_backbone(**backbone):
    init_default_scope('mmdet')
    experiment = load_experiment(
        QUICK, {'model': packaged_model('faster-rcnn_r50').to_dict(), 'model.backbone': backbone}
    )
    return detection_methods(experiment)[1]


@pytest.mark.slow
@pytest.mark.parametrize('detector', ['faster', 'cascade'])
@pytest.mark.parametrize(('backbone', 'narrowest'), [('r50', 256), ('r101', 256), ('swin-t', 96), ('swin-b', 128)])
def test_the_neck_follows_each_packaged_backbone(detector, backbone, narrowest):
    init_default_scope('mmdet')
    model = packaged_model(f'{detector}-rcnn_{backbone}')
    fit_neck(model)
    assert model.neck.in_channels == [narrowest * 2**level for level in range(4)]


@pytest.mark.parametrize('name', ['test_resnet', 'test_convnext', 'test_efficientnet', 'swin_tiny_patch4_window7_224'])
def test_a_timm_classifiers_weights_give_its_features(tmp_path, caplog, name):
    classifier = timm.create_model(name, **(dict(always_partition=True) if 'swin' in name else {})).eval()
    save_file(classifier.state_dict(), tmp_path / 'weights.safetensors')
    weights = dict(type='Pretrained', checkpoint=str(tmp_path / 'weights.safetensors'))
    builder = ModelBuilder.of(with_backbone(type='TimmBackbone', model_name=name, init_cfg=weights))
    detector = builder.restored(builder.initial().state_dict())
    backbone = detector.backbone.eval()
    rgb = torch.randint(256, (3, 224, 224))
    images = detector.data_preprocessor(dict(inputs=[rgb.flip(0)]))['inputs']
    theirs = normalize(rgb[None] / 255, classifier.pretrained_cfg['mean'], classifier.pretrained_cfg['std'])
    with torch.no_grad():
        assert_near(backbone(images)[-1], classifier.forward_intermediates(theirs, intermediates_only=True)[-1])
        assert backbone(torch.randn(1, 3, 96, 160))[-1].shape[2:] == (3, 5)
    assert 'Unexpected keys' not in caplog.text


def test_a_preprocessor_that_gives_raw_bgr_is_converted_for_timms_weights():
    backbone = TimmBackbone('test_resnet')
    backbone.fit_input(DetDataPreprocessor(), 'weights.pth')
    assert timm.get_pretrained_cfg('test_resnet').mean == timm.get_pretrained_cfg('test_resnet').std == (0.5,) * 3
    torch.testing.assert_close(backbone.input_affine @ torch.tensor([0, 127.5, 255, 1]), torch.tensor([1.0, 0, -1]))


def test_a_swin_that_an_earlier_release_trained_keeps_its_unshifted_windows():
    narrow = dict(embed_dim=12, depths=(1, 1, 1, 2), num_heads=(1, 1, 1, 1), strict_img_size=False)
    earlier = timm.create_model('swin_tiny_patch4_window7_224', features_only=True, **narrow).eval()
    backbone = TimmBackbone('swin_tiny_patch4_window7_224', model_args=narrow).eval()
    images = torch.randn(1, 3, 448, 448)
    backbone.model.load_state_dict(earlier.state_dict())
    assert not backbone(images)[-1].allclose(earlier(images)[-1].permute(0, 3, 1, 2))
    backbone.load_state_dict(earlier.state_dict(prefix='model.'))
    assert backbone(images)[-1].equal(earlier(images)[-1].permute(0, 3, 1, 2))


def test_timm_names_its_own_weights():
    experiment = with_backbone(type='TimmBackbone', model_name='resnet18.a1_in1k')
    assert ModelBuilder.of(experiment).weight_sources() == ['hf://timm/resnet18.a1_in1k']


def test_a_backbone_with_other_strides_is_refused():
    with pytest.raises(InputError, match=r'strides \[2, 4, 8, 16\]'):
        with_backbone(type='TimmBackbone', model_name='test_resnet', pretrained=False, out_indices=(0, 1, 2, 3))
