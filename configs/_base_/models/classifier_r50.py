# torchvision's weights, as published. With timm's a1 weights, whose filters are far longer, SGD at 0.01 hardly learns.
pretraining = 'ImageNet-1K'
model = dict(
    type='Classifier',
    backbone=dict(type='TimmBackbone', model_name='resnet50.tv_in1k', out_indices=None, norm_eval=False),
)
