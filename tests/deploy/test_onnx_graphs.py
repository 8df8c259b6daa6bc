"""The graph of each kind of model, with random weights, against MMDetection's predictions with the same model."""

import copy

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.registry import init_default_scope
from support import small_config

from mmclad.errors import InputError
from mmclad.methods.adapters import Adapters
from mmclad.methods.head_expansion import Temperature
from mmclad.models.adapted_detector import scene_features
from mmclad.models.expanding_rcnn import appearance
from mmclad.models.necks import fit_neck
from mmclad.models.pretrained import without_pretrained

onnxruntime = pytest.importorskip('onnxruntime')

from onnx_rules import assert_portable

from mmclad.deploy.onnx.graph import Geometry, trace
from mmclad.deploy.onnx.heads import check_supported, traceable_scene_features

SIZE = (90, 60)  # which a preprocessor pads to 96 x 64
NOISE = np.random.default_rng(0).integers(1, 256, (3, *SIZE[::-1], 3))
# Three domains that differ in colour, so that the order of the channels matters too.
IMAGES = (NOISE * np.array([[1, 1, 1], [1, 0.5, 0.1], [0.1, 0.3, 0.6]])[:, None, None]).astype(np.uint8)
VIT = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=14, image_size=56)
BACKBONES = dict(
    swin=dict(
        type='SwinTransformer', embed_dims=8, depths=(2, 1), num_heads=(1, 2), strides=(4, 2), out_indices=(0, 1)
    ),
    timm=dict(type='TimmBackbone', model_name='test_convnext', pretrained=False),
    hub_swin=dict(model_type='swin', embed_dim=8, depths=[2, 1], num_heads=[1, 2], window_size=3, image_size=64),
    dinov2=dict(VIT, model_type='dinov2'),
    dinov2_with_registers=dict(VIT, model_type='dinov2_with_registers'),
)


def built(config):
    init_default_scope('mmdet')
    torch.manual_seed(0)
    return MODELS.build(without_pretrained(config)).eval()


def batch(image):
    sample = DetDataSample(metainfo=dict(img_shape=image.shape[:2], scale_factor=(1, 1)))
    return dict(inputs=[torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1)], data_samples=[sample])


def normalised(detector, image):
    return detector.data_preprocessor(batch(image))['inputs']


@torch.no_grad()
def shake(module):
    for parameter in module.parameters():
        parameter += 0.05 * torch.randn_like(parameter)


@torch.no_grad()
def assert_same_boxes(detector, images=IMAGES[:2], has_boxes=True):
    check_supported(detector)
    expected = [detector.eval().test_step(batch(image))[0].pred_instances for image in images]
    graph = trace(detector, Geometry(SIZE, SIZE, 'bilinear', 'cv2', SIZE, (0, 0, 0)))
    assert_portable(graph)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    for image, theirs in zip(images, expected, strict=True):
        boxes, scores, labels = session.run(None, dict(image=image[None]))
        assert boxes.shape == (len(theirs), 4)
        assert len(theirs) >= 10 if has_boxes else not len(theirs)
        np.testing.assert_allclose(scores, theirs.scores, rtol=2e-3)
        # Boxes with nearly equal scores may change places, or be either side of the last place.
        is_same = (abs(theirs.bboxes.numpy()[:, None] - boxes).max(2) < 0.05) & (
            theirs.labels.numpy()[:, None] == labels
        )
        assert is_same.any(1).sum() >= 0.97 * len(theirs)


def with_routed_adapters(config, kinds):
    """Each of the images is a domain."""
    Adapters([dict(type=kind) for kind in kinds]).configure_model(config)
    detector = built(config)
    detector.resize(2)
    shake(detector.adapters)
    inputs = [normalised(detector.eval(), image) for image in IMAGES]
    with torch.no_grad():
        for one in inputs:
            detector.router.add_domain(detector.scene_features(one + 0.1 * torch.randn(4, 3, 1, 1) * (one != 0)))
        assert [int(detector.route(one)) for one in inputs] == [0, 1, 2]
    return detector


@pytest.mark.parametrize('name', ['faster-rcnn_r50', 'retinanet_r50'])
def test_a_stock_detector_that_takes_bgr_and_pads_with_a_colour(name):
    config = small_config(name)
    config.data_preprocessor.update(bgr_to_rgb=False, pad_value=2)
    if 'roi_head' in config:
        config.roi_head.bbox_roi_extractor.finest_scale = 8  # so that all levels get boxes
    assert_same_boxes(built(config))


