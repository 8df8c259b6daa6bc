# Merging by half, without replay.
_base_ = 'mmclad::bdd_night/finetune.py'

methods = [dict(type='WeightMerging', keep=0.5)]
