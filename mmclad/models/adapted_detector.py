"""Any of MMDetection's detectors, with adapters for each later domain and a router that picks among them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import torch
from mmdet.models import BaseDetector
from mmdet.registry import MODELS as MMDET_MODELS
from mmdet.structures import DetDataSample
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from mmclad.models.adapters import AdapterKind, last_layer
from mmclad.models.class_layers import fix_statistics, learning_parameters
from mmclad.registry import ADAPTERS, MODELS

# A thumbnail shows light and weather, and costs a fraction of the detector's own pass.
THUMBNAIL = (128, 224)
MOST_CHANNELS = 256
# A few hundred images cannot fix a whole covariance, so it is taken half way to its diagonal.
_SHRINKAGE = 0.5


@MODELS.register_module()
class AdaptedDetector(BaseDetector):
    """A detector of the type ``detector`` with adapters for each later domain. Its weights keep their names.

    Domain 0 is the detector without adapters. Only the newest domain learns, so its adapters stay attached, except
    while an image of another domain is predicted. Loading a state dict sets the number of domains.
    """

    def __new__(cls, detector: str | None = None, **arguments: Any) -> 'AdaptedDetector':
        return object.__new__(mixed_into(cast(type, cls), MMDET_MODELS.get(detector)) if detector else cls)

    def __init__(self, detector: str, adapters: list[dict[str, Any]], **arguments: Any) -> None:
        super().__init__(**arguments)
        modules = {name: module for name, module in self.named_modules() if name}
        kinds: list[AdapterKind] = list(map(ADAPTERS.build, adapters))
        frozen = getattr(self, 'frozen_parts', ())
        encoder = getattr(self, 'encoder_name', 'encoder')
        self._places = [(name, kind) for kind in kinds for name in kind.places(modules, encoder, frozen)]
        self._hooks: list[RemovableHandle] = []
        self.adapters = nn.ModuleList()
        self.router = Router()
        self.forced_domain: int | None = None  # in place of the router's choice

    def resize(self, later_domains: int) -> None:
        """Keep adapters for so many domains after the first. Adding one freezes all earlier weights."""
        del self.adapters[later_domains:]
        while len(self.adapters) < later_domains:
            self.requires_grad_(False).zero_grad()  # an optimizer would still follow an old gradient
            adapters = nn.ModuleList(kind.build(self.get_submodule(name)) for name, kind in self._places)
            self.adapters.append(adapters.to(self.router.means.device))
        self._attach(later_domains)

    def train(self, mode: bool = True) -> 'AdaptedDetector':
        super().train(mode)
        if self.adapters:
            fix_statistics(self)
        return self

    def scene_features(self, inputs: Tensor) -> Tensor:
        """The features that the router goes by, which no adapter changes."""
        with self._as_domain(0):
            return scene_features(self.backbone, inputs)

    def route(self, inputs: Tensor) -> Tensor:
        """The domain of each image."""
        if self.forced_domain is not None or len(self.router.means) < 2:
            return torch.full((len(inputs),), self.forced_domain or 0)
        return self.router(self.scene_features(inputs)).cpu()

    def predict(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], **options: Any) -> list[Any]:
        domains = self.route(batch_inputs)
        found: dict[int, DetDataSample] = {}
        for domain in domains.unique().tolist():
            images = (domains == domain).nonzero()[:, 0].tolist()
            with self._as_domain(domain):
                results = super().predict(batch_inputs[images], [batch_data_samples[at] for at in images], **options)
            found.update(zip(images, results, strict=True))
        return [found[image] for image in range(len(domains))]

    @contextmanager
    def _as_domain(self, domain: int) -> Iterator[None]:
        # Even without gradients, torch picks kernels by which weights learn, and so an old domain's bits would change.
        learning = learning_parameters(self).values()
        self.requires_grad_(False)
        self._attach(domain)
        try:
            yield
        finally:
            for parameter in learning:
                parameter.requires_grad_()
            self._attach(len(self.adapters))

    def _attach(self, domain: int) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if domain == 0:
            return
        for (name, _), adapter in zip(self._places, self.adapters[domain - 1].children(), strict=True):
            module = self.get_submodule(name)
            # Before other hooks, so that distillation sees the adapted output.
            self._hooks.append(module.register_forward_hook(partial(_adapt, adapter, last_layer(module)), prepend=True))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        keys = (key.removeprefix(f'{prefix}adapters.') for key in state_dict if key.startswith(f'{prefix}adapters.'))
        self.resize(len({key.partition('.')[0] for key in keys}))
        super()._load_from_state_dict(state_dict, prefix, *args)


class Router(nn.Module):
    """Picks each image's domain. Loading a state dict sets its size, and one without a router leaves it empty."""

    means: Tensor
    scatter: Tensor  # about each domain's own mean, summed over all images
    directions: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ('means', 'scatter', 'directions'):
            self.register_buffer(name, torch.zeros(0))

    def add_domain(self, features: Tensor) -> None:
        """Learn one more domain from the features of its images."""
        mean = features.mean(0, keepdim=True)
        is_first = not len(self.means)
        self.scatter = (features - mean).T @ (features - mean) + (0 if is_first else self.scatter)
        self.means = mean if is_first else torch.cat([self.means, mean])
        # The floor keeps a channel that was silent in training from deciding alone.
        variances = self.scatter.diagonal().double()
        floor = 0.01 * variances.mean() + 1e-12
        shrunk = self.scatter.double().lerp(variances.diag(), _SHRINKAGE) + floor * torch.ones_like(variances).diag()
        self.directions = torch.linalg.solve(shrunk, (self.means - self.means.mean(0)).T.double()).T.float()

    def forward(self, features: Tensor) -> Tensor:
        """The likeliest domain for each row of features, with equal priors."""
        halfway = (self.means + self.means.mean(0)) / 2
        return ((features[:, None] - halfway) * self.directions).sum(2).argmax(1)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, buffer.new_zeros(state_dict.setdefault(prefix + name, buffer.new_zeros(0)).shape))
        super()._load_from_state_dict(state_dict, prefix, *args)


