"""Builds pipelines and loaders, and iterates them so that a failure or a signal ends the run cleanly."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.datasets.transforms import LoadAnnotations
from mmengine.dataset import Compose
from torch.utils.data import DataLoader, Dataset

from mmclad.datasets.frame_dataset import PackedImage
from mmclad.datasets.transforms.fast import tune_pipeline
from mmclad.errors import InputError, as_input_error

Transforms = list[Callable[..., Any]]


def build_pipeline(steps: Sequence[Any], is_training: bool, is_fast: bool) -> Transforms:
    """The transforms of a config's ``train_pipeline`` or ``test_pipeline``."""
    with as_input_error('train_pipeline' if is_training else 'test_pipeline'):
        pipeline = Compose(steps)
    for step in pipeline.transforms:
        if isinstance(step, LoadAnnotations):  # stock configs load masks for heads that mmclad does not train
            step.with_mask = step.with_seg = False
    if is_fast:
        tune_pipeline(pipeline, keeps_pixels=not is_training)  # scores must be those of stock MMDetection
    return pipeline.transforms


def build_loader(dataset: Dataset[Any], batches: Iterable[Any], workers: int, pinned: bool = False) -> DataLoader:
    """A loader whose batches are lists of packed images."""
    # Without a generator of its own, a loader draws from torch's global one.
    return DataLoader(
        dataset,
        batch_sampler=batches,
        num_workers=workers,
        collate_fn=list,
        pin_memory=pinned,
        generator=torch.Generator(),
    )


@contextmanager
def iterate(loader: DataLoader) -> Iterator[Iterator[list[PackedImage]]]:
    """The loader's batches. Its workers ignore stop signals, which the run handles, and end with the block."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGINT, signal.SIGTERM})
    try:
        batches = iter(loader)  # new processes inherit the mask
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    try:
        yield _with_plain_errors(batches)
    finally:
        if loader.num_workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]


def _with_plain_errors(batches: Iterator[list[PackedImage]]) -> Iterator[list[PackedImage]]:
    """torch puts a worker's whole traceback into the message of the error that it passes on."""
    try:
        yield from batches
    except InputError as error:
        raise InputError(str(error).rpartition(f'{InputError.__name__}: ')[2].strip()) from error
