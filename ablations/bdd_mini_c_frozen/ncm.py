# The nearest class mean, on the frozen features of bdd_mini_c/best.
_base_ = [
    'mmclad::_base_/scenarios/bdd_mini_c.py',
    'mmclad::_base_/models/classifier_b0.py',
    'mmclad::_base_/schedules/online.py',
]

methods = [dict(type='NearestClassMean')]
