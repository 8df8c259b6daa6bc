"""Keeps a frozen encoder's output for each image on disk, so that later passes and runs do not compute it again."""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from pydantic import NonNegativeFloat, validate_call
from torch import Tensor

from mmclad.errors import InputError
from mmclad.files import atomic_writer, cache_folder
from mmclad.methods import Method, Task
from mmclad.registry import METHODS

logger = logging.getLogger(__name__)

CACHE_FORMAT = 2
_GIGABYTE = 10**9


@METHODS.register_module()
class FeatureCache(Method):
    """Computes the output of DETR's frozen parts once for each image. It changes no result.

    An image is known by its pixels after the pipeline, so one that is cropped or tinted at random is never found again.

    Args:
        folder: Where the features are kept. All runs share the default, ``~/.cache/mmclad/features``.
        gigabytes: The size at which the folder stops growing.
    """

    idle_in_first_task = True

    @validate_call
    def __init__(self, folder: str | None = None, gigabytes: NonNegativeFloat = 20) -> None:
        self._folder = cache_folder('features', folder)
        self._gigabytes = gigabytes

    def setup(self) -> None:
        if not getattr(self.run.detector, 'can_cache', False):
            raise InputError(
                "It needs DETR as a HubDetector with frozen='backbone' or 'encoder', or Branches. Leave it out."
            )
        # Features say much of an image, so --no-images forbids them too.
        self._store = FeatureStore(self._folder, self._gigabytes) if self.run.keeps_images else None
        self.run.detector.use_cache(self._store)

    def start_task(self, task: Task) -> None:
        self.run.detector.use_cache(self._store)  # after new classes, the detector is another object


class FeatureStore:
    """A folder with a file for each key. When it is full or cannot be written, features are computed each time."""

    def __init__(self, folder: Path, gigabytes: float) -> None:
        self._folder = folder / f'format{CACHE_FORMAT}'
        self._room = gigabytes * _GIGABYTE - sum(file.stat().st_size for file in self._folder.glob('*.safetensors'))
        self._is_full = False

    def __call__(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        path = self._folder / f'{key}.safetensors'
        with suppress(OSError, KeyError, safetensors.SafetensorError):
            return safetensors.torch.load(path.read_bytes())['features']
        features = compute()
        if not self._is_full:
            try:
                self._write(path, safetensors.torch.save(dict(features=features.cpu())))
            except OSError as error:
                self._is_full = True
                logger.warning('No more features are kept in %s: %s. Training is slower.', self._folder, error)
        return features

    def _write(self, path: Path, content: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._room -= len(content)
        if self._room < 0:
            raise OSError('it has reached its size. Delete it, or raise `gigabytes`')
        if shutil.disk_usage(self._folder).free < _GIGABYTE:
            raise OSError('the disk is nearly full')
        with atomic_writer(path) as file:
            file.write(content)
