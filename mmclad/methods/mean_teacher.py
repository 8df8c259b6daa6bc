"""Learns from frames without labels: an average of the student labels them."""

import copy
import logging
import math
from dataclasses import replace
from typing import Annotated, Any

import torch
from mmdet.models import DETR, BaseDetector
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.dist import all_reduce, broadcast
from mmengine.structures import InstanceData
from pydantic import Field, validate_call
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from mmclad.errors import InputError
from mmclad.methods import Batch, Method, Task, TrainingData
from mmclad.methods.base import Share
from mmclad.methods.pixels import box_mask, hide, patch_mask, picture, unpadded
from mmclad.methods.pseudo_labels import CONFIDENT, ClassThresholds, CollapseWatch, split_by_confidence
from mmclad.models.class_layers import is_statistic, learning_state
from mmclad.registry import METHODS

logger = logging.getLogger(__name__)
_UPDATES = 100  # of the teacher in a task. More would cost time and hardly change the average
_AVERAGED = 0.15  # the share of a task's steps that the teacher mostly averages over
_CHECKED = 0.3  # the share of labelled images that the teacher is tried on, to set its thresholds
_TOTALS = ('checked', 'unlabelled', 'confident', 'labels')  # what a step counts: two kinds of image, and of box
_PATCHES = 16  # across the shorter side, so that most objects keep some of their pixels


