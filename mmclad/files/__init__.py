"""Reading and writing files so that a crash never leaves half of one."""

import gc
import hashlib
import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from mmclad.errors import InputError, reporting_full_disk

MAX_JSON_BYTES = 2 * 2**30
MAX_TEXT_BYTES = 256 * 2**20
PARTIAL_SUFFIX = '.partial'


@contextmanager
def atomic_writer(path: Path) -> Iterator[IO[bytes]]:
    """Write to a side file that replaces ``path`` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f'.{path.name}.{os.getpid()}{PARTIAL_SUFFIX}')
    raw = _StrictFile(partial, 'w')
    try:
        with io.BufferedWriter(raw) as file:
            yield file
            file.flush()
            raw.sync()
        partial.replace(path)
    except Exception as error:
        if raw.failure:
            raise OSError(raw.failure.errno, raw.failure.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing_to(path: Path, flag: str) -> Iterator[None]:
    """Report a failed write as a full disk, or else as a mistake in the place that the user chose with ``flag``."""
    try:
        with reporting_full_disk():
            yield
    except OSError as error:
        raise InputError(f'Cannot write to {path}: {error.strerror}. Choose another {flag}.') from error


def write_bytes(path: Path, content: bytes) -> None:
    """Write bytes atomically."""
    with atomic_writer(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically. A file name that is no text is escaped, and reads back the same from JSON."""
    write_bytes(path, text.encode(errors='backslashreplace'))


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    """Write JSON atomically."""
    write_text(path, json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False) + '\n')


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    """Read a whole file, and refuse one that is larger than ``limit``."""
    try:
        if path.stat().st_size > limit:
            size = f'{limit >> 30} GiB' if limit >> 30 else f'{limit >> 20} MiB'
            raise InputError(f'{path} is larger than the limit of {size}. Split it.')
        return path.read_bytes()
    except OSError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}.') from error


def first_bytes(path: Path, count: int) -> bytes:
    """The start of a file, by which to tell its kind. A file that cannot be read has none."""
    try:
        with path.open('rb', buffering=0) as file:
            return file.read(count)
    except (OSError, ValueError):
        return b''


def read_text(path: Path) -> str:
    """Read UTF-8 text, with or without a byte order mark."""
    try:
        return read_bytes(path).decode('utf-8-sig')
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error) from error


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would go through millions of new records again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@without_collection()
def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse a JSON file, and name it in any error."""
    try:
        return json.loads(read_bytes(path, MAX_JSON_BYTES), object_hook=object_hook)
    except UnicodeDecodeError as error:
        raise _not_utf8(path, error) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f'{path} is not valid JSON, and may be cut off: {error}. Copy or export it again.') from error


def sha256(path: Path) -> str:
    """The hash of a file's bytes, in hexadecimal."""
    try:
        with path.open('rb') as file:
            return hashlib.file_digest(file, 'sha256').hexdigest()
    except OSError as error:
        raise InputError(f'Cannot read {path}: {error.strerror}.') from error


def portable_path(text: str) -> Path:
    """A path as users write it, also on Windows."""
    return Path(portable_text(text))


def portable_text(text: str) -> str:
    """As ``portable_path``, as text."""
    text = text.strip().replace('\\', '/')
    return os.path.expanduser(text) if text.startswith('~') else text  # noqa: PTH111


def cache_folder(name: str, chosen: str | None = None) -> Path:
    """The folder that the user has ``chosen`` for a cache, or else mmclad's own of this name."""
    if chosen:
        return portable_path(chosen)
    return Path(os.environ.get('XDG_CACHE_HOME') or '~/.cache', 'mmclad', name).expanduser().absolute()


def check_format(content: Any, newest: int, path: Path) -> None:
    """Refuse stored content that has no format number, or one newer than ``newest``."""
    version = content.get('format') if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f'{path} was not written by mmclad: it has no format number.')
    if version > newest:
        raise InputError(f'{path} has format {version}, and this mmclad reads up to {newest}. Upgrade mmclad.')


class _StrictFile(io.FileIO):
    """Notes a failed write, which torch would report as a mistake of its own."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            self.failure = error
            raise

    def fileno(self) -> int:
        """Pillow and NumPy would write to the descriptor directly, and miss or misreport a write that falls short."""
        raise io.UnsupportedOperation('fileno')

    def sync(self) -> None:
        os.fsync(super().fileno())


def _not_utf8(path: Path, error: UnicodeDecodeError) -> InputError:
    return InputError(f'{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.')
