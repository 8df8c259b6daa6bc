# The recipe, with parts of the unlabelled images hidden from the student.
_base_ = 'mmclad::bdd_mini/unlabelled.py'

methods = [*_base_.methods, dict(type='Masking')]
