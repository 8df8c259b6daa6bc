# The merging of `best`, without its replay.
_base_ = 'mmclad::bdd_night/best.py'

methods = [_base_.methods[1]]
