import copy
import socket

import numpy as np
import pytest
import torch
from hub_models import ARCHITECTURES, CLASSES, save_model, their_detections
from mmdet.structures import DetDataSample
from mmengine.registry import init_default_scope
from support import assert_near, read, toy_batch

from mmclad.deploy.public_models import open_public_model
from mmclad.engine.runner import keep_boxes_in_float32
from mmclad.errors import InputError
from mmclad.methods import Batch
from mmclad.methods.distillation import Distiller
from mmclad.methods.feature_cache import FeatureStore
from mmclad.models.building import ModelBuilder, grown_model

FAMILIES = ['detr', 'rt_detr', 'd_fine', 'yolos']
CACHED = [('detr', 'backbone'), ('detr', 'encoder')]
IMAGE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8)


@pytest.fixture(scope='module')
def folders(tmp_path_factory):
    return {kind: save_model(kind, tmp_path_factory.mktemp(kind)) for kind in ARCHITECTURES}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def refuse(*arguments):
        pytest.fail('it reached for the network')

    monkeypatch.setattr(socket, 'getaddrinfo', refuse)
    monkeypatch.setattr(socket.socket, 'connect', refuse)
    init_default_scope('mmdet')


def builder(folder, classes=CLASSES, **settings):
    return ModelBuilder(open_public_model(str(folder)).config | settings, classes, load_from=str(folder))


@torch.no_grad()
def detect(detector, *images):
    inputs = [torch.from_numpy(image[..., ::-1].copy()).permute(2, 0, 1) for image in images]
    samples = [DetDataSample(metainfo=dict(img_shape=image.shape[:2], scale_factor=(1, 1))) for image in images]
    return [sample.pred_instances for sample in detector.eval().test_step(dict(inputs=inputs, data_samples=samples))]


@torch.no_grad()
def logits(detector):
    return detector.eval()(toy_batch([False])[0], mode='tensor')[0]


@pytest.mark.parametrize(('kind', 'frozen'), [*((kind, None) for kind in ARCHITECTURES), *CACHED])
def test_before_training_the_detections_are_those_of_transformers(folders, kind, frozen):
    (ours,) = detect(builder(folders[kind], frozen=frozen).initial(), IMAGE)
    boxes, scores, names = their_detections(folders[kind], IMAGE)
    assert len(boxes.round(decimals=2).unique(dim=0)) > 1
    torch.testing.assert_close(ours.bboxes, boxes, atol=2e-3, rtol=0)
    torch.testing.assert_close(ours.scores, scores, atol=1e-5, rtol=0)
    assert [CLASSES[label] for label in ours.labels] == names


@pytest.mark.parametrize('kind', ['detr', 'rt_detr', 'yolos'])
def test_the_loss_is_that_of_transformers_on_boxes_worked_out_by_hand(folders, kind):
    detector, (inputs, samples) = builder(folders[kind]).initial().train(), toy_batch([False])
    samples[0].set_metainfo(dict(img_shape=(64, 48)))  # DETR's boxes leave the padding out, and the others' do not
    box = [24 / 48, 24 / 64, 32 / 48, 32 / 64] if kind == 'detr' else [24 / 64, 24 / 64, 32 / 64, 32 / 64]
    mask = {} if kind == 'yolos' else dict(pixel_mask=(torch.arange(64) < 48).expand(1, 64, 64))
    torch.manual_seed(1)
    theirs = detector.network(inputs, labels=[dict(class_labels=torch.tensor([0]), boxes=torch.tensor([box]))], **mask)
    torch.manual_seed(1)
    torch.testing.assert_close(detector(inputs, samples, mode='loss'), dict(loss_detection=theirs.loss))


@pytest.mark.parametrize('kind', FAMILIES)
def test_it_learns_in_mixed_precision_and_from_images_without_objects(folders, kind):
    detector, (inputs, samples) = builder(folders[kind], frozen='backbone').initial().train(), toy_batch([False] * 2)
    keep_boxes_in_float32(detector)
    for emptied in samples:
        emptied.gt_instances = emptied.gt_instances[:0]
        with torch.autocast('cpu', torch.bfloat16):
            detector(inputs, samples, mode='loss')['loss_detection'].backward()
            assert detector.run_network(inputs).pred_boxes.dtype == torch.float32
    moved = [name for name, weight in detector.named_parameters() if weight.grad is not None and weight.grad.any()]
    assert any('bbox' in name for name in moved)
    assert not any(name.startswith(detector.frozen_parts[0]) for name in moved)


