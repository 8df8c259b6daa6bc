# COCO 2017, as papers on new classes use it: in the order of the ids, and scored on all of val by COCO's mAP.
_base_ = 'clad_d.py'  # for its pipelines

scenario = dict(
    _delete_=True,
    data_root='data/coco',
    origin='COCO 2017',
    classes=[
        'person', 'bicycle', 'car', 'motorcycle', 'airplane', 'bus', 'train', 'truck', 'boat', 'traffic light',
        'fire hydrant', 'stop sign', 'parking meter', 'bench', 'bird', 'cat', 'dog', 'horse', 'sheep', 'cow',
        'elephant', 'bear', 'zebra', 'giraffe', 'backpack', 'umbrella', 'handbag', 'tie', 'suitcase', 'frisbee',
        'skis', 'snowboard', 'sports ball', 'kite', 'baseball bat', 'baseball glove', 'skateboard', 'surfboard',
        'tennis racket', 'bottle', 'wine glass', 'cup', 'fork', 'knife', 'spoon', 'bowl', 'banana', 'apple',
        'sandwich', 'orange', 'broccoli', 'carrot', 'hot dog', 'pizza', 'donut', 'cake', 'chair', 'couch',
        'potted plant', 'bed', 'dining table', 'toilet', 'tv', 'laptop', 'mouse', 'remote', 'keyboard', 'cell phone',
        'microwave', 'oven', 'toaster', 'sink', 'refrigerator', 'book', 'clock', 'vase', 'scissors', 'teddy bear',
        'hair drier', 'toothbrush',
    ],
    train=dict(ann_file='annotations/instances_train2017.json', img_dir='train2017'),
    test=dict(ann_file='annotations/instances_val2017.json', img_dir='val2017'),
    keep_empty=True,
    drop_other_images=True,
    tasks=[dict(name='all')],
)  # fmt: skip
evaluation = dict(metric='mAP')
