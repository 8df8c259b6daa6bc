"""Keeps the detector's outputs near those that it gave after the previous task."""

from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from mmclad.datasets.samplers import Images
from mmclad.methods import Batch, Method, Task
from mmclad.methods.distiller import Distiller
from mmclad.models.weights.files import cpu_state
from mmclad.registry import METHODS


@METHODS.register_module()
class Distillation(Method):
    """Distils the previous task's detector, as Shmelkov et al. (2017) and Faster ILOD (Peng et al., 2020) do.

    Args:
        losses: Registered distillation losses.
        on: Which images are distilled, for the losses that do not say so themselves.
        guarded: Whether to leave out the teacher's outputs where the labels show them wrong.
        only_new_classes: Whether to distil only in the tasks that bring new classes.
    """

    idle_in_first_task = True

    def __init__(
        self,
        losses: list[dict[str, Any]],
        on: Images = 'replayed',
        guarded: bool = False,
        only_new_classes: bool = False,
    ) -> None:
        self.distiller = Distiller(losses=losses, on=on, guarded=guarded)
        self._only_new_classes = only_new_classes

    def setup(self) -> None:
        self.distiller.check_parts(self.run.detector)
        if not any(method.memory_size for method in self.run.methods):
            self.distiller.check_without_replay('Add Replay')

    def start_task(self, task: Task) -> None:
        if task.index and (not self._only_new_classes or task.new_classes):
            self.distiller.start(self.run.detector)
            self.distiller.old_classes = task.old_classes
            self.distiller.labels_old_classes = set(range(task.old_classes)) <= set(task.labelled)

    def end_task(self, task: Task) -> None:
        self.distiller.teacher = None

    def watch(self) -> AbstractContextManager[None]:
        return self.distiller.watch()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.distiller.losses(batch)

    def state_dict(self) -> dict[str, Any]:
        distiller = self.distiller
        if distiller.teacher is None:
            return {}
        return dict(teacher=cpu_state(distiller.teacher), classes=(distiller.old_classes, distiller.labels_old_classes))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.distiller.start(self.run.detector).load_state_dict(state['teacher'])
            self.distiller.old_classes, self.distiller.labels_old_classes = state['classes']
