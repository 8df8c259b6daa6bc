"""Shows a detector more of its rare classes: in the images that are drawn, and in the part of each that is cropped."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.datasets.transforms import RandomCrop
from mmdet.registry import TRANSFORMS


def repeat_factors(labels: Sequence[Sequence[int]], repeat_below: float) -> np.ndarray:
    """How often to draw each image in a pass, given the labels in each (Gupta et al., LVIS, 2019).

    The factors have a mean of 1, so that a pass keeps its length, and a memory keeps its share of it.
    """
    present = [np.unique(np.asarray(in_image, int)) for in_image in labels]
    if not present:
        return np.empty(0)
    shares = np.bincount(np.concatenate(present)) / len(present)
    rarest = np.array([shares[classes].min(initial=repeat_below) for classes in present])
    factors = np.sqrt(repeat_below / rarest)
    return factors / factors.mean()


def draw_by_factors(factors: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """As many positions as there are factors. Each comes as often as its factor says, rounded up or down."""
    places = np.arange(len(factors)) + random.random()
    return np.searchsorted(np.cumsum(factors)[:-1], places, side='right')


@TRANSFORMS.register_module()
class ObjectCrop(RandomCrop):
    """A ``RandomCrop`` that holds one of the image's objects whole. Each class in the image has the same chance."""

    _corners: np.ndarray | None  # the first and the last top left corner that would do, each as y and x

    def _crop_data(self, results: dict[str, Any], crop_size: tuple[int, int], allow_negative_crop: bool) -> Any:
        self._corners = None
        is_object = ~results['gt_ignore_flags']
        if is_object.any():
            labels = results['gt_bboxes_labels'][is_object]
            chances = 1 / np.bincount(labels)[labels]
            chosen = np.random.choice(len(labels), p=chances / chances.sum())
            left, top, right, bottom = results['gt_bboxes'].numpy()[is_object][chosen]
            # Of an object that is larger than the crop, these give a part.
            self._corners = np.sort([np.ceil([bottom, right]) - crop_size, np.floor([top, left])], axis=0)
        return super()._crop_data(results, crop_size, allow_negative_crop)

    def _rand_offset(self, margin: tuple[int, int]) -> tuple[int, int]:
        if self._corners is None:
            return super()._rand_offset(margin)
        first, last = self._corners.clip(0, margin).astype(int)
        top, left = np.random.randint(first, last + 1).tolist()
        return top, left
