"""Freezes the detector after the first task, and trains a few parameters of adapters for each later one."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, validate_call

import mmclad.models.adapted_detector  # noqa: F401
from mmclad.errors import InputError, as_input_error
from mmclad.methods import HeldOut, Method, Task
from mmclad.registry import METHODS

_PROBE_SIZE = (128, 160)


@METHODS.register_module()
class Adapters(Method):
    """Trains a set of adapters for each domain after the first, and a router that picks each image's set."""

    idle_in_first_task = True
    learns_new_classes = False

    @validate_call
    def __init__(self, adapters: Annotated[list[dict[str, Any]], Field(min_length=1)] | None = None) -> None:
        self._adapters = adapters or [dict(type='LoRA')]
        self._names: list[str] = []  # of the detector's domains. A name that was taught again is there again

    def configure_model(self, model: dict[str, Any]) -> None:
        if model['type'] == 'ExpandingRCNN':
            raise InputError('It routes images, as HeadExpansion does. Leave one out.')
        if model['type'] != 'AdaptedDetector':
            model.update(type='AdaptedDetector', detector=model['type'])
        model['adapters'] = self._adapters

    @torch.no_grad()
    def setup(self) -> None:
        trial = copy.deepcopy(self.run.detector)
        trial.resize(1)
        trial.eval()
        with as_input_error('An adapter does not fit its module'):
            trial.extract_feat(trial.router.means.new_zeros(1, 3, *_PROBE_SIZE))

    def start_task(self, task: Task) -> None:
        detector = self.run.detector
        detector.resize(len(self._names))
        if earlier := self._newest(task.name):
            detector.adapters[-1].load_state_dict(detector.adapters[earlier - 1].state_dict())

    def end_task(self, task: Task) -> None:
        router = self.run.detector.router
        router.add_domain(router.means.new_tensor(task.describe(self.run.detector.scene_features)))
        self._names.append(task.name)

    def extra_rows(self, held_out: Sequence[HeldOut]) -> dict[str, list[float | None]]:
        detector = self.run.detector
        accuracy = []
        perfect = []
        for domain in held_out:
            routed = np.array(self._names)[domain.describe(detector.route).astype(int)]
            accuracy.append(100 * float(np.mean(routed == domain.name)))
            detector.forced_domain = self._newest(domain.name)
            perfect.append(domain.score())
            detector.forced_domain = None
        return {'router accuracy': [*accuracy], 'with a perfect router': perfect}

    def state_dict(self) -> dict[str, Any]:
        return dict(names=self._names)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._names = state['names']

    def inherit(self, state: dict[str, Any], parent: Path) -> None:
        if not state:
            raise InputError(f'{parent} has no router for its domains. Train or import it with Adapters too.')
        super().inherit(state, parent)

    def _newest(self, name: str) -> int:
        return max((domain for domain, taught in enumerate(self._names) if taught == name), default=0)
