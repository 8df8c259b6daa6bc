# The same run with Swin-T. As in the ResNet, the first two stages are frozen and the last two learn.
_base_ = 'backbone_r50.py'

model = dict(
    backbone=dict(
        _delete_=True,
        type='HubBackbone',
        model_name='hf://microsoft/swin-tiny-patch4-window7-224',
        architecture=dict(model_type='swin'),  # the defaults of transformers are Swin-T's
        frozen_stages=2,
    )
)
