"""Turns SIGTERM, Ctrl-C and a closed terminal into a stop that loses nothing."""

import signal
from contextlib import AbstractContextManager
from types import FrameType

from mmclad.engine.hooks.base import TrainerHook
from mmclad.engine.runner import ManagedRunner
from mmclad.engine.trainer import Trainer
from mmclad.errors import StoppedBySignal
from mmclad.registry import HOOKS
from mmclad.signals import handling_signals


@HOOKS.register_module()
class StopSignalHook(TrainerHook[Trainer]):
    """Notes a signal to any rank, and stops all ranks after the current step, or at once if nothing is unsaved."""

    _received = 0

    def around_tasks(self) -> AbstractContextManager[None]:
        return handling_signals([signal.SIGHUP, signal.SIGINT, signal.SIGTERM], self._note)

    def before_task(self) -> None:
        self._stop_if_asked()

    def after_step(self, runner: ManagedRunner) -> None:
        self._stop_if_asked()

    def after_images(self, count: int, status: str) -> None:
        if self.trainer.is_saved:
            self._stop_if_asked()

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received = self._received or number

    def _stop_if_asked(self) -> None:
        if number := max(self.trainer.ranks.gather(self._received)):
            self.trainer.call_hook('before_stop')
            stop = StoppedBySignal(number, f'Stopped by {signal.Signals(number).name}. Go on with --resume.')
            stop.is_echo = not self.trainer.ranks.is_main
            raise stop
