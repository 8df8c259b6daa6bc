"""Hooks through which the checks look into a run."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import all_gather
from mmengine.hooks import Hook

from mmclad.errors import MmcladError
from mmclad.registry import HOOKS
from mmclad.selftest.waits import counting_waits


@HOOKS.register_module()
class WaitCountHook(Hook):
    """Writes the waits of the last step, from the loaded batch to the logged losses, to a JSON file."""

    priority = 'HIGHEST'

    def __init__(self, out: str) -> None:
        self._out = Path(out)
        self._counting = ExitStack()

    def before_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        if runner.iter == runner.max_iters - 1:
            self._waits = self._counting.enter_context(counting_waits(runner.model))

    def after_step(self, runner: Any) -> None:
        if runner.iter == runner.max_iters:
            self._counting.close()
            self._out.write_text(json.dumps(self._waits))


@HOOKS.register_module()
class RunCopyHook(Hook):
    """Copies the run's folder before the last step, as a crash there would leave it."""

    def __init__(self, out: str) -> None:
        self._out = Path(out)

    def before_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        if runner.iter == runner.max_iters - 1 and not self._out.exists():
            shutil.copytree(runner.work_dir, self._out)


@HOOKS.register_module()
class SameWeightsHook(Hook):
    """Fails if the ranks end a task with different weights."""

    def after_train(self, runner: Any) -> None:
        first, *others = all_gather(torch.cat([weight.detach().flatten() for weight in runner.model.parameters()]))
        if not others or not all(torch.equal(first, other) for other in others):
            raise MmcladError('The ranks did not end with the same weights.')
