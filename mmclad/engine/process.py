"""Sets this process up for MMDetection, and puts it back afterwards. docs/reference.md lists what stays changed."""

import io
import logging
import multiprocessing
import os
import random
import re
import resource
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.config import ConfigDict
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from mmengine.visualization import Visualizer
from torch import nn

from mmclad.compat.ops import non_reentrant_checkpoints
from mmclad.config.options import import_components
from mmclad.config.schema import TuningSpec
from mmclad.engine.distributed import Ranks
from mmclad.engine.runner import keep_boxes_in_float32
from mmclad.engine.threads import THREAD_VARIABLES, sharing_cores
from mmclad.logs import messages_to
from mmclad.seeding import reseed
from mmclad.speedups.switches import tune_model

# MMEngine keeps every instance of these, and takes the newest as the current one.
_SINGLETONS = (DefaultScope, MessageHub, MMLogger, Visualizer)
# MMEngine would log these for each weight or hook of each task.
_NOISE = re.compile(r'is skipped since its requires_grad|^paramwise_options|^Hooks will be executed')


@contextmanager
def mmdetection_process(config: ConfigDict, device: torch.device, workers: int = 0) -> Iterator[None]:
    """Within the block, the config's parts can be built and MMEngine prints nothing. ``workers`` are the loader's."""
    with ExitStack() as stack:
        _restore_generators(stack, device)
        _restore_settings(stack)
        stack.enter_context(sharing_cores(device, workers))
        stack.enter_context(non_reentrant_checkpoints())
        for singleton in _SINGLETONS:
            stack.callback(_set_instances, singleton, dict(singleton._instance_dict))
        name = f'mmclad-{uuid.uuid4().hex}'
        silent = logging.StreamHandler(io.StringIO())  # MMEngine's MLflow back end asks every handler for its stream
        silent.setLevel(logging.CRITICAL + 1)
        MMLogger.get_instance(name).handlers[:] = [silent]
        MMLogger.get_current_instance().setLevel(logging.INFO)
        MMLogger.get_current_instance().addFilter(lambda record: not _NOISE.search(str(record.msg)))
        import_components(config)
        reseed(config.seed)  # for parts that draw when they are built
        DefaultScope.get_instance(name, scope_name=config.default_scope)
        if device.type == 'cpu':
            # Otherwise threads add up the gradient of an indexed tensor in any order, and resuming is not exact.
            torch.use_deterministic_algorithms(True, warn_only=True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        yield


@contextmanager
def logging_to(log_file: Path) -> Iterator[None]:
    """Write MMEngine's messages, ours and Python's warnings to one file."""
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with closing(logging.FileHandler(log_file, encoding='utf-8')) as handler, messages_to(handler, logging.DEBUG):
        handler.setFormatter(logging.Formatter('%(asctime)s %(levelname)s %(message)s'))
        engine_logger = MMLogger.get_current_instance()
        engine_logger.addHandler(handler)
        try:
            yield
        finally:
            engine_logger.removeHandler(handler)


def to_device(model: nn.Module, ranks: Ranks, amp: bool, tuning: TuningSpec) -> Any:
    """Move a model to this rank's device, with the fast paths that suit it."""
    if ranks.world_size == 1 or ranks.device.type == 'cpu':
        model = revert_sync_batchnorm(model)
    if amp:
        keep_boxes_in_float32(model)
    return tune_model(model.to(ranks.device), tuning, ranks.device)


def _restore_generators(stack: ExitStack, device: torch.device) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.enter_context(torch.random.fork_rng([device] if device.type == 'cuda' else []))


def _restore_settings(stack: ExitStack) -> None:
    """What we or MMEngine's Runner change for the whole process."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    stack.callback(torch.use_deterministic_algorithms, is_deterministic, warn_only=warn_only)
    for module, name in (
        (torch.utils.deterministic, 'fill_uninitialized_memory'),
        (torch.backends.cudnn, 'benchmark'),
        (torch.backends.cudnn, 'deterministic'),
    ):
        stack.callback(setattr, module, name, getattr(module, name))
    stack.callback(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), force=True)
    stack.callback(cv2.setNumThreads, cv2.getNumThreads())
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
    for name in set(THREAD_VARIABLES) - set(os.environ):
        stack.callback(os.environ.pop, name, None)


def _set_instances(singleton: Any, instances: dict[str, Any]) -> None:
    singleton._instance_dict.clear()
    singleton._instance_dict.update(instances)
