# The replay of `best`, without its merging.
_base_ = 'mmclad::bdd_night/best.py'

methods = [_base_.methods[0]]
