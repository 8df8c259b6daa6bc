"""Keeps the detector's outputs near those of a teacher, which runs beside its forward pass."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Annotated, Any

import torch
from mmdet.models import BaseDetector
from mmdet.structures.bbox import bbox_overlaps, get_box_tensor
from mmengine.structures import InstanceData
from pydantic import Field, NonNegativeInt, TypeAdapter, validate_call
from torch import Tensor

from mmclad.datasets.samplers import Images
from mmclad.errors import InputError
from mmclad.methods.base import Batch, Method, Task
from mmclad.models.distillation_losses import DistillationLoss, ImageLabels, without_mistakes
from mmclad.models.outputs import Outputs, Recorder
from mmclad.models.weights import cpu_state
from mmclad.registry import DISTILLATION_LOSSES, METHODS

_PART_NAMES = dict(backbone='a backbone', neck='a neck', rpn='an RPN', roi='a RoI head', dense='a dense head')
# A teacher's box joins the labels from this score, unless it has this IoU with one.
_MERGED_FROM = 0.3
_SAME_OBJECT = 0.7


@METHODS.register_module()
class Distillation(Method):
    """Distils the previous task's detector, as Shmelkov et al. (2017) and Faster ILOD (Peng et al., 2020) do.

    Args:
        losses: Registered distillation losses.
        on: Which images are distilled, for the losses that do not say so themselves.
        guarded: Whether to leave out the teacher's outputs where the labels show them wrong.
        only_new_classes: Whether to distil only in the tasks that bring new classes.
        merged_labels: How many of the teacher's surest boxes join an image's labels, where those lack its classes. This
            is CL-DETR's merging (Liu et al., 2023), without which a DETR's loss would fight the distillation.
    """

    idle_in_first_task = True

    def __init__(
        self,
        losses: list[dict[str, Any]],
        on: Images = 'replayed',
        guarded: bool = False,
        only_new_classes: bool = False,
        merged_labels: int = 0,
    ) -> None:
        self.distiller = Distiller(losses=losses, on=on, guarded=guarded)
        self._only_new_classes = only_new_classes
        self._merged_labels = TypeAdapter(NonNegativeInt).validate_python(merged_labels)
        self._unlabelled: list[int] = []  # the old classes that the task has no labels for

    def setup(self) -> None:
        self.distiller.check_parts(self.run.detector)
        if not any(method.memory_size for method in self.run.methods):
            self.distiller.check_without_replay('Add Replay')

    def start_task(self, task: Task) -> None:
        if task.index and (not self._only_new_classes or task.new_classes):
            self.distiller.start(self.run.detector)
            self.distiller.old_classes = task.old_classes
            self._unlabelled = [label for label in range(task.old_classes) if label not in task.labelled]
            self.distiller.labels_old_classes = not self._unlabelled

    def end_task(self, task: Task) -> None:
        self.distiller.teacher = None

    @torch.no_grad()
    def prepare(self, batch: Batch) -> None:
        teacher = self.distiller.teacher
        images = batch.indices('new')
        if teacher is None or not (self._merged_labels and self._unlabelled and images):
            return
        samples = [batch.samples[index] for index in images]
        found = teacher.predict(batch.inputs[images], [sample.new() for sample in samples], rescale=False)
        for sample, predicted in zip(samples, found, strict=True):
            objects = sample.gt_instances
            sample.gt_instances = merged(objects, predicted.pred_instances, self._unlabelled, self._merged_labels)

    def watch(self) -> AbstractContextManager[None]:
        return self.distiller.watch()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.distiller.losses(batch)

    def state_dict(self) -> dict[str, Any]:
        distiller = self.distiller
        if distiller.teacher is None:
            return {}
        classes = distiller.old_classes, distiller.labels_old_classes
        return dict(teacher=cpu_state(distiller.teacher), classes=classes, unlabelled=self._unlabelled)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.distiller.start(self.run.detector).load_state_dict(state['teacher'])
            self.distiller.old_classes, self.distiller.labels_old_classes = state['classes']
            self._unlabelled = state.get('unlabelled', [])


def merged(objects: InstanceData, found: InstanceData, labels: Sequence[int], most: int) -> InstanceData:
    """An image's objects, and after them the ``most`` surest other ones of these labels that were found."""
    boxes = get_box_tensor(objects.bboxes)
    is_other = ~(bbox_overlaps(found.bboxes.float(), boxes) > _SAME_OBJECT).any(1)
    found = found[is_other & (found.scores >= _MERGED_FROM) & torch.isin(found.labels, found.labels.new_tensor(labels))]
    found = found[found.scores.argsort(descending=True, stable=True)[:most]]
    return InstanceData(
        bboxes=torch.cat([boxes, found.bboxes.float()]), labels=torch.cat([objects.labels, found.labels])
    )


