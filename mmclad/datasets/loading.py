"""Builds pipelines and loaders, with the transforms that mmclad adds to them."""

import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs, Resize
from mmdet.registry import TRANSFORMS
from mmengine.dataset import Compose
from torch.utils.data import DataLoader, Dataset

from mmclad.datasets.frame_dataset import PackedImage
from mmclad.datasets.images import read_header
from mmclad.errors import InputError, as_input_error

_REDUCED = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
_PATCH = 16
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


def tune_pipeline(pipeline: Compose, keeps_pixels: bool) -> None:
    """Switch a built pipeline's steps to their quicker versions, in place.

    Without ``keeps_pixels``, a JPEG that is shrunk to half or less is decoded small, which smooths it a little.
    """
    steps = [step for step in pipeline.transforms if type(step) is not LoadAnnotations]
    if type(steps[-1]) is PackDetInputs:
        steps[-1].__class__ = _PlanarPack
    if keeps_pixels or list(map(type, steps[:2])) != [LoadImageFromFile, Resize]:
        return
    load, resize = steps[:2]
    if vars(load) == vars(LoadImageFromFile()) and resize.scale:
        load.__class__ = _ReducingLoad
        resize.__class__ = _ResizeOfReduced
        load.resize = resize


def build_loader(dataset: Dataset[Any], batches: Iterable[Any], workers: int) -> DataLoader:
    """A loader whose batches are lists of packed images."""
    # Without a generator of its own, a loader draws from torch's global one.
    return DataLoader(dataset, batch_sampler=batches, num_workers=workers, collate_fn=list, generator=torch.Generator())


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


@TRANSFORMS.register_module()
class YolosResize(Resize):
    """Rounds both sides down to whole patches, as YOLOS's image processor does.

    The network drops the pixels that fill no patch, and its boxes are fractions of the rest.
    """

    def _resize_img(self, results: dict[str, Any]) -> None:
        height, width = results['img'].shape[:2]
        size = self._fitted(width, height) if self.keep_ratio else self.scale
        new_width, new_height = (max(side // _PATCH, 1) * _PATCH for side in size)
        results['img'] = mmcv.imresize(
            results['img'], (new_width, new_height), interpolation=self.interpolation, backend=self.backend
        )
        results['img_shape'] = (new_height, new_width)
        results['scale_factor'] = (new_width / width, new_height / height)
        results['keep_ratio'] = False

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        short, long = sorted((width, height))
        new_short = min(min(self.scale), max(self.scale) * short / long)
        if height <= width and round(new_short) == height:
            return width, height
        sides = (round(new_short), int(new_short * long / short))
        return sides if width < height else sides[::-1]


class _PlanarPack(PackDetInputs):
    """Packs an image with one copy, where the stock transform makes two."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image = results.get('img')
        if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,):
            planes = np.empty((3, *image.shape[:2]), np.uint8)
            is_flipped_view = image.strides[1] < 0
            cv2.split(cv2.flip(image[:, ::-1], 1) if is_flipped_view else image, list(planes))
            results['img'] = planes.transpose(1, 2, 0)  # which is then packed without a copy
        return super().transform(results)


class _ReducingLoad(LoadImageFromFile):
    """Decodes a JPEG at a half, a quarter or an eighth of its size, if the resize that follows needs no more."""

    resize: '_ResizeOfReduced'

    def transform(self, results: dict[str, Any]) -> dict[str, Any] | None:
        path = Path(results['img_path'])
        if (header := read_header(path)) and header.is_jpeg:
            sides = list(zip(header.size, self.resize.size_for(header.size), strict=True))
            for factor, flag in _REDUCED.items():
                if all(side % factor == 0 and side // factor >= wanted for side, wanted in sides):
                    if (image := cv2.imdecode(np.fromfile(path, np.uint8), flag)) is None:
                        break
                    return dict(results, img=image, img_shape=header.size[::-1], ori_shape=header.size[::-1])
        return super().transform(results)


class _ResizeOfReduced(Resize):
    """Resizes an image that was decoded small. It scales by the file's size, not by that of the decoded pixels."""

    def size_for(self, size: tuple[int, int]) -> tuple[int, int]:
        """The width and height that an image of this size is resized to."""
        return mmcv.rescale_size(size, self.scale) if self.keep_ratio else self.scale

    def _resize_img(self, results: dict[str, Any]) -> None:
        height, width = results['ori_shape']
        size = self.size_for((width, height))
        results.update(
            img=mmcv.imresize(results['img'], size, interpolation=self.interpolation, backend=self.backend),
            img_shape=(size[1], size[0]),
            scale_factor=(size[0] / width, size[1] / height),
            keep_ratio=self.keep_ratio,
        )


def _with_plain_errors(batches: Iterator[list[PackedImage]]) -> Iterator[list[PackedImage]]:
    """torch puts a worker's whole traceback into the message of the error that it passes on."""
    try:
        yield from batches
    except InputError as error:
        raise InputError(str(error).rpartition(f'{InputError.__name__}: ')[2].strip()) from error
