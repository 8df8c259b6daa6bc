# As joint, from COCO's weights.
_base_ = 'finetune_coco.py'

joint = True
