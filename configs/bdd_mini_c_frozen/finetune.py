# Fine-tuning, on the frozen features of bdd_mini_c/best.
_base_ = ['../_base_/scenarios/bdd_mini_c.py', '../_base_/models/classifier_b0.py', '../_base_/schedules/online.py']
