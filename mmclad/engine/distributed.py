"""Starts the processes' group, and keeps them in step when one of them fails."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from mmclad.engine.cores import Launch
from mmclad.errors import InputError, MmcladError, reporting_full_disk

T = TypeVar('T')

# The first rank may be downloading weights while the others wait.
_TIMEOUT = timedelta(hours=1)


class Ranks:
    """This process's place among those of the job. Without a launcher there is one."""

    def __init__(self, launcher: str | None = None) -> None:
        launch = Launch.of(launcher)
        self.rank = launch.rank
        self.world_size = launch.world_size
        self.is_main = launch.is_main
        self.device = torch.device('cpu')
        if torch.cuda.is_available():
            count = torch.cuda.device_count()
            local_rank = launch.local_rank
            if launch.launcher == 'slurm' and count == 1 and 'SLURM_GPUS_PER_TASK' in os.environ:
                local_rank = 0  # Slurm shows each task its one GPU alone
            if local_rank >= count:
                raise InputError(f'More processes were started on this machine than its {count} GPUs. Start fewer.')
            if launch.launcher != 'none':  # a single process stays on the GPU that its caller chose
                torch.cuda.set_device(local_rank)
            self.device = torch.device('cuda', torch.cuda.current_device())
        # A job may have several parts, such as labelling and then training. The outermost starts and ends the group.
        self._owns_group = self.world_size > 1 and not distributed.is_initialized()
        if self._owns_group:
            # Not MMEngine's init_dist, which assumes CUDA.
            backend = 'nccl' if self.device.type == 'cuda' else 'gloo'
            distributed.init_process_group(backend, rank=self.rank, world_size=self.world_size, timeout=_TIMEOUT)
        if self.world_size > 1:
            # Messages go over gloo, which needs no device sync and notices a dead peer at once.
            self._messages: Any = distributed.new_group(backend='gloo', timeout=_TIMEOUT)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value, group=self._messages)
        return values

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise one rank's error on all ranks when the block ends. No collective call may be inside it."""
        failure = None
        try:
            with reporting_full_disk():
                yield
        except MmcladError as error:
            if self.world_size == 1:
                raise
            failure = (type(error), str(error))
        for kind, message in filter(None, self.gather(failure)):
            shared = InputError(message) if issubclass(kind, InputError) else MmcladError(message)
            shared.is_echo = not self.is_main
            raise shared

    def on_main(self, work: Callable[[], None]) -> None:
        """The first rank does the work, and the others wait for it."""
        with self.sharing_errors():
            if self.is_main:
                work()

    def __enter__(self) -> 'Ranks':
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After a crash of this rank alone, NCCL could wait here for peers that are waiting for it.
        if self._owns_group and (kind is None or issubclass(kind, MmcladError)):
            distributed.destroy_process_group()
