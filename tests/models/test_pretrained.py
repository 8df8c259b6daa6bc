import os

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from mmdet.registry import MODELS
from mmengine.logging import MessageHub
from mmengine.registry import init_default_scope
from support import QUICK

from mmclad.config.experiment import load_experiment
from mmclad.errors import InputError
from mmclad.models.building import ModelBuilder
from mmclad.models.pretrained import PretrainedPart, load_checked, load_detector, load_part
from mmclad.models.weights import Weights, read_weights
from mmclad.runs.checkpoints import write_model


@pytest.fixture(autouse=True)
def _scope():
    init_default_scope('mmdet')


def small_detector(weights):
    return ModelBuilder.of(
        load_experiment('bdd_mini/finetune', {'model.backbone.init_cfg.checkpoint': str(weights)})
    ).initial()


@pytest.mark.parametrize('name', ['weights.pth', 'weights.safetensors'])
def test_a_classifiers_weights_give_its_features(tmp_path, name):
    classifier = timm.create_model('resnet18', zero_init_last=False).eval()
    (torch.save if name.endswith('pth') else safetensors.torch.save_file)(classifier.state_dict(), tmp_path / name)
    detector, image = small_detector(tmp_path / name), torch.rand(1, 3, 64, 64)
    detector.eval()
    torch.testing.assert_close(detector.backbone(image)[-1], classifier.forward_features(image))


@pytest.mark.parametrize(
    ('state', 'message'),
    [
        (lambda: torchvision.models.resnet34().state_dict(), 'blocks that it does not have'),
        (lambda: torchvision.models.resnet50().state_dict(), r'another shape \(layer1.0.conv1.weight'),
        (
            lambda: {f'encoder.{key}': value for key, value in torchvision.models.resnet18().state_dict().items()},
            'missing',
        ),
        (lambda: dict(epoch=3), 'holds no weights'),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, state, message):
    torch.save(state(), tmp_path / 'weights.pth')
    with pytest.raises(InputError, match=message):
        small_detector(tmp_path / 'weights.pth')


def test_one_missing_tensor_is_enough_to_refuse():
    layer = torch.nn.BatchNorm2d(2)
    state = {key: value for key, value in layer.state_dict().items() if key != 'running_var'}
    with pytest.raises(InputError, match='running_var'):
        load_checked(layer, state, 'file', 'layer')


def test_swin_takes_the_weights_of_its_authors_layout():
    swin = MODELS.build(
        dict(
            type='SwinTransformer',
            embed_dims=8,
            depths=(1, 1),
            num_heads=(1, 1),
            strides=(4, 2),
            out_indices=(1,),
            convert_weights=True,
        )
    )
    names = {
        'stages': 'layers',
        'attn.w_msa': 'attn',
        'ffn.layers.0.0': 'mlp.fc1',
        'ffn.layers.1': 'mlp.fc2',
        'projection': 'proj',
    }
    published = {}
    for key, value in swin.state_dict().items():
        for ours, theirs in names.items():
            key = key.replace(ours, theirs)
        if not key.startswith('norm'):
            published[key] = torch.full_like(value, 3)
    load_part(
        torch.nn.ModuleDict(dict(backbone=swin)), PretrainedPart('backbone', 'file', None), Weights('file', published)
    )
    assert all((value == 3).all() for key, value in swin.state_dict().items() if not key.startswith('norm'))


def test_a_whole_detectors_rows_follow_the_class_names(tmp_path):
    def detector(classes, **options):
        keys = {'scenario.classes': classes, 'model.roi_head.bbox_head.reg_class_agnostic': False}
        return ModelBuilder.of(load_experiment(QUICK, keys | options)).initial()

    old = detector(['car', 'kite', 'person'], seed=1)
    write_model(tmp_path / 'old.pth', old, ['car', 'kite', 'person'], [])
    new = detector(['Person', 'tram', 'truck', 'Car'], load_from=str(tmp_path / 'old.pth'))

    before, after = old.roi_head.bbox_head, new.roi_head.bbox_head
    assert torch.equal(after.fc_cls.weight[[0, 3, 4]], before.fc_cls.weight[[2, 0, 3]])
    assert torch.equal(after.fc_reg.weight[:4], before.fc_reg.weight[8:])
    assert not torch.equal(after.fc_cls.weight[1], before.fc_cls.weight[1])
    assert torch.equal(new.backbone.conv1.weight, old.backbone.conv1.weight)


def test_a_dense_heads_rows_repeat_for_each_anchor():
    head = torch.nn.ParameterDict(dict(retina_cls=torch.zeros(4)))
    old = Weights('file', dict(retina_cls=torch.tensor([1.0, 2, 3, 11, 12, 13])), ['a', 'b', 'c'])
    load_detector(head, old, ['c', 'a'], dict(retina_cls=2))
    assert head.retina_cls.tolist() == [3, 1, 13, 11]


def test_an_mmengine_checkpoint_loads_without_its_bookkeeping(tmp_path):
    hub = MessageHub('bookkeeping')
    hub.update_scalar('train/loss', 1.0)
    meta = dict(dataset_meta=dict(classes=('car',)))
    torch.save(
        dict(state_dict={'module.weight': torch.ones(2)}, meta=meta, message_hub=hub.state_dict()),
        tmp_path / 'epoch_1.pth',
    )
    found = read_weights(tmp_path / 'epoch_1.pth')
    assert (found.tensors['weight'].tolist(), found.classes) == ([1, 1], ['car'])


def test_a_pickled_call_is_refused_and_not_made(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / 'made'),)

    torch.save(dict(state_dict=dict(weight=torch.ones(2)), extra=MakesFolder()), tmp_path / 'weights.pth')
    with pytest.raises(InputError, match='mkdir, which is not safe'):
        read_weights(tmp_path / 'weights.pth')
    assert not (tmp_path / 'made').exists()


@pytest.mark.parametrize('name', ['weights.pth', 'weights.safetensors'])
def test_a_file_that_holds_something_else(tmp_path, name):
    (tmp_path / name).write_text('<html>Not found</html>')
    with pytest.raises(InputError, match='damaged or is no weights file'):
        read_weights(tmp_path / name)
