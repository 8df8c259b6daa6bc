# The upper bound for bdd_mini/unlabelled: the same night frames, with their labels.
_base_ = 'mmclad::bdd_mini/best.py'

_pool = dict(ann_file='../night-pool/labels.json', img_dir='../night-pool/images')
scenario = dict(tasks=[_base_.scenario.tasks[0], dict(_base_.scenario.tasks[2], train=_pool)])
