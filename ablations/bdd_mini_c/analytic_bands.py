# Ridge regression on central bands of a frozen ResNet-18's second and third stages. It stores no image.
_base_ = 'mmclad::bdd_mini_c/finetune.py'

# An object stands in the middle of its crop, and a rider differs from a person by what is below.
model = dict(
    frozen=True,
    input_size=128,
    bands=4,
    band_width=0.5,
    backbone=dict(model_name='resnet18.a1_in1k', out_indices=(2, 3)),
)
methods = [dict(type='AnalyticHead', ridge=10)]
