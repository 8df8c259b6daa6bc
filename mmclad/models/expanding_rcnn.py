"""An R-CNN that can gain box heads, and sends each image to the head of the domain that it looks most like."""

import copy
from functools import partial
from typing import Any

import torch
from mmdet.models import TwoStageDetector
from mmdet.registry import MODELS as MMDET_MODELS
from torch import Tensor, nn

from mmclad.config.schema import as_list
from mmclad.models.outputs import roi_stages
from mmclad.registry import MODELS


def appearance(inputs: Tensor) -> Tensor:
    """The mean and deviation of each colour channel of normalised images. Unlike features, these never drift."""
    inside = (inputs != 0).any(1, keepdim=True)  # padding is exactly zero
    pixels = inside.sum((2, 3)).clamp(min=1)
    mean = inputs.sum((2, 3)) / pixels
    return torch.cat([mean, (inputs.square().sum((2, 3)) / pixels - mean.square()).clamp(min=0).sqrt()], dim=1)


@MODELS.register_module()
class ExpandingRCNN(TwoStageDetector):
    """Faster or Cascade R-CNN with extra box heads for later domains. Loading a state dict sets how many."""

    domains: Tensor  # the mean appearance of each task
    domain_heads: Tensor

    def __init__(self, roi_head: dict[str, Any], **kwargs: Any) -> None:
        self._head_configs = copy.deepcopy(as_list(roi_head['bbox_head']))
        super().__init__(roi_head=roi_head, **kwargs)
        self.extra_heads = nn.ModuleList()
        self.register_buffer('domains', torch.zeros(0, 6))
        self.register_buffer('domain_heads', torch.zeros(0, dtype=torch.long))
        # Hooks leave MMDetection's RoI heads as they are. A deep copy binds them to itself.
        for stage, (extractor, box_head) in enumerate(roi_stages(self)):
            extractor.register_forward_pre_hook(self._route_rois)
            box_head.register_forward_hook(partial(self._apply_extra_heads, stage))

    def add_domain(self, mean_appearance: Tensor, threshold: float) -> None:
        """Add a domain that shares the nearest domain's head, or gets a copy if it is further than ``threshold``."""
        head = 0
        if len(self.domains):
            gap, nearest = (self.domains - mean_appearance).norm(dim=1).min(0)
            head = int(self.domain_heads[nearest])
            if gap > threshold:
                source = self.extra_heads[head - 1] if head else nn.ModuleList(box for _, box in roi_stages(self))
                self._resize(len(self.extra_heads) + 1)
                self.extra_heads[-1].load_state_dict(source.state_dict())
                head = len(self.extra_heads)
        self.domains = torch.cat([self.domains, mean_appearance[None]])
        self.domain_heads = torch.cat([self.domain_heads, self.domain_heads.new_tensor([head])])

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        if self.extra_heads:
            gaps = (appearance(batch_inputs)[:, None] - self.domains).norm(dim=2)
            self._image_heads = self.domain_heads[gaps.argmin(1)]
        return super().extract_feat(batch_inputs)

    def _route_rois(self, extractor: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self.extra_heads:
            self._roi_heads = self._image_heads[inputs[1][:, 0].long()]

    def _apply_extra_heads(
        self, stage: int, _: nn.Module, inputs: tuple[Tensor], outputs: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        for number, heads in enumerate(self.extra_heads, 1):
            if (rows := self._roi_heads == number).any():
                routed = heads.get_submodule(str(stage))(inputs[0][rows])
                outputs = tuple(old.index_put((rows,), new.to(old)) for old, new in zip(outputs, routed, strict=True))
        return outputs

    def _resize(self, extra_heads: int) -> None:
        del self.extra_heads[extra_heads:]
        while len(self.extra_heads) < extra_heads:
            heads = nn.ModuleList(MMDET_MODELS.build(config) for config in self._head_configs)
            self.extra_heads.append(heads.to(self.domains.device).train(self.training))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if (heads := state_dict.get(f'{prefix}domain_heads')) is not None:
            self._resize(max(heads.tolist(), default=0))
            self.domains = self.domains.new_zeros(len(heads), 6)
            self.domain_heads = self.domain_heads.new_zeros(len(heads))
        super()._load_from_state_dict(state_dict, prefix, *args)
