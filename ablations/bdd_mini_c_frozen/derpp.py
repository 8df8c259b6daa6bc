# DER++ on bdd_mini_c/best's frozen backbone, with the settings that won on val.
_base_ = [
    'mmclad::_base_/scenarios/bdd_mini_c.py',
    'mmclad::_base_/models/classifier_b0.py',
    'mmclad::_base_/schedules/online.py',
]

methods = [dict(type='ExperienceReplay', per_batch=20, balanced=True), dict(type='DERPP', alpha=0.01, beta=1)]
optim_wrapper = dict(optimizer=dict(lr=0.001))
