# What `mmclad update --add-classes` adds to a run's methods, as in bdd_mini/new_classes_light.py.
methods = [
    dict(type='PseudoLabels'),
    dict(type='Distillation', on='new', losses=[dict(type='RoILoss', weight=0.2)], only_new_classes=True),
]
