"""Teaches MMEngine's ``Config`` the ``mmclad::`` prefix for bases, and files saved with a byte order mark."""

from pathlib import Path

PREFIX = 'mmclad::'

_package = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout beside it.
PACKAGED_CONFIGS = _package / 'configs' if (_package / 'configs').is_dir() else _package.parent / 'configs'


def patch_config_loading() -> None:
    """Replace the two methods of ``Config`` that find a base and copy a file for parsing."""
    from mmengine.config import Config
    from mmengine.config.utils import _get_external_cfg_base_path
    from mmengine.utils import get_installed_path

    stock_base_path, stock_copy = Config._get_cfg_path, Config._substitute_predefined_vars

    def base_path(cfg_path: str, filename: str) -> tuple[str, str | None]:
        if cfg_path.startswith(PREFIX):
            return str(PACKAGED_CONFIGS / cfg_path.removeprefix(PREFIX)), None
        cfg_path = cfg_path.replace('\\', '/')
        if cfg_path.startswith('mmdet::_base_/'):  # MMEngine would first look for it in a hundred files about the zoo
            return _get_external_cfg_base_path(get_installed_path('mmdet'), cfg_path.removeprefix('mmdet::')), 'mmdet'
        return stock_base_path(cfg_path, filename)

    def copy_for_parsing(filename: str, temp_config_name: str) -> None:
        stock_copy(filename, temp_config_name)
        copy = Path(temp_config_name)
        copy.write_text(copy.read_text('utf-8-sig'), 'utf-8')

    Config._get_cfg_path = staticmethod(base_path)
    Config._substitute_predefined_vars = staticmethod(copy_for_parsing)
