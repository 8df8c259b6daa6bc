"""How often the host waits for the device in a training step. It needs no GPU."""

from pathlib import Path
from typing import Any

from benchmarks.race import Figures
from benchmarks.workload import Workload, write_images
from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import read_config
from mmclad.config.schema import as_list
from mmclad.files import read_json

_WIDTH = 8
_BACKBONES = {
    'faster-rcnn_r50': dict(base_channels=_WIDTH),
    'cascade-rcnn_swin-t': dict(embed_dims=3 * _WIDTH),
}


def host_waits(folder: Path) -> Figures:
    """Count the waits with MMDetection's own step and with the batched one, on images of 12 objects."""
    write_images(folder, 'train', 16, (192, 128))
    write_images(folder, 'test', 1, (192, 128))
    return {
        name: {
            f'batch {size}': dict(stock=_count(folder, name, size, False), ours=_count(folder, name, size, True))
            for size in (2, 8)
        }
        for name in _BACKBONES
    }


def _count(folder: Path, name: str, batch_size: int, batched: bool) -> int:
    from benchmarks.wait_counter import WaitCountHook
    from mmclad.jobs import train

    out = folder / 'waits.json'
    options = {
        'model': _narrow(name),
        'train_cfg.max_iters': 2,
        'train_dataloader.batch_size': batch_size,
        'optim_wrapper.clip_grad': None,
        'tuning': dict(cpu=False, batched=batched),
        'custom_hooks': [dict(type=WaitCountHook.__name__, out=str(out))],
    }
    train(Workload(folder, 'demo/finetune').experiment(**options), 'none', writes_report=False)
    return sum(read_json(out).values())


def _narrow(name: str) -> Any:
    """The count does not depend on the width. Layers, anchors, proposals and RoIs are as many as ever."""
    from mmclad.models.pretrained import without_pretrained

    model = without_pretrained(read_config(PACKAGED_CONFIGS / '_base_' / 'models' / f'{name}.py').model)
    model['backbone'].update(_BACKBONES[name])
    model['neck']['out_channels'] = model['roi_head']['bbox_roi_extractor']['out_channels'] = _WIDTH
    model['rpn_head'].update(in_channels=_WIDTH, feat_channels=_WIDTH)
    for head in as_list(model['roi_head']['bbox_head']):
        head.update(in_channels=_WIDTH, fc_out_channels=_WIDTH)
    return model
