# The control that cannot forget: it never trains after the city.
_base_ = 'finetune.py'

train_cfg = dict(max_iters=[2400, 0])