@pytest.mark.parametrize('kind', ['detr', 'yolos'])
def test_rows_follow_the_names_and_the_background_stays_last(folders, kind):
    whole, some = (logits(builder(folders[kind], names).initial()) for names in (CLASSES, ['Truck', 'tram', 'person']))
    torch.testing.assert_close(some[..., [0, 2, 3]], whole[..., [4, 0, 5]])


@pytest.mark.parametrize('kind', FAMILIES)
def test_new_classes_leave_the_old_logits(folders, kind):
    before = builder(folders[kind]).initial()
    after = grown_model(builder(folders[kind], [*CLASSES, 'zeppelin']), before, len(CLASSES))
    old, new = before.state_dict(), after.state_dict()
    grown = [key for key in old if len(old[key].shape) and len(new[key]) == len(old[key]) + 1]
    assert grown
    assert all(new[key][:5].equal(old[key][:5]) for key in grown)
    assert logits(after).shape[-1] == logits(before).shape[-1] + 1


@pytest.mark.parametrize('loss', ['FeatureLoss', 'RoILoss'])
@pytest.mark.parametrize(('kind', 'frozen'), [*((kind, None) for kind in FAMILIES), ('detr', 'encoder')])
def test_distillation_is_zero_for_the_teacher_itself_and_pulls_a_changed_student(folders, kind, frozen, loss):
    student, (inputs, samples) = builder(folders[kind], frozen=frozen).initial().eval(), toy_batch([False, True])
    distiller = Distiller(losses=[dict(type=loss)], on='replayed', guarded=False)
    distiller.check_parts(student)
    distiller.start(student)

    def term():
        with distiller.watch():
            student(inputs, samples, mode='loss' if student.training else 'tensor')
        return sum(distiller.losses(Batch.of_samples(inputs, samples)).values())

    assert term() < 1e-4
    learning = [weight for weight in student.train().parameters() if weight.requires_grad]
    for weight in learning:
        weight.data += 0.05 * torch.randn_like(weight)
    (changed := term()).backward()
    assert 1e-3 < changed < 1e3
    assert any(weight.grad is not None and weight.grad.any() for weight in learning)


def test_a_frozen_part_is_not_distilled(folders):
    distiller = Distiller(losses=[dict(type='FeatureLoss', source='backbone')], on='new', guarded=False)
    with pytest.raises(InputError, match='frozen'):
        distiller.check_parts(builder(folders['detr'], frozen='backbone').architecture())


@pytest.mark.parametrize('adapter', ['RepCali', 'Bottleneck', 'LoRA'])
@pytest.mark.parametrize(('kind', 'frozen'), [('detr', 'encoder'), ('d_fine', None), ('yolos', None)])
def test_adapters_start_as_the_identity_and_alone_learn(folders, kind, frozen, adapter):
    settings = dict(type='AdaptedDetector', detector='HubDetector', adapters=[dict(type=adapter)], frozen=frozen)
    detector = builder(folders[kind], **settings).initial()
    before = logits(detector)
    detector.resize(1)
    torch.testing.assert_close(logits(detector), before, atol=1e-4, rtol=1e-4)
    detector.train()(*toy_batch([False]), mode='loss')['loss_detection'].backward()
    moved = [name for name, weight in detector.named_parameters() if weight.grad is not None and weight.grad.any()]
    assert moved
    assert all(name.startswith('adapters.') for name in moved)
    if frozen:  # an adapter within the frozen parts would never be called
        assert all(weight.grad is not None for weight in detector.adapters.parameters())


@pytest.mark.parametrize('dtype', ['float32', 'bfloat16'])
def test_the_cache_changes_no_bit_and_never_serves_other_pixels_or_weights(folders, tmp_path, dtype):
    detector = builder(folders['detr'], frozen='encoder', frozen_dtype=dtype).initial()
    images = IMAGE, IMAGE[:40, ::-1]
    plain = detect(detector, *images)
    detector.use_cache(FeatureStore(tmp_path, gigabytes=1))
    for phase in ('filling', 'reading', 'repairing'):
        assert all(
            ours.bboxes.equal(other.bboxes) for ours, other in zip(detect(detector, *images), plain, strict=True)
        )
        files = list(tmp_path.rglob('*.safetensors'))
        assert len(files) == 2
        if phase == 'reading':
            files[0].write_bytes(files[0].read_bytes()[:100])

    state = copy.deepcopy(detector.state_dict())
    state['network.model.input_projection.bias'] += torch.arange(32)
    detector.load_state_dict(state)
    assert not detect(detector, *images)[0].bboxes.equal(plain[0].bboxes)
    assert len(list(tmp_path.rglob('*.safetensors'))) == 4


