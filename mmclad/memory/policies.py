"""A memory with a hard capacity, and the policies that choose which of each task's samples it holds."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from mmclad.config.names import normalize_name
from mmclad.config.schema import as_list
from mmclad.datasets.frames import Frame
from mmclad.errors import InputError, suggestion
from mmclad.registry import POLICIES

Item = TypeVar('Item')


class Memory(Generic[Item]):
    """Holds items of each task within one capacity. They are kept best first, so making room only cuts each list."""

    def __init__(self, capacity: int, per_task: int | None = None, identity: Callable[[Item], Hashable] = repr) -> None:
        self.capacity = capacity
        self.per_task = per_task or capacity
        self.tasks: dict[str, list[Item]] = {}
        self.rounds: dict[str, int] = {}  # how often each task has been added
        self._identity = identity

    def items(self) -> list[Item]:
        """All that is held, task by task."""
        return [item for items in self.tasks.values() for item in items]

    def add(self, task: str, available: int, choose: Callable[[int], Sequence[Item]]) -> None:
        """Make room for a task that has ``available`` items. ``choose`` gives that many of them, the best first.

        A task that is there already keeps its one share, and divides that among its rounds.
        """
        old = self.tasks.setdefault(task, [])
        rounds = self.rounds.get(task, 0)
        shares = self._shares({task: len(old) + available})
        wanted = min(available, max(shares[task] - len(old), math.ceil(shares[task] / (rounds + 1))))
        held = set(map(self._identity, old))
        new = [item for item in (choose(wanted) if wanted else []) if self._identity(item) not in held]
        self.tasks[task] = blend(old, new, rounds)
        self.rounds[task] = rounds + 1
        self._trim(shares)

    def discard(self, task: str, is_unwanted: Callable[[Item], bool]) -> None:
        """Drop some items of a task. One that loses them all starts its rounds afresh."""
        if self.tasks.get(task):
            self.tasks[task] = [item for item in self.tasks[task] if not is_unwanted(item)]
            self.rounds[task] = self.rounds.get(task, 0) if self.tasks[task] else 0

    def fit(self) -> None:
        """Drop the least valued items of each task until all fit the capacity."""
        self._trim(self._shares({}))

    def _shares(self, sizes: dict[str, int]) -> dict[str, int]:
        available = [min(sizes.get(name, len(items)), self.per_task) for name, items in self.tasks.items()]
        return dict(zip(self.tasks, fair_shares(self.capacity, available), strict=True))

    def _trim(self, shares: dict[str, int]) -> None:
        self.tasks = {name: items[: shares[name]] for name, items in self.tasks.items()}


@dataclass(frozen=True)
class Candidates:
    """The samples that a policy chooses among."""

    classes: Sequence[str]
    counts: np.ndarray  # objects by sample and class
    features: Callable[[], np.ndarray]  # a row for each sample; calling it runs the model over all of them

    @classmethod
    def of_frames(
        cls, frames: Sequence[Frame], classes: Sequence[str], features: Callable[[], np.ndarray]
    ) -> 'Candidates':
        """A candidate for each frame, with the count of its objects."""
        counts = [np.bincount(frame.labels[~frame.crowd], minlength=len(classes)) for frame in frames]
        return cls(classes, np.array(counts), features)

    def __len__(self) -> int:
        return len(self.counts)


class Policy:
    """Chooses the samples to remember. It lists them best first, so any start of its list is a good choice."""

    def check(self, classes: Sequence[str]) -> None:
        """Refuse, before training starts, what cannot work with these classes."""

    def select(self, candidates: Candidates, count: int, random: np.random.Generator) -> Sequence[int]:
        """The indices of ``count`` different candidates. ``random`` is the only source of chance allowed."""
        raise NotImplementedError


@POLICIES.register_module()
class Random(Policy):
    """A uniform sample."""

    def select(self, candidates: Candidates, count: int, random: np.random.Generator) -> Sequence[int]:
        return random.permutation(len(candidates))[:count].tolist()


@POLICIES.register_module()
class Reservoir(Policy):
    """A uniform sample from one pass, which never holds more than ``count`` (Vitter, 1985)."""

    def select(self, candidates: Candidates, count: int, random: np.random.Generator) -> Sequence[int]:
        held: list[int] = []
        for index in range(len(candidates)):
            offer(held, index, index, count, random.integers)
        return random.permutation(held).tolist()


@POLICIES.register_module()
class MostObjects(Policy):
    """The samples with the most objects of ``classes``, or of any class."""

    def __init__(self, classes: Sequence[str] | None = None) -> None:
        self.classes = as_list(classes or [])

    def check(self, classes: Sequence[str]) -> None:
        for name in self.classes:
            if normalize_name(name) not in map(normalize_name, classes):
                raise InputError(
                    f'MostObjects has "{name}", which is not in scenario.classes. {suggestion(name, classes)}'
                )

    def select(self, candidates: Candidates, count: int, random: np.random.Generator) -> Sequence[int]:
        wanted = [
            not self.classes or normalize_name(name) in map(normalize_name, self.classes) for name in candidates.classes
        ]
        objects = candidates.counts[:, wanted].sum(axis=1)
        return np.lexsort((random.random(len(objects)), -objects))[:count].tolist()


@POLICIES.register_module()
class ClassBalanced(Policy):
    """Serves the class that has the fewest boxes so far, with the sample in which it has the largest share."""

    def select(self, candidates: Candidates, count: int, random: np.random.Generator) -> Sequence[int]:
        order = random.permutation(len(candidates))  # breaks ties
        counts = candidates.counts[order]
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        held = np.zeros(counts.shape[1])
        left = counts.sum(axis=0)
        chosen = []
        for _ in range(count):
            neediest = np.where(left > 0, held, np.inf).argmin()
            best = shares[:, neediest].argmax()
            chosen.append(int(order[best]))
            held = held + counts[best]
            left = left - counts[best]
            shares[best] = -1
        return chosen


@POLICIES.register_module()
class Herding(Policy):
    """Each pick moves the chosen samples' mean feature closest to that of all (iCaRL; Rebuffi et al., 2017)."""

    def select(self, candidates: Candidates, count: int, random: np.random.Generator) -> Sequence[int]:
        features = candidates.features().astype(np.float64)
        features /= np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)
        mean = features.mean(axis=0)
        shortfall = mean.copy()
        chosen: list[int] = []
        for _ in range(count):
            # Among unit vectors, the nearest to the shortfall is the one that points most its way.
            alignment = features @ shortfall
            alignment[chosen] = -np.inf
            chosen.append(int(alignment.argmax()))
            shortfall += mean - features[chosen[-1]]
        return chosen


def fair_shares(capacity: int, available: Sequence[int]) -> list[int]:
    """Equal shares, where a task that cannot fill its own hands the rest to the others."""
    shares = [0] * len(available)
    for position, task in enumerate(sorted(range(len(available)), key=available.__getitem__)):
        shares[task] = min(available[task], capacity // (len(available) - position))
        capacity -= shares[task]
    return shares


def offer(held: list[Item], item: Item, seen: int, capacity: int, below: Callable[[int], Any]) -> None:
    """Vitter's algorithm R, which keeps ``held`` a uniform sample. ``below(n)`` draws from 0 to n - 1."""
    if len(held) < capacity:
        held.append(item)
    elif (slot := below(seen + 1)) < capacity:
        held[slot] = item


def blend(old: Sequence[Item], new: Sequence[Item], old_rounds: int) -> list[Item]:
    """Interleave two ranked lists, so that any start of the result has equal shares of each round."""
    ranks = [(rank + 0.5) / old_rounds for rank in range(len(old))] + [rank + 0.5 for rank in range(len(new))]
    both = [*old, *new]
    return [both[index] for index in sorted(range(len(both)), key=ranks.__getitem__)]
