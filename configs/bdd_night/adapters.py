# A frozen first model, with LoRA for the night. It stores no image to train on.
_base_ = 'finetune.py'

methods = [dict(type='Adapters', adapters=[dict(type='LoRA', at=['backbone.layer[23]', 'neck', '*_head'], rank=128)])]
