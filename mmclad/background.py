"""Reads a large file on a second core. A thread would not do, since decoding holds Python's lock."""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO, NoReturn, TypeVar

Result = TypeVar('Result')

_LEAST_BYTES = 2**24  # less is read sooner than a process starts and answers


@contextmanager
def in_background(work: Callable[[], Result], size: int) -> Iterator[Callable[[], Result]]:
    """Start work on ``size`` bytes in a copy of this process, and give a function that waits for its result.

    Small work is done by that function, as is work that failed in the copy, so errors are raised in the usual way.
    """
    if size < _LEAST_BYTES or sys.platform != 'linux' or len(os.sched_getaffinity(0)) < 2:
        yield work
        return
    reading, writing = os.pipe()
    with open(reading, 'rb') as answers:  # noqa: PTH123
        with open(writing, 'wb') as answer:  # noqa: PTH123
            if not (child := os.fork()):
                answers.close()  # or it would wait for ever for a parent that was killed
                _work_and_exit(work, answer)

        def result() -> Result:
            try:
                return pickle.load(answers)  # only our own child writes to this pipe
            except (EOFError, pickle.UnpicklingError):
                return work()

        try:
            yield result
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def _work_and_exit(work: Callable[[], object], answer: BinaryIO) -> NoReturn:
    try:
        pickle.dump(work(), answer, pickle.HIGHEST_PROTOCOL)
        answer.flush()
    finally:
        os._exit(0)  # the parent's clean-up is the parent's to do
