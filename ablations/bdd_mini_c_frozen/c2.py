# C2 on bdd_mini_c/best's frozen backbone, with the settings that won on val.
# It has no augmentations, so that a crop always has the same features.
_base_ = [
    'mmclad::_base_/scenarios/bdd_mini_c.py',
    'mmclad::_base_/models/classifier_b0.py',
    'mmclad::_base_/schedules/online_c2.py',
]

methods = [
    dict(type='WeightedAdmission', per_batch=6, chances=dict(car=0.02, person=0.2, truck=0.3, bus=0.8)),
    dict(type='LabelSmoothing'),
]
param_scheduler = [dict(type='MultiStepLR', milestones=[1250, 2500], gamma=0.3, by_epoch=False)]
augmentations = []
