"""Helps a new class with what the class graph knows: a better start for its rows, and a loss on its parents."""

import copy
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from mmdet.models import BaseDetector
from pydantic import NonNegativeFloat, PositiveInt, validate_call
from torch import Tensor
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from mmclad.datasets.class_graph import ClassGraph
from mmclad.errors import InputError, listing
from mmclad.files import portable_path
from mmclad.methods import Batch, Method, Task
from mmclad.models.class_layers import (
    ClassLayer,
    ScoredSamples,
    ScoreRecord,
    box_layers,
    class_layers,
    fix_statistics,
    recording_scores,
)
from mmclad.registry import METHODS

logger = logging.getLogger(__name__)

# A new class starts with this share of its relatives' odds, so that the old classes score nearly as before.
_SHARE_OF_RELATIVES = 0.1
_RANDOM_DEVIATION = 0.01  # as MMDetection starts a classifier
_OTHERS_PER_CALL = 128


@METHODS.register_module()
class NewRows(Method):
    """Sets the heads' rows for a task's new classes, before it trains.

    Args:
        source: ``'relatives'`` copies the mean of the nearest old classes in the class graph. ``'features'`` goes on
            to fit the new rows to the features of their boxes, as a linear probe (Kumar et al., 2022) does.
            ``'random'`` is the control for both.
        images: How many of the task's images the features come from.
        class_graph: A YAML file that extends the packaged graph.
    """

    idle_in_first_task = True

    @validate_call
    def __init__(
        self,
        source: Literal['relatives', 'features', 'random'] = 'features',
        images: PositiveInt = 200,
        class_graph: str | None = None,
    ) -> None:
        self._source = source
        self._images = images
        self._graph_file = class_graph

    def setup(self) -> None:
        self._graph = ClassGraph.load(portable_path(self._graph_file) if self._graph_file else None)

    def start_task(self, task: Task) -> None:
        if not (task.old_classes and task.new_classes):
            return
        detector = self.run.detector
        names = list(self.run.classes[: task.old_classes + task.new_classes])
        new = slice(task.old_classes, len(names))
        if not class_layers(detector, len(names)):  # it can learn the classes all the same
            logger.warning('NewRows cannot tell which layer of %s scores the classes.', type(detector).__name__)
            return
        if self._source == 'random':
            _draw_rows(class_layers(detector, len(names)), new)
            return
        for label, name in list(enumerate(names))[new]:
            relatives = self._graph.relatives(name, names[: task.old_classes])
            logger.info('The relatives of the new class %s are: %s.', name, listing(relatives))
            _copy_rows(detector, len(names), label, list(map(names.index, relatives)), task.old_classes)
        if self._source == 'features':
            _fit_rows(detector, new, task.batches(self._images))


@METHODS.register_module()
class ParentLoss(Method):
    """Also trains the detector to tell the class graph's parents, after Bertinetto et al. (2020). It adds no weights.

    Args:
        weight: The factor of the loss.
        first_task: Whether it acts in the first task too.
        class_graph: A YAML file that extends the packaged graph.
    """

    @validate_call
    def __init__(self, weight: NonNegativeFloat = 1.0, first_task: bool = True, class_graph: str | None = None) -> None:
        self._weight = weight
        self._graph_file = class_graph
        self.idle_in_first_task = not first_task
        self._classes = 0  # how many the detector has in this task
        self._families: list[list[int]] = []  # the labels under each parent
        self._record = ScoreRecord()

    def setup(self) -> None:
        self._graph = ClassGraph.load(portable_path(self._graph_file) if self._graph_file else None)
        detector = self.run.detector  # it may not have all of the run's classes yet
        if not any(class_layers(detector, count + 1) for count in range(len(self.run.classes))):
            raise InputError(f'It cannot tell which layer of {type(detector).__name__} scores the classes.')
        if not self._families_among(self.run.classes):
            raise InputError(
                f'No two of the classes {listing(self.run.classes)} have a parent in common. Add them with class_graph.'
            )

    def start_task(self, task: Task) -> None:
        self._classes = task.old_classes + task.new_classes
        is_idle = self.idle_in_first_task and not task.index
        self._families = [] if is_idle else self._families_among(self.run.classes[: self._classes])

    @contextmanager
    def watch(self) -> Iterator[None]:
        if not self._families:
            yield
            return
        with recording_scores(self.run.detector, class_layers(self.run.detector, self._classes)) as self._record:
            yield

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        record = self._record
        self._record = ScoreRecord()
        if not (calls := record.samples()):
            return {}
        sums, counts = zip(*(_summed_loss(samples, self._families) for samples in calls), strict=True)
        return dict(parent=self._weight * torch.stack(sums).sum() / torch.stack(counts).sum().clamp(min=1))

    def state_dict(self) -> dict[str, Any]:
        return dict(classes=self._classes, families=self._families)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._classes = state['classes']
        self._families = state['families']

    def _families_among(self, names: Sequence[str]) -> list[list[int]]:
        """A parent with one class would repeat the detector's loss, and two with the same classes each other."""
        families = {tuple(map(names.index, members)) for members in self._graph.families(names).values()}
        return [list(labels) for labels in sorted(families) if len(labels) > 1]


