"""Runs DETR's frozen first parts apart from the rest, so that their output can be kept and used again."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from mmclad.speedups.layers import folded_copy, shrunk_mask

# Gives the tensor that is kept under a key, and calls the function only if there is none yet.
Cache = Callable[[str, Callable[[], Tensor]], Tensor]


class FrozenFeatures:
    """The last map of a ``DetrModel``'s backbone, or its encoder's output. Made anew when the weights change.

    Images go through one at a time, so that the result is the same bit for bit with and without a cache.
    """

    def __init__(self, model: Any, with_encoder: bool, dtype: torch.dtype, cache: Cache | None) -> None:
        self._model = model
        self._with_encoder = with_encoder
        self._dtype = dtype
        self._cache = cache

    @torch.no_grad()
    def __call__(self, inputs: Tensor, mask: Tensor) -> Tensor:
        maps = [self._of_image(image[None], inside[None]) for image, inside in zip(inputs, mask, strict=True)]
        return torch.cat(maps).to(inputs.device, torch.float32)

    @contextmanager
    def standing_in(self, inputs: Tensor, mask: Tensor) -> Iterator[None]:
        """Within the block the frozen modules give this batch's result at once. Their forward hooks still run."""
        from transformers.modeling_outputs import BaseModelOutput

        model = self._model
        maps = self(inputs, mask)
        answers: dict[Any, Any] = {model.backbone: [(maps, shrunk_mask(mask, maps))]}
        if self._with_encoder:  # the model then reads only the size of the backbone's map
            answers[model.input_projection] = maps
            answers[model.encoder] = BaseModelOutput(last_hidden_state=maps.flatten(2).mT.contiguous())
        with ExitStack() as stack:
            for module, answer in answers.items():
                module.forward = lambda *_, answer=answer, **__: answer
                stack.callback(delattr, module, 'forward')
            yield

    def _of_image(self, image: Tensor, mask: Tensor) -> Tensor:
        if self._cache is None:
            return self._encode(image, mask)
        key = hashlib.sha256(f'{self._weights_hash} {image.device.type} {image.shape} {int(mask.sum())}'.encode())
        key.update(image.cpu().contiguous().numpy().data)
        return self._cache(key.hexdigest(), lambda: self._encode(image, mask)).to(image.device)

    def _encode(self, image: Tensor, mask: Tensor) -> Tensor:
        model = self._model
        with torch.autocast(image.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            levels = self._backbone(image.to(self._dtype, memory_format=torch.channels_last))
            maps = getattr(levels, 'feature_maps', levels)[-1]
            if not self._with_encoder:
                return maps.to(self._dtype).contiguous()
            maps = model.input_projection.forward(maps).float()
            mask = shrunk_mask(mask, maps)
            places = model.position_embedding(shape=maps.shape, device=maps.device, dtype=maps.dtype, mask=mask)
            # Not through `__call__`: an adapter after the encoder must not get into what is kept.
            tokens = model.encoder.forward(
                inputs_embeds=maps.flatten(2).mT,
                attention_mask=mask.flatten(1),
                spatial_position_embeddings=places.flatten(2).mT,
            )[0]
        return tokens.mT.reshape(maps.shape).to(self._dtype).contiguous()

    @cached_property
    def _backbone(self) -> nn.Module:
        """A copy in the frozen type with channels last, and with the norms of a ResNet folded into its convolutions."""
        backbone = self._model.backbone.model
        config = self._model.config.backbone_config
        is_resnet = re.fullmatch(r'resnet\d*', getattr(config, 'backbone', config.model_type))
        backbone = folded_copy(backbone) if is_resnet else copy.deepcopy(backbone)
        return backbone.eval().to(self._dtype).to(memory_format=torch.channels_last)

    @cached_property
    def _weights_hash(self) -> str:
        """Stands for all that shapes the output, beside the image."""
        model = self._model
        config = self._model.config
        stride = getattr(config.backbone_config, 'output_stride', None)
        digest = hashlib.sha256(
            f'{self._dtype} {config.activation_function} {config.encoder_attention_heads} {stride}'.encode()
        )
        later = (model.input_projection, model.position_embedding, model.encoder) if self._with_encoder else ()
        for module in (model.backbone, *later):
            for tensor in module.state_dict().values():
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()
