"""Keeps some images of each task, and trains on them again."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt, validate_call

from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import spread
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.matching import match
from mmclad.evaluation.operating_points import OperatingPoints, ThresholdRule
from mmclad.memory.policies import Candidates, Memory, Policy
from mmclad.methods import Method, Task, TrainingData
from mmclad.methods.pseudo_labels import CONFIDENT
from mmclad.registry import METHODS, POLICIES
from mmclad.runs.frame_store import ORIGIN, FrameStore, Record

_PRECISE = ThresholdRule('precision', 0.8)
_CALIBRATION_IMAGES = 100
_DOUBTFUL = 0.5  # from this fraction of its class's threshold, a box is ignored and not taught as background


@METHODS.register_module()
class Replay(Method):
    """Experience replay (Chaudhry et al., 2019): a small memory of earlier images joins each later task.

    Of a task without labels it keeps frames with a teacher's boxes or its own, until that domain gets labels.

    Args:
        capacity: The most images that the memory holds.
        select: The policy that chooses a task's images.
        per_batch: How many images of each global batch are replayed. None adds the memory to the task's data.
        per_task: The most images from one task.
        min_share: Without ``per_batch``, the memory is repeated until it is this share of a task's data.
    """

    idle_in_first_task = True

    @validate_call
    def __init__(
        self,
        capacity: PositiveInt = 250,
        select: dict[str, Any] | None = None,
        per_batch: PositiveInt | None = None,
        per_task: PositiveInt | None = None,
        min_share: Annotated[float, Field(ge=0, lt=1)] = 0,
    ) -> None:
        self.memory_size = capacity
        self._memory: Memory[Record] = Memory(capacity, per_task, identity=itemgetter('file'))
        self._policy: Policy = POLICIES.build(select or dict(type='Random'))
        self._per_batch = per_batch
        self._min_share = min_share

    def setup(self) -> None:
        if sum(isinstance(method, Replay) for method in self.run.methods) > 1:
            raise InputError('A run has one memory, so it can have only one Replay.')
        if self._per_batch and self._per_batch >= self.run.batch_size:
            raise InputError(f'per_batch={self._per_batch} leaves no new image in a batch of {self.run.batch_size}.')
        self._policy.check(self.run.classes)
        self._store = FrameStore(self.run.folder / 'memory', self.run.classes)

    def training_data(self, data: TrainingData) -> TrainingData:
        replayed = list(map(self._store.frame, self._memory.items()))
        if replayed and self._min_share and not self._per_batch:
            replayed *= math.ceil(len(data.frames) * self._min_share / (1 - self._min_share) / len(replayed)) or 1
        return replace(data, replayed=replayed, per_batch=self._per_batch)

    def end_task(self, task: Task) -> None:
        frames = [frame for frame in task.frames if not frame.is_model_labelled]
        if frames:  # a person's labels take the place of a model's
            self._memory.discard(task.name, lambda record: ORIGIN in record)
        elif all(ORIGIN in record for record in self._memory.tasks.get(task.name, ())):
            frames = list(task.frames) or self._labelled_by_the_model(task)
        if frames:
            self._memory.add(task.name, len(frames), lambda count: self._remember(task, frames, count))

    def _labelled_by_the_model(self, task: Task) -> list[Frame]:
        """Some unlabelled frames with the detector's sure boxes as labels, and its doubtful ones as ignored regions."""
        if not task.unlabelled:
            return []
        thresholds = self._thresholds(task)
        sample = spread(task.unlabelled, 2 * self._memory.per_task)
        frames = []
        for frame, found in zip(sample, task.detect(sample), strict=True):
            boxes = found.xywh
            cuts = thresholds[found.labels]
            is_sure = found.scores >= cuts
            is_doubtful = (found.scores >= _DOUBTFUL * np.minimum(cuts, 1)) & ~_touch(boxes, boxes[is_sure])
            if is_sure.any():
                labelled = Frame(frame.id, frame.path, frame.size, {}, boxes, found.labels, ~is_sure)
                frames.append(replace(labelled, is_model_labelled=True).only(is_sure | is_doubtful))
        return frames

    def _thresholds(self, task: Task) -> np.ndarray:
        """The score from which each class's boxes are mostly right, on the remembered images that a person labelled."""
        labelled = [self._store.frame(record) for record in self._memory.items() if ORIGIN not in record]
        frames = spread(labelled, _CALIBRATION_IMAGES)
        thresholds = np.full(len(self.run.classes), CONFIDENT)
        if frames:
            matches = match(frames, Detections.join(task.detect(frames)), np.full((1, len(thresholds)), 0.5))
            for label, found in enumerate(matches):
                if found.objects.any():
                    precise_from = _PRECISE.choose(OperatingPoints.of(found))
                    thresholds[label] = np.inf if precise_from is None else max(precise_from, CONFIDENT)
        return thresholds

    def _remember(self, task: Task, offered: Sequence[Frame], count: int) -> list[Record]:
        backbone = self.run.detector.backbone

        def describe() -> np.ndarray:
            is_offered = list(map(set(offered).__contains__, task.frames))
            return task.describe(lambda inputs: backbone(inputs)[-1].mean((2, 3)))[is_offered]

        if task.frames:
            order = self._policy.select(Candidates.of_frames(offered, self.run.classes, describe), count, task.random)
            frames = [offered[index] for index in order[:count]]
        else:
            frames = spread(offered, count)
        records = list(map(self._store.record, frames))

        def copy_images() -> None:
            for frame, record in zip(frames, records, strict=True):
                self._store.copy_in(frame, record)

        self.run.on_main(copy_images)
        return records

    def tidy(self) -> None:
        self._store.keep_only(self._memory.tasks)

    def state_dict(self) -> dict[str, Any]:
        return dict(tasks=self._memory.tasks, rounds=self._memory.rounds)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._memory.tasks = state['tasks']
        self._memory.rounds = state['rounds']

    def inherit(self, state: dict[str, Any], parent: Path) -> None:
        super().inherit(state, parent)
        self._memory.fit()  # the update may have a smaller capacity
        source = FrameStore(parent / 'memory', self.run.classes)

        def copy_images() -> None:
            source.check(self._memory.items())
            for record in self._memory.items():
                self._store.copy_in(source.frame(record), record)

        self.run.on_main(copy_images)


def _touch(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which boxes overlap one of the others. Ignoring such a box could cancel the label within it."""
    starts = np.maximum(boxes[:, None, :2], others[:, :2])
    ends = np.minimum((boxes[:, :2] + boxes[:, 2:])[:, None], others[:, :2] + others[:, 2:])
    return (ends > starts).all(2).any(1)
