"""Adapts the backbone to the unlabelled footage before any label is used."""

import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, count, islice

import torch
from mmdet.models import BaseDetector
from mmengine.dist import broadcast
from pydantic import NonNegativeInt, PositiveFloat, validate_call
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, cosine_similarity

from mmclad.errors import InputError
from mmclad.methods import Batch, Method, Task
from mmclad.methods.base import Share
from mmclad.methods.pixels import hide, patch_mask
from mmclad.models.class_layers import learning_parameters
from mmclad.registry import METHODS

logger = logging.getLogger(__name__)

_MEASURED = 50
_PATCHES = 7
_HIDDEN = 0.4


@METHODS.register_module()
class DomainPretraining(Method):
    """A first phase on the footage alone, as BioBERT pretrains in its domain (Lee et al., 2020).

    Args:
        statistics: How far the backbone's norm statistics move to those of the footage.
        steps: For so many images, the backbone learns to predict its own earlier features of hidden regions.
        lr: The learning rate of those steps.
    """

    idle_in_first_task = True
    uses_unlabelled = True

    @validate_call
    def __init__(self, statistics: Share = 0.3, steps: NonNegativeInt = 100, lr: PositiveFloat = 1e-5) -> None:
        self._statistics = statistics
        self._steps = steps
        self._lr = lr

    def setup(self) -> None:
        if hasattr(self.run.detector, 'adapters'):
            raise InputError('It changes the backbone, which Adapters keep as it is. Leave one out.')
        if getattr(self.run.detector, 'can_cache', False):
            raise InputError('It changes the backbone, which model.frozen keeps as it is. Leave one out.')

    def start_task(self, task: Task) -> None:
        if not task.unlabelled:
            return
        detector = self.run.detector.eval()
        if self._statistics:
            adapt_statistics(detector, task.unlabelled_batches(_MEASURED), self._statistics)
        passes = (task.unlabelled_batches(self._steps) for _ in count())
        if losses := list(predict_hidden(detector, islice(chain.from_iterable(passes), self._steps), self._lr)):
            logger.debug('The loss on hidden regions went from %.3f to %.3f.', losses[0], losses[-1])
        for value in detector.state_dict().values():  # GPUs round differently, and a teacher is copied from these
            broadcast(value)


@torch.no_grad()
def adapt_statistics(detector: BaseDetector, batches: Iterable[Batch], share: float) -> None:
    """Give each BatchNorm of the backbone, frozen or not, the statistics of a mix with ``share`` of these images."""
    with ExitStack() as hooks:
        for module in detector.modules():
            if getattr(module, 'running_var', None) is not None:
                hooks.enter_context(module.register_forward_pre_hook(_Mixer(module, share)))
        for batch in batches:
            detector.backbone(batch.inputs)


def predict_hidden(detector: BaseDetector, batches: Iterable[Batch], lr: float) -> Iterator[float]:
    """Make a step on each batch, and give its loss. A backbone that is frozen makes none."""
    target = copy.deepcopy(detector).requires_grad_(False)
    # Every rank makes the same steps. Only the weights that get a gradient change.
    optimizer = torch.optim.Adam(learning_parameters(detector).values(), lr)
    for batch in batches:
        loss = hidden_feature_loss(detector, target, batch.inputs)
        if not loss.requires_grad:
            return
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def hidden_feature_loss(student: BaseDetector, target: BaseDetector, inputs: Tensor) -> Tensor:
    """The cosine distance between the last maps of the masked and of the whole image, where it is masked."""
    masked = inputs.clone()
    mask = patch_mask(inputs, _PATCHES, _HIDDEN)
    for image in masked:
        hide(image, mask)
    predicted = student.backbone(masked)[-1]
    wanted = target.backbone(inputs)[-1]
    weights = adaptive_avg_pool2d(mask[None].float(), predicted.shape[-2:])
    return ((1 - cosine_similarity(predicted, wanted)) * weights).sum() / (weights.sum() * len(inputs)).clamp(min=1e-6)


class _Mixer:
    """Updates one norm layer before each image goes through it, so that later layers measure what they will get."""

    def __init__(self, norm: nn.Module, share: float) -> None:
        mean = norm.get_buffer('running_mean')
        variance = norm.get_buffer('running_var')
        self._old = torch.stack([mean, variance + mean.square()])
        self._sums = torch.zeros_like(self._old)
        self._images = 0
        self._share = share

    def __call__(self, norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0].transpose(0, 1).flatten(1)
        self._sums += torch.stack([values.mean(1), values.square().mean(1)])
        self._images += 1
        mean, square = self._old.lerp(self._sums / self._images, self._share)
        norm.get_buffer('running_mean').copy_(mean)
        norm.get_buffer('running_var').copy_((square - mean.square()).clamp(min=0))