def scene_features(backbone: nn.Module, inputs: Tensor) -> Tensor:
    """Each of the backbone's maps, averaged over a thumbnail of each image."""
    thumbnails = [functional.interpolate(_unpadded(image)[None], THUMBNAIL, mode='area') for image in inputs]
    means = [level.float().mean((2, 3)) for level in backbone(torch.cat(thumbnails))]
    return torch.cat([functional.adaptive_avg_pool1d(mean, min(mean.shape[1], MOST_CHANNELS)) for mean in means], dim=1)


def _unpadded(image: Tensor) -> Tensor:
    inside = (image != 0).any(0)  # padding is exactly zero
    height, width = (len(used) - int(used.flip(0).byte().argmax()) for used in (inside.any(1), inside.any(0)))
    return image[:, :height, :width]


@cache
def mixed_into(addition: Any, detector: Any) -> Any:
    """A type of detector with the methods of ``addition`` before its own."""
    return type(detector.__name__, (addition, detector), {})


def _adapt(adapter: nn.Module, layer: nn.Module, module: nn.Module, inputs: tuple[Any, ...], outputs: Any) -> Any:
    if hasattr(outputs, 'last_hidden_state'):  # an encoder or decoder of transformers
        return replace(outputs, last_hidden_state=_adapt(adapter, layer, module, inputs, outputs.last_hidden_state))
    if isinstance(outputs, tuple | list):  # a neck's levels share one adapter
        return type(outputs)(_adapt(adapter, layer, module, inputs, level) for level in outputs)
    # timm has a LayerNorm for maps, and blocks that end in a linear layer and give maps.
    is_last = isinstance(layer, nn.Linear | nn.LayerNorm) and not isinstance(layer, LayerNorm2d)
    axis = -1 if is_last and outputs.shape[-1] == layer.get_parameter('weight').shape[0] else 1
    return adapter(outputs.movedim(axis, -1), inputs[0] if inputs else None).movedim(-1, axis).to(outputs.dtype)
