"""Makes remembered images look like the new footage, so that their labels teach that domain."""

from functools import reduce
from itertools import pairwise
from typing import Annotated, Any

import torch
from pydantic import Field, validate_call
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, pad

from mmclad.methods import Batch, Method, Task
from mmclad.methods.pixels import picture
from mmclad.registry import METHODS

_STYLES = 100
_GRID = (4, 6)  # rows and columns in which light and contrast are measured
_BLURS = (3, 9)  # the widths, in pixels, that part fine detail from medium, and medium from coarse
# Contrast may change by this much. With less, an object would vanish and keep its label.
_GAINS = (0.2, 2.0)


@METHODS.register_module()
class Restyle(Method):
    """Gives replayed images the light, colour, contrast, sharpness and noise of frames of the unlabelled footage.

    2PCNet (Kennerley et al., 2023) darkens day images by fixed rules. Measuring the footage also suits fog or another
    camera.

    Args:
        share: The chance that a replayed image is restyled. The others keep their domain from being forgotten.
    """

    idle_in_first_task = True
    uses_unlabelled = True

    @validate_call
    def __init__(self, share: Annotated[float, Field(gt=0, le=1)] = 0.7) -> None:
        self._share = share
        self._styles: list[Tensor] = []

    def start_task(self, task: Task) -> None:
        for batch in task.unlabelled_batches(_STYLES):
            with picture(self.run.detector, batch, 0) as pixels:
                self._styles.append(style_of(pixels).cpu())

    def prepare(self, batch: Batch) -> None:
        for index in batch.indices('replayed') if self._styles else ():
            if torch.rand(()) < self._share:
                with picture(self.run.detector, batch, index) as pixels:
                    pixels.copy_(restyled(pixels, self._styles[torch.randint(len(self._styles), ())].to(pixels)))

    def end_task(self, task: Task) -> None:
        self._styles = []

    def state_dict(self) -> dict[str, Any]:
        return dict(styles=self._styles)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._styles = state['styles']


def style_of(pixels: Tensor) -> Tensor:
    """Seven maps on a coarse grid: the mean of each colour, the contrast of each band of detail, and the noise."""
    return _measure(pixels, _bands(pixels))


def restyled(pixels: Tensor, style: Tensor) -> Tensor:
    """The image with that style. Nothing moves, so its boxes stay right."""
    bands = _bands(pixels)
    own = _measure(pixels, bands)
    gains = (style[3:6] / own[3:6].clamp(min=1e-4)).clamp(*_GAINS)
    missing_noise = (style[6].square() - (own[6] * gains[0].mean()).square()).clamp(min=0).sqrt()
    detail = sum(band * gain for band, gain in zip(bands, _spread(gains, pixels), strict=True))
    return _spread(style[:3], pixels) + detail + missing_noise.mean() * torch.randn_like(pixels)


def _bands(pixels: Tensor) -> list[Tensor]:
    """Fine, medium and coarse detail. They add up to the image less its light."""
    levels = [pixels, *(_blur(pixels, width) for width in _BLURS), _spread(adaptive_avg_pool2d(pixels, _GRID), pixels)]
    return [finer - coarser for finer, coarser in pairwise(levels)]


def _measure(pixels: Tensor, bands: list[Tensor]) -> Tensor:
    contrast = adaptive_avg_pool2d(torch.stack([band.square().mean(0) for band in bands]), _GRID).sqrt()
    # Edges are few, so the median of the finest detail is noise. For Gaussian noise it is 0.636 deviations.
    noise = bands[0][:, ::4, ::4].abs().flatten().sort().values
    return torch.cat([adaptive_avg_pool2d(pixels, _GRID), contrast, (noise[len(noise) // 2] / 0.636).expand(1, *_GRID)])


def _blur(pixels: Tensor, width: int) -> Tensor:
    """The mean of the square around each pixel. Sums of shifted views are several times as quick as pooling."""
    height, length = pixels.shape[1:]
    padded = pad(pixels, [width // 2] * 4, 'replicate')
    rows = reduce(torch.add, (padded.narrow(1, shift, height) for shift in range(width)))
    return reduce(torch.add, (rows.narrow(2, shift, length) for shift in range(width))) / width**2


def _spread(grid: Tensor, like: Tensor) -> Tensor:
    return interpolate(grid[None], like.shape[-2:], mode='bilinear')[0]
