# Night fine-tunes the model of the city, for as many steps.
_base_ = [
    '../_base_/scenarios/bdd_night.py',
    '../_base_/models/faster-rcnn_r18-small.py',
    '../_base_/schedules/two_cores.py',
]

train_cfg = dict(max_iters=2400)
train_dataloader = dict(repeat_below=1)
