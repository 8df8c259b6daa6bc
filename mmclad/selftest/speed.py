"""Times a training step in mixed precision, with and without the GPU's fast paths."""

import copy
import time
from typing import Any

import torch
from mmengine.optim import build_optim_wrapper

from mmclad.config.schema import TuningSpec
from mmclad.engine.runner import keep_boxes_in_float32, with_amp
from mmclad.selftest.short_runs import ShortRuns
from mmclad.selftest.workload import Workload, plain_detector, random_batch
from mmclad.speedups.switches import tune_model, tune_optimizer

_OBJECTS = 12  # in an image


def check_speed(runs: ShortRuns, workload: Workload, name: str) -> str:
    """The batch is ready in memory and nothing is compiled, so ``gpu_step`` in the benchmark is the fuller measure."""
    batch = random_batch([(workload.image_size, _OBJECTS, 0)] * workload.batch_size)
    with plain_detector(runs, workload.models[name]) as detector:
        plain, fast = (
            _seconds(copy.deepcopy(detector), tuning, batch, runs.device, workload.timed_steps)
            for tuning in (TuningSpec(cpu=False), TuningSpec(cpu=False, gpu=True, batched=True, compile=False))
        )
    times = f'{1000 * fast:.0f} ms against {1000 * plain:.0f} ms'
    return f'{plain / fast:.2f} times as fast as the plain path: {times} at batch {workload.batch_size}'


def _seconds(detector: Any, tuning: TuningSpec, batch: dict[str, Any], device: torch.device, steps: int) -> float:
    keep_boxes_in_float32(detector)
    tune_model(detector, tuning, device)
    # The weights stay as they are, so that both paths get the same proposals.
    config = dict(type='OptimWrapper', optimizer=dict(type='SGD', lr=0.0, momentum=0.9))
    tune_optimizer(config, tuning, device)
    optimizer = build_optim_wrapper(detector, with_amp(config, device))
    if tuning.gpu and device.type == 'cuda':  # as the loader would
        batch = dict(batch, inputs=[image.pin_memory() for image in batch['inputs']])
    for _ in range(2):  # the first lap warms up
        start = time.perf_counter()
        for _ in range(steps):
            detector.train_step(batch, optimizer)
        torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / steps
