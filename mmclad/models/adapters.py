"""The kinds of adapter. Each changes the output of some modules, and is the identity until it is trained."""

import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt, validate_call
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from mmclad.config.schema import Names
from mmclad.errors import InputError, suggestion
from mmclad.registry import ADAPTERS

Modules = dict[str, nn.Module]
NORMS = (nn.modules.batchnorm._BatchNorm, nn.GroupNorm, nn.LayerNorm)
_LINEAR = (nn.Conv2d, nn.Linear)


class AdapterKind:
    """Finds the modules that one kind of adapter attaches to, and builds an adapter for each.

    ``at`` lists module names. In each part of a name, ``*``, ``?`` and ``[234]`` work as in a shell.
    """

    def __init__(self, at: list[str] | None) -> None:
        self._at = at

    def places(self, modules: Modules, encoder: str, frozen: Sequence[str]) -> Modules:
        """The modules that get an adapter, by name. Of the ``frozen`` parts, only the last one's output can."""
        for pattern in self._at or ():
            if not _matching(modules, [pattern]):
                raise InputError(f'The detector has no module "{pattern}". {suggestion(pattern, modules)}')
        found = self._within(_matching(modules, self._at or self._default(modules, encoder)))
        closed = tuple(f'{name}.' for name in frozen)
        places = {name: module for name, module in found if name in frozen[-1:] or not f'{name}.'.startswith(closed)}
        if not places:
            raise InputError(f'{type(self).__name__} finds nothing to attach to. Name modules in its `at`.')
        return places

    def build(self, module: nn.Module) -> 'Adapter':
        """A new adapter for this module."""
        raise NotImplementedError

    def _default(self, modules: Modules, encoder: str) -> list[str]:
        return ['*']

    def _within(self, matched: Modules) -> Iterator[tuple[str, nn.Module]]:
        yield from matched.items()


@ADAPTERS.register_module()
class Bottleneck(AdapterKind):
    """A small residual network after a few of the detector's layers, as in K-Adapter (Wang et al., 2021)."""

    @validate_call
    def __init__(self, at: Names | None = None, width: PositiveInt = 32) -> None:
        super().__init__(at)
        self._width = width

    def build(self, module: nn.Module) -> 'Adapter':
        return BottleneckAdapter(_channels(module), self._width)

    def _default(self, modules: Modules, encoder: str) -> list[str]:
        return ['backbone.layer[234]', 'backbone.stages.[123].blocks.1', 'neck', encoder]


@ADAPTERS.register_module()
class RepCali(AdapterKind):
    """Adds a learned offset to the encoder's output, or else the neck's. ``strength`` is RepCali's lambda."""

    @validate_call
    def __init__(self, at: Names | None = None, strength: PositiveFloat = 1.0) -> None:
        super().__init__(at)
        self._strength = strength

    def build(self, module: nn.Module) -> 'Adapter':
        return OffsetAdapter(_channels(module), self._strength)

    def _default(self, modules: Modules, encoder: str) -> list[str]:
        return [encoder if encoder in modules else 'neck']


@ADAPTERS.register_module()
class LoRA(AdapterKind):
    """A low-rank update of each convolution and linear layer within the modules (Hu et al., 2022)."""

    @validate_call
    def __init__(self, at: Names | None = None, rank: PositiveInt = 4) -> None:
        super().__init__(at)
        self._rank = rank

    def build(self, module: nn.Module) -> 'Adapter':
        assert isinstance(module, _LINEAR)
        return LowRankAdapter(module, self._rank)

    def _within(self, matched: Modules) -> Iterator[tuple[str, nn.Module]]:
        return ((name, layer) for name, layer in _layers(matched) if isinstance(layer, _LINEAR))


@ADAPTERS.register_module()
class BiasAndScale(AdapterKind):
    """A learned shift for each layer with a bias within the modules, and a learned scale for each norm."""

    @validate_call
    def __init__(self, at: Names | None = None) -> None:
        super().__init__(at)

    def build(self, module: nn.Module) -> 'Adapter':
        return AffineAdapter(_channels(module), scales=isinstance(module, NORMS))

    def _within(self, matched: Modules) -> Iterator[tuple[str, nn.Module]]:
        return ((name, layer) for name, layer in _layers(matched) if layer.bias is not None)


