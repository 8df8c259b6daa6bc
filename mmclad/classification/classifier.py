"""A backbone with a linear head, and the augmentations that a config can name for it."""

import inspect
from typing import Any, Literal

import torch
from mmdet.registry import MODELS as MMDET_MODELS
from mmengine.model import BaseModule
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

from mmclad.errors import InputError
from mmclad.registry import AUGMENTATIONS, MODELS

for _name, _transform in inspect.getmembers(v2, inspect.isclass):
    if issubclass(_transform, v2.Transform):
        AUGMENTATIONS.register_module(_name, module=_transform)


@MODELS.register_module()
class Classifier(BaseModule):
    """Classifies RGB crops, given as bytes, with a linear head on pooled backbone features.

    Args:
        backbone: Its maps are each pooled, and then joined.
        input_size: What crops are resized to. It defaults to ``stream.size``.
        interpolation: How they are resized.
        bands: Into how many horizontal bands each map is pooled.
        band_width: The share of a map's columns, around its middle, that a band covers.
        frozen: Whether only the head learns.
        bias: Whether the head has a bias.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: dict[str, Any],
        num_classes: int,
        input_size: int,
        interpolation: Literal['nearest', 'bilinear'] = 'bilinear',
        frozen: bool = False,
        bias: bool = True,
        init_cfg: dict[str, Any] | None = None,
        bands: int = 1,
        band_width: float = 1,
    ) -> None:
        super().__init__(init_cfg)
        self.input_size = input_size
        self.interpolation = interpolation
        self.frozen = frozen
        if bands < 1 or not 0 < band_width <= 1:
            raise InputError('model.bands must be 1 or more, and model.band_width above 0 and at most 1.')
        self.bands = bands
        self.band_width = band_width
        self.backbone = MMDET_MODELS.build(backbone)
        self._is_dense = all(getattr(layer, 'groups', 1) == 1 for layer in self.backbone.modules())
        if frozen:
            self.backbone.requires_grad_(False)
        pretraining = getattr(getattr(self.backbone, 'model', None), 'pretrained_cfg', {})
        for name, default in dict(mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD).items():
            self.register_buffer(name, 255 * torch.tensor(pretraining.get(name, default))[:, None, None], False)
        self.backbone.eval()
        with torch.no_grad():
            width = self.features(torch.zeros(1, 3, input_size, input_size)).shape[1]
        self.head = nn.Linear(width, num_classes, bias)
        self.train()

    def train(self, mode: bool = True) -> 'Classifier':
        super().train(mode)
        if self.frozen:
            self.backbone.eval()
        return self

    def features(self, crops: Tensor) -> Tensor:
        """The pooled features that the head sees, a row for each crop."""
        images = (crops - self.mean) / self.std
        if images.shape[-1] != self.input_size:
            images = functional.interpolate(images, self.input_size, mode=self.interpolation)
        # Channels last is the quicker layout, except where a CPU trains a backbone of dense convolutions.
        trains_on_cpu = torch.is_grad_enabled() and not self.frozen and images.is_cpu
        layout = torch.contiguous_format if trains_on_cpu and self._is_dense else torch.channels_last
        levels = self.backbone(images.contiguous(memory_format=layout))
        return torch.cat([self._pooled(level) if level.ndim == 4 else level for level in levels], dim=1)

    def _pooled(self, level: Tensor) -> Tensor:
        width = level.shape[3]
        margin = int(width * (1 - self.band_width) / 2)
        return functional.adaptive_avg_pool2d(level[..., margin : width - margin], (self.bands, 1)).flatten(1)

    def forward(self, crops: Tensor) -> Tensor:
        return self.head(self.features(crops))
