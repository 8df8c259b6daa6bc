"""Notices when a sweep's run was made with other code of the user's, or other labels, than it would be today."""

import ast
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from mmclad.errors import InputError, listing
from mmclad.files import check_format, portable_path, read_bytes, read_json, sha256, write_json
from mmclad.runs.folder import RunFolder

CODE_FORMAT = 1
_LIBRARIES = ('mmclad', 'mmcv', 'mmdet', 'mmengine', 'torch')


def record_code(folder: RunFolder, modules: Iterable[str]) -> None:
    """Store the hashes of the code that a run is about to be trained with."""
    write_json(folder.code, dict(format=CODE_FORMAT, modules=code_hashes(modules)), indent=1)


def check_same_code(folder: RunFolder, modules: Iterable[str]) -> None:
    """Refuse a run that was trained with other code. A run without a record is taken to be of the present code."""
    if not folder.code.is_file():
        record_code(folder, modules)
        return
    content = read_json(folder.code)
    check_format(content, CODE_FORMAT, folder.code)
    then = content['modules']
    now = code_hashes(modules)
    if changed := sorted(name for name in then | now if then.get(name) != now.get(name)):
        raise InputError(
            f'The code of {listing(changed)} has changed since {folder.path} was trained. Delete that folder to train '
            f'it again, or choose another --work-dir. If the change cannot alter a result, delete {folder.code}.'
        )


def check_same_labels(folder: RunFolder, data_root: str) -> None:
    """Refuse a run whose JSON label files have changed. Files that are gone are no reason to."""
    for name, digest in folder.read_record().annotation_hashes.items():
        file = portable_path(data_root) / portable_path(name)
        if file.suffix.lower() == '.json' and file.is_file() and sha256(file) != digest:
            raise InputError(
                f'{file} has changed since {folder.path} was trained. Restore it, or choose another --work-dir.'
            )


def code_hashes(modules: Iterable[str]) -> dict[str, str]:
    """A hash of each module, and of the user's modules that those import. Comments and layout do not count."""
    waiting = [name for name in modules if name.partition('.')[0] not in _LIBRARIES]
    named = {name.partition('.')[0] for name in waiting}
    hashes: dict[str, str] = {}
    while waiting:
        name = waiting.pop()
        if name in hashes or not (file := _source_of(name)):
            continue
        package = name.partition('.')[0]
        if package not in named and (package in _LIBRARIES or _is_installed(file)):
            continue
        try:
            tree = ast.parse(read_bytes(file))
        except SyntaxError:  # only a module that is never imported can be so
            continue
        hashes[name] = hashlib.sha256(ascii(ast.unparse(tree)).encode()).hexdigest()
        parent = name.rpartition('.')[0]
        waiting += [parent, *_imports(tree, name if file.stem == '__init__' else parent)]
    return hashes


def _source_of(name: str) -> Path | None:
    """A module's file, found without importing anything."""
    package, *parts = name.split('.')
    if not package or package in sys.stdlib_module_names:
        return None
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:
        return None
    if spec is None:
        return None
    places = [Path(folder, *parts) for folder in spec.submodule_search_locations or ()]
    files = [file for place in places for file in (place / '__init__.py', place.with_suffix('.py'))]
    candidates = files if parts else [Path(spec.origin or '')]
    return next((file for file in candidates if file.suffix == '.py' and file.is_file()), None)


def _is_installed(file: Path) -> bool:
    folders = (sysconfig.get_path('purelib'), *site.getsitepackages(), site.getusersitepackages())
    return any(file.is_relative_to(folder) for folder in folders)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """The names that may be modules, also of imports inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = importlib.util.resolve_name('.' * node.level + (node.module or ''), package)
                yield from (module, *(f'{module}.{alias.name}' for alias in node.names))
