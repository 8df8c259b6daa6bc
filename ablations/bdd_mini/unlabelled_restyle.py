# The control, with the remembered images restyled.
_base_ = 'mmclad::bdd_mini/unlabelled.py'

methods = [*_base_.methods[:2], dict(type='Restyle'), dict(type='MeanTeacher', share=0)]
