# For a stock MMEngine Runner: a detector that knows the day learns the night. docs/training.md explains each part.
_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'  # your own config goes here
custom_imports = dict(imports=['mmclad.components'])

scenario = dict(
    data_root='data',
    classes=['car', 'pedestrian'],
    tasks=[
        dict(name='day', train=dict(ann_file='day/train'), test=dict(ann_file='day/test')),
        dict(name='night', train=dict(ann_file='night/train'), test=dict(ann_file='night/test')),
    ],
)

# Start from the day's weights, and keep the backbone, the RPN and the outputs near theirs on replayed images.
_base_.model.roi_head.bbox_head.num_classes = 2
model = dict(
    _delete_=True,
    type='DistilledDetector',
    detector=_base_.model,
    teacher='day.pth',
    losses=[dict(type='FeatureLoss', source='backbone'), dict(type='RPNLoss'), dict(type='RoILoss')],
)

# Each step has one of 100 remembered day images among the night ones.
source = dict(scenario=scenario, pipeline=_base_.train_pipeline)
train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type='ReplayDataset',
        dataset=dict(source, type='DomainDataset', domains='night'),
        memory=dict(source, type='MemoryDataset', domains='day', capacity=100, select=dict(type='ClassBalanced')),
    ),
    batch_sampler=dict(type='ReplayBatchSampler', per_batch=1),
)

# Score both domains, and the fall of the day from its score before.
test_set = dict(type='DomainDataset', scenario=scenario, pipeline=_base_.test_pipeline, split='test', test_mode=True)
val_dataloader = test_dataloader = dict(dataset=dict(test_set, _delete_=True))
val_evaluator = test_evaluator = dict(_delete_=True, type='ContinualMAP', scenario=scenario, earlier=dict(day=50.0))
