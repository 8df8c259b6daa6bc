# The upper bound: all tasks at once, for as many steps as fine-tuning takes in all.
_base_ = 'finetune.py'

joint = True
