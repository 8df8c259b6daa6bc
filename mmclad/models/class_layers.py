"""Finds a detector's parts: the layers that have rows for each class, and those that training changes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from mmdet.models import BaseDetector, BBoxHead
from mmdet.models.layers import NormedLinear
from torch import Tensor, nn

_SCORING = re.compile(r'cls|class|score')
_WITHOUT_CLASSES = {'backbone', 'neck', 'rpn_head'}


@dataclass(frozen=True)
class ClassLayer:
    """A layer that scores each class. A linear one may have a last row for the background, which implies a softmax."""

    module: nn.Linear | nn.Conv2d
    classes: int

    @property
    def has_background(self) -> bool:
        """Whether the scores go through a softmax, and not each through a sigmoid."""
        return isinstance(self.module, nn.Linear) and self.module.out_features > self.classes

    @property
    def is_linear(self) -> bool:
        """Whether a score is one row times the input. A cosine classifier's is not."""
        return isinstance(self.module, nn.Linear) and not isinstance(self.module, NormedLinear)

    def by_class(self, parameter: Tensor) -> Tensor:
        """A view of the weight or bias that is indexed by class. A convolution repeats the classes for each anchor."""
        if isinstance(self.module, nn.Linear):
            return parameter
        return parameter.unflatten(0, (-1, self.classes)).transpose(0, 1)

    def by_sample(self, scores: Tensor) -> Tensor:
        """The layer's output with a row for each RoI, query or anchor."""
        if isinstance(self.module, nn.Linear):
            return scores.flatten(0, -2)
        return scores.permute(0, 2, 3, 1).reshape(-1, self.classes)


def class_layers(detector: nn.Module, classes: int) -> list[ClassLayer]:
    """The layers that score the classes, told by their names and sizes."""
    layers = []
    for name, module in detector.named_modules():
        path = name.split('.')
        if _WITHOUT_CLASSES.intersection(path):
            continue
        last = next((part for part in reversed(path) if not part.isdigit()), '')
        is_linear = isinstance(module, nn.Linear) and module.out_features in (classes, classes + 1)
        is_dense = isinstance(module, nn.Conv2d) and not module.out_channels % classes
        if (is_linear and _SCORING.search(name)) or (is_dense and _SCORING.search(last)):
            layers.append(ClassLayer(module, classes))
    return layers


def box_layers(detector: nn.Module) -> list[nn.Linear]:
    """The R-CNN box regressors that have four rows for each class."""
    heads = (module for module in detector.modules() if isinstance(module, BBoxHead))
    return [head.fc_reg for head in heads if head.with_reg and not head.reg_class_agnostic]


@dataclass(frozen=True)
class ScoredSamples:
    """One call of a class layer, with what the detector's loss asks of each score. Rows are as in ``by_sample``."""

    layer: ClassLayer
    features: Tensor  # the layer's input, as it came
    logits: Tensor
    is_right: Tensor  # the sample is of this class
    is_wrong: Tensor  # it is not. A sample that the loss ignores is neither


@dataclass
class ScoreRecord:
    """The calls of the class layers during one pass of the detector, and that pass's loss."""

    calls: list[tuple[ClassLayer, Tensor, Tensor]] = field(default_factory=list)
    loss: Tensor | None = None

    def samples(self) -> list[ScoredSamples]:
        """Read each sample's label from the gradient, which raises the right class's score and lowers the others.

        So no detector's assigner has to be known, or run twice.
        """
        calls = [call for call in self.calls if call[2].requires_grad]
        if self.loss is None or not calls:
            return []
        gradients = torch.autograd.grad(self.loss, [call[2] for call in calls], retain_graph=True, allow_unused=True)
        return [
            ScoredSamples(layer, features, *map(layer.by_sample, (scores.float(), gradient < 0, gradient > 0)))
            for (layer, features, scores), gradient in zip(calls, gradients, strict=True)
            if gradient is not None
        ]


@contextmanager
def recording_scores(detector: BaseDetector, layers: Sequence[ClassLayer]) -> Iterator[ScoreRecord]:
    """Fill a record while the detector works out its losses."""
    record = ScoreRecord()

    def note_call(layer: ClassLayer, module: nn.Module, inputs: Any, scores: Tensor) -> None:
        record.calls.append((layer, inputs[0], scores))

    def note_loss(module: nn.Module, inputs: Any, losses: dict[str, Any]) -> None:
        record.loss = detector.parse_losses(losses)[0]

    with ExitStack() as hooks:
        hooks.enter_context(detector.register_forward_hook(note_loss))
        for layer in layers:
            hooks.enter_context(layer.module.register_forward_hook(partial(note_call, layer)))
        yield record


def is_statistic(name: str) -> bool:
    """Whether a key of a state dict is one of BatchNorm's running statistics."""
    return name.endswith(('.running_mean', '.running_var'))


def learning_parameters(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that get gradients, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def learning_state(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that learn and BatchNorm's statistics. Changing these tensors changes the model."""
    parameters = {name: parameter.detach() for name, parameter in learning_parameters(model).items()}
    return parameters | {name: buffer for name, buffer in model.named_buffers() if is_statistic(name)}


def fix_statistics(model: nn.Module) -> None:
    """Has BatchNorm use the statistics that it predicts with, until ``train`` is called again."""
    for module in model.modules():
        if getattr(module, 'track_running_stats', False):
            module.eval()
