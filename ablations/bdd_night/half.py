# `best`, with the weights going half way back. That suits a short task, and here costs much of the night.
_base_ = 'mmclad::bdd_night/best.py'

methods = [_base_.methods[0], dict(type='WeightMerging', keep=0.5)]
