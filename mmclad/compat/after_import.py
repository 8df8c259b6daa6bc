"""Puts a patch off until its package is imported, so that commands which do without the package start sooner."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(package: str, patch: Callable[[], None]) -> None:
    """Call ``patch`` as soon as the package is imported, which may be now."""
    if package in sys.modules:
        patch()
    else:
        sys.meta_path.insert(0, _Watcher(package, patch))


class _Watcher:
    """Lets the other finders find the package, and adds the patch to its loading."""

    def __init__(self, package: str, patch: Callable[[], None]) -> None:
        self._package = package
        self._patch = patch

    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if fullname != self._package:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(fullname, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patch()

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