@pytest.mark.parametrize('backbone', ['resnet', 'timm_backbone'])
@torch.no_grad()
def test_a_frozen_resnet_gives_the_same_map_with_its_norms_folded(backbone):
    architecture = dict(ARCHITECTURES['detr'], model_type='detr')
    if backbone == 'timm_backbone':
        architecture['backbone_config'] = dict(model_type=backbone, backbone='resnet18', out_indices=[1, 2, 3, 4])
    config = dict(type='HubDetector', architecture=architecture, num_classes=1, frozen='backbone')
    detector = ModelBuilder(config, ['car']).architecture().eval()
    for norm in (module for module in detector.modules() if hasattr(module, 'running_var')):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(0.5, 1.5)
    inputs = toy_batch([False])[0]
    folded = detector._features(inputs, torch.ones(1, 64, 64))
    assert not any(hasattr(module, 'running_var') for module in detector._features._backbone.modules())
    assert_near(folded, detector.backbone(inputs)[-1])


def test_a_cached_backbone_leaves_the_encoder_its_plain_gradients(folders, tmp_path):
    plain, cached = (builder(folders['detr'], frozen=frozen).initial().eval() for frozen in (None, 'backbone'))
    cached.use_cache(FeatureStore(tmp_path, gigabytes=1))
    gradients = []
    for detector in (plain, cached, cached):
        loss = detector(*toy_batch([False] * 2), mode='loss')['loss_detection']
        gradients += torch.autograd.grad(loss, detector.network.model.input_projection.weight)
    assert_near(gradients[1], gradients[0], tolerance=1e-3)
    assert gradients[2].equal(gradients[1])
    assert len(list(tmp_path.rglob('*.safetensors'))) == 2


def test_an_auxiliary_loss_is_that_of_a_decoder_cut_short_and_changes_no_prediction(folders):
    detector = builder(folders['detr'], auxiliary_loss=True).initial().eval()
    plain = builder(folders['detr']).initial().eval()
    losses = detector(*toy_batch([False]), mode='loss')
    assert losses['loss_detection'] == plain(*toy_batch([False]), mode='loss')['loss_detection']
    del plain.network.model.decoder.layers[1]
    torch.testing.assert_close(losses['d0.loss'], plain(*toy_batch([False]), mode='loss')['loss_detection'])


@pytest.mark.parametrize('kind', ['detr', 'yolos'])
def test_a_class_that_the_weights_lack_starts_as_any_object(folders, kind):
    whole, some = (logits(builder(folders[kind], names).initial()) for names in (CLASSES, ['car', 'pothole']))
    torch.testing.assert_close(some[..., 1], whole[..., :-1].mean(-1) + np.log(len(CLASSES)))


def test_a_full_cache_warns_once_and_goes_on(tmp_path, caplog):
    store = FeatureStore(tmp_path, gigabytes=6e-6)
    assert all(store(key, lambda: torch.ones(1000)).sum() == 1000 for key in 'abc')
    assert store('a', pytest.fail).sum() == 1000
    assert [path.stem for path in tmp_path.rglob('*.safetensors')] == ['a']
    assert caplog.text.count('No more features') == 1


def test_keys_that_would_fetch_or_run_code_have_no_effect(folders):
    risky = dict(
        auto_map=dict(AutoModelForObjectDetection='owner/code--module.Model'),
        attn_implementation='owner/kernel',
        _attn_implementation='owner/kernel',
        use_pretrained_backbone=True,
        quantization_config=dict(quant_method='awq'),
    )
    config = read(folders['detr'] / 'config.json') | risky
    config['backbone_config'] |= risky
    detector = builder(folders['detr'], architecture=config).initial()
    assert logits(detector).equal(logits(builder(folders['detr']).initial()))


@pytest.mark.parametrize(
    'keys',
    [
        dict(model_type='detr', backbone='hf-hub:owner/name'),
        dict(model_type='detr', backbone='owner/name', use_timm_backbone=False),
        dict(model_type='rt_detr', backbone='owner/name'),
        dict(model_type='detr', backbone_config=dict(model_type='timm_backbone', backbone='local-dir:.')),
        dict(model_type='detr', backbone_config=dict(model_type='timm_wrapper', architecture='resnet18')),
    ],
)
def test_a_backbone_that_would_be_looked_up_is_refused(keys):
    with pytest.raises(InputError, match='backbone'):
        ModelBuilder(dict(type='HubDetector', architecture=keys, num_classes=1), ['car']).architecture()


def test_weights_of_another_architecture_are_refused(folders):
    with pytest.raises(InputError, match='do not fit'):
        ModelBuilder(builder(folders['detr']).config, CLASSES, load_from=str(folders['yolos'])).initial()
