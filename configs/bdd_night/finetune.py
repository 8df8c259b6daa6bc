# Night fine-tunes the model of the city, for as many steps.
_base_ = [
    '../_base_/scenarios/bdd_night.py',
    '../_base_/models/faster-rcnn_r18-small.py',
    '../_base_/schedules/two_cores.py',
]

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
