# The control: the new classes' rows start at random.
_base_ = 'mmclad::bdd_mini/new_classes_light.py'

methods = [*_base_.methods, dict(type='NewRows', source='random')]
