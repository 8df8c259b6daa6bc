# Fine-tuning from COCO's weights: the control of best, d2 and d3, which start from those.
_base_ = ['../_base_/scenarios/clad_d.py', '../_base_/models/faster-rcnn_r50-coco.py', '../_base_/schedules/12e.py']
