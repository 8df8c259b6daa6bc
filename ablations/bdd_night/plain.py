# The control of the recipe for rare classes: `best`, with the sampling, crops and input size of `bdd_mini`.
_base_ = 'mmclad::bdd_night/best.py'

train_dataloader = dict(repeat_below=None)
train_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    # Most of a frame is sky and bonnet, so a crop teaches nearly as much at under half the cost.
    dict(type='RandomCrop', crop_size=(448, 224)),
    dict(type='FilterAnnotations', min_gt_bbox_wh=(2, 2)),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(640, 360), keep_ratio=True),
    dict(type='PackDetInputs'),
]
