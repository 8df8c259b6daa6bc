# Trucks and buses start from the row of cars, their nearest relative.
_base_ = 'mmclad::bdd_mini/new_classes_light.py'

methods = [*_base_.methods, dict(type='NewRows', source='relatives')]
