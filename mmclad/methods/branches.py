"""Learns new classes in a branch of their own, so that the old ones stay exactly as they were."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field, validate_call

import mmclad.models.branched_detector  # noqa: F401
from mmclad.config.options import entries
from mmclad.errors import InputError
from mmclad.methods import Method, Task, TrainingData
from mmclad.methods.distillation import Distillation
from mmclad.registry import METHODS


@METHODS.register_module()
class Branches(Method):
    """Gives each task's new classes a small dense head on the frozen backbone, as K-Adapter adds knowledge.

    A task that brings classes trains their branch alone. Any other trains the parts whose classes it has labels for.
    List it after ``Replay``.

    Args:
        groups: For each branch, the ``first_label`` of its classes. ``stride`` (16) is that of the finest map that it
            reads, and ``width`` (64) counts its channels.
    """

    @validate_call
    def __init__(self, groups: Annotated[list[dict[str, int]], Field(min_length=1)]) -> None:
        self._groups = groups
        self._learning: list[range] = []

    def configure_model(self, model: dict[str, Any]) -> None:
        if model['type'] in ('AdaptedDetector', 'ExpandingRCNN'):
            raise InputError('It cannot join Adapters or HeadExpansion. Leave one out.')
        if model['type'] != 'BranchedDetector':
            model.update(type='BranchedDetector', detector=model['type'])
        classes = max(count for keys, count in entries(model) if keys[-1] == 'num_classes')
        model['branches'] = dict(groups=self._groups, num_classes=classes)

    def setup(self) -> None:
        if any(isinstance(method, Distillation) for method in self.run.methods):
            raise InputError('It freezes what Distillation would hold in place. Leave one out.')

    def start_task(self, task: Task) -> None:
        self._learning = self.run.detector.learning_groups(task.labelled, task.new_classes)
        if task.index and task.new_classes and self._learning[0].start != task.old_classes:
            raise InputError(f'"{task.name}" brings classes, so Branches needs a first_label of {task.old_classes}.')

    def training_data(self, data: TrainingData) -> TrainingData:
        self.run.detector.let_learn(self._learning)
        labels = [label for group in self._learning for label in group]
        return replace(data, replayed=[frame for frame in data.replayed if np.isin(frame.labels, labels).any()])

    def state_dict(self) -> dict[str, Any]:
        return dict(learning=[[group.start, group.stop] for group in self._learning])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._learning = [range(*bounds) for bounds in state['learning']]
