# The mean teacher alone.
_base_ = 'mmclad::bdd_mini/unlabelled.py'

methods = [*_base_.methods[:2], dict(type='MeanTeacher')]
