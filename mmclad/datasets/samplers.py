"""Which images make up each training step."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from mmengine.dataset import InfiniteSampler
from torch.utils.data import Sampler

from mmclad.datasets.frames import Frame
from mmclad.errors import InputError
from mmclad.registry import DATA_SAMPLERS
from mmclad.seeding import derive_seed, reseed

# Which images of a batch something applies to.
Images = Literal['replayed', 'new', 'all']


class SampleKey(NamedTuple):
    """A dataset index that also fixes the image's augmentation, and tells of the step that it is in."""

    position: int
    seed: int
    step_size: int = 1  # images in the step, over all ranks
    step_replayed: int = 0


def seeded_position(index: int | SampleKey) -> int:
    """The position that an index points to. A ``SampleKey`` also seeds the random generators for the pipeline."""
    if not isinstance(index, SampleKey):
        return index
    reseed(index.seed)
    return index.position


@dataclass(frozen=True)
class TrainingData:
    """The sources of a task's batches: its labelled frames, those of earlier tasks, and frames without labels."""

    frames: Sequence[Frame]
    replayed: Sequence[Frame] = ()
    per_batch: int | None = None  # replayed frames in each global batch; None shuffles them in with the others
    unlabelled: Sequence[Frame] = ()
    unlabelled_per_batch: int = 0
    burn_in: float = 0  # the share of the steps that come before the first unlabelled frame

    @classmethod
    def of(cls, labelled: Sequence[Frame], footage: Sequence[Frame]) -> 'TrainingData':
        """The frames of the footage that a teacher has labelled are trained on as a person's are."""
        taught = [frame for frame in footage if frame.is_model_labelled]
        return cls([*labelled, *taught], unlabelled=[frame for frame in footage if not frame.is_model_labelled])

    def epoch_length(self, batch_size: int) -> int:
        """The steps that it takes to see each of the task's frames once."""
        labelled = _BatchMix(len(self.frames), len(self.replayed), self.per_batch, batch_size).epoch_length
        # Until a method has given the unlabelled frames their places, they are counted as half of a batch.
        return max(labelled, math.ceil(len(self.unlabelled) / (self.unlabelled_per_batch or math.ceil(batch_size / 2))))


