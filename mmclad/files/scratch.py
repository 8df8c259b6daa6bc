"""Folders for decoded frames and the like, which never outlive the process that made them.

A folder is in use while some process holds the lock file beside it. It goes when its last user lets go. If that one is
killed, a small watcher process removes it at once, and if the watcher is killed too, the next command does.
"""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mmclad.errors import InputError
from mmclad.files import cache_folder, locks, sha256

_NEARLY_FULL = 2**20

_open: 'weakref.WeakSet[Scratch]' = weakref.WeakSet()
_kept: dict[Path | str, tuple['Scratch', bool]] = {}  # with whether a command asked for it
_commands: list[object] = []


class Scratch:
    """A private folder in ``TMPDIR``, or hidden ``within`` another. A ``with`` block gives its path.

    Without such a block it lasts until ``remove`` is called or the object is collected.
    """

    def __init__(self, within: Path | None = None) -> None:
        self._hold((within or Path(tempfile.gettempdir())) / f'{locks.PREFIX}{uuid.uuid4().hex}')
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
        lock = locks.lock_of(self.path)
        link = Path(tempfile.gettempdir(), f'{locks.PREFIX}{uuid.uuid4().hex}.link')
        with ExitStack() as stack:
            stack.callback(link.unlink, missing_ok=True)
            stack.callback(locks.remove_if_unused, self.path, is_own=True)
            self._lock = locks.shared_lock(lock)
            stack.callback(locks.unlock, self._lock)
            if link.parent != lock.parent:  # so that a command that knows nothing of the folder finds it
                link.symlink_to(lock)
            self._watcher = subprocess.Popen(
                [sys.executable, '-I', '-S', locks.__file__, self.path, link],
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


def is_archive(path: Path) -> bool:
    """Whether a path names a zip file."""
    return path.suffix.lower() == '.zip' and path.is_file()


def unpacked(archive: Path) -> Path:
    """The folder with an archive's files, until the command ends. It is named by their content, so resumes find it."""
    cache = cache_folder('archives')
    folder = cache / sha256(archive)[:32]
    try:
        if folder not in _kept:
            cache.mkdir(parents=True, exist_ok=True)
            _kept[folder] = SharedScratch(folder), bool(_commands)
        if folder.is_dir():
            return folder
        with zipfile.ZipFile(archive) as opened, Scratch(cache) as scratch:
            if sum(member.file_size for member in opened.infolist()) > shutil.disk_usage(cache).free / 2:
                raise OSError('it would take over half of the free space')
            opened.extractall(scratch)
            scratch.rename(folder)
    except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        if not folder.is_dir():  # another rank may have been quicker
            raise InputError(
                f'Cannot unpack {archive} into {cache}: {error}. Export it again, or unpack it and name the folder.'
            ) from error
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
                locks.remove_if_unused(entry.with_suffix(''))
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
    for entry in list(place.glob(f'{locks.PREFIX}*')):
        with suppress(OSError):
            if entry.lstat().st_uid != os.getuid():
                continue
            if not entry.is_symlink():
                locks.remove_if_unused(entry.with_suffix(''))
                continue
            lock = entry.readlink()
            if not lock.name.startswith(locks.PREFIX) and lock.parts[-3:-1] != ('mmclad', 'archives'):
                continue
            if not lock.exists() or locks.remove_if_unused(lock.with_suffix('')):
                entry.unlink()


class SharedScratch(Scratch):
    """A folder of a fixed name, which several processes may use. Whoever needs it first makes it."""

    def __init__(self, folder: Path) -> None:
        self._hold(folder)


def _let_go(held: ExitStack, watcher: 'subprocess.Popen[bytes]') -> None:
    held.close()
    with watcher:
        watcher.kill()


def _disown_all() -> None:
    for scratch in list(_open):
        scratch._disown()
    _kept.clear()
    _commands.clear()


os.register_at_fork(after_in_child=_disown_all)
