"""Folders for decoded frames and the like, which never outlive the process that made them.

A folder is in use while some process holds the lock file beside it. It goes when its last user lets go. If that one is
killed, a small watcher process removes it at once, and if the watcher is killed too, the next command does.

The watcher runs this file as a script, so it imports only the standard library.
"""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_PREFIX = '.mmclad-scratch-'
_LOCK = '.lock'
_NEARLY_FULL = 2**20

_open: 'weakref.WeakSet[Scratch]' = weakref.WeakSet()
_kept: dict[Path | str, tuple['Scratch', bool]] = {}  # with whether a command asked for it
_commands: list[object] = []


class Scratch:
    """A private folder in ``TMPDIR``, or hidden ``within`` another. A ``with`` block gives its path.

    Without such a block it lasts until ``remove`` is called or the object is collected.
    """

    def __init__(self, within: Path | None = None) -> None:
        self._hold((within or Path(tempfile.gettempdir())) / f'{_PREFIX}{uuid.uuid4().hex}')
        self.path.mkdir(mode=0o700)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        try:
            # Libraries in C++ give no reason for a failed write, and the disk is full only until the folder goes.
            is_unexplained = isinstance(error, Exception) and not isinstance(error, OSError)
            if is_unexplained and self.path.is_dir() and shutil.disk_usage(self.path).free < _NEARLY_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path.parent)) from error
        finally:
            self.remove()

    def remove(self) -> None:
        """Delete the folder with all that is in it."""
        self._finalizer()

    def _hold(self, folder: Path) -> None:
        self.path = folder.absolute()
        lock = _lock_of(self.path)
        link = Path(tempfile.gettempdir(), f'{_PREFIX}{uuid.uuid4().hex}.link')
        with ExitStack() as stack:
            stack.callback(link.unlink, missing_ok=True)
            stack.callback(_remove_if_unused, self.path, is_own=True)
            self._lock = _shared_lock(lock)
            stack.callback(_unlock, self._lock)
            if link.parent != lock.parent:  # so that a command that knows nothing of the folder finds it
                link.symlink_to(lock)
            self._watcher = subprocess.Popen(
                [sys.executable, '-I', '-S', __file__, self.path, link],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            # The watcher is dismissed last, in case this process is killed while it removes the folder.
            self._finalizer = weakref.finalize(self, _let_go, stack.pop_all(), self._watcher)
        _open.add(self)

    def _disown(self) -> None:
        """In a forked child, such as a loader's worker, which must neither remove the folder nor keep it."""
        if self._finalizer.detach() and self._watcher.stdin:
            os.close(self._lock)
            self._watcher.stdin.close()


class _SharedScratch(Scratch):
    """A folder of a fixed name, which several processes may use. Whoever needs it first makes it."""

    def __init__(self, folder: Path) -> None:
        self._hold(folder)


def cache_folder(name: str) -> Path:
    """One of mmclad's folders in the user's cache."""
    return Path(os.environ.get('XDG_CACHE_HOME') or '~/.cache', 'mmclad', name).expanduser().absolute()


def archive_folder(name: str) -> Path:
    """Where to unpack an archive. What is put there stays until this command ends, and any other that uses it."""
    folder = cache_folder('archives') / name
    if folder not in _kept:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _kept[folder] = _SharedScratch(folder), bool(_commands)
    return folder


def command_folder(name: str) -> Path:
    """A private folder that is the same for the same name, and goes when the command ends, or else the process."""
    if name not in _kept:
        _kept[name] = Scratch(), bool(_commands)
    return _kept[name][0].path


@contextmanager
def command_scope() -> Iterator[None]:
    """The life of one command, which removes what killed ones left, and at its end the folders that it asked for."""
    if not _commands:
        with suppress(OSError):
            remove_abandoned(Path(tempfile.gettempdir()))
        with suppress(OSError, RuntimeError):  # there may be no home folder
            for entry in list(cache_folder('archives').iterdir()):
                _remove_if_unused(entry.with_suffix(''))
    command = object()
    _commands.append(command)
    try:
        yield
    finally:
        _commands.remove(command)
        for key, (scratch, is_for_command) in list(_kept.items()):
            if is_for_command and not _commands:
                del _kept[key]
                scratch.remove()


def remove_abandoned(place: Path) -> None:
    """Remove this user's scratch folders in ``place`` that no process uses, and those that it has links to."""
    for entry in list(place.glob(f'{_PREFIX}*')):
        with suppress(OSError):
            if entry.lstat().st_uid != os.getuid():
                continue
            if not entry.is_symlink():
                _remove_if_unused(entry.with_suffix(''))
                continue
            lock = entry.readlink()
            if not lock.name.startswith(_PREFIX) and lock.parts[-3:-1] != ('mmclad', 'archives'):
                continue
            if not lock.exists() or _remove_if_unused(lock.with_suffix('')):
                entry.unlink()


def _lock_of(folder: Path) -> Path:
    return folder.with_name(folder.name + _LOCK)


def _open_lock(lock: Path) -> int:
    return os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _is_current(descriptor: int, lock: Path) -> bool:
    """Whoever removes a folder deletes its lock file, and a lock on a deleted file guards nothing."""
    try:
        return os.path.samestat(os.fstat(descriptor), lock.stat())
    except FileNotFoundError:
        return False


def _shared_lock(lock: Path) -> int:
    while True:
        descriptor = _open_lock(lock)
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        if _is_current(descriptor, lock):
            return descriptor
        os.close(descriptor)


def _unlock(descriptor: int) -> None:
    """Closing alone would leave the lock with any child that was forked a moment ago."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _remove_if_unused(folder: Path, is_own: bool = False) -> bool:
    """Whether the folder is gone. Where there are no locks, only a process's own private folder can go."""
    lock = _lock_of(folder)
    try:
        with os.fdopen(_open_lock(lock)) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not _is_current(file.fileno(), lock):
                return False
            _delete(folder)
    except FileNotFoundError:
        return True
    except OSError as error:
        if isinstance(error, BlockingIOError) or not (is_own and folder.name.startswith(_PREFIX)):
            return False
        _delete(folder)
    return True


def _delete(folder: Path) -> None:
    # It is renamed first, so that half of a folder never passes for the whole.
    doomed = folder.with_name(f'{folder.name}.gone')
    shutil.rmtree(doomed, ignore_errors=True)
    with suppress(OSError):
        folder.rename(doomed)
    for path in (doomed, folder):
        shutil.rmtree(path, ignore_errors=True)
    _lock_of(folder).unlink(missing_ok=True)


def _let_go(held: ExitStack, watcher: 'subprocess.Popen[bytes]') -> None:
    held.close()
    with watcher:
        watcher.kill()


def _disown_all() -> None:
    for scratch in list(_open):
        scratch._disown()
    _kept.clear()
    _commands.clear()


def _watch(folder: Path, link: Path) -> None:
    """Wait until the process that started this one has ended, which closes the pipe between them."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    for _ in range(100):  # a dying process may give up its lock a moment after the pipe
        if _remove_if_unused(folder, is_own=True):
            break
        time.sleep(0.02)
    link.unlink(missing_ok=True)


os.register_at_fork(after_in_child=_disown_all)

if __name__ == '__main__':
    _watch(Path(sys.argv[1]), Path(sys.argv[2]))
