"""Divides a hard capacity among the tasks seen."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

Item = TypeVar('Item')


def fair_shares(capacity: int, available: Sequence[int]) -> list[int]:
    """Equal shares, where a task that cannot fill its own hands the rest to the others."""
    shares = [0] * len(available)
    for position, task in enumerate(sorted(range(len(available)), key=available.__getitem__)):
        shares[task] = min(available[task], capacity // (len(available) - position))
        capacity -= shares[task]
    return shares


def blend(old: Sequence[Item], new: Sequence[Item], old_rounds: int) -> list[Item]:
    """Interleave two ranked lists, so that any start of the result has equal shares of each round of footage."""
    ranks = [(rank + 0.5) / old_rounds for rank in range(len(old))] + [rank + 0.5 for rank in range(len(new))]
    both = [*old, *new]
    return [both[index] for index in sorted(range(len(both)), key=ranks.__getitem__)]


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
        old, rounds = self.tasks.setdefault(task, []), self.rounds.get(task, 0)
        shares = self._shares({task: len(old) + available})
        wanted = min(available, max(shares[task] - len(old), math.ceil(shares[task] / (rounds + 1))))
        held = set(map(self._identity, old))
        new = [item for item in (choose(wanted) if wanted else []) if self._identity(item) not in held]
        self.tasks[task], self.rounds[task] = blend(old, new, rounds), rounds + 1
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
