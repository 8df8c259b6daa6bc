"""Turns a teacher's detections into labels: of old classes in new images, and of frames that nobody labelled."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any

import numpy as np
import torch
from mmdet.structures.bbox import bbox_overlaps, get_box_tensor
from mmengine.structures import InstanceData
from pydantic import Field, validate_call
from torch import Tensor
from torchvision.ops import box_convert, box_iou

from mmclad.datasets.frames import Frame
from mmclad.errors import MmcladError
from mmclad.methods import Method, Task, TrainingData
from mmclad.registry import METHODS

logger = logging.getLogger(__name__)
CONFIDENT = 0.5  # the score from which a detector holds a box more likely right than wrong
# The scores at which a threshold can lie. A softmax DETR's wrong boxes reach up to the last hundredth.
_STEPS = torch.tensor([*(step / 50 for step in range(50)), 0.99, 0.995, 0.998, 0.999])
_FADED = 0.1  # counts fade and never vanish, so this much of a wrong box is taken for none
_SAME_OBJECT = 0.5  # the IoU from which a detection is right
# From this fraction of its class's threshold, a box is ignored. Nothing holds an ignored mistake down, so with a wide
# band the teacher's scores creep up until it sees objects everywhere.
_DOUBTFUL = 0.7
_PART_OF = 0.3  # a box that shares this much with a label is a part or a copy of that object
# The teacher's boxes are counted over so many images, and may change by this factor before it is a collapse.
WINDOW = 100
_COLLAPSE = 4
_ENOUGH_BOXES = 40


@METHODS.register_module()
class PseudoLabels(Method):
    """Adds the detector's confident boxes of the unlabelled old classes to a task's labels.

    Images without a labelled box are left out, since their many old objects would crowd out a rare new class.
    """

    idle_in_first_task = True

    @validate_call
    def __init__(self, min_score: Annotated[float, Field(gt=0, lt=1)] = 0.5) -> None:
        self._min_score = min_score
        self._found: list[tuple[Tensor, Tensor]] = []  # boxes and labels for each frame that has labels

    def start_task(self, task: Task) -> None:
        unlabelled = [label for label in range(task.old_classes) if label not in task.labelled]
        if groups_of := getattr(self.run.detector, 'learning_groups', None):  # a part that is frozen cannot forget
            learning = set(chain(*groups_of(task.labelled, task.new_classes)))
            unlabelled = [label for label in unlabelled if label in learning]
        if not unlabelled:
            return
        frames = _with_labels(task.frames)
        for frame, found in zip(frames, task.detect(frames), strict=True):
            confident = found.above(self._min_score)
            kept = confident[np.isin(confident.labels, unlabelled) & ~_is_labelled(confident.xywh, frame)]
            self._found.append((torch.tensor(kept.xywh), torch.tensor(kept.labels)))
        count = sum(len(boxes) for boxes, _ in self._found)
        logger.info('The model labelled %d old objects in %s.', count, task.name)

    def training_data(self, data: TrainingData) -> TrainingData:
        if not self._found:
            return data
        frames = [
            frame.plus(boxes.numpy(), labels.numpy(), np.zeros(len(labels), bool))
            for frame, (boxes, labels) in zip(_with_labels(data.frames), self._found, strict=True)
        ]
        return replace(data, frames=frames)

    def end_task(self, task: Task) -> None:
        self._found = []

    def state_dict(self) -> dict[str, Any]:
        return dict(found=self._found)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._found = state['found']


class ClassThresholds:
    """For each class, the lowest score from which enough of the teacher's boxes on labelled images are right.

    A score alone says little: at 0.5, one detector is right nine times in ten, and another two.
    """

    def __init__(self, classes: int, precision: float, limits: tuple[float, float], unproven: float = 0.8) -> None:
        """``unproven`` is the least threshold of a class that has too few boxes to tell."""
        self.histogram = torch.zeros(2, classes, len(_STEPS), dtype=torch.float64)  # recent wrong boxes, and right ones
        self._precision = precision
        self._limits = limits
        self._unproven = unproven

    def count(self, found: InstanceData, objects: InstanceData, ignored: InstanceData | None = None) -> Tensor:
        """The histogram of one labelled image. Of several boxes on an object, the one with the best score is right."""
        scores = found.scores.float()
        is_right = torch.zeros_like(found.labels)
        hits = bbox_overlaps(get_box_tensor(objects.bboxes), found.bboxes.float()) >= _SAME_OBJECT
        hits &= objects.labels[:, None] == found.labels
        if hits.any():
            is_right[(hits * scores).argmax(1)[hits.any(1)]] = 1
        bins = torch.bucketize(scores, _STEPS.to(scores), right=True) - 1
        places = torch.stack([is_right, found.labels, bins])
        if ignored is not None:  # nobody knows whether a box in a crowd is right
            shares = bbox_overlaps(found.bboxes.float(), get_box_tensor(ignored.bboxes), 'iof')
            places = places[:, is_right.bool() | ~(shares > _SAME_OBJECT).any(1)]
        places = places.cpu()
        return torch.zeros_like(self.histogram).index_put_(tuple(places), self.histogram.new_ones(()), accumulate=True)

    def update(self, counts: Tensor, images: int) -> None:
        """Add the histogram of some images. Older ones fade."""
        self.histogram = self.histogram * (1 - 1 / WINDOW) ** images + counts

    def restore(self, histogram: Tensor) -> None:
        """Take up a stored histogram. An earlier release's lacks the last few steps."""
        self.histogram[..., : histogram.shape[-1]] = histogram

    @property
    def values(self) -> Tensor:
        """The threshold of each class. It is 1, which gives no labels, if even the surest boxes are too often wrong."""
        wrong, right = self.histogram.flip(-1).cumsum(-1).flip(-1)
        # One more wrong box keeps a few lucky ones from setting a low threshold.
        is_precise = (right >= self._precision * (right + wrong + 1)) & (self.histogram[1] > 0)
        proven = torch.where(is_precise, _STEPS, 1).amin(1)
        # A rare class has too few boxes to prove a threshold. It gets one that its own boxes do not speak against,
        # and nor do those of all classes together.
        excess = (1 - self._precision) * right - self._precision * wrong
        is_plausible = (excess > -_FADED) & (excess.sum(0) > -_FADED) & (self._unproven <= _STEPS)
        plausible = torch.where(is_plausible, _STEPS, 1).amin(1)
        return torch.where(is_precise.any(1), proven, plausible).clamp(*self._limits)


