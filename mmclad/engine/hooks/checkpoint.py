"""Decides when a run is saved."""

import math
import time
from typing import Any

from mmclad.engine.hooks.base import TrainerHook
from mmclad.engine.method_set import check_loadable
from mmclad.engine.runner import ManagedRunner
from mmclad.engine.trainer import Trainer
from mmclad.models.weights.files import cpu_state
from mmclad.registry import HOOKS
from mmclad.runs.checkpoints import Checkpoint


@HOOKS.register_module()
class RunCheckpointHook(TrainerHook[Trainer]):
    """Saves all that an exact resume needs: as often as the config says, at a task's end, and before a stop."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._every = trainer.settings.checkpoint
        self._saved_at = time.monotonic()

    def after_train_iter(self, runner: ManagedRunner, *args: Any, **kwargs: Any) -> None:
        self.trainer.is_saved = False

    def after_step(self, runner: ManagedRunner) -> None:
        is_late = time.monotonic() - self._saved_at >= 60 * (self._every.every_minutes or math.inf)
        is_due = self._every.every_steps is not None and runner.iter % self._every.every_steps == 0
        # Saving at the last step means that a stop during scoring loses no training.
        if any(self.trainer.ranks.gather(is_late)) or is_due or runner.iter == runner.max_iters:
            self._save_new_steps()

    def before_stop(self) -> None:
        self._save_new_steps()

    def between_tasks(self) -> None:
        self._save()

    def _save_new_steps(self) -> None:
        if not self.trainer.is_saved:
            self._save()

    def _save(self) -> None:
        trainer = self.trainer
        methods = trainer.method_states()  # on every rank, since a method may gather its state from all
        with trainer.ranks.sharing_errors():
            if trainer.ranks.is_main:
                check_loadable(trainer.methods, methods)
                step, training = trainer.training_state()
                progress = trainer.task, step, trainer.scores, trainer.clock.seconds, trainer.clock.times
                trainer.checkpoints.save(Checkpoint(*progress, cpu_state(trainer.model), training, methods))
        trainer.is_saved, self._saved_at = True, time.monotonic()
        trainer.call_hook('after_checkpoint')
