# The second-placed entry. docs/clad.md says which settings are ours.
_base_ = ['../_base_/scenarios/clad_c.py', '../_base_/models/classifier_r50.py', '../_base_/schedules/online_c2.py']

methods = [
    dict(
        type='WeightedAdmission', per_batch=6, chances=dict(Car=0.02, Truck=0.1, Pedestrian=0.2, Cyclist=0.2, Tram=0.4)
    ),
    dict(type='LabelSmoothing'),
]
param_scheduler = [dict(type='MultiStepLR', milestones=[2500, 5000], gamma=0.3, by_epoch=False)]
