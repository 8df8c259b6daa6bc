"""Shows progress, and routes mmclad's messages and Python's warnings. The caller's logging stays as it was."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mmclad.errors import full_disk, printable

_logger = logging.getLogger('mmclad')


class ProgressBar:
    """A bar on standard error, which is gone when it closes."""

    def __init__(self, total: float, done: float = 0, visible: bool = True) -> None:
        from tqdm import tqdm  # only now, so that a command without a bar starts sooner

        self._bar = tqdm(
            total=total,
            initial=done,
            disable=not visible,
            smoothing=0,
            miniters=0,
            mininterval=0.5 if sys.stderr.isatty() else 30,  # a batch job's output file should stay short
            leave=False,
            dynamic_ncols=True,
            bar_format='{percentage:3.0f}% |{bar:24}| {elapsed}, {remaining} left  {desc}',
        )

    def advance(self, work: float, status: str) -> None:
        """Add work that is done, and say what is going on."""
        self._bar.set_description_str(printable(status), refresh=False)
        self._bar.update(work)

    def set_total(self, total: float) -> None:
        """Change the estimate of all work."""
        self._bar.total = total

    def close(self) -> None:
        """Take the bar off the terminal."""
        self._bar.close()


@contextmanager
def messages_to(handler: logging.Handler, level: int) -> Iterator[None]:
    """Give ``handler`` our messages from ``level`` up. Python's warnings count as debug messages."""
    earlier_level = _logger.getEffectiveLevel()

    def was_wanted(record: logging.LogRecord) -> bool:
        return record.levelno >= earlier_level or record.name.partition('.')[0] != _logger.name

    def on_failure(record: logging.LogRecord) -> None:
        # Otherwise logging prints a traceback for each message, and the run trains on until it cannot save.
        if cause := full_disk(sys.exc_info()[1]):
            raise OSError(cause.errno, cause.strerror, getattr(handler, 'baseFilename', None))
        type(handler).handleError(handler, record)

    handler.handleError = on_failure  # type: ignore[method-assign]
    with ExitStack() as stack:
        # Lowering our logger's level must not flood the handlers that are there already.
        for other in (*_logger.handlers, *logging.root.handlers):
            other.addFilter(was_wanted)
            stack.callback(other.removeFilter, was_wanted)
        stack.callback(_logger.setLevel, _logger.level)
        stack.callback(_logger.removeHandler, handler)
        stack.callback(setattr, warnings, 'showwarning', warnings.showwarning)
        _logger.setLevel(min(level, earlier_level))
        _logger.addHandler(handler)
        warnings.showwarning = _log_warning
        yield


@contextmanager
def silenced(name: str) -> Iterator[None]:
    """Drop the messages of another library's logger."""
    logger = logging.getLogger(name)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _log_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    _logger.debug('%s:%d: %s: %s', filename, lineno, category.__name__, message)
