"""The locks that keep a scratch folder, and the watcher that removes it once its last user is gone.

The watcher runs this file as a script, so it imports only the standard library.
"""

import fcntl
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

PREFIX = '.mmclad-scratch-'


def lock_of(folder: Path) -> Path:
    """The lock file beside a folder."""
    return folder.with_name(f'{folder.name}.lock')


def shared_lock(lock: Path) -> int:
    """Take a lock that others may hold too, and give its descriptor."""
    while True:
        descriptor = _open_lock(lock)
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        if _is_current(descriptor, lock):
            return descriptor
        os.close(descriptor)


def unlock(descriptor: int) -> None:
    """Let go of a lock. Closing alone would leave the lock with any child that was forked a moment ago."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def remove_if_unused(folder: Path, is_own: bool = False) -> bool:
    """Whether the folder is gone. Where there are no locks, only a process's own private folder can go."""
    lock = lock_of(folder)
    try:
        with os.fdopen(_open_lock(lock)) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not _is_current(file.fileno(), lock):
                return False
            _delete(folder)
    except FileNotFoundError:
        return True
    except OSError as error:
        if isinstance(error, BlockingIOError) or not (is_own and folder.name.startswith(PREFIX)):
            return False
        _delete(folder)
    return True


def _open_lock(lock: Path) -> int:
    return os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _is_current(descriptor: int, lock: Path) -> bool:
    """Whoever removes a folder deletes its lock file, and a lock on a deleted file guards nothing."""
    try:
        return os.path.samestat(os.fstat(descriptor), lock.stat())
    except FileNotFoundError:
        return False


def _delete(folder: Path) -> None:
    # It is renamed first, so that half of a folder never passes for the whole.
    doomed = folder.with_name(f'{folder.name}.gone')
    shutil.rmtree(doomed, ignore_errors=True)
    with suppress(OSError):
        folder.rename(doomed)
    for path in (doomed, folder):
        shutil.rmtree(path, ignore_errors=True)
    lock_of(folder).unlink(missing_ok=True)


def _watch(folder: Path, link: Path) -> None:
    """Wait until the process that started this one has ended, which closes the pipe between them."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    for _ in range(100):  # a dying process may give up its lock a moment after the pipe
        if remove_if_unused(folder, is_own=True):
            break
        time.sleep(0.02)
    link.unlink(missing_ok=True)


if __name__ == '__main__':
    _watch(Path(sys.argv[1]), Path(sys.argv[2]))
