# Night fine-tunes the model of the city, for as many steps.
_base_ = [
    '../_base_/scenarios/bdd_night.py',
    '../_base_/models/faster-rcnn_r18-small.py',
    '../_base_/schedules/two_cores.py',
]

# ResNet's last stage is a third of a step, and its cells are wider than most objects here. So it is left out.
# The second stage learns, since it gives the feature map on which small objects are found.
model = dict(
    backbone=dict(num_stages=3, strides=(1, 2, 2), dilations=(1, 1, 1), out_indices=(1, 2), frozen_stages=1),
    neck=dict(in_channels=[128, 256], norm_cfg=dict(type='GN', num_groups=8)),
)
# In so few steps, AdamW learns far less of the rare classes.
optim_wrapper = dict(optimizer=dict(type='MuonAdamW'), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=1))))
train_cfg = dict(max_iters=2400)
train_dataloader = dict(repeat_below=1)

# The median person is 10 px wide at night, which is about one cell of the finest feature map. So frames are enlarged.
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    dict(type='Resize', scale=(960, 540), keep_ratio=True),
    dict(type='RandomCrop', crop_size=(512, 256)),
    dict(type='FilterAnnotations', min_gt_bbox_wh=(2, 2)),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(960, 540), keep_ratio=True),
    dict(type='PackDetInputs'),
]
