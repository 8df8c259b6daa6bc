# The same steps, augmentation and weight average, on remembered images alone.
_base_ = 'mmclad::bdd_mini/unlabelled.py'

methods = [*_base_.methods[:2], dict(type='MeanTeacher', share=0)]
