"""All that bridges MMEngine and MMCV to today's Python and PyTorch. Nothing else patches them."""

from mmclad.compat.extension import arm_stand_in
from mmclad.compat.mmengine_patches import patch_config_loading, patch_package_lookup

# MMCV installs the OpenCV that needs a desktop's libraries, which servers and containers lack.
OPENCV_ADVICE = (
    'Run `pip install --force-reinstall --no-deps opencv-python-headless`, or `apt-get install libgl1 libglib2.0-0`.'
)


def lacks_desktop_library(error: ImportError) -> bool:
    """Whether an import failed for want of one of those libraries."""
    return any(name in str(error) for name in ('libGL', 'libglib', 'libgthread', 'libxcb'))


def install() -> None:
    """Apply every patch. ``import mmclad`` calls this."""
    arm_stand_in()
    patch_package_lookup()
    patch_config_loading()
