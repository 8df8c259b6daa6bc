"""A replay memory as an MMDetection dataset, for a stock Runner."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import PositiveInt, validate_call

from mmclad.datasets.checks import read_domains
from mmclad.datasets.frame_dataset import FrameDataset
from mmclad.errors import InputError
from mmclad.memory.policies import Candidates, Policy, fair_shares
from mmclad.registry import DATASETS, POLICIES
from mmclad.seeding import derive_seed


@DATASETS.register_module()
class MemoryDataset(FrameDataset):
    """A few training images of earlier domains, which share the capacity equally.

    Args:
        scenario: The classes, the files and the tasks, as in a config's ``scenario``.
        pipeline: MMDetection's transforms.
        domains: The name of an earlier task, or several.
        capacity: The most images in all.
        select: The policy that chooses them. The default is ``Random``.
        seed: Of that choice, which is the same on all ranks.
    """

    @validate_call
    def __init__(
        self,
        scenario: Mapping[str, Any],
        pipeline: Sequence[Any],
        domains: str | list[str],
        capacity: PositiveInt = 250,
        select: dict[str, Any] | None = None,
        seed: int = 0,
    ) -> None:
        classes, splits = read_domains(scenario, domains, 'train')
        policy: Policy = POLICIES.build(select or dict(type='Random'))
        policy.check(classes)
        frames = []
        for split, share in zip(splits, fair_shares(capacity, [len(split.frames) for split in splits]), strict=True):
            candidates = Candidates.of_frames(split.frames, classes, _no_features)
            random = np.random.default_rng(derive_seed(seed, split.task))
            frames += [split.frames[index] for index in policy.select(candidates, share, random)[:share]]
        super().__init__(frames, classes, pipeline)


def _no_features() -> np.ndarray:
    raise InputError('A MemoryDataset has no model to give features. Select with Random, ClassBalanced or MostObjects.')