@torch.no_grad()
def _draw_rows(layers: Sequence[ClassLayer], new: slice) -> None:
    for layer in (layer for layer in layers if layer.has_background):  # the others' new rows are random already
        layer.module.weight[new] = _RANDOM_DEVIATION * torch.randn(layer.module.weight[new].shape)
        if layer.module.bias is not None:
            layer.module.bias[new] = 0


@torch.no_grad()
def _copy_rows(detector: BaseDetector, classes: int, label: int, relatives: list[int], old_classes: int) -> None:
    for layer in class_layers(detector, classes) if relatives else ():
        for name, parameter in layer.module.named_parameters():
            rows = layer.by_class(parameter)
            rows[label] = rows[relatives].mean(0) + (math.log(_SHARE_OF_RELATIVES) if name == 'bias' else 0)
    # Boxes are refined in much the same way for all classes, so any old class is a better start than none.
    for parameter in (parameter for regressor in box_layers(detector) for parameter in regressor.parameters()):
        rows = parameter.unflatten(0, (classes, -1))
        rows[label] = rows[relatives or slice(old_classes)].mean(0)


def _fit_rows(detector: BaseDetector, new: slice, batches: Iterable[Batch]) -> None:
    """Fit the linear class layers. A convolution has rows for each anchor, and too few boxes for each of those."""
    probed = copy.deepcopy(detector).requires_grad_(False)
    pairs = zip(class_layers(probed, new.stop), class_layers(detector, new.stop), strict=True)
    originals = {layer: original for layer, original in pairs if layer.is_linear}
    if not originals:
        return
    found: dict[ClassLayer, list[tuple[Tensor, Tensor, Tensor]]] = {layer: [] for layer in originals}
    for layer in originals:
        layer.module.requires_grad_(True)
    probed.train()  # some detectors have a loss only then
    fix_statistics(probed)
    for batch in batches:
        with recording_scores(probed, list(originals)) as record:
            probed(batch.inputs, batch.samples, mode='loss')
        for samples in record.samples():
            features = samples.features.detach().flatten(0, -2).float()
            is_new = samples.is_right[:, new]
            is_other = samples.is_wrong[:, new].all(1)
            found[samples.layer].append(_thinned(features, is_new, is_other))
    for layer, parts in found.items():
        if parts:
            _fit_layer(originals[layer], new, *map(torch.cat, zip(*parts, strict=True)))


def _thinned(features: Tensor, is_new: Tensor, is_other: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All samples of new classes and some of the others: their features, labels, and how many each stands for."""
    objects = is_new.any(1).nonzero()[:, 0]
    others = is_other.nonzero()[:, 0]
    drawn = others[torch.randperm(len(others))[:_OTHERS_PER_CALL]]
    counts = features.new_ones(len(objects) + len(drawn))
    counts[len(objects) :] = len(others) / max(len(drawn), 1)
    kept = torch.cat([objects, drawn])
    return features[kept], is_new[kept], counts


def _fit_layer(layer: ClassLayer, new: slice, features: Tensor, is_new: Tensor, counts: Tensor) -> None:
    """Logistic regression of the new rows alone. They are held near their start by the spread of the old weights."""
    weight = layer.module.weight.detach()
    bias = layer.module.bias
    with torch.no_grad():
        logits = layer.module(features)
    rest = torch.cat([logits[:, : new.start], logits[:, new.stop :]], 1).logsumexp(1, keepdim=True)
    targets = torch.cat([is_new, ~is_new.any(1, keepdim=True)], 1).float()
    # Centring speeds up the fit.
    spread = weight[: new.start].std()
    centre = features.mean(0) * (bias is not None)
    change = torch.zeros_like(weight[new], requires_grad=True)
    shift = logits.new_zeros(is_new.shape[1])
    shift.requires_grad_(bias is not None)
    optimizer = torch.optim.LBFGS([change, shift], max_iter=100, line_search_fn='strong_wolfe')
    features = (features - centre) * spread

    def objective() -> Tensor:
        optimizer.zero_grad()
        scores = logits[:, new] + functional.linear(features, change, shift)
        if layer.has_background:
            losses = functional.cross_entropy(torch.cat([scores, rest], 1), targets, reduction='none')
        else:
            losses = functional.binary_cross_entropy_with_logits(scores, targets[:, :-1], reduction='none').sum(1)
        loss = counts @ losses + (change.square().sum() + shift.square().sum()) / 2
        loss.backward()
        return loss

    optimizer.step(objective)
    with torch.no_grad():
        weight[new] += spread * change
        if bias is not None:
            bias[new] += shift - spread * change @ centre


def _summed_loss(samples: ScoredSamples, families: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
    """The loss over all samples and parents, and what a detector of this kind divides its own loss by."""
    logits = samples.logits
    has_background = samples.layer.has_background
    terms = []
    for labels in families:
        is_inside = samples.is_right[:, labels].any(1)
        is_outside = samples.is_wrong[:, labels].all(1)
        log_odds = logits[:, labels].logsumexp(1)
        if has_background:
            others = [label for label in range(logits.shape[1]) if label not in labels]
            log_odds = log_odds - logits[:, others].logsumexp(1)
            losses = functional.binary_cross_entropy_with_logits(log_odds, is_inside.float(), reduction='none')
        else:
            losses = sigmoid_focal_loss(log_odds, is_inside.float())
        terms.append((losses * (is_inside | is_outside)).sum())
    counted = samples.is_right | samples.is_wrong if has_background else samples.is_right
    return torch.stack(terms).sum(), counted.any(1).sum()
