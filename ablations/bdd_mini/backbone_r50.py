# Plain fine-tuning from city to night, small enough to compare two large backbones on one CPU core.
_base_ = 'mmclad::bdd_mini/finetune.py'

scenario = dict(order=['city', 'night'])
model = dict(backbone=dict(depth=50, init_cfg=dict(checkpoint='hf://timm/resnet50.a1_in1k')))
train_cfg = dict(max_iters=[600, 200])
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))))
evaluation = dict(split='val')  # scoring test's 450 images twice would take as long as training

_resize = dict(type='Resize', scale=(448, 252), keep_ratio=True)
train_pipeline = [
    *_base_.train_pipeline[:2],
    _resize,
    dict(type='RandomCrop', crop_size=(224, 224)),
    *_base_.train_pipeline[3:],
]
test_pipeline = [dict(type='LoadImageFromFile'), _resize, dict(type='PackDetInputs')]