class Adapter(nn.Module):
    """Changes one module's output.

    It holds bare parameters, not layers. The fast paths swap the forward pass of layers, and would otherwise treat a
    loaded adapter differently from one that is added during the run.
    """

    def forward(self, features: Tensor, inputs: Tensor) -> Tensor:
        """Adapt ``features``, a module's output with its channels last. ``inputs`` is what the module was given."""
        raise NotImplementedError


class BottleneckAdapter(Adapter):
    """Adds the output of a narrow two-layer network."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.down = _random(width, channels)
        self.down_bias = _zeros(width)
        self.up = _zeros(channels, width)
        self.up_bias = _zeros(channels)

    def forward(self, features: Tensor, inputs: Tensor) -> Tensor:
        hidden = functional.gelu(functional.linear(features, self.down, self.down_bias))
        return features + functional.linear(hidden, self.up, self.up_bias)


class OffsetAdapter(Adapter):
    """Adds one normalised embedding to every position. The norm's gain starts at 0."""

    def __init__(self, channels: int, strength: float) -> None:
        super().__init__()
        self.strength = strength
        self.embedding = nn.Parameter(torch.randn(channels))
        self.gain = _zeros(channels)
        self.bias = _zeros(channels)

    def forward(self, features: Tensor, inputs: Tensor) -> Tensor:
        offset = functional.layer_norm(self.embedding, self.embedding.shape, self.gain, self.bias)
        return features + self.strength * offset


class LowRankAdapter(Adapter):
    """Adds a low-rank function of the layer's input."""

    def __init__(self, layer: nn.Conv2d | nn.Linear, rank: int) -> None:
        super().__init__()
        self.geometry: Any = (layer.stride, layer.padding, layer.dilation) if isinstance(layer, nn.Conv2d) else None
        outputs, inputs, *kernel = layer.weight.shape
        self.down = _random(rank, inputs * getattr(layer, 'groups', 1), *kernel)
        self.up = _zeros(outputs, rank)

    def forward(self, features: Tensor, inputs: Tensor) -> Tensor:
        if self.geometry:
            hidden = functional.conv2d(inputs, self.down, None, *self.geometry).movedim(1, -1)
        else:
            hidden = functional.linear(inputs, self.down)
        return features + functional.linear(hidden, self.up)


class AffineAdapter(Adapter):
    """Shifts each channel, and scales it after a norm, as training the layer's bias and scale would."""

    def __init__(self, channels: int, scales: bool) -> None:
        super().__init__()
        self.shift = _zeros(channels)
        self.scale = _zeros(channels) if scales else None

    def forward(self, features: Tensor, inputs: Tensor) -> Tensor:
        return (features if self.scale is None else features * (1 + self.scale)) + self.shift


def last_layer(module: nn.Module) -> nn.Module:
    """A module's last layer with weights, which tells the width and layout of its output."""
    if not (layers := [layer for _, layer in _layers({'': module})]):
        raise InputError(f'An adapter cannot follow a {type(module).__name__}, which has no layer with weights.')
    return layers[-1]


def _channels(module: nn.Module) -> int:
    return last_layer(module).get_parameter('weight').shape[0]


def _matching(modules: Modules, patterns: list[str]) -> Modules:
    def fits(name: str, pattern: str) -> bool:
        return name.count('.') == pattern.count('.') and all(map(fnmatchcase, name.split('.'), pattern.split('.')))

    return {name: module for name, module in modules.items() if any(fits(name, pattern) for pattern in patterns)}


def _layers(modules: Modules) -> Iterator[tuple[str, nn.Module]]:
    for prefix, module in modules.items():
        for name, layer in module.named_modules(prefix=prefix):
            # torch's attention uses that kind's weights without calling it, so no hook would run.
            is_called = not isinstance(layer, NonDynamicallyQuantizableLinear)
            if isinstance(layer, (*_LINEAR, *NORMS)) and layer.weight is not None and is_called:
                yield name, layer


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape))


def _random(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) / math.sqrt(math.prod(shape[1:])))
