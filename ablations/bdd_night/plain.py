# The control of the recipe for rare classes: `four_stages`, with the sampling, crops and input size of `bdd_mini`.
_base_ = [
    'mmclad::_base_/scenarios/bdd_night.py',
    'mmclad::_base_/models/faster-rcnn_r18-small.py',
    'mmclad::_base_/schedules/two_cores.py',
]

train_cfg = dict(max_iters=2400)
methods = [
    dict(type='Replay', capacity=100, select=dict(type='ClassBalanced'), min_share=0.15),
    dict(type='WeightMerging', keep=0.5),
]
