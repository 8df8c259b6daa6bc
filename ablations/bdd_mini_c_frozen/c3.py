# C3 on bdd_mini_c/best's frozen backbone, with the settings that won on val.
# It has no augmentations, so that a crop always has the same features.
_base_ = [
    'mmclad::_base_/scenarios/bdd_mini_c.py',
    'mmclad::_base_/models/classifier_b0.py',
    'mmclad::_base_/schedules/online_c3.py',
]

methods = [
    dict(type='UncertaintyMemory', per_batch=6, admitted=5, views=1, balanced=True),
    dict(type='BalancedFocal'),
    dict(type='Contrastive'),
    dict(type='SupervisedContrastive'),
    dict(type='LogitDistillation', weights=[(850, 0.5), (1000, 0.8), (1050, 1.0)]),
]
param_scheduler = [dict(type='MultiStepLR', milestones=[500, 1000], gamma=0.1, by_epoch=False)]
augmentations = []
optim_wrapper = dict(optimizer=dict(lr=0.003))
