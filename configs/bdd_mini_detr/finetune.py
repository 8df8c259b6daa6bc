# COCO's DETR through the four domains. Only its decoder and heads learn, so that a CPU can do it.
_base_ = ['../_base_/scenarios/bdd_mini.py', '../_base_/models/detr_r50-coco.py']

model = dict(frozen='encoder')
methods = [dict(type='FeatureCache')]

# Enlarged, since DETR misses small objects. Nothing is random, so each image is encoded once.
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(type='Resize', scale=(1024, 576), keep_ratio=True),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(1024, 576), keep_ratio=True),
    dict(type='PackDetInputs'),
]

train_cfg = dict(max_epochs=1)
train_dataloader = dict(batch_size=4)
test_dataloader = dict(batch_size=1)
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=3e-5, weight_decay=1e-4),
    # A higher rate unsettles the boxes, but helps the class layer. Adapters start from nothing, and their rate is set
    # here so that all three configs can share the first task.
    paramwise_cfg=dict(custom_keys=dict(class_labels_classifier=dict(lr_mult=30), adapters=dict(lr_mult=30))),
    clip_grad=dict(max_norm=0.1),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.1, end=20, by_epoch=False),
    dict(type='CosineAnnealingLR', eta_min=0, by_epoch=False),
]
