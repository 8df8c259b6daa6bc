# The new classes' rows are first fitted to the features of their boxes.
_base_ = 'mmclad::bdd_mini/new_classes_light.py'

methods = [*_base_.methods, dict(type='NewRows', source='features')]
