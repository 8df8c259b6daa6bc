"""Serves a stand-in for ``mmcv._ext`` where mmcv was installed without its compiled ops."""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from mmclad.errors import InputError

EXTENSION = 'mmcv._ext'


class MissingOpError(InputError, NotImplementedError):
    """A model called an op that only compiled mmcv has."""

    def __init__(self, op: str) -> None:
        super().__init__(
            f'The op "{op}" needs compiled mmcv, and this is mmcv-lite. Use a model without it, or install mmcv 2.1 '
            'in place of mmcv-lite (docs/install.md).'
        )


class StandInImporter(MetaPathFinder, Loader):
    """Imports ``mmcv._ext`` as a module that looks its ops up in ``mmclad.compat.ops``."""

    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname == EXTENSION else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)['__getattr__'] = _find_op


def arm_stand_in() -> None:
    """Make the stand-in importable."""
    # Last in line, so that Python finds a compiled extension first.
    if not any(isinstance(finder, StandInImporter) for finder in sys.meta_path):
        sys.meta_path.append(StandInImporter())


def uses_stand_in() -> bool:
    """Whether mmcv runs on the stand-in, and not on compiled ops."""
    return isinstance(importlib.import_module(EXTENSION).__loader__, StandInImporter)


def _find_op(name: str) -> Callable[..., Any]:
    if name.startswith('__'):
        raise AttributeError(name)

    # mmcv asks for all of its ops on import, so a missing one may only fail when it is called.
    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise MissingOpError(name)

    ops = importlib.import_module('mmclad.compat.ops')
    return getattr(ops, name) if name in ops.__all__ else missing
