"""Makes MMDetection's sampler and the batched one draw alike, so that their results can be compared."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from mmdet.models.task_modules import RandomSampler
from torch import Tensor

from mmclad.speedups.rcnn import targets

_MOST_CANDIDATES = 2**20


@contextmanager
def same_draws(device: torch.device) -> Iterator[None]:
    """Within the block, an image's n-th eligible candidate has the same priority in both."""
    table = torch.randperm(_MOST_CANDIDATES, generator=torch.Generator().manual_seed(0)).float().to(device)

    def choice(sampler: RandomSampler, eligible: Tensor, count: int) -> Tensor:
        return eligible[table[1 : len(eligible) + 1].topk(count).indices]

    with (
        mock.patch.object(RandomSampler, 'random_choice', choice),
        mock.patch.object(targets, 'priorities', lambda is_eligible: table[is_eligible.cumsum(1)]),
    ):
        yield
