# What `mmclad update --add-classes` adds to a run's methods: these, and the distillation that suits the model's head.
methods = [dict(type='PseudoLabels')]

_common = dict(type='Distillation', on='new', only_new_classes=True)
distillation = [
    dict(
        heads=['StandardRoIHead', 'CascadeRoIHead'],
        method=dict(_common, losses=[dict(type='RoILoss', weight=0.2)]),  # as in bdd_mini/new_classes_light.py
    ),
    dict(
        heads=['RetinaHead', 'FCOSHead', 'ATSSHead', 'GFLHead', 'RTMDetSepBNHead', 'YOLOXHead'],
        method=dict(_common, losses=[dict(type='ResponseLoss')]),
    ),
    dict(
        heads=['DETRHead', 'ConditionalDETRHead', 'DABDETRHead', 'DeformableDETRHead', 'DINOHead'],
        method=dict(_common, losses=[dict(type='RoILoss', weight=0.2)], merged_labels=10),
    ),
]