def test_a_cascade_with_a_temperature_and_a_head_for_each_domain():
    config = small_config('cascade-rcnn_r50')
    config.type, config.roi_head.bbox_head[0].reg_class_agnostic = 'ExpandingRCNN', False
    Temperature(0.2).configure_model(config)
    detector = built(config)
    for image in IMAGES:
        detector.add_domain(appearance(normalised(detector, image))[0], threshold=0)
    assert detector.domain_heads.tolist() == [0, 1, 2]
    shake(detector.extra_heads)
    assert_same_boxes(detector, IMAGES)


def test_an_rcnn_without_proposals_finds_nothing():
    config = small_config('faster-rcnn_r50')
    config.test_cfg.rpn.min_bbox_size = 1000
    assert_same_boxes(built(config), has_boxes=False)


@pytest.mark.parametrize('name', BACKBONES)
def test_each_kind_of_backbone(name):
    config, backbone = small_config('retinanet_r50'), BACKBONES[name]
    if 'model_type' in backbone:
        pytest.importorskip('transformers')
        backbone = dict(type='HubBackbone', model_name='none', pretrained=False, architecture=backbone)
    config.backbone = copy.deepcopy(backbone)
    init_default_scope('mmdet')
    fit_neck(config)
    assert_same_boxes(built(config))


def test_adapters_of_every_kind_follow_the_router():
    config = small_config('faster-rcnn_r50')
    assert_same_boxes(with_routed_adapters(config, ['Bottleneck', 'RepCali', 'LoRA', 'BiasAndScale']), IMAGES)


@pytest.mark.parametrize(('height', 'width'), [(300, 500), (131, 333), (50, 70), (0, 0)])
@torch.no_grad()
def test_the_graphs_router_sees_the_same_features_whatever_is_black(height, width):
    torch.manual_seed(0)
    layers, inputs = [torch.nn.Conv2d(3, channels, 8, 8) for channels in (5, 300)], torch.zeros(1, 3, 300, 500)
    inputs[..., :height, :width] = 10 * torch.randn(3, height, width)

    def backbone(images):
        return [layer(images).relu() for layer in layers]

    torch.testing.assert_close(traceable_scene_features(backbone, inputs), scene_features(backbone, inputs))


def hub_config(kind, folder, **settings):
    pytest.importorskip('transformers')
    from hub_models import save_model

    from mmclad.deploy.public_models import open_public_model

    return open_public_model(str(save_model(kind, folder))).config | settings


@pytest.mark.parametrize('kind', ['detr', 'rt_detr', 'rt_detr_v2', 'd_fine', 'yolos'])
def test_each_hub_detector_on_padded_images(kind, tmp_path):
    from mmclad.models.building import ModelBuilder

    init_default_scope('mmdet')
    config = hub_config(kind, tmp_path)
    config['data_preprocessor']['pad_size_divisor'] = 32
    classes = ['person', 'bicycle', 'car', 'bus', 'truck']
    detector = ModelBuilder(config, classes, load_from=str(tmp_path)).initial().eval()
    pytest.importorskip('hub_models').measure_next_batch(detector)
    assert_same_boxes(detector)


def test_a_detr_with_a_frozen_encoder_and_adapters(tmp_path):
    assert_same_boxes(with_routed_adapters(hub_config('detr', tmp_path, frozen='encoder'), ['RepCali']), IMAGES)


@pytest.mark.parametrize(
    ('name', 'key', 'value', 'named'),
    [
        ('detr_r50', 'num_queries', 10, 'type DETR'),
        ('faster-rcnn_r50', 'test_cfg.rcnn.nms.type', 'soft_nms', 'soft_nms'),
        ('retinanet_r50', 'test_cfg.nms.class_agnostic', True, 'NMS with class_agnostic'),
        ('retinanet_r50', 'bbox_head.bbox_coder.type', 'LegacyDeltaXYWHBBoxCoder', 'LegacyDeltaXYWHBBoxCoder'),
    ],
)
def test_other_models_are_refused_by_name(name, key, value, named):
    config = node = small_config(name)
    *path, last = key.split('.')
    for part in path:
        node = node[part]
    node[last] = value
    with pytest.raises(InputError, match=f'because of its {named}[.]'):
        check_supported(built(config))
