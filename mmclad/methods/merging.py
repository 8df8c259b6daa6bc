"""Methods that average weights: over a task's steps, and with those that the earlier tasks left."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, validate_call
from torch import Tensor

from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import spread
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.matching import match
from mmclad.evaluation.precision import average_precision
from mmclad.methods import Method, Task
from mmclad.methods.base import Share
from mmclad.methods.pseudo_labels import CONFIDENT
from mmclad.models.class_layers import learning_state
from mmclad.registry import METHODS

logger = logging.getLogger(__name__)
_IMAGES = 100
_FULL_SCORE = 100
_STEPS_TAKEN_BACK = 250  # the share of a task that merging takes back is worth about so many of its steps
_USUAL_SHARES = (0.1, 0.5)
_BACKING_OFF = (1, 1 / 2, 1 / 4)
# Every fourth image, if those have so many objects.
_FIRST_LOOK = 4
_ENOUGH_OBJECTS = 80
_NOISE = 0.2  # a smaller fall, in points of AP50, is chance, even if it is a large share of a very low score


@METHODS.register_module()
class WeightAveraging(Method):
    """Averages the weights over a task. Step t counts about t ** ``power``, which suits a task of any length."""

    @validate_call
    def __init__(self, power: NonNegativeFloat = 3, first_task: bool = True) -> None:
        self._power = power
        self.idle_in_first_task = not first_task
        self._average: dict[str, Tensor] | None = None

    def start_task(self, task: Task) -> None:
        self._average = {} if task.index or not self.idle_in_first_task else None

    @torch.no_grad()
    def after_step(self, step: int, steps: int) -> None:
        if self._average is None:
            return
        for name, now in learning_state(self.run.detector).items():
            average = self._average[name].to(now) if step > 1 else now.clone()
            self._average[name] = average.lerp_(now, (self._power + 1) / (self._power + step))
            if step == steps:
                now.copy_(average)
        if step == steps:
            self._average = None

    def state_dict(self) -> dict[str, Any]:
        return dict(average=self._average)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average = state['average']


@METHODS.register_module()
class WeightMerging(Method):
    """Ends each later task with a weighted mean of its weights and the earlier ones.

    Args:
        keep: The earlier weights' share. Unset, it is a half after a short task and a tenth after a long one, since
            a long task has more to lose.
        tolerance: By what fraction merging may lower the score on the task. Past that, the share is cut: between very
            different domains, the weights half way suit neither.
    """

    idle_in_first_task = True

    @validate_call
    def __init__(self, keep: Annotated[float, Field(ge=0, lt=1)] | None = None, tolerance: Share = 0.2) -> None:
        self._keep = keep
        self._tolerance = tolerance
        self._earlier: dict[str, Tensor] = {}

    def start_task(self, task: Task) -> None:
        if task.index and not task.new_classes:  # the earlier weights know nothing of those
            self._earlier = self._snapshot()

    @torch.no_grad()
    def end_task(self, task: Task) -> None:
        if not self._earlier:
            return
        trained = self._snapshot()
        frames = task.frames[:: math.ceil(len(task.frames) / _IMAGES)] if task.frames else _self_labelled(task)

        def score_at(keep: float, frames: Sequence[Frame]) -> float:
            self._merge(trained, keep)
            return _training_score(task, frames) if keep or task.frames else _FULL_SCORE

        wanted = _usual_share(task.steps) if self._keep is None else self._keep
        keep = self._share(wanted, score_at, frames)
        self._merge(trained, keep)
        logger.debug('After %s, the earlier weights have a share of %g.', task.name, keep)
        self._earlier = {}

    def state_dict(self) -> dict[str, Any]:
        return dict(earlier=self._earlier)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier = state['earlier']

    def _share(
        self, wanted: float, score_at: Callable[[float, Sequence[Frame]], float], frames: Sequence[Frame]
    ) -> float:
        """The largest share of the earlier weights at which the score stays within the tolerance."""
        # Most merges cost so little that a few of the images show it.
        few = frames[::_FIRST_LOOK]
        is_telling = sum(len(frame.boxes) for frame in few) >= _ENOUGH_OBJECTS
        if is_telling and score_at(wanted, few) >= _floor(score_at(0, few), self._tolerance / 2):
            return wanted
        floor = _floor(score_at(0, frames), self._tolerance)
        shares = (wanted * factor for factor in _BACKING_OFF)
        return next((keep for keep in shares if score_at(keep, frames) >= floor), 0)

    def _merge(self, trained: dict[str, Tensor], keep: float) -> None:
        for name, now in learning_state(self.run.detector).items():
            now.copy_(trained[name].lerp(self._earlier.get(name, trained[name]), keep))

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: value.to('cpu', copy=True) for name, value in learning_state(self.run.detector).items()}


def _usual_share(steps: int) -> float:
    return float(np.clip(_STEPS_TAKEN_BACK / max(steps, 1), *_USUAL_SHARES))


def _floor(score: float, tolerance: float) -> float:
    return score - max(tolerance * score, _NOISE)


def _self_labelled(task: Task) -> list[Frame]:
    """Some unlabelled frames with the detector's confident boxes, which merging should then keep."""
    frames = spread(task.unlabelled, _IMAGES // 2)
    confident = [found.above(CONFIDENT) for found in task.detect(frames)]
    return [
        Frame(frame.id, frame.path, frame.size, {}, found.xywh, found.labels, np.zeros(len(found), bool))
        for frame, found in zip(frames, confident, strict=True)
    ]


def _training_score(task: Task, frames: Sequence[Frame]) -> float:
    """AP50 on some of its training images, with each class weighted by its objects, as a rare one would be noise.

    The loss would not do: an R-CNN's falls when its RPN misses objects.
    """
    thresholds = np.full((1, task.old_classes), 0.5)
    matches = [
        found for found in match(frames, Detections.join(task.detect(frames)), thresholds) if found.objects.any()
    ]
    total = sum(average_precision(found, 'coco').item() * found.objects.sum() for found in matches)
    score = total / max(sum(found.objects.sum() for found in matches), 1)
    logger.debug('The score on images of %s is %.1f.', task.name, score)
    return float(score)
