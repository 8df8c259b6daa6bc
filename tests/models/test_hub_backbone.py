import shutil

import pytest
import torch
from mmengine.registry import init_default_scope
from safetensors.torch import load_file, save_file
from support import QUICK, packaged_model, shrunk, toy_batch, train_arguments

from mmclad.config.experiment import load_experiment
from mmclad.detection.method_tasks import detection_methods
from mmclad.errors import InputError
from mmclad.models.building import ModelBuilder
from mmclad.models.weights import locate

transformers = pytest.importorskip('transformers')

BEFORE_MERGING = dict(output_hidden_states_before_downsampling=True)
VIT = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, patch_size=14, image_size=56)
TINY = dict(
    swin=dict(embed_dim=8, depths=[2, 2, 1, 1], num_heads=[1, 1, 2, 2], window_size=2, image_size=64),
    dinov2=VIT,
    dinov2_with_registers=VIT,
)


@pytest.fixture(scope='module')
def published(tmp_path_factory):
    """A folder for each family, with a classifier whose every tensor is random."""
    root = tmp_path_factory.mktemp('published')
    torch.manual_seed(0)
    for family, sizes in TINY.items():
        config = transformers.AutoConfig.for_model(family, **sizes)
        model = transformers.AutoModelForImageClassification.from_config(config)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(root / family)
    return root


def detector_with(model_name, detector='faster-rcnn_r50', **arguments):
    init_default_scope('mmdet')
    backbone = dict(type='HubBackbone', model_name=str(model_name), **arguments)
    options = {'model': shrunk(packaged_model(detector)).to_dict(), 'model.backbone': backbone}
    return ModelBuilder.of(detection_methods(load_experiment(QUICK, options))[1]).initial()


@torch.no_grad()
def assert_same_features(backbone, folder, side):
    """Against the plain model of transformers, which shares no loading or wrapping with the backbone."""
    source, images = (
        transformers.AutoModel.from_pretrained(folder, use_kernels=False),
        torch.randn(1, 3, side, 2 * side),
    )
    ours = backbone.eval()(images)
    if source.config.model_type == 'swin':
        theirs = source(images, output_hidden_states=True, always_partition=True, **BEFORE_MERGING)
        stages = [level.permute(0, 2, 3, 1) for level in theirs.reshaped_hidden_states[1:]]
        expected = [torch.nn.functional.layer_norm(level, level.shape[-1:]) for level in stages]
    else:
        rows = side // 16
        resized = torch.nn.functional.interpolate(images, (14 * rows, 28 * rows), mode='bilinear')
        expected = [source(resized).last_hidden_state[:, -2 * rows * rows :].unflatten(1, (rows, 2 * rows))]
    torch.testing.assert_close([level.permute(0, 2, 3, 1) for level in ours], expected)


@pytest.mark.parametrize('family', TINY)
def test_features_equal_those_of_transformers(published, family):
    assert_same_features(detector_with(published / family).backbone, published / family, 64)


@pytest.mark.slow
@pytest.mark.parametrize('name', ['microsoft/swin-tiny-patch4-window7-224', 'facebook/dinov2-small'])
def test_features_of_the_real_weights_equal_those_of_transformers(name):
    files = [locate(f'hf://{name}/{file}', download=False) for file in ('config.json', 'model.safetensors')]
    if not all(files):
        pytest.skip(f'needs {name} in the Hugging Face cache')
    assert_same_features(detector_with(f'hf://{name}').backbone, files[0].parent, 128)


@pytest.mark.parametrize('detector', ['faster-rcnn_r50', 'cascade-rcnn_r50'])
@pytest.mark.parametrize('family', ['swin', 'dinov2'])
def test_levels_fit_the_anchors_and_all_that_can_learn_gets_a_gradient(published, family, detector):
    model = detector_with(published / family, detector, frozen_stages=1).train()
    assert [level.shape[2:] for level in model.extract_feat(torch.zeros(1, 3, 64, 128))] == [
        (64 // stride, 128 // stride) for stride in (4, 8, 16, 32, 64)
    ]
    model.parse_losses(model.loss(*toy_batch([False])))[0].backward()
    learns = {name: tensor.grad is not None for name, tensor in model.named_parameters() if tensor.requires_grad}
    assert all(learns.values())
    stages = 'backbone.model.swin.encoder.layers' if family == 'swin' else 'backbone.model.encoder.layer'
    assert [any(name.startswith(f'{stages}.{index}.') for name in learns) for index in (0, 1)] == [False, True]


def test_a_run_is_scored_again_without_the_backbones_files(mmclad, published, scenes, tmp_path):
    folder = shutil.copytree(published / 'dinov2', tmp_path / 'dinov2')
    backbone = dict(type='HubBackbone', model_name=str(folder))
    flags = '--limit', 2, '--cfg-options', f'model.backbone={backbone}', "scenario.order=['city']"
    trained = mmclad(*train_arguments(scenes, tmp_path / 'run', *flags))
    assert trained.status == 0, trained.err
    shutil.rmtree(folder)
    assert mmclad('test', tmp_path / 'run').status == 0


@pytest.mark.parametrize(
    ('architecture', 'cause'),
    [
        (dict(num_hidden_layers=3), 'are missing'),
        (dict(num_hidden_layers=1), 'from blocks that it does not have'),
        (dict(mlp_ratio=2), r'another shape .* is \(64, 16\), not \(32, 16\)'),
        (dict(attn_implementation='someone/kernel'), 'has no key "attn_implementation"'),
        (dict(model_type='bert'), 'is a bert. HubBackbone takes swin'),
    ],
)
def test_another_architecture_is_refused(published, architecture, cause):
    with pytest.raises(InputError, match=cause):
        detector_with(published / 'dinov2', architecture=architecture)


def test_one_missing_tensor_is_refused(published, tmp_path):
    folder = shutil.copytree(published / 'swin', tmp_path / 'swin')
    tensors = load_file(published / 'swin' / 'model.safetensors')
    del tensors['swin.embeddings.norm.bias']
    save_file(tensors, folder / 'model.safetensors')
    with pytest.raises(InputError, match=r'1 tensors are missing .*embeddings\.norm\.bias'):
        detector_with(folder)
