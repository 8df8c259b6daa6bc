"""MMDetection's stock configs, with models that are narrow enough for a test."""

from mmengine.config import Config

from mmclad.config.options import entries

STOCK = dict(
    rtmdet='rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
    yolox='yolox/yolox_tiny_8xb8-300e_coco.py',
    gfl='gfl/gfl_r50_fpn_1x_coco.py',
    fcos='fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py',
    dino='dino/dino-4scale_r50_8xb2-12e_coco.py',
    sparse_rcnn='sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco.py',
    vfnet='vfnet/vfnet_r50_fpn_1x_coco.py',
    atss='atss/atss_r50_fpn_1x_coco.py',
    tood='tood/tood_r50_fpn_1x_coco.py',
)
_WIDTH = 32


def stock_model(name):
    """The model of a stock config, narrow and with no weights to fetch."""
    from mmdet.utils import register_all_modules

    register_all_modules()
    path, _ = Config._get_cfg_path(f'mmdet::{STOCK[name]}', '')
    return narrowed(Config.fromfile(path).model)


def narrowed(model):
    model.backbone.init_cfg = None
    if model.backbone.type == 'ResNet':
        model.backbone.update(depth=18, base_channels=8)
        model.neck.in_channels = [8, 16, 32, 64][-len(model.neck.in_channels) :]
    else:
        model.backbone.update(widen_factor=0.125, deepen_factor=0.1)
        model.neck.update(in_channels=[32, 64, 128], out_channels=_WIDTH)
        model.bbox_head.update(in_channels=_WIDTH, feat_channels=_WIDTH)
    fewer = dict(num_layers=2, stacked_convs=1, num_queries=20, num_proposals=20, max_per_img=10, nms_pre=20)
    for keys, node in entries(model):
        if isinstance(node, dict) and keys[0] != 'backbone':
            node.update({key: value for key, value in fewer.items() if key in node})
            if 'feedforward_channels' in node:
                node['feedforward_channels'] = _WIDTH
            if model.type != 'DINO':  # its width is fixed in its code
                node.update({key: _WIDTH for key, value in node.items() if value == 256})
    if model.type in ('GFL', 'FCOS'):  # a group needs more than one value, on a map of one pixel too
        model.bbox_head.norm_cfg = dict(type='GN', num_groups=2)
    if model.type == 'DINO':
        model.num_queries = 20
        model.dn_cfg.group_cfg.num_dn_queries = 4
    if model.type == 'SparseRCNN':
        model.roi_head.bbox_head = model.roi_head.bbox_head[:2]
        model.roi_head.update(num_stages=2, stage_loss_weights=[1, 1])
        model.train_cfg.rcnn = model.train_cfg.rcnn[:2]
    return model
