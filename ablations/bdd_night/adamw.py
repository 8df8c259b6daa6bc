# The control of Muon: `best`, with AdamW for every weight.
_base_ = 'mmclad::bdd_night/best.py'

optim_wrapper = dict(optimizer=dict(type='AdamW'))
