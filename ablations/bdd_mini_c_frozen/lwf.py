# Learning without forgetting on bdd_mini_c/best's frozen backbone, with the settings that won on val.
_base_ = [
    'mmclad::_base_/scenarios/bdd_mini_c.py',
    'mmclad::_base_/models/classifier_b0.py',
    'mmclad::_base_/schedules/online.py',
]

model = dict(input_size=128)
methods = [dict(type='LwF')]
optim_wrapper = dict(optimizer=dict(lr=0.003))
