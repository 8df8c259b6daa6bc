"""Runs contenders in turn, a lap at a time, so that a machine's changing load falls on all alike.

Each runs in a separate process, since tuning is partly process-wide and peak memory is measured by process.
"""

import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

# Works until it is ended, and calls its argument when it is ready and after each lap.
Contender = Callable[[Callable[[], None]], None]
Figures = dict[str, Any]


class Lap(NamedTuple):
    """What one lap took."""

    seconds: float
    cpu_seconds: float | None  # of all threads and ended children, which other work on the machine changes less
    peak_gb: float


def race(contenders: Mapping[str, Contender], laps: int, warm_up: int = 1) -> dict[str, Figures]:
    """Each contender's seconds for a lap, and its peak memory."""
    with started(contenders) as run:
        return run(laps, warm_up)


@contextmanager
def started(contenders: Mapping[str, Contender]) -> Iterator[Callable[[int, int], dict[str, Figures]]]:
    """Gives a function that races the contenders for some laps, after some more to warm up, as often as needed."""
    context = multiprocessing.get_context('spawn')
    pipes: dict[str, Connection] = {}

    def run(laps: int, warm_up: int) -> dict[str, Figures]:
        readings = [[_one_lap(pipe) for pipe in pipes.values()] for _ in range(warm_up + laps)][warm_up:]
        return dict(zip(contenders, map(summary, zip(*readings, strict=True)), strict=True))

    with ExitStack() as stack:
        for name, contender in contenders.items():
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=_take_turns, args=(contender, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()  # or a contender that fails would hang the race
        for pipe in pipes.values():
            pipe.recv()
        yield run


def summary(laps: Sequence[Lap]) -> Figures:
    """The median and the range of some laps' times, and their peak memory."""
    seconds, cpu_seconds, peaks = zip(*laps, strict=True)
    cpu = {} if None in cpu_seconds else dict(cpu_seconds=statistics.median(cpu_seconds))
    return dict(seconds=statistics.median(seconds), spread=[min(seconds), max(seconds)], **cpu, peak_gb=max(peaks))


def with_speedup(figures: dict[str, Figures]) -> Figures:
    """Add how many times as fast ours is as the quickest of the others."""
    quickest = min(times['seconds'] for name, times in figures.items() if name != 'ours')
    return dict(speedup=quickest / figures['ours']['seconds'], **figures)


def peak_gb() -> float:
    """This process's peak memory, as Linux reports it. ``getrusage`` would count the parent's peak too."""
    (kilobytes,) = re.findall(r'VmHWM:\s*(\d+)', Path('/proc/self/status').read_text())
    return int(kilobytes) / 1e6


def _one_lap(pipe: Connection) -> Lap:
    pipe.send('go')
    return pipe.recv()


def _take_turns(contender: Contender, pipe: Connection) -> None:
    os.dup2(2, 1)  # standard output is for the figures
    multiprocessing.set_start_method('fork', force=True)  # for loader workers, as in a run
    began = time.perf_counter()
    cpu_began = _cpu_seconds()

    def lap() -> None:
        nonlocal began, cpu_began
        torch = sys.modules.get('torch')  # the contender imports it, after any settings of its threads
        if gpu := torch and torch.cuda.is_initialized() and torch.cuda:
            gpu.synchronize()
        peak = gpu.max_memory_allocated() / 1e9 if gpu else peak_gb()
        pipe.send(Lap(time.perf_counter() - began, _cpu_seconds() - cpu_began, peak))
        pipe.recv()
        began = time.perf_counter()
        cpu_began = _cpu_seconds()

    contender(lap)


def _cpu_seconds() -> float:
    """Children count, since images are loaded in them."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system
