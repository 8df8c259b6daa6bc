# Each task after the first ends with a running average of its weights. It stores no image.
_base_ = 'finetune.py'

methods = [dict(type='WeightAveraging', first_task=False)]
