# D1's method: replay, with the backbone and RPN distilled.
_base_ = 'finetune.py'

methods = [
    dict(type='Replay', capacity=100, per_batch=1),
    dict(
        type='Distillation',
        losses=[dict(type='FeatureLoss', source='backbone', weight=1), dict(type='RPNLoss', weight=1)],
    ),
]
