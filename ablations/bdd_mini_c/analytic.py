# Ridge regression on the pooled features of a frozen backbone's last three stages. It stores no image.
_base_ = 'mmclad::bdd_mini_c/finetune.py'

model = dict(frozen=True, backbone=dict(model_name='resnet18.a1_in1k', out_indices=(-3, -2, -1)))
methods = [dict(type='AnalyticHead')]
