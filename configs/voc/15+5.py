# As 10+10.py, with 15 classes first.
_base_ = '10+10.py'

_classes = _base_.scenario.classes
scenario = dict(tasks=[dict(name='old', classes=_classes[:15]), dict(name='new', classes=_classes[15:])])
