# As 40+40.py, with 70 classes first.
_base_ = '40+40.py'

_classes = _base_.scenario.classes
scenario = dict(tasks=[dict(name='old', classes=_classes[:70]), dict(name='new', classes=_classes[70:])])
