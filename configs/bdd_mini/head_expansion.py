# A domain that looks new gets its own box head. It stores no image.
_base_ = 'finetune.py'

methods = [dict(type='HeadExpansion')]
