# Pascal VOC 2007, as papers on new classes use it: in alphabetical order, from trainval, and scored on all of test.
_base_ = 'clad_d.py'  # for its pipelines

scenario = dict(
    _delete_=True,
    data_root='data/VOCdevkit',
    origin='Pascal VOC 2007',
    classes=[
        *('aeroplane', 'bicycle', 'bird', 'boat', 'bottle', 'bus', 'car', 'cat', 'chair', 'cow'),
        *('diningtable', 'dog', 'horse', 'motorbike', 'person', 'pottedplant', 'sheep', 'sofa', 'train', 'tvmonitor'),
    ],
    train=dict(ann_file='VOC2007/ImageSets/Main/trainval.txt', img_dir='VOC2007/JPEGImages'),
    test=dict(ann_file='VOC2007/ImageSets/Main/test.txt', img_dir='VOC2007/JPEGImages'),
    drop_other_images=True,
    tasks=[dict(name='all')],
)
evaluation = dict(interpolation='voc07')
train_pipeline = [dict(step, scale=(1000, 600)) if 'scale' in step else step for step in _base_.train_pipeline]
test_pipeline = [dict(step, scale=(1000, 600)) if 'scale' in step else step for step in _base_.test_pipeline]
