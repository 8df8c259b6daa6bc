"""Joins a memory and unlabelled images to a dataset, and marks where each image is from."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.dataset import Compose
from torch.utils.data import Dataset

from mmclad.datasets.frame_dataset import PackedImage
from mmclad.datasets.samplers import SampleKey, seeded_position
from mmclad.errors import InputError
from mmclad.registry import DATASETS


@DATASETS.register_module()
class ReplayDataset(Dataset[PackedImage]):
    """The images of ``dataset``, ``memory`` and ``unlabelled``, which are configs of datasets with the same classes.

    Each data sample says whether it is ``replayed``, and whether it is ``unlabelled``.
    """

    def __init__(
        self, dataset: Mapping[str, Any], memory: Mapping[str, Any], unlabelled: Mapping[str, Any] | None = None
    ) -> None:
        self.dataset, self.memory = DATASETS.build(dataset), DATASETS.build(memory)
        self.unlabelled = DATASETS.build(unlabelled) if unlabelled else ()
        self._sources: list[Any] = [self.dataset, self.memory, *([self.unlabelled] if unlabelled else [])]
        self._separate_pipelines()
        self.metainfo = self.dataset.metainfo
        new, old = (list(part.metainfo['classes']) for part in (self.dataset, self.memory))
        if new != old:
            raise InputError(f'The dataset has the classes {new}, and its memory has {old}. Make them the same.')

    def __len__(self) -> int:
        return sum(map(len, self._sources))

    def __getitem__(self, index: int | SampleKey) -> PackedImage:
        source, position = self._locate(seeded_position(index))
        packed = source[position]
        packed['data_samples'].set_metainfo(dict(replayed=source is self.memory, unlabelled=source is self.unlabelled))
        if isinstance(index, SampleKey):
            packed['data_samples'].set_metainfo(dict(step_size=index.step_size, step_replayed=index.step_replayed))
        return packed

    @property
    def pipeline(self) -> Any:
        """The transforms of the new images. Setting it, as ``PipelineSwitchHook`` does, changes all."""
        return self.dataset.pipeline

    @pipeline.setter
    def pipeline(self, pipeline: Any) -> None:
        for source in self._sources:
            source.pipeline = pipeline
        self._separate_pipelines()

    def update_skip_type_keys(self, skipped: Sequence[str]) -> None:
        """Leave out the transforms of these types from now on, as ``YOLOXModeSwitchHook`` asks."""
        for source in self._sources:
            kept = [step for step in source.pipeline.transforms if type(step).__name__ not in skipped]
            source.pipeline = Compose(kept)

    def _separate_pipelines(self) -> None:
        """``CachedMosaic`` and ``CachedMixUp`` keep images, and would paste one source's into another's."""
        for source in self._sources[1:]:
            if hasattr(source, 'pipeline'):
                source.pipeline = copy.deepcopy(source.pipeline)

    def get_data_info(self, idx: int) -> dict[str, Any]:
        """For samplers that group images by their shape."""
        source, position = self._locate(idx)
        return source.get_data_info(position)

    def _locate(self, position: int) -> tuple[Any, int]:
        position = range(len(self))[position]
        for source in self._sources:
            if position < len(source):
                break
            position -= len(source)
        return source, position
