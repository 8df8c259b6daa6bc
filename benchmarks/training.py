"""Training steps, from loading the batch to the optimizer's update."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks.race import Contender, Figures, race, started, with_speedup
from benchmarks.workload import Workload, lap_hook, write_images
from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import read_config

_SMALL = (640, 360)
_FULL_HD = (1920, 1080)


def train_step(folder: Path) -> Figures:
    """Time a step of the ``bdd_mini`` model against MMDetection's Runner."""
    return _against_stock(_workload(folder, 'bdd_mini/finetune', _SMALL), laps=30)


def train_step_r50(folder: Path) -> Figures:
    """Time a step of Faster R-CNN R50-FPN on full HD images against MMDetection's Runner."""
    return _against_stock(_workload(folder, 'clad_d/finetune', _FULL_HD), laps=3)


def amp_step(folder: Path) -> Figures:
    """Time a step of the ``bdd_mini`` model with ``--amp``, against one without and MMDetection's Runner."""
    workload = _workload(folder, 'bdd_mini/finetune', _SMALL)
    contenders = dict(
        stock=partial(_stock, workload), float32=partial(_ours, workload), ours=partial(_ours, workload, amp=True)
    )
    figures = race(contenders, laps=15)
    return {
        f'over_{name}': figures[name]['seconds'] / figures['ours']['seconds'] for name in ('stock', 'float32')
    } | figures


def busy_machine(folder: Path) -> Figures:
    """Time five steps on two cores, alone and beside one busy process. ``spinning`` is ours without giving way."""
    workload = _workload(folder, 'bdd_mini/finetune', _SMALL)
    cores = os.sched_getaffinity(0)
    ours = partial(_ours, workload, steps=5)
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, sorted(cores)[:2])
        run = stack.enter_context(started(dict(spinning=partial(_spinning, ours), ours=ours)))
        alone = run(5, 1)
        other = stack.enter_context(subprocess.Popen([sys.executable, '-c', 'while True: pass']))
        stack.callback(other.kill)
        beside = run(3, 0)
    return {
        name: dict(slowdown=beside[name]['seconds'] / times['seconds'], alone=times, beside=beside[name])
        for name, times in alone.items()
    }


def fast_paths(folder: Path) -> Figures:
    """How many times as long a step takes with torchvision's RoIAlign in the place of ours."""
    figures: Figures = {}
    half_size = {'train_pipeline.2.scale': (667, 400)}
    for config, options, rounds in (('bdd_mini/finetune', {}, 5), ('clad_d/finetune', half_size, 2)):
        workload = replace(_workload(folder, config, _SMALL), options=options)
        with started(dict(only=partial(_roi_aligns_in_turn, workload))) as run:
            run(2, 0)  # prepares the kernels of both
            pairs = [(run(1, 0)['only'], run(1, 0)['only']) for _ in range(rounds)]
        figures[config] = {
            clock: statistics.median(plain[clock] / ours[clock] for ours, plain in pairs)
            for clock in ('seconds', 'cpu_seconds')
        }
    return figures


def distillation_step(folder: Path) -> Figures:
    """Time a step with distillation against one of fine-tuning, in a second task with one image of two replayed."""
    plain = replace(_workload(folder, 'bdd_mini/finetune', _SMALL), tests=('test', 'test'))
    second_task = partial(_ours, task=1, train_cfg=dict(max_iters=[1, 10_000]))
    contenders = dict(finetune=plain, distill=replace(plain, config='bdd_mini/distill'))
    figures = race({name: partial(second_task, workload) for name, workload in contenders.items()}, laps=30, warm_up=2)
    ratios = {key: figures['distill'][key] / figures['finetune'][key] for key in ('seconds', 'peak_gb')}
    return dict(time_ratio=ratios['seconds'], memory_ratio=ratios['peak_gb'], **figures)


def gpu_step(folder: Path) -> Figures:
    """Time ten steps of 4 images on a GPU against MMDetection's Runner. The peak memory is the GPU's."""
    import torch

    if not torch.cuda.is_available():
        return dict(measured=False, reason='there is no GPU')
    from mmengine.registry import init_default_scope

    from mmclad.models.necks import fit_neck
    from mmclad.models.pretrained import without_pretrained

    init_default_scope('mmdet')
    figures = {}
    base = _workload(folder, 'clad_d/finetune', _FULL_HD)
    for name in ('faster-rcnn_r50', 'cascade-rcnn_swin-t'):
        model = without_pretrained(read_config(PACKAGED_CONFIGS / '_base_' / 'models' / f'{name}.py').model)
        fit_neck(model)  # which the stock Runner does not do
        workload = replace(base, options=dict(model=model, train_dataloader=dict(batch_size=4, num_workers=4)))
        contenders = dict(
            stock=partial(_stock, workload, steps=10),
            stock_amp=partial(_stock, workload, steps=10, wrapper='AmpOptimWrapper'),
            ours=partial(_ours, workload, steps=10, amp=True),
        )
        figures[name] = with_speedup(race(contenders, laps=5, warm_up=2))
    return figures


def _workload(folder: Path, config: str, size: tuple[int, int]) -> Workload:
    write_images(folder, 'train', 16, size)
    write_images(folder, 'test', 1, size)
    return Workload(folder, config)


def _against_stock(workload: Workload, laps: int) -> Figures:
    return with_speedup(race(dict(stock=partial(_stock, workload), ours=partial(_ours, workload)), laps))


def _ours(workload: Workload, lap: Callable[[], None], steps: int = 1, task: int = 0, **options: Any) -> None:
    from mmclad.jobs import train

    train(workload.experiment(custom_hooks=[lap_hook(lap, steps, task)], **options), 'none')


def _spinning(contender: Contender, lap: Callable[[], None]) -> None:
    os.environ['GOMP_SPINCOUNT'] = '300000'  # OpenMP's default, which mmclad takes as the user's choice
    contender(lap)


def _roi_aligns_in_turn(workload: Workload, lap: Callable[[], None]) -> None:
    from mmcv.ops import RoIAlign

    from mmclad.speedups.layers import SummedRoIAlign

    turns = cycle([SummedRoIAlign.forward, RoIAlign.forward])

    def next_turn() -> None:
        lap()
        SummedRoIAlign.forward = next(turns)  # type: ignore[method-assign]

    _ours(workload, next_turn)


def _stock(workload: Workload, lap: Callable[[], None], steps: int = 1, wrapper: str = 'OptimWrapper') -> None:
    training = workload.stock_training('train', 10_000)
    training['optim_wrapper']['type'] = wrapper
    workload.stock_runner(**training, custom_hooks=[lap_hook(lap, steps)]).train()
