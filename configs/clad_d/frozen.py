# The control that cannot forget: it never trains after the first task.
_base_ = 'finetune.py'

train_cfg = dict(max_epochs=[12, 0])