def split_by_confidence(found: InstanceData, thresholds: Tensor) -> tuple[InstanceData, InstanceData]:
    """The boxes to teach, and the doubtful ones to ignore."""
    boxes = found.bboxes.float()
    scores = found.scores.float()
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
    cuts = thresholds.to(scores)[found.labels]
    is_label = (scores >= cuts) & (cuts < 1) & has_area
    # Ignoring such a box would cancel the label within it, or let parts of objects pass for objects.
    shared = bbox_overlaps(boxes[is_label], boxes, 'iof').maximum(bbox_overlaps(boxes, boxes[is_label], 'iof').T)
    is_doubtful = (scores >= _DOUBTFUL * cuts) & has_area & ~is_label & ~(shared > _PART_OF).any(0)
    labels = InstanceData(bboxes=boxes, labels=found.labels)
    return labels[is_label], labels[is_doubtful]


class CollapseWatch:
    """Counts the teacher's confident boxes in windows of images, and compares each with the first that had enough."""

    def __init__(self, images: int = 0, boxes: int = 0, usual: float | None = None) -> None:
        self.images = images
        self.boxes = boxes
        self.usual = usual

    def add(self, images: int, boxes: int) -> None:
        """Count a step. Raises an error if the boxes have vanished or exploded."""
        self.images += images
        self.boxes += boxes
        if self.images < WINDOW:
            return
        rate = self.boxes / self.images
        is_enough = self.boxes >= _ENOUGH_BOXES
        self.images = 0
        self.boxes = 0
        if self.usual is None:
            self.usual = rate if is_enough else None
        elif not self.usual / _COLLAPSE < rate < max(self.usual, 2) * _COLLAPSE:
            raise MmcladError(
                f"The teacher's boxes have {'vanished' if rate < self.usual else 'exploded'}: it finds {rate:.1f} in "
                f'an unlabelled image, and found {self.usual:.1f} at first. The student would now learn its mistakes. '
                'Start again with a lower learning rate, fewer steps, or some labelled --data.'
            )


def _with_labels(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if len(frame.boxes)]


def _is_labelled(boxes: np.ndarray, frame: Frame) -> np.ndarray:
    corners = (box_convert(torch.tensor(rows), 'xywh', 'xyxy') for rows in (boxes, frame.boxes))
    return (box_iou(*corners) >= _SAME_OBJECT).any(1).numpy()
