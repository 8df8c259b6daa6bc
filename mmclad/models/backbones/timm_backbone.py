"""Any timm model that gives feature maps, as an MMDetection backbone."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import timm
import torch
from mmengine.model import BaseModule
from torch import Tensor

from mmclad.logs import silenced
from mmclad.models.learning import fix_statistics
from mmclad.registry import MODELS


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """Wraps a timm model as a backbone.

    Args:
        model_name: timm's name, with or without a tag such as ``.a1_in1k``.
        pretrained: Whether mmclad loads timm's weights for that name. ``init_cfg`` can name others.
        out_indices: Which of timm's feature maps to give. None gives the vector that its classifier would take.
        norm_eval: Keep BatchNorm's statistics as they are, as is usual with the small batches of detection.
        model_args: Passed on to ``timm.create_model``.
    """

    def __init__(
        self,
        model_name: str,
        pretrained: bool = True,
        out_indices: Sequence[int] | None = (-4, -3, -2, -1),
        norm_eval: bool = True,
        model_args: Mapping[str, Any] | None = None,
        init_cfg: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.out_indices, self.norm_eval = tuple(out_indices or ()), norm_eval
        any_size = dict(strict_img_size=False) if model_name.startswith('swin_') else {}
        outputs = dict(features_only=True, out_indices=self.out_indices) if out_indices else dict(num_classes=0)
        arguments: dict[str, Any] = {**any_size, **outputs, **(model_args or {})}
        self._create = partial(timm.create_model, model_name, **arguments)
        self.model = self._create()
        self._channels_last = getattr(self.model, 'output_fmt', None) == 'NHWC'

    def init_weights(self) -> None:
        """Do nothing: timm has set the weights, and MMEngine must not call timm's methods of this name."""

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if not self.out_indices:
            return (self.model(images),)
        return tuple(level.permute(0, 3, 1, 2) if self._channels_last else level for level in self.model(images))

    def train(self, mode: bool = True) -> 'TimmBackbone':
        super().train(mode)
        if self.norm_eval:
            fix_statistics(self)
        return self

    def from_classifier(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Rename a classifier's tensors to this module's names, by letting timm load them."""
        # Some models skip missing tensors silently. Those stay random, so loading twice shows which to leave out.
        with silenced('timm.models._builder'):  # it would warn that the classifier's head is not used
            first, second = (
                self._create(pretrained=True, pretrained_cfg_overlay=dict(state_dict=dict(tensors))).state_dict()
                for _ in range(2)
            )
        return {f'model.{key}': value for key, value in first.items() if torch.equal(value, second[key])}


def hub_source(model_name: str) -> str:
    """The ``hf://`` address of timm's weights for a model."""
    config = timm.get_pretrained_cfg(model_name)
    if config is None or not config.hf_hub_id:
        raise ValueError(f'timm has no weights for {model_name}. Check the name, or set pretrained=False')
    return f'hf://{config.hf_hub_id}' + (f'/{config.hf_hub_filename}' if config.hf_hub_filename else '')
