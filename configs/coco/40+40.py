# Forty classes and then forty more, with no old image, on the GFL that ERD was published with.
_base_ = ['../_base_/scenarios/coco.py', 'mmdet::gfl/gfl_r50_fpn_1x_coco.py', '../_base_/schedules/12e.py']

pretraining = 'ImageNet-1K'
train_dataloader = dict(batch_size=16)
_classes = _base_.scenario.classes
scenario = dict(tasks=[dict(name='old', classes=_classes[:40]), dict(name='new', classes=_classes[40:])])
methods = [dict(type='PseudoLabels'), dict(type='Distillation', on='new', losses=[dict(type='ResponseLoss')])]
