# The recommended recipe: a class-balanced memory joins each task's data, and the weights go part way back after it.
_base_ = 'finetune.py'

methods = [
    dict(type='FeatureCache'),
    dict(type='Replay', capacity=100, select=dict(type='ClassBalanced'), min_share=0.15),
    dict(type='WeightMerging'),
]