class Distiller:
    """What the ``Distillation`` method and ``DistilledDetector`` share. It does nothing until ``start`` is called."""

    @validate_call
    def __init__(self, losses: Annotated[list[dict[str, Any]], Field(min_length=1)], on: Images, guarded: bool) -> None:
        built: list[DistillationLoss] = list(map(DISTILLATION_LOSSES.build, losses))
        self._losses = [(loss, loss.on or on) for loss in built]
        self._parts = {loss.part for loss in built}
        self._guarded = guarded
        self._recorded = Outputs()
        # A distiller is no module, so the teacher stays out of train mode, DDP and the saved weights.
        self.teacher: BaseDetector | None = None
        self.old_classes: int | None = None  # the teacher knows this many, or else all
        self.labels_old_classes = True  # whether new images have labels for those

    def check_parts(self, detector: BaseDetector) -> None:
        """Refuse a detector that lacks a part to distil."""
        recorder = Recorder.of(detector, self._parts)
        for loss, _ in self._losses:
            if loss.part not in recorder.distillable_parts():
                part = _PART_NAMES[loss.part]
                raise InputError(
                    f'{type(loss).__name__} needs {part}, which {type(detector).__name__} {recorder.why_absent}.'
                )
        if self._guarded and not self._parts & {'rpn', 'roi'}:
            raise InputError('Labels cannot show features to be wrong, so guarded=True needs RPNLoss or RoILoss.')

    def check_without_replay(self, remedy: str) -> None:
        """Refuse losses that are on replayed images, for a run that has none."""
        for loss, images in self._losses:
            if images == 'replayed':
                raise InputError(
                    f"{type(loss).__name__} is on replayed images, and there are none. {remedy}, or set on='new'."
                )

    def start(self, student: BaseDetector) -> BaseDetector:
        """Make a frozen copy of the student the teacher, and return it."""
        self._recorder = Recorder.of(student, self._parts)
        self.teacher = copy.deepcopy(student).requires_grad_(False)
        self.teacher.eval()
        return self.teacher

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Record the student's outputs during its forward pass."""
        if self.teacher is None:
            yield
            return
        with self._recorder.recording() as self._recorded:
            yield

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """A term for each loss, for the pass that was just watched."""
        if self.teacher is None:
            return {}
        distilled = sorted({index for _, images in self._losses for index in batch.indices(images)})
        if distilled:
            student, teacher = self._outputs_to_compare(batch, distilled)
        self._recorded = Outputs()

        terms = {}
        for loss, images in self._losses:
            rows = [distilled.index(index) for index in batch.indices(images)]
            values = loss(student.of_images(rows), teacher.of_images(rows)) if rows else batch.inputs.new_zeros(())
            terms[f'distill_{loss.name}_{images}'] = loss.weight * batch.mean(values, images)
        return terms

    def _outputs_to_compare(self, batch: Batch, images: list[int]) -> tuple[Outputs, Outputs]:
        """The student's and the teacher's, for these images of the batch."""
        student = self._recorded.of_images(images)
        rois = [stage.rois for stage in student.stages]
        teacher = self._recorder.teacher_outputs(self.teacher, batch.inputs, batch.samples, images, rois)
        if self.old_classes is not None:
            student = student.of_classes(self.old_classes)
            teacher = teacher.of_classes(self.old_classes)
        if not self._guarded:
            return student, teacher
        replayed = batch.indices('replayed')
        labels = [
            ImageLabels(batch.samples[index].gt_instances, index in replayed or self.labels_old_classes)
            for index in images
        ]
        return without_mistakes(self.teacher, student, teacher, labels)
