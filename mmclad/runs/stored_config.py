"""A run's config as data. Runs are passed around, so reading one never executes anything."""

import ast
import builtins
import math
import sys
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from types import NoneType
from typing import Any

from mmengine.config import Config, ConfigDict

from mmclad.config.options import KNOWN_KEYS, entries, literal_value
from mmclad.config.schema import Settings, as_list
from mmclad.errors import InputError, listing
from mmclad.files import check_format, read_json, read_text, write_json

_OUR_SCOPES = ('mmclad', 'mmcv', 'mmdet', 'mmengine')
# The keys whose value is looked up in a registry.
_NAMING_KEYS = ('type', 'constructor', 'conv_type', 'detector', 'ema_type', 'padding_mode', 'resize_type')
# MMDetection evaluates the first as Python, and runs the file that the second names. MMCV unpickles the third.
_EXECUTED_KEYS = ('warp_mode', 'teacher_config', 'rfstructure_file')
# A type may be the dotted path of a class that descends from one of these.
_PART_BASES = (
    'mmcv.transforms.base.BaseTransform',
    'mmengine.hooks.hook.Hook',
    'torch.nn.modules.module.Module',
    'torch.optim.optimizer.Optimizer',
)
CONFIG_FORMAT = 1
# JSON has neither tuples nor keys other than text, and MMDetection's parts tell the difference.
_TUPLE = '__tuple__'
_PAIRS = '__pairs__'


def check_imports(config: Mapping[str, Any], run: Path) -> None:
    """Refuse a config that needs a module which is not imported yet, or that would run anything but a part.

    MMEngine imports whatever a ``type`` names and calls it, and MMCV passes the ``type`` of an NMS to ``eval``.
    """
    imports = as_list((config.get('custom_imports') or {}).get('imports') or [])
    needed = [name for name in imports if name != 'mmclad.components']
    built = {key: value for key, value in config.items() if key in KNOWN_KEYS and key not in Settings.model_fields}
    for path, value in entries(built):
        key = str(path[-1])
        if not isinstance(value, str):
            continue
        if key in ('_scope_', 'default_scope'):
            needed += [] if value in _OUR_SCOPES else [f'{value}.registry']
        elif key in _EXECUTED_KEYS or (key == 'type' and not _is_safe_type(value)):
            place = '.'.join(map(str, path))
            raise InputError(f'The config of {run} has {place}={value!r}, which could run code. It is not opened.')
        elif key in _NAMING_KEYS:
            needed += _modules_behind(value, run)
    if missing := list(dict.fromkeys(str(name) for name in needed if name not in sys.modules)):
        raise InputError(
            f'{run} needs the Python module {listing(missing)}, and a run may not import code by itself. If you trust '
            f'it, add --allow-import {" ".join(missing)}. From Python, import it first.'
        )


def _is_safe_type(name: str) -> bool:
    return all(part.isidentifier() for part in name.split('.')) and not hasattr(builtins, name)


def _modules_behind(name: str, run: Path) -> list[str]:
    """The modules that MMEngine would import to find what a name stands for."""
    module, _, attribute = name.rpartition('.')
    if not module:
        spec = find_spec(name) if name.isidentifier() and name not in sys.modules else None
        return [name] if spec and spec.origin else []  # a plain folder of that name has no code
    if module in _OUR_SCOPES and attribute[:1].isupper():
        return []
    if module not in sys.modules:
        return [module]
    if (found := vars(sys.modules[module]).get(attribute)) is None and attribute[:1].isupper():
        return [f'{module}.registry']  # the scope of another OpenMMLab library
    ancestors = {f'{base.__module__}.{base.__name__}' for base in getattr(found, '__mro__', ())}
    if ancestors.isdisjoint(_PART_BASES):
        raise InputError(f'The config of {run} names {name}, which is no part of a model or its training.')
    return []


def write_config(path: Path, config: Config) -> None:
    """Store a config as JSON. One with any value that would not read back the same is refused."""
    if odd := [
        f'{".".join(map(str, keys))}={value!r}' for keys, value in entries(config.to_dict()) if not _is_plain(value)
    ]:
        raise InputError(f'These values cannot be saved in a config; use plain ones: {listing(odd, 3)}.')
    _check_top_keys(config.keys(), path)
    write_json(path, dict(format=CONFIG_FORMAT, config=_encoded(config.to_dict())), indent=1)


def read_config(path: Path) -> ConfigDict:
    """Read what ``write_config`` stored."""
    content = read_json(path, _decoded)
    check_format(content, CONFIG_FORMAT, path)
    if not isinstance(content.get('config'), dict):
        raise InputError(f'{path} has no "config".')
    _check_top_keys(content['config'], path)
    return ConfigDict(content['config'])


def read_literal_config(path: Path) -> ConfigDict:
    """Read a Python config that only assigns plain values, without running it."""
    config = {}
    line = 1
    try:
        for statement in ast.parse(read_text(path)).body:
            line = statement.lineno
            match statement:
                case ast.Assign(targets=[ast.Name(id=key)], value=value) if key != '_base_':
                    config[key] = literal_value(value)
                case _:
                    raise ValueError
    except (SyntaxError, ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f'Line {getattr(error, "lineno", None) or line} of {path} is not a plain value, and nothing in a '
            'run folder is executed. Restore the file as the run wrote it, and change keys with --cfg-options.'
        ) from error
    return ConfigDict(config)


def _check_top_keys(keys: Iterable[Any], path: Path) -> None:
    """Each becomes a variable in ``config.py``, also in that of an update."""
    if odd := [repr(key) for key in keys if not str(key).isidentifier() or key == '_base_']:
        raise InputError(f'{path} cannot have the key {listing(odd)}.')


def _is_plain(value: Any) -> bool:
    return (
        math.isfinite(value) if type(value) is float else type(value) in (str, int, bool, dict, list, tuple, NoneType)
    )


def _encoded(node: Any) -> Any:
    if isinstance(node, dict):
        if all(isinstance(key, str) and key not in (_TUPLE, _PAIRS) for key in node):
            return {key: _encoded(value) for key, value in node.items()}
        return {_PAIRS: [[_encoded(key), _encoded(value)] for key, value in node.items()]}
    if isinstance(node, list | tuple):
        items = list(map(_encoded, node))
        return {_TUPLE: items} if isinstance(node, tuple) else items
    return node


def _decoded(mapping: dict[str, Any]) -> Any:
    if _TUPLE in mapping:
        return tuple(mapping[_TUPLE])
    return dict(mapping[_PAIRS]) if _PAIRS in mapping else mapping
