"""Lets a method change the preprocessed images of a batch as pictures."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmdet.models import BaseDetector
from torch import Tensor

from mmclad.methods.base import Batch


def unpadded(batch: Batch, index: int) -> Tensor:
    """One image of the batch without its padding. Changing it changes the batch."""
    height, width = batch.samples[index].img_shape[:2]
    return batch.inputs[index, :, :height, :width]


@contextmanager
def picture(detector: BaseDetector, batch: Batch, index: int) -> Iterator[Tensor]:
    """One image with values from 0 to 1. What the block changes in place goes back into the batch."""
    image, preprocessor = unpadded(batch, index), detector.data_preprocessor
    mean, std = getattr(preprocessor, 'mean', 0), getattr(preprocessor, 'std', 1)
    with torch.autocast(image.device.type, enabled=False):
        pixels = (image.float() * std + mean) / 255
        yield pixels
        image.copy_((pixels.clamp(0, 1) * 255 - mean) / std)


def box_mask(boxes: Tensor, image: Tensor) -> Tensor:
    """Which pixels of an image lie in any of these boxes, given by their corners."""
    y, x = (torch.arange(size, device=image.device) + 0.5 for size in image.shape[-2:])
    rows = (y >= boxes[:, 1, None]) & (y < boxes[:, 3, None])
    columns = (x >= boxes[:, 0, None]) & (x < boxes[:, 2, None])
    return rows.T.float() @ columns.float() > 0


def patch_mask(image: Tensor, patches: int, share: float) -> Tensor:
    """Which pixels lie in a random ``share`` of square patches. So many patches span the image's shorter side."""
    height, width = image.shape[-2:]
    side = max(min(height, width) // patches, 1)
    hidden = (torch.rand(-(-height // side), -(-width // side)) < share).to(image.device)
    return hidden.repeat_interleave(side, 0).repeat_interleave(side, 1)[:height, :width]


def hide(image: Tensor, mask: Tensor) -> None:
    """Paint these pixels in the image's mean colour. A fixed grey would glare at night."""
    image.copy_(torch.where(mask, image.mean((1, 2), keepdim=True), image))
