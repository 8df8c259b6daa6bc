"""Elastic weight consolidation (Kirkpatrick et al., 2017), with one anchor and the tasks' importances summed."""

from collections.abc import Iterable
from typing import Any

import torch
from mmdet.models import BaseDetector
from pydantic import NonNegativeFloat, PositiveInt, validate_call
from torch import Tensor

from mmclad.methods import Batch, Method, Task
from mmclad.models.class_layers import fix_statistics, learning_parameters
from mmclad.registry import METHODS


@METHODS.register_module()
class EWC(Method):
    """Holds weights near their earlier values, by their importance on ``images`` (Kirkpatrick et al., 2017)."""

    idle_in_first_task = True

    @validate_call
    def __init__(self, weight: NonNegativeFloat = 1000, images: PositiveInt = 100) -> None:
        self._weight = weight
        self._images = images
        self._importance: dict[str, Tensor] = {}
        self._anchors: dict[str, Tensor] = {}

    def start_task(self, task: Task) -> None:
        now = learning_parameters(self.run.detector)
        # A head's last layer is free in the task that makes it grow.
        self._importance = {
            name: value for name, value in self._importance.items() if name in now and value.shape == now[name].shape
        }
        self._anchors = {name: now[name].detach().clone() for name in self._importance}

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        if not self._anchors:
            return {}
        now = dict(self.run.detector.named_parameters())
        terms = [
            (self._importance[name] * (now[name] - anchor).square()).sum() for name, anchor in self._anchors.items()
        ]
        return dict(ewc=self._weight / 2 * torch.stack(terms).sum())

    def end_task(self, task: Task) -> None:
        for name, fisher in fisher_information(self.run.detector, task.batches(self._images)).items():
            self._importance[name] = fisher + self._importance.get(name, 0)
        self._anchors = {}

    def state_dict(self) -> dict[str, Any]:
        return dict(importance=self._importance, anchors=self._anchors)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = next(self.run.detector.parameters()).device
        self._importance = {name: value.to(device) for name, value in state['importance'].items()}
        self._anchors = {name: value.to(device) for name, value in state['anchors'].items()}


def fisher_information(detector: BaseDetector, batches: Iterable[Batch]) -> dict[str, Tensor]:
    """The empirical Fisher diagonal: the mean square of each weight's gradient of the detection loss."""
    parameters = learning_parameters(detector)
    sums = {name: torch.zeros_like(weight) for name, weight in parameters.items()}
    count = 0
    detector.train()  # some detectors have a loss only then
    fix_statistics(detector)
    for batch in batches:
        loss, _ = detector.parse_losses(detector(batch.inputs, batch.samples, mode='loss'))
        gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
        for total, gradient in zip(sums.values(), gradients, strict=True):
            total.addcmul_(gradient, gradient)
        count += 1
    return {name: total / max(count, 1) for name, total in sums.items()}
