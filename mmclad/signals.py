"""Handles signals for the length of a block."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType


@contextmanager
def handling_signals(numbers: Sequence[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Python lets only the main thread handle signals, so on any other they stay the caller's business."""
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # as under nohup
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
