# What replaces the optimizer of public.py where the labels have a class that the weights lack.
optim_wrapper = dict(
    optimizer=dict(type='AdamW', lr=1e-4, weight_decay=1e-4),
    paramwise_cfg=dict(
        custom_keys={
            'backbone': dict(lr_mult=0.1),
            'class_labels_classifier.weight': dict(lr_mult=10),
            'class_labels_classifier.bias': dict(lr_mult=10),
        },
        bypass_duplicate=True,
    ),
    clip_grad=dict(max_norm=0.1),
)
