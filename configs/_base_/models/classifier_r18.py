_base_ = 'classifier_r50.py'

model = dict(backbone=dict(model_name='resnet18.tv_in1k'))
