# The second task also learns to tell vehicles and large vehicles.
_base_ = 'mmclad::bdd_mini/new_classes_light.py'

methods = [*_base_.methods, dict(type='ParentLoss', first_task=False)]
