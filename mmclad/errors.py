"""The errors that end a command with one message and no traceback."""

import difflib
import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class MmcladError(Exception):
    """A run cannot go on. The message names the cause."""

    exit_status = 1
    is_echo = False  # true where another rank prints the same message


class InputError(MmcladError):
    """A mistake in the user's files, flags or config. The message names the file or key, and the fix."""

    exit_status = 2


class DiskFull(MmcladError):
    """A write failed for lack of room. Nothing half-written is left, so the command can be repeated."""


class GateFailed(MmcladError):
    """A model lost more than its limits allow, or was never judged."""

    exit_status = 3


class StoppedBySignal(MmcladError):
    """A signal asked the run to stop, and its state is saved."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.exit_status = 128 + number


def printable(text: str) -> str:
    """Text without control characters, so that a name cannot steer the terminal."""
    return ''.join(char if char.isprintable() else ' ' for char in text)


def listing(values: Iterable[Any], most: int = 12) -> str:
    """Join values for a message, cut short when there are many."""
    texts = [str(value) for value in values]
    rest = f' and {len(texts) - most} more' if len(texts) > most else ''
    return ', '.join(texts[:most]) + rest or 'none'


def suggestion(word: str, known: Iterable[str]) -> str:
    """The sentence that follows an unknown name: its nearest match, or else all the known ones."""
    by_name = {name.casefold(): name for name in sorted(known)}
    close = difflib.get_close_matches(word.casefold(), by_name, n=1)
    return f'Did you mean "{by_name[close[0]]}"?' if close else f'Known: {listing(by_name.values(), 30)}.'


def full_disk(error: BaseException | None) -> OSError | None:
    """The write that found no room, if that caused an error. Libraries wrap it in errors of their own, or quote it."""
    seen = set()
    quoted = None
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            return error
        for number in () if isinstance(error, MmcladError) else _NO_ROOM:
            if os.strerror(number) in str(error) or _has_no_temporary_folder(error):
                quoted = quoted or OSError(number, os.strerror(number))
        error = error.__cause__ or error.__context__
    return quoted


def _has_no_temporary_folder(error: BaseException) -> bool:
    """Python takes a folder for temporary files only if it can write there."""
    return isinstance(error, FileNotFoundError) and 'No usable temporary directory' in str(error)


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Turn whatever a full disk causes inside into ``DiskFull``."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DiskFull) or not (cause := full_disk(error)):
            raise
        raise DiskFull(
            f'Cannot write to {_place_of(cause)}: {cause.strerror}. Make room, and run the command again, with '
            '--resume if it trains.'
        ) from error


def _place_of(error: OSError) -> str:
    if not isinstance(error.filename, str | Path):
        return f'the output or to {tempfile.tempdir or "TMPDIR"}'
    # A scratch folder is gone by now, so the folder that held it is named.
    return str(error.filename).partition(f'{os.sep}.mmclad-scratch-')[0]


@contextmanager
def as_input_error(subject: str) -> Iterator[None]:
    """Report whatever goes wrong inside as a mistake in ``subject``, for code that builds from the user's config."""
    try:
        yield
    except MmcladError:
        raise
    except Exception as error:
        raise InputError(f'{subject}: {type(error).__name__}: {error}') from error
