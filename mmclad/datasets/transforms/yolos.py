"""YOLOS's way to size an image."""

from typing import Any

import mmcv
from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS

_PATCH = 16


@TRANSFORMS.register_module()
class YolosResize(Resize):
    """Rounds both sides down to whole patches, as YOLOS's image processor does.

    The network drops the pixels that fill no patch, and its boxes are fractions of the rest.
    """

    def _resize_img(self, results: dict[str, Any]) -> None:
        height, width = results['img'].shape[:2]
        size = self._fitted(width, height) if self.keep_ratio else self.scale
        new_width, new_height = (max(side // _PATCH, 1) * _PATCH for side in size)
        results['img'] = mmcv.imresize(
            results['img'], (new_width, new_height), interpolation=self.interpolation, backend=self.backend
        )
        results['img_shape'] = (new_height, new_width)
        results['scale_factor'] = (new_width / width, new_height / height)
        results['keep_ratio'] = False

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        short, long = sorted((width, height))
        new_short = min(min(self.scale), max(self.scale) * short / long)
        if height <= width and round(new_short) == height:
            return width, height
        sides = (round(new_short), int(new_short * long / short))
        return sides if width < height else sides[::-1]
