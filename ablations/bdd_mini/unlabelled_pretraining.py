# The recipe, after a first stage that adapts the backbone.
_base_ = 'mmclad::bdd_mini/unlabelled.py'

methods = [*_base_.methods[:2], dict(type='DomainPretraining'), *_base_.methods[2:]]
