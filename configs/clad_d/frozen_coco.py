# As frozen, from COCO's weights.
_base_ = 'finetune_coco.py'

train_cfg = dict(max_epochs=[12, 0])
