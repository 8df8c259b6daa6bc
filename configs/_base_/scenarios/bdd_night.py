# City and then night, in a sample of BDD100K at 640x360. docs/data.md has its layout.
_base_ = 'bdd_mini.py'

scenario = dict(
    data_root='data',
    train=dict(ann_file='bdd-mini/annotations/instance_train.json', img_dir='bdd-mini/train'),
    val=dict(ann_file='bdd-mini/annotations/instance_val.json', img_dir='bdd-mini/val'),
    test=dict(ann_file='bdd-mini/annotations/instance_test.json', img_dir='bdd-mini/test'),
    tasks=[
        _base_.scenario.tasks[0],
        dict(
            name='night',
            train=dict(ann_file='night-pool/labels.json', img_dir='night-pool/images'),
            val=dict(ann_file='night-val/labels.json', img_dir='night-val'),
            test=dict(ann_file='night-test/labels.json', img_dir='night-test'),
        ),
    ],
)
