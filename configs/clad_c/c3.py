# The third-placed entry. docs/clad.md says which settings are ours.
_base_ = ['../_base_/scenarios/clad_c.py', '../_base_/models/classifier_r50.py', '../_base_/schedules/online_c3.py']

model = dict(backbone=dict(model_name='resnet50d.ra2_in1k'))
methods = [
    dict(type='UncertaintyMemory', per_batch=6, admitted=5, balanced=True),
    dict(type='BalancedFocal'),
    dict(type='Contrastive'),
    dict(type='SupervisedContrastive'),
    dict(type='LogitDistillation', weights=[(1700, 0.5), (2000, 0.8), (2100, 1.0)]),
]
param_scheduler = [dict(type='MultiStepLR', milestones=[1000, 2000], gamma=0.1, by_epoch=False)]
