# Streaming LDA, on the frozen features of bdd_mini_c/best. The shrinkage was chosen on val.
_base_ = [
    'mmclad::_base_/scenarios/bdd_mini_c.py',
    'mmclad::_base_/models/classifier_b0.py',
    'mmclad::_base_/schedules/online.py',
]

methods = [dict(type='StreamingLDA', shrinkage=0.99)]