@DATA_SAMPLERS.register_module()
class ReplayBatchSampler(Sampler[list[SampleKey]]):
    """Makes batches of new and replayed images. A step's batch depends on the seed and the step's number alone.

    An epoch is a fresh shuffle, and starts over to fill its last batch. The places that are kept for replay go through
    shuffles of the memory at their own pace. So do unlabelled images, which take the places of others at random.

    Args:
        sampler: An MMEngine sampler of a ``ReplayDataset``. It gives the seed, the rank and the epoch.
        batch_size: Images for each rank.
        per_batch: Replayed images in each step, over all ranks. None shuffles them in with the new ones.
        steps: The steps to go through, in place of the sampler's epoch.
        epoch_length: The steps from one shuffle to the next, if not one pass.
        unlabelled_per_batch: Unlabelled images in each step, over all ranks.
        unlabelled_from: The first step that has them.
        repeat_below: Images of a class that is in less than this share of them are drawn more often, and others less.
    """

    def __init__(
        self,
        sampler: Any,
        batch_size: int,
        per_batch: int | None = None,
        steps: range | None = None,
        epoch_length: int | None = None,
        unlabelled_per_batch: int = 0,
        unlabelled_from: int = 0,
        repeat_below: float | None = None,
    ) -> None:
        dataset = sampler.dataset
        if not hasattr(dataset, 'memory'):
            raise InputError(f'ReplayBatchSampler needs a ReplayDataset, and got a {type(dataset).__name__}.')
        self.sampler = sampler
        self.batch_size = batch_size
        self._mix = _BatchMix(len(dataset.dataset), len(dataset.memory), per_batch, batch_size * sampler.world_size)
        if not 0 <= (per_batch or 0) < self._mix.batch_size:
            raise InputError(
                f'per_batch={per_batch} must be from 0 to {self._mix.batch_size - 1}, to leave new images.'
            )
        self._epoch_length = epoch_length or self._mix.epoch_length
        self.steps = steps
        self._labelled = self._mix.new + self._mix.replayed
        self._unlabelled = len(dataset.unlabelled) if unlabelled_per_batch else 0
        self._unlabelled_per_batch = unlabelled_per_batch
        self._unlabelled_from = unlabelled_from
        self._repeats = _Repeats(dataset, repeat_below, sampler.seed) if repeat_below else None

    def __len__(self) -> int:
        return self._epoch_length if self.steps is None else self.steps.stop

    def __iter__(self) -> Iterator[list[SampleKey]]:
        for step in self._coming_steps():
            positions = self._global_batch(step)
            replayed = sum(self._mix.new <= position < self._labelled for position in positions)
            keys = [
                SampleKey(position, derive_seed(self.sampler.seed, step, slot), len(positions), replayed)
                for slot, position in enumerate(positions)
            ]
            yield keys[self.sampler.rank :: self.sampler.world_size]

    def _coming_steps(self) -> range:
        if self.steps is not None:
            return self.steps
        if isinstance(self.sampler, InfiniteSampler):
            return range(sys.maxsize)
        return range(self.sampler.epoch * self._epoch_length, (self.sampler.epoch + 1) * self._epoch_length)

    def _global_batch(self, step: int) -> list[int]:
        if not self._unlabelled or step < self._unlabelled_from:
            return self._labelled_batch(step)
        count = self._unlabelled_per_batch
        seed = self.sampler.seed
        drawn = _laps(self._unlabelled, (step - self._unlabelled_from) * count, count, seed, 'unlabelled')
        labelled = self._labelled_batch(step) if count < self._mix.batch_size else []
        kept = np.random.default_rng(derive_seed(seed, 'kept', step)).permutation(labelled)[count:].tolist()
        return [*kept, *(self._labelled + position for position in drawn)]

    def _labelled_batch(self, step: int) -> list[int]:
        mix = self._mix
        seed = self.sampler.seed
        shuffled = mix.batch_size - mix.reserved
        epoch, step_in_epoch = divmod(step, self._epoch_length)
        order = _shuffle(mix.epoch_size, derive_seed(seed, 'epoch', epoch))
        batch = order.take(range(step_in_epoch * shuffled, (step_in_epoch + 1) * shuffled), mode='wrap').tolist()
        replayed = _laps(mix.replayed, step * mix.reserved, mix.reserved, seed, 'replay')
        positions = [*batch, *(mix.new + position for position in replayed)]
        return self._repeats.drawn(epoch)[positions].tolist() if self._repeats else positions


class _Repeats:
    """Gives some images' places in an epoch to those with rare classes, among the new and among the replayed."""

    def __init__(self, dataset: Any, repeat_below: float, seed: int) -> None:
        self._new, self._replayed = (
            repeat_factors(list(map(source.get_cat_ids, range(len(source)))), repeat_below)
            for source in (dataset.dataset, dataset.memory)
        )
        self._seed = seed
        self.drawn = lru_cache(maxsize=1)(self._draw)

    def _draw(self, epoch: int) -> np.ndarray:
        """For each position, the one that is shown in its place."""
        random = np.random.default_rng(derive_seed(self._seed, 'repeats', epoch))
        new = draw_by_factors(self._new, random)
        replayed = draw_by_factors(self._replayed, random)
        return np.concatenate([new, len(new) + replayed])


@dataclass(frozen=True)
class _BatchMix:
    """How a global batch is divided between the shuffle of an epoch and the places kept for replay."""

    new: int
    replayed: int
    per_batch: int | None
    batch_size: int

    @property
    def reserved(self) -> int:
        return (self.per_batch or 0) if self.replayed and self.new else 0

    @property
    def epoch_size(self) -> int:
        return self.new + (0 if self.reserved else self.replayed)

    @property
    def epoch_length(self) -> int:
        return math.ceil(self.epoch_size / (self.batch_size - self.reserved))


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


def _laps(size: int, start: int, count: int, seed: int, source: str) -> list[int]:
    """``count`` positions from ``start`` on, in an endless row of shuffles."""
    places = (divmod(draw, size) for draw in range(start, start + count))
    return [int(_shuffle(size, derive_seed(seed, source, lap))[place]) for lap, place in places]


@lru_cache(maxsize=8)
def _shuffle(size: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(size)
