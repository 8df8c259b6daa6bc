# Ten classes and then ten more, with no old image. With methods=[] it is fine-tuning.
_base_ = ['../_base_/scenarios/voc.py', '../_base_/models/faster-rcnn_r50.py', '../_base_/schedules/12e.py']

_classes = _base_.scenario.classes
scenario = dict(tasks=[dict(name='old', classes=_classes[:10]), dict(name='new', classes=_classes[10:])])
methods = [dict(type='PseudoLabels'), dict(type='Distillation', on='new', losses=[dict(type='RoILoss', weight=0.2)])]
