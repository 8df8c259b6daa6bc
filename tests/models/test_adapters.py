import copy

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope
from support import packaged_model, small_config, toy_batch

from mmclad.errors import InputError
from mmclad.methods.adapters import Adapters
from mmclad.models.adapted_detector import Router, scene_features
from mmclad.models.necks import fit_neck
from mmclad.models.pretrained import without_pretrained

KINDS = ['Bottleneck', 'RepCali', 'LoRA', 'BiasAndScale']


def adapted(config, *adapters):
    init_default_scope('mmdet')
    Adapters(list(adapters)).configure_model(config)
    fit_neck(config)
    torch.manual_seed(0)
    return MODELS.build(without_pretrained(config))


@torch.no_grad()
def found(detector, domain, images=2):
    detector.eval().forced_domain = domain
    results = detector.predict(*toy_batch([False] * images))
    return [torch.cat([result.pred_instances.bboxes, result.pred_instances.scores[:, None]], 1) for result in results]


def same(first, second):
    return all(map(torch.equal, first, second))


def learn_a_domain(detector):
    detector.resize(len(detector.adapters) + 1)
    optimizer = torch.optim.AdamW(detector.train().parameters(), lr=0.01)
    detector.parse_losses(detector.loss(*toy_batch([False, False])))[0].backward()
    optimizer.step()


@pytest.mark.parametrize('kind', KINDS)
@pytest.mark.parametrize('name', ['faster-rcnn_r50', 'retinanet_r50', 'detr_r50'])
def test_an_adapter_starts_as_the_identity_learns_and_disturbs_nothing(name, kind):
    detector = adapted(small_config(name, norm_eval=False), dict(type=kind))
    base = found(detector, 0)
    assert len(base[0])
    detector.resize(1)
    torch.testing.assert_close(found(detector, 1), base)

    detector.resize(0)
    learn_a_domain(detector)
    second = found(detector, 1)
    assert not same(second, base)
    learn_a_domain(detector)
    assert same(found(detector, 0), base)
    assert same(found(detector, 1), second)

    rebuilt = adapted(small_config(name), dict(type=kind))
    rebuilt.load_state_dict(detector.state_dict())
    assert same(found(rebuilt, 2), found(copy.deepcopy(detector), 2))


@pytest.mark.parametrize(
    'backbone',
    [
        dict(type='SwinTransformer', embed_dims=8, depths=(2, 2, 2, 2), num_heads=(1, 1, 2, 2), window_size=3),
        dict(type='TimmBackbone', model_name='test_convnext', pretrained=False),
    ],
)
def test_all_kinds_at_once_on_other_backbones(backbone):
    config = small_config('cascade-rcnn_r50')
    config.backbone = backbone
    detector = adapted(config, *(dict(type=kind) for kind in KINDS))
    learn_a_domain(detector)
    assert not same(found(detector, 0), found(detector, 1))


def test_lora_is_a_low_rank_change_of_the_weights():
    detector = adapted(small_config('faster-rcnn_r50'), dict(type='LoRA', at='backbone.layer2.0.conv1', rank=2))
    learn_a_domain(detector)
    conv, (adapter,), maps = detector.backbone.layer2[0].conv1, detector.adapters[0], torch.randn(1, 8, 9, 9)
    weight = conv.weight + (adapter.up @ adapter.down.flatten(1)).view_as(conv.weight)
    torch.testing.assert_close(conv(maps), torch.nn.functional.conv2d(maps, weight, stride=2, padding=1))


def test_in_detr_repcali_gives_the_decoder_one_offset_for_every_position():
    detector, memories = adapted(small_config('detr_r50'), dict(type='RepCali', strength=2)), []
    learn_a_domain(detector)
    detector.decoder.register_forward_pre_hook(lambda *call: memories.append(call[2]['value']), with_kwargs=True)
    found(detector, 0), found(detector, 1)
    (adapter,) = detector.adapters[0]
    normed = (adapter.embedding - adapter.embedding.mean()) / adapter.embedding.std(correction=0)
    assert adapter.gain.any()
    torch.testing.assert_close(memories[1], memories[0] + 2 * (adapter.gain * normed + adapter.bias))


def test_a_domain_adds_under_three_percent_to_a_resnet_50_detector():
    detector = adapted(packaged_model('faster-rcnn_r50'), *(dict(type=kind) for kind in KINDS))
    base = sum(weight.numel() for weight in detector.parameters())
    detector.resize(1)
    assert 0 < sum(weight.numel() for weight in detector.parameters() if weight.requires_grad) < 0.03 * base


def test_each_image_of_a_mixed_batch_takes_its_own_adapter():
    detector = adapted(small_config('faster-rcnn_r50'), dict(type='LoRA'))
    learn_a_domain(detector)
    with torch.no_grad():
        features = detector.eval().scene_features(toy_batch([False] * 3)[0])
    for domain in (features[[1]], features[[0, 2]]):
        detector.router.add_domain(domain)
    base, later = found(detector, 0, 3), found(detector, 1, 3)
    torch.testing.assert_close(found(detector, None, 3), [later[0], base[1], later[2]], atol=1e-3, rtol=0)


def test_the_router_discounts_what_varies_within_a_domain():
    torch.manual_seed(0)
    router, spread = Router(), torch.tensor([10, 1.0])
    for mean in ([0, 0], [10, 10], [0, -10]):
        router.add_domain(torch.tensor(mean) + spread * torch.randn(500, 2))
    assert router(torch.tensor([[14.0, 1], [-5, 9], [30, -8]])).tolist() == [0, 1, 2]


def test_the_routers_features_ignore_padding():
    image, backbone = torch.randn(1, 3, 40, 50), lambda images: [images, images**2]
    padded = torch.nn.functional.pad(image, (0, 14, 0, 24))
    assert torch.equal(scene_features(backbone, padded), scene_features(backbone, image))


@pytest.mark.parametrize(
    ('adapter', 'cause'),
    [
        (dict(type='LoRA', at='backbone.layr4'), 'Did you mean "backbone.layer4"'),
        (dict(type='LoRA', at='backbone.relu'), 'finds nothing to attach to'),
        (dict(type='Lora'), 'Did you mean "LoRA"'),
    ],
)
def test_a_mistake_is_named(adapter, cause):
    with pytest.raises(InputError, match=cause):
        adapted(small_config('faster-rcnn_r50'), adapter)
