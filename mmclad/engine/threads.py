"""Fits torch's threads to the cores that are really there, and to whatever else runs on them.

Between two operations, OpenMP's threads spin for some milliseconds before they sleep. On free cores that is quickest.
On a busy machine a thread spins on the very core that the thread which it waits for needs, at every operation.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from mmclad.engine.cores import allowed_cores, usable_cores

THREAD_VARIABLES = ('OMP_NUM_THREADS', 'MKL_NUM_THREADS')
_WAIT_VARIABLES = ('OMP_WAIT_POLICY', 'GOMP_SPINCOUNT')
_LOOK_SECONDS = 0.1
_GIVE_WAY_SECONDS = 4.0
# The machine is busy if a thread is ready to run, and has no core, for this share of a look.
_BUSY_SHARE = 0.2


def thread_count(cores: int, threads: int, device: torch.device, workers: int) -> int:
    """How many of torch's ``threads`` to use, with so many of the loader's workers."""
    # On a CPU the workers mostly wait for the step, and the count, which decides the order of sums, must not follow
    # a setting that may change on resuming. There the threads give way to a worker when it runs.
    return max(min(threads, cores if device.type == 'cpu' else cores - workers), 1)


@contextmanager
def sharing_cores(device: torch.device, workers: int = 0) -> Iterator[None]:
    """Within the block torch keeps to its cores and gives way on busy ones, unless OpenMP's variables say otherwise."""
    with ExitStack() as stack:
        count = thread_count(usable_cores(), before := torch.get_num_threads(), device, workers)
        if count != before and not any(map(os.environ.get, THREAD_VARIABLES)):
            stack.callback(torch.set_num_threads, before)
            torch.set_num_threads(count)
        can_give_way = hasattr(ctypes.CDLL(None), 'GOMP_parallel') and not any(map(os.environ.get, _WAIT_VARIABLES))
        if can_give_way and torch.get_num_threads() > 1:
            done = threading.Event()
            watcher = threading.Thread(target=_watch, args=(done,), name='mmclad-cores', daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(done.set)
        yield


def _watch(done: threading.Event) -> None:
    before = _seconds_kept_waiting()
    while not done.wait(_LOOK_SECONDS):
        now = _seconds_kept_waiting()
        if any(seconds - before.get(thread, seconds) > _BUSY_SHARE * _LOOK_SECONDS for thread, seconds in now.items()):
            holder = threading.Thread(target=_give_way, args=(done,), name='mmclad-give-way', daemon=True)
            holder.start()
            holder.join()
            now = _seconds_kept_waiting()  # waking up counts as waiting too, so only spinning threads are judged
        before = now


def _seconds_kept_waiting() -> dict[str, float]:
    """For each thread of this process, how long Linux has had no core for it."""
    waits = {}
    for thread in Path('/proc/self/task').glob('*'):
        with suppress(OSError, IndexError):  # it may have just ended
            waits[thread.name] = int((thread / 'schedstat').read_bytes().split()[1]) / 1e9
    return waits


def _give_way(done: threading.Event) -> None:
    """Make OpenMP's threads sleep almost at once, for a while.

    GNU OpenMP reads its wait policy only when it is loaded. But its manual says, under GOMP_SPINCOUNT, that it spins
    just 100 times while it has more threads than cores. A team of idle ones lasts as long as the thread that began it.
    """
    process = ctypes.CDLL(None)
    process.GOMP_parallel(process.getpid, None, allowed_cores() + 1, 0)  # any function that does nothing
    done.wait(_GIVE_WAY_SECONDS)
