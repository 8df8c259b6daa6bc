"""Hides parts of the unlabelled images from the student, so that it learns to use their surroundings."""

import torch
from mmdet.structures.bbox import get_box_tensor
from pydantic import validate_call

from mmclad.errors import InputError
from mmclad.methods import Batch, Method
from mmclad.methods.base import Share
from mmclad.methods.mean_teacher import MeanTeacher
from mmclad.methods.pixels import box_mask, hide, patch_mask, unpadded
from mmclad.registry import METHODS

_PATCHES = 16  # across the shorter side, so that most objects keep some of their pixels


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
        self._patches, self._objects = patches, objects

    def setup(self) -> None:
        earlier = self.run.methods[: list(self.run.methods).index(self)]
        if not any(isinstance(method, MeanTeacher) for method in earlier):
            raise InputError('It needs the labels of a MeanTeacher. List one before it.')

    def prepare(self, batch: Batch) -> None:
        for index in batch.unlabelled:
            image, boxes = unpadded(batch, index), get_box_tensor(batch.samples[index].gt_instances.bboxes)
            objects = boxes[torch.rand(len(boxes)) < self._objects]
            hide(image, patch_mask(image, _PATCHES, self._patches) | box_mask(objects, image))
