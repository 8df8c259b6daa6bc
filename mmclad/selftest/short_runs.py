"""Runs of a few steps with the demo's tiny models, on generated scenes."""

import copy
import io
from collections.abc import Mapping
from contextlib import redirect_stderr
from functools import cache, cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from torch import Tensor

from mmclad import jobs
from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import Experiment, experiment_of, read_config
from mmclad.demo.scenes import write_scenes, write_stream_scenes
from mmclad.engine.distributed import Ranks
from mmclad.errors import MmcladError
from mmclad.models.weights import read_weights
from mmclad.runs.folder import RunFolder

Options = Mapping[str, Any]

# `batched` holds on a CPU too. Compiling each run's model anew would take minutes, so it has a check of its own.
_TUNING = dict(cpu=False, gpu=True, batched=True, compile=False)
_NARROW = {
    'model.backbone.base_channels': 8,
    'model.roi_head.bbox_head.fc_out_channels': 16,
    'model.test_cfg.rcnn.score_thr': 0.0,  # so that an untrained detector finds something
}
# A second task that also has frames without labels. A batch of four has room for new, replayed and unlabelled ones.
WITH_FOOTAGE = {
    'scenario.tasks': [
        dict(name='day', where=dict(period='Daytime')),
        dict(name='night', where=dict(period='Night'), unlabelled=dict(footage=['SSLAD-2D/labeled/train'])),
    ],
    'train_dataloader.batch_size': 4,
}
_read_once = cache(read_config)


class ShortRuns:
    """Makes experiments whose data and runs are all in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.device = Ranks('none').device

    def detection(self, options: Options) -> Experiment:
        """Two tasks, unless the dotted keys of ``options`` say otherwise."""
        short = {
            'scenario.data_root': str(self._scenes),
            'scenario.tasks': [dict(name='first'), dict(name='second')],
            'train_cfg.max_iters': [1, 2],  # most methods are idle in the first task
            'train_dataloader.batch_size': 2,
            'param_scheduler': [],
        }
        return self._experiment('demo/finetune', {**short, **({} if 'model' in options else _NARROW), **options})

    def stream(self, options: Options) -> Experiment:
        """The start of two segments of a stream."""
        short = {
            'scenario.data_root': str(self._drives),
            'stream.cache_dir': str(self.folder / 'crops'),
            'stream.size': 16,
            'stream.test_every': None,
            'scenario.order': ['day 1', 'night 1'],
            'limit': 12,
        }
        return self._experiment('demo_c/finetune', {**short, **options})

    @cached_property
    def _scenes(self) -> Path:
        write_scenes(root := self.folder / 'scenes', train=(4, 3, 3, 3), test=1)
        return root

    @cached_property
    def _drives(self) -> Path:
        write_stream_scenes(root := self.folder / 'drives', per_segment=4, test=2)
        return root

    def _experiment(self, config: str, options: Options) -> Experiment:
        path = PACKAGED_CONFIGS / f'{config}.py'
        work_dir = mkdtemp(prefix='run-', dir=self.folder)
        options = {'work_dir': work_dir, 'tuning': _TUNING, **options}
        return experiment_of(copy.deepcopy(_read_once(path)), path, copy.deepcopy(options))


def train(experiment: Experiment, launcher: str = 'none', resume: bool = False) -> dict[str, Tensor]:
    """Train without a progress bar, and give the final weights."""
    with redirect_stderr(io.StringIO()):
        jobs.train(experiment, launcher, resume, writes_report=False)
    weights = read_weights(RunFolder(experiment.settings.work_dir).model).tensors
    for name, tensor in weights.items():
        if not torch.isfinite(tensor).all():
            raise MmcladError(f'{name} is not finite after training.')
    return weights
