# Elastic weight consolidation. It stores no image.
_base_ = 'finetune.py'

methods = [dict(type='EWC', weight=1000)]
