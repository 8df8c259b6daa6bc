"""The distillation that an update gives each kind of head keeps old classes, where fine-tuning loses them."""

import copy

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict
from support import packaged_model, read, small_config, toy_batch
from zoo import stock_model

from mmclad import api
from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import read_config
from mmclad.demo.scenes import write_scenes
from mmclad.methods import Batch
from mmclad.methods.distillation import Distiller

DENSE = ['retinanet', 'fcos', 'gfl', 'rtmdet', 'yolox']
TASKS = [
    dict(name='old', classes=['Pedestrian', 'Cyclist', 'Car']),
    dict(name='new', classes=['Truck', 'Tram', 'Tricycle']),
]


def narrow_model(name):
    stock = stock_model('fcos' if name in ('retinanet', 'detr') else name)  # which also registers MMDetection's parts
    return small_config(f'{name}_r50') if name in ('retinanet', 'detr') else stock


def distillation_for(model):
    entries = read_config(PACKAGED_CONFIGS / '_base_' / 'new_classes.py').distillation
    (method,) = (entry.method for entry in entries if model.bbox_head.type in entry.heads)
    return method


@pytest.mark.parametrize('name', [*DENSE, 'detr', 'dino'])
def test_the_loss_is_zero_for_the_teacher_and_sends_gradient_to_a_student_that_differs(name):
    config = narrow_model(name)
    if name == 'fcos':
        config.bbox_head.norm_on_bbox = True
    distiller = Distiller(losses=distillation_for(config).losses, on='new', guarded=False)
    torch.manual_seed(0)
    student = MODELS.build(copy.deepcopy(config))
    student.train()
    for module in student.modules():
        if isinstance(
            module, torch.nn.BatchNorm2d | torch.nn.SyncBatchNorm | torch.nn.Dropout | torch.nn.MultiheadAttention
        ):
            module.eval()
    distiller.check_parts(student)
    distiller.start(student)

    def term():
        batch = Batch.of_samples(*toy_batch([False, False]))
        with distiller.watch():
            student(batch.inputs, batch.samples, mode='loss')
        return sum(distiller.losses(batch).values())

    assert term().item() == pytest.approx(0, abs=1e-4)
    with torch.no_grad():
        for parameter in student.bbox_head.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    term().backward()
    moved = [
        name
        for name, parameter in student.bbox_head.named_parameters()
        if parameter.grad is not None and parameter.grad.any()
    ]
    assert any('cls' in name for name in moved)
    assert any('reg' in name for name in moved)


def tiny_model(name):
    """The stock head, on the demo's backbone and neck."""
    demo = packaged_model('faster-rcnn_tiny')
    model = narrow_model(name)
    for part in ('backbone', 'neck', 'data_preprocessor'):
        model[part] = demo[part]
    head = model.bbox_head
    if name == 'dino':
        model.neck = ConfigDict(type='ChannelMapper', in_channels=[64], out_channels=256, kernel_size=1, act_cfg=None)
        model.backbone.out_indices = (2,)
        model.update(num_feature_levels=1, num_queries=12)
        model.encoder.num_layers = 1
        model.encoder.layer_cfg.self_attn_cfg.num_levels = model.decoder.layer_cfg.cross_attn_cfg.num_levels = 1
        return model
    head.update(in_channels=32, feat_channels=32, stacked_convs=1)
    (head.get('anchor_generator') or head).strides = [8, 16]
    if name in ('retinanet', 'gfl'):
        head.anchor_generator.octave_base_scale = 2.5
    if name == 'fcos':
        head.update(regress_ranges=((-1, 24), (24, 1e8)), norm_on_bbox=True)
        head.loss_bbox.type = 'GIoULoss'
    model.test_cfg.update(nms_pre=100, score_thr=0.02, max_per_img=20)
    return model


@pytest.fixture(scope='module')
def highway(tmp_path_factory):
    root = tmp_path_factory.mktemp('highway')
    write_scenes(root, train=(0, 240, 0, 0), test=30)
    return root


@pytest.mark.slow
@pytest.mark.parametrize('name', [*DENSE, 'dino'])
def test_it_keeps_old_classes_where_fine_tuning_loses_them(name, highway, tmp_path):
    model = tiny_model(name)
    options = {'scenario.tasks': TASKS, 'model': Config(model).to_dict(), 'train_cfg.max_iters': [400, 100]}
    if name == 'dino':
        options |= {'train_cfg.max_iters': [400, 120], 'optim_wrapper.optimizer.lr': 1e-3}
    keywords = dict(data_root=highway, cfg_options=options)
    plain = api.train('demo/finetune', work_dir=tmp_path / 'plain', **keywords)
    options['methods'] = [distillation_for(model).to_dict()]
    api.train('demo/finetune', work_dir=tmp_path / 'distilled', first_task_from=plain, **keywords)
    (before, _), (forgotten, _) = plain.matrix
    kept, learned = read(tmp_path / 'distilled/results.json')['matrix'][1]
    # At this size YOLOX and RTMDet miss most thin objects, and RetinaNet starts slowly. Untrained classes score 0.
    assert before > 10
    assert forgotten < 0.6 * before
    assert kept > 0.75 * before
    assert learned > 5
