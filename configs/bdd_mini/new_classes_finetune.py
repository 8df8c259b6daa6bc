# Two tasks on the same images of all domains: one has labels for cars and people, the other for trucks and buses.
_base_ = 'finetune.py'

scenario = dict(
    tasks=[dict(name='car-person', classes=['car', 'person']), dict(name='truck-bus', classes=['truck', 'bus'])]
)
# New classes need more steps than a new domain.
train_cfg = dict(max_iters=[2400, 1500])
