"""Teaches MMEngine the ``mmclad::`` prefix and stock configs beside ours, and to find packages on today's Python."""

import pkgutil
import tempfile
from importlib.abc import Loader
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mmengine.config.config
import mmengine.utils.package_utils
from mmengine.config import Config
from mmengine.config.utils import _get_external_cfg_base_path

PREFIX = 'mmclad::'
_PIPELINES = {'train_pipeline', 'test_pipeline'}
_package = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout beside it.
PACKAGED_CONFIGS = _package / 'configs' if (_package / 'configs').is_dir() else _package.parent / 'configs'


def patch_package_lookup() -> None:
    """Make MMEngine find packages through ``importlib``."""
    for module in (mmengine.utils.package_utils, mmengine.utils, mmengine.config.config):
        vars(module).update(is_installed=_is_installed, get_installed_path=_get_installed_path)
    vars(pkgutil).setdefault('find_loader', _find_loader)


def patch_config_loading() -> None:
    """Replace the methods of ``Config`` that find a base, copy a file for parsing, and read it."""
    stock_base_path = Config._get_cfg_path
    stock_copy = Config._substitute_predefined_vars

    def base_path(cfg_path: str, filename: str) -> tuple[str, str | None]:
        if cfg_path.startswith(PREFIX):
            return str(PACKAGED_CONFIGS / cfg_path.removeprefix(PREFIX)), None
        cfg_path = cfg_path.replace('\\', '/')
        if cfg_path.startswith('mmdet::_base_/'):  # MMEngine would first look for it in a hundred files about the zoo
            return _get_external_cfg_base_path(_get_installed_path('mmdet'), cfg_path.removeprefix('mmdet::')), 'mmdet'
        return stock_base_path(cfg_path, filename)

    def copy_for_parsing(filename: str, temp_config_name: str) -> None:
        stock_copy(filename, temp_config_name)
        copy = Path(temp_config_name)
        copy.write_text(copy.read_text('utf-8-sig'), 'utf-8')

    stock_read = Config._file2dict
    settled: dict[str, Any] = {}  # bases that are read already, without the keys that another base sets

    def read(filename: str, *args: Any, **kwargs: Any) -> Any:
        if filename in settled:
            return settled.pop(filename)
        try:
            return stock_read(filename, *args, **kwargs)
        except KeyError as error:
            if 'Duplicate key' not in str(error):
                raise
        with tempfile.TemporaryDirectory() as folder:
            copy = str(Path(folder, Path(filename).name))
            copy_for_parsing(filename, copy)
            Config._pre_substitute_base_vars(copy, copy)
            paths = [base_path(base, str(Path(filename).absolute()))[0] for base in Config._get_base_files(copy)]
        bases = {path: read(path, *args, **kwargs) for path in paths}
        _settle({path: content for path, (content, *_) in bases.items()})
        settled.update(bases)
        try:
            return stock_read(filename, *args, **kwargs)
        finally:
            settled.clear()

    Config._file2dict = staticmethod(read)
    Config._get_cfg_path = staticmethod(base_path)
    Config._substitute_predefined_vars = staticmethod(copy_for_parsing)


def _is_installed(package: str) -> bool:
    spec = find_spec(package)
    return spec is not None and spec.origin is not None


def _get_installed_path(package: str) -> str:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f'{package} is not installed', name=package)
    return str(Path(spec.origin).parent)


def _find_loader(name: str) -> Loader | None:
    spec = find_spec(name)
    return spec.loader if spec else None


def _settle(bases: dict[str, dict[str, Any]]) -> None:
    """Where a packaged base and another one both set a key, ours counts. A model keeps its own pipelines, though."""
    ours = [keys for path, keys in bases.items() if Path(path).resolve().is_relative_to(PACKAGED_CONFIGS.resolve())]
    others = [keys for keys in bases.values() if not any(keys is packaged for packaged in ours)]
    for packaged in ours:
        for other in others:
            for key in packaged.keys() & other.keys():
                del (packaged if key in _PIPELINES else other)[key]
