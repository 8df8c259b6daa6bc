"""Ways to choose which samples to hold, and to add samples to a batch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt, validate_call

from mmclad.classification.methods import Sample, Step, StreamBatch, StreamMethod
from mmclad.config.names import normalize_name
from mmclad.errors import InputError, suggestion
from mmclad.memory.policies import fair_shares, offer
from mmclad.registry import METHODS


@METHODS.register_module()
class Oversampling(StreamMethod):
    """Tops each batch up with held samples, until every class has twice its even share of the batch size.

    This is the baseline of the CLAD paper (Verwimp et al., 2023).
    """

    @validate_call
    def __init__(self, capacity: PositiveInt = 1000) -> None:
        self.memory_size = capacity

    def setup(self) -> None:
        classes = len(self.run.classes)
        self._shares = fair_shares(self.memory_size, [self.memory_size] * classes)
        self._wanted = max(2 * self.run.batch_size // classes, 1)
        self._memory = _ByClass(classes)

    def plan(self, steps: list[Step]) -> list[Step]:
        return [step.replaying(self._top_up(Counter(sample.label for sample in step.new))) for step in steps]

    def _top_up(self, present: Counter[int]) -> list[Sample]:
        added = []
        for label, held in enumerate(self._memory.held):
            if held and (lacking := self._wanted - present[label]) > 0:
                added += (_draw(held, lacking) * lacking)[:lacking]
        return added

    def remember(self, arrived: list[Sample]) -> None:
        for sample in arrived:
            self._memory.offer(sample, self._shares[sample.label])

    def state_dict(self) -> dict[str, Any]:
        return vars(self._memory)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._memory).update(state)


@METHODS.register_module()
class ClassReservoirs(StreamMethod):
    """Keeps a reservoir for each class, as the first-placed CLAD-C entry does (see Verwimp et al., 2023).

    In segment i, ``per_class / i`` samples of each class are set aside, and replace as many held ones at its end.
    The first segment has nothing to replay, and trains on each batch twice. Later, each batch is cut into steps of
    ``per_batch`` new samples, and each step gets as many replayed ones.
    """

    uses_boundaries = True

    @validate_call
    def __init__(self, per_class: PositiveInt = 100, per_batch: PositiveInt = 5) -> None:
        self._per_class = per_class
        self._per_batch = per_batch
        self._segment = 1
        self._queue: list[Sample] = []

    def setup(self) -> None:
        classes = len(self.run.classes)
        self._held: list[list[Sample]] = [[] for _ in range(classes)]
        self._aside = _ByClass(classes)
        self.memory_size = classes * (self._per_class + self._per_class // 2) + self.run.batch_size

    def plan(self, steps: list[Step]) -> list[Step]:
        if self._segment == 1:
            return [step for step in steps for _ in range(2)]
        return [
            replace(step, new=step.new[start : start + self._per_batch]).replaying(self._next_replayed())
            for step in steps
            for start in range(0, len(step.new), self._per_batch)
        ]

    def _next_replayed(self) -> list[Sample]:
        if len(self._queue) < self._per_batch:
            everything = [sample for held in self._held for sample in held]
            self._queue += _draw(everything, len(everything))
        drawn = self._queue[: self._per_batch]
        self._queue = self._queue[self._per_batch :]
        return drawn

    def remember(self, arrived: list[Sample]) -> None:
        for sample in arrived:
            self._aside.offer(sample, self._per_class // self._segment)

    def end_segment(self) -> None:
        pairs = zip(self._held, self._aside.held, strict=True)
        self._held = [_draw(old, self._per_class - len(new)) + new for old, new in pairs]
        self._aside = _ByClass(len(self._held))
        self._queue = []
        self._segment += 1

    def state_dict(self) -> dict[str, Any]:
        return dict(segment=self._segment, held=self._held, queue=self._queue, aside=vars(self._aside))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._segment = state['segment']
        self._held = state['held']
        self._queue = state['queue']
        vars(self._aside).update(state['aside'])


class _OneBuffer(StreamMethod):
    """Adds ``per_batch`` samples to each step, drawn evenly from all that it holds or, if ``balanced``, by class."""

    def __init__(self, capacity: int, per_batch: int, balanced: bool = False) -> None:
        self.memory_size = capacity
        self._per_batch = per_batch
        self._draw = _draw_balanced if balanced else _draw
        self._held: list[Sample] = []

    def plan(self, steps: list[Step]) -> list[Step]:
        return [step.replaying(self._draw(self._held, self._per_batch)) for step in steps]

    def state_dict(self) -> dict[str, Any]:
        return dict(held=self._held)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._held = state['held']


@METHODS.register_module()
class ExperienceReplay(_OneBuffer):
    """Holds a uniform sample of the whole stream (Chaudhry et al., 2019). ER-ACE and DER++ are published with it."""

    @validate_call
    def __init__(self, capacity: PositiveInt = 1000, per_batch: PositiveInt = 10, balanced: bool = False) -> None:
        super().__init__(capacity, per_batch, balanced)
        self._seen = 0

    def remember(self, arrived: list[Sample]) -> None:
        for sample in arrived:
            offer(self._held, sample, self._seen, self.memory_size, np.random.randint)
            self._seen += 1

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | dict(seen=self._seen)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._seen = state['seen']


@METHODS.register_module()
class WeightedAdmission(_OneBuffer):
    """Admits each sample with its class's chance, as the second-placed CLAD-C entry does (see Verwimp et al., 2023).

    The chance is 1 unless it is given. When the memory is full, a random sample makes room.
    """

    @validate_call
    def __init__(
        self,
        chances: dict[str, Annotated[float, Field(ge=0, le=1)]],
        capacity: PositiveInt = 1000,
        per_batch: PositiveInt = 6,
    ) -> None:
        super().__init__(capacity, per_batch)
        self._chances = {normalize_name(name): chance for name, chance in chances.items()}

    def setup(self) -> None:
        for name in self._chances.keys() - set(map(normalize_name, self.run.classes)):
            raise InputError(f'chances has "{name}", which is no class. {suggestion(name, self.run.classes)}')

    def remember(self, arrived: list[Sample]) -> None:
        for sample in arrived:
            if np.random.random() < self._chances.get(normalize_name(self.run.classes[sample.label]), 1):
                if len(self._held) == self.memory_size:
                    del self._held[np.random.randint(self.memory_size)]
                self._held.append(sample)


@METHODS.register_module()
class UncertaintyMemory(_OneBuffer):
    """Holds the samples that the model is unsure of, as the third-placed CLAD-C entry does (see Verwimp et al., 2023).

    ``admitted`` samples of each batch enter, chosen by entropy. When the memory is full, the more certain half goes.
    The entry replays with ``balanced`` set.
    """

    @validate_call
    def __init__(
        self,
        capacity: Annotated[int, Field(ge=2)] = 1000,
        per_batch: PositiveInt = 6,
        admitted: PositiveInt = 5,
        entropy: Literal['highest', 'lowest'] = 'highest',
        views: PositiveInt = 12,
        balanced: bool = False,
    ) -> None:
        super().__init__(capacity, per_batch, balanced)
        self._admitted = admitted
        self._sign = -1 if entropy == 'highest' else 1
        self._views = views

    def observe(self, batch: StreamBatch) -> None:
        entropies = torch.special.entr(batch.logits.softmax(1)).sum(1).cpu()
        for sample, entropy in zip(batch.step.new, entropies, strict=False):
            sample.notes['entropy'] = entropy.clone()

    def remember(self, arrived: list[Sample]) -> None:
        for sample in sorted(arrived, key=lambda sample: self._sign * sample.notes['entropy'].item())[: self._admitted]:
            if len(self._held) == self.memory_size:
                self._drop_certain_half()
            self._held.append(sample)

    def _drop_certain_half(self) -> None:
        """Certainty is the share of augmented views that agree. Their mean confidence breaks ties."""
        chances = torch.stack([self.run.predict(self._held).softmax(1) for _ in range(self._views)])
        votes = (chances == chances.amax(2, keepdim=True)).sum(0).amax(1)
        least_certain = (votes + chances.mean(0).amax(1) / 2).argsort(stable=True)[: len(self._held) // 2]
        self._held = [self._held[index] for index in least_certain.tolist()]


@METHODS.register_module()
class Mirror(StreamMethod):
    """Trains on each image both as it is and flipped."""

    def plan(self, steps: list[Step]) -> list[Step]:
        return [replace(step, mirrored=True) for step in steps]


class _ByClass:
    """A uniform sample of each class, from one pass."""

    def __init__(self, classes: int) -> None:
        self.held: list[list[Sample]] = [[] for _ in range(classes)]
        self.seen = [0] * classes

    def offer(self, sample: Sample, capacity: int) -> None:
        """Hold the sample with the chance that reservoir sampling gives it."""
        offer(self.held[sample.label], sample, self.seen[sample.label], capacity, np.random.randint)
        self.seen[sample.label] += 1


def _draw(samples: Sequence[Sample], count: int) -> list[Sample]:
    return [samples[index] for index in np.random.permutation(len(samples))[:count]]


def _draw_balanced(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Each class that is there is as likely as any other, so a rare sample may come twice."""
    if not samples:
        return []
    labels = np.array([sample.label for sample in samples])
    weights = 1 / np.bincount(labels)[labels]
    return [samples[index] for index in np.random.choice(len(samples), count, p=weights / weights.sum())]
