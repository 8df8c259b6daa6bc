"""Changes the preprocessed images of a batch as pictures, and paints over what must not be taught."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmdet.models import (
    AnchorHead,
    ATSSHead,
    BaseDetector,
    CascadeRoIHead,
    GFLHead,
    RetinaHead,
    RPNHead,
    SSDHead,
    StandardRoIHead,
)
from mmdet.models.task_modules import ATSSAssigner, MaxIoUAssigner
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn

from mmclad.config.schema import as_list
from mmclad.methods.base import Batch

# These give no weight to what their assigner leaves out. Subclasses such as VFNet's and TOOD's heads do give it some.
_DENSE_HEADS = (AnchorHead, ATSSHead, GFLHead, RetinaHead, RPNHead, SSDHead)
_ROI_HEADS = (CascadeRoIHead, StandardRoIHead)


def unpadded(batch: Batch, index: int) -> Tensor:
    """One image of the batch without its padding. Changing it changes the batch."""
    height, width = batch.samples[index].img_shape[:2]
    return batch.inputs[index, :, :height, :width]


@contextmanager
def picture(detector: BaseDetector, batch: Batch, index: int) -> Iterator[Tensor]:
    """One image with values from 0 to 1. What the block changes in place goes back into the batch."""
    image = unpadded(batch, index)
    preprocessor = detector.data_preprocessor
    mean = getattr(preprocessor, 'mean', 0)
    std = getattr(preprocessor, 'std', 1)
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


def loss_can_ignore(detector: nn.Module) -> bool:
    """Whether the loss of every head is known to leave out the ignored regions of an image that has objects."""
    heads = [head for name, head in detector.named_children() if name.endswith('head')]
    return bool(heads) and all(map(_head_can_ignore, heads))


def hide_ignored(detector: nn.Module, batch: Batch) -> None:
    """Paint over the crowds and other ignored regions that the loss would teach as background. Objects in them stay."""
    for index, sample in enumerate(batch.samples):
        if not len(sample.get('ignored_instances', ())):
            continue
        # MMDetection's assigners take an image without objects for all background, whatever it says to ignore.
        if len(sample.gt_instances) and loss_can_ignore(detector):
            continue
        image = unpadded(batch, index)
        ignored = box_mask(get_box_tensor(sample.ignored_instances.bboxes), image)
        objects = box_mask(get_box_tensor(sample.gt_instances.bboxes), image)
        hide(image, ignored & ~objects)


def _head_can_ignore(head: nn.Module) -> bool:
    if type(head) not in (*_DENSE_HEADS, *_ROI_HEADS):
        return False
    assigners = getattr(head, 'bbox_assigner' if type(head) in _ROI_HEADS else 'assigner', None)
    return all(
        type(assigner) in (ATSSAssigner, MaxIoUAssigner) and assigner.ignore_iof_thr > 0
        for assigner in as_list(assigners)
    )