@METHODS.register_module()
class MeanTeacher(Method):
    """The mean teacher of Tarvainen and Valpola (2017), which labels for a detector as in Liu et al. (2021).

    The teacher labels an unlabelled image as the pipeline made it, and the student sees all images strongly augmented.
    The task ends with the teacher's weights. Tasks without unlabelled frames are left as they are.

    Args:
        share: How much of each batch is unlabelled. With 0 it is the control: augmentation and averaging alone.
        burn_in: The share of the steps that use labelled images alone, so that the teacher starts out better.
        precision: The share of a class's labels that should be right, as judged on the labelled images.
        thresholds: The lowest and the highest score from which a class's boxes become labels. At 1, none do.
    """

    idle_in_first_task = True
    uses_unlabelled = True

    @validate_call
    def __init__(
        self,
        share: Share = 0.5,
        burn_in: Annotated[float, Field(ge=0, lt=1)] = 0.5,
        precision: Share = 0.8,
        thresholds: tuple[Share, Share] = (0.4, 1),
    ) -> None:
        if thresholds[0] > thresholds[1]:
            raise InputError(f'thresholds are the lowest and then the highest, and not {thresholds}.')
        self._share = share
        self._burn_in = burn_in
        self._precision = precision
        self._limits = thresholds
        self._teacher: BaseDetector | None = None
        self._resumed: dict[str, Any] = {}

    def training_data(self, data: TrainingData) -> TrainingData:
        if not data.unlabelled:
            return data
        self._start_teacher()  # here, since other methods may have reshaped the detector in `start_task`
        size = self.run.batch_size
        places = min(math.ceil(self._share * size), size - (self._share < 1 < size))
        return replace(data, unlabelled_per_batch=places, burn_in=self._burn_in)

    def prepare(self, batch: Batch) -> None:
        if self._teacher is None:
            return
        draws = torch.rand(len(batch.samples)).tolist()
        unlabelled = batch.unlabelled
        is_true = [self._share and not sample.get('model_labelled') for sample in batch.samples]
        shown = [at for at, draw in enumerate(draws) if at in unlabelled or (is_true[at] and draw < _CHECKED)]
        for index, found in zip(shown, self._detect(batch, shown) if shown else (), strict=True):
            if index in unlabelled:
                self._label(batch, index, found)
            else:
                sample = batch.samples[index]
                self._counts += self._thresholds.count(found, sample.gt_instances, sample.get('ignored_instances'))
                self._totals['checked'] += 1
        for index in range(len(batch.samples)):
            with picture(self.run.detector, batch, index) as pixels:
                pixels.copy_(strongly_augmented(pixels))

    @torch.no_grad()
    def after_step(self, step: int, steps: int) -> None:
        if self._teacher is None:
            return
        self._take_counts()
        interval = max(steps // _UPDATES, 1)
        if step % interval and step < steps:
            return
        student = learning_state(self.run.detector)
        teacher = self._teacher.state_dict()
        for name, now in student.items():
            teacher[name].lerp_(now, 1 - math.exp(-interval / (_AVERAGED * steps)))
            if is_statistic(name):  # each rank has its own, and a resume would give all the first rank's
                broadcast(teacher[name])
            if step == steps:
                now.copy_(teacher[name])

    def end_task(self, task: Task) -> None:
        if self._teacher is not None and self._share:
            thresholds = (round(value, 2) for value in self._thresholds.values.tolist())
            logger.debug("The teacher's thresholds: %s.", dict(zip(self.run.classes, thresholds, strict=False)))
            if not self._has_labelled:
                logger.warning('The teacher was sure of no object in the footage, so that taught little. Label some.')
        self._teacher = None
        self._resumed = {}

    def state_dict(self) -> dict[str, Any]:
        if self._teacher is None:
            return self._resumed
        teacher = self._teacher.state_dict()
        weights = {name: teacher[name].cpu() for name in learning_state(self.run.detector)}
        counted = dict(histogram=self._thresholds.histogram, watch=vars(self._watch), has_labelled=self._has_labelled)
        return dict(teacher=weights, **counted)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resumed = state

    def _start_teacher(self) -> None:
        student = self.run.detector
        state = self._resumed
        teacher = copy.deepcopy(student).requires_grad_(False)
        teacher.eval()
        self._teacher = teacher
        if hasattr(teacher, 'forced_domain'):  # the router does not know the new domain yet
            teacher.forced_domain = len(teacher.adapters)
        self._thresholds = ClassThresholds(len(self.run.classes), self._precision, self._limits, _unproven(student))
        self._watch = CollapseWatch(**state.get('watch', {}))
        self._has_labelled = state.get('has_labelled', False)
        if state:
            self._thresholds.restore(state['histogram'])
            for name, value in teacher.state_dict().items():
                value.copy_(state['teacher'].get(name, value))
        self._counts = torch.zeros_like(self._thresholds.histogram)
        self._totals = dict.fromkeys(_TOTALS, 0)
        self._resumed = {}

    @torch.no_grad()
    def _detect(self, batch: Batch, indices: list[int]) -> list[InstanceData]:
        assert self._teacher is not None
        samples = [DetDataSample(metainfo=batch.samples[index].metainfo) for index in indices]
        found = self._teacher.predict(batch.inputs[indices], samples, rescale=False)
        return [sample.pred_instances for sample in found]

    def _label(self, batch: Batch, index: int, found: InstanceData) -> None:
        sample = batch.samples[index]
        sample.gt_instances, sample.ignored_instances = split_by_confidence(found, self._thresholds.values)
        self._totals['unlabelled'] += 1
        self._totals['confident'] += int((found.scores >= CONFIDENT).sum())
        self._totals['labels'] += len(sample.gt_instances)
        image = unpadded(batch, index)
        if not len(sample.gt_instances):  # the teacher may be blind here, and all would be taught as background
            hide(image, torch.ones_like(image, dtype=torch.bool))

    def _take_counts(self) -> None:
        """Sum the step's counts over the ranks, so that all keep the same thresholds and stop together."""
        packed = torch.cat([self._counts.flatten(), self._counts.new_tensor(list(self._totals.values()))])
        all_reduce(packed)
        checked, unlabelled, confident, labels = packed[-len(_TOTALS) :].long().tolist()
        self._thresholds.update(packed[: -len(_TOTALS)].view_as(self._counts), checked)
        self._counts = torch.zeros_like(self._counts)
        self._totals = dict.fromkeys(_TOTALS, 0)
        self._has_labelled |= labels > 0
        self._watch.add(unlabelled, confident)


@METHODS.register_module()
class Masking(Method):
    """Hides random patches, as MIC does (Hoyer et al., 2023), and whole objects, as ERNIE hides entities.

    The teacher has seen the whole image, and its labels stay.

    Args:
        patches: The share of an image that is hidden.
        objects: The chance that an object which the teacher found is hidden.
    """

    idle_in_first_task = True

    @validate_call
    def __init__(self, patches: Share = 0.3, objects: Share = 0.1) -> None:
        self._patches = patches
        self._objects = objects

    def setup(self) -> None:
        earlier = self.run.methods[: list(self.run.methods).index(self)]
        if not any(isinstance(method, MeanTeacher) for method in earlier):
            raise InputError('It needs the labels of a MeanTeacher. List one before it.')

    def prepare(self, batch: Batch) -> None:
        for index in batch.unlabelled:
            image = unpadded(batch, index)
            boxes = get_box_tensor(batch.samples[index].gt_instances.bboxes)
            objects = boxes[torch.rand(len(boxes)) < self._objects]
            hide(image, patch_mask(image, _PATCHES, self._patches) | box_mask(objects, image))


def strongly_augmented(pixels: Tensor) -> Tensor:
    """A random change of brightness, contrast, saturation and sharpness. Nothing moves, so boxes stay right."""
    brightness, contrast, saturation = (torch.rand(3) * 0.8 + 0.6).tolist()
    jitters, greys, blurs, sigma = torch.rand(4).tolist()
    if jitters < 0.8:
        pixels = torch.lerp(pixels.mean(), pixels, contrast) * brightness
        pixels = torch.lerp(pixels.mean(0, keepdim=True), pixels, saturation)
    if greys < 0.1:
        pixels = pixels.mean(0, keepdim=True).expand_as(pixels)
    return gaussian_blur(pixels, [5, 5], [0.1 + sigma] * 2) if blurs < 0.3 and min(pixels.shape[1:]) > 2 else pixels


def _unproven(detector: BaseDetector) -> float:
    """The threshold until labelled images tell. A softmax DETR learns to make light of "no object", and scores high."""
    has_softmax = getattr(detector, 'has_softmax_queries', isinstance(detector, DETR))
    return 0.96 if has_softmax else 0.8
