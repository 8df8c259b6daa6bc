# The merging of `best`, without its replay.
_base_ = 'mmclad::bdd_night/finetune.py'

methods = [dict(type='WeightMerging')]
