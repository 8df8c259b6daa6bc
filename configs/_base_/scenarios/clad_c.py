# CLAD-C: six drives of SODA10M as one stream of crops. docs/clad.md has the protocol.
_train = dict(ann_file='SSLAD-2D/labeled/annotations/instance_train.json', img_dir='SSLAD-2D/labeled/train')
_val = dict(ann_file='SSLAD-2D/labeled/annotations/instance_val.json', img_dir='SSLAD-2D/labeled/val')
_test = dict(ann_file='SSLAD-2D/labeled/annotations/instance_test.json', img_dir='SSLAD-2D/labeled/test')
_not_in_stream = dict(_val, unless=[dict(date=[20191111, 20191117, 20191120]), dict(date=20191121, period='Night')])

scenario = dict(
    data_root='data/SODA10M',
    classes=['Pedestrian', 'Cyclist', 'Car', 'Truck', 'Tram', 'Tricycle'],
    class_map={'Pedestrain': 'Pedestrian', 'Tram (Bus)': 'Tram'},  # as the CLAD repository spells them
    train=_val,
    tasks=[
        dict(name='day 1', where=dict(date=20191111, period='Daytime')),
        dict(name='night 1', where=dict(date=20191111, period='Night')),
        dict(name='day 2', where=dict(date=20191117, period='Daytime')),
        dict(name='night 2', where=dict(date=20191117, period='Night')),
        dict(name='day 3', where=dict(date=20191120, period='Daytime')),
        dict(name='night 3', where=dict(date=20191121, period='Night')),
    ],
)
stream = dict(
    size=64,
    min_area=1024,
    box_flag='occluded',
    by_time=True,
    domain='period',
    val='val',  # 'val_repository' is the set that the CLAD repository makes
    held_out=dict(
        val=[
            _not_in_stream,
            dict(_train, classes='Tricycle'),
            dict(_train, classes='Cyclist', where=dict(date=20181015, time=[152030, 160000])),
        ],
        val_repository=[_not_in_stream, _train],
        test=[_test],
    ),
)
del _train, _val, _test, _not_in_stream
