# The recipe, with labels for some of the night frames. tools/label_picks.py writes those to picked.json.
_base_ = 'mmclad::bdd_mini/unlabelled.py'

_city, _night = _base_.scenario.tasks
_picked = dict(ann_file='../night-pool/picked.json', img_dir='../night-pool/images')
scenario = dict(tasks=[_city, dict(_night, train=_picked, unlabelled=dict(footage='../night-pool/images'))])
