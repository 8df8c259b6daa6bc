"""Loading and augmenting 1920x1080 JPEGs on one core. A lap is 16 images."""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.race import Figures, race, with_speedup
from benchmarks.workload import Workload, write_images

_IMAGES = 16


def load_images(folder: Path) -> Figures:
    """Time our training pipeline against MMDetection's, at two output sizes."""
    write_images(folder, 'train', _IMAGES, (1920, 1080))
    figures = {}
    for name, scale in {'1333x750': (1333, 800), '960x540': (960, 540)}.items():
        workload = Workload(folder, 'clad_d/finetune', options={'train_pipeline.2.scale': scale})
        figures[name] = with_speedup(
            race(dict(stock=partial(_stock, workload), ours=partial(_ours, workload)), laps=15)
        )
    return figures


def _ours(workload: Workload, lap: Callable[[], None]) -> None:
    import torch

    from mmclad.datasets.frame_dataset import FrameDataset
    from mmclad.datasets.loading import build_pipeline
    from mmclad.datasets.samplers import SampleKey
    from mmclad.datasets.scenario import Scenario
    from mmclad.engine.process import mmdetection_process
    from mmclad.speedups.switches import tune_process

    experiment = workload.experiment()
    scenario = Scenario(experiment.settings.scenario)
    seeds = count()
    tune_process(experiment.settings.tuning)
    with mmdetection_process(experiment.config, torch.device('cpu')):
        pipeline = build_pipeline(experiment.section('train_pipeline'), is_training=True, is_fast=True)
        dataset = FrameDataset(scenario.splits('train')[0].frames, scenario.classes, pipeline)
        _go_round(lambda index: dataset[SampleKey(index, next(seeds))], lap)


def _stock(workload: Workload, lap: Callable[[], None]) -> None:
    from mmdet.registry import DATASETS
    from mmengine.registry import init_default_scope

    init_default_scope('mmdet')
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints
        dataset = DATASETS.build(workload.stock_dataset('train', workload.experiment().config.train_pipeline))
    _go_round(dataset.__getitem__, lap)


def _go_round(load: Callable[[int], object], lap: Callable[[], None]) -> None:
    import cv2
    import torch

    cv2.setNumThreads(0)  # as in a loader's worker
    torch.set_num_threads(1)
    while True:
        lap()
        for first in range(0, _IMAGES, 2):
            _batch = load(first), load(first + 1)
