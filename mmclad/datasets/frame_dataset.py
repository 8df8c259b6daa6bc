"""Frames as MMDetection datasets: any list, a scenario's domains, or new frames beside remembered ones."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from mmengine.dataset import BaseDataset, Compose
from torch.utils.data import Dataset

from mmclad.config.names import SplitName
from mmclad.config.schema import as_list
from mmclad.datasets.checks import read_domains
from mmclad.datasets.frames import Frame, distinct_frames
from mmclad.datasets.samplers import SampleKey, seeded_position
from mmclad.errors import InputError
from mmclad.registry import DATASETS

# What a pipeline makes of a frame: its pixels under `inputs`, and its labels under `data_samples`.
PackedImage = dict[str, Any]
_TRIES_PER_IMAGE = 10
_TRIES = 200


@DATASETS.register_module()
class FrameDataset(BaseDataset):
    """Runs frames through a pipeline. Further arguments, such as ``test_mode``, are those of MMEngine's datasets."""

    data_list: list[Frame]

    def __init__(self, frames: Sequence[Frame], classes: Sequence[str], pipeline: Sequence[Any], **kwargs: Any) -> None:
        self._frames = frames
        super().__init__(metainfo=dict(classes=tuple(classes)), pipeline=pipeline, serialize_data=False, **kwargs)

    def load_data_list(self) -> list[Frame]:
        return list(self._frames)

    def get_data_info(self, idx: int) -> dict[str, Any]:
        """A frame in the form that MMDetection's transforms take."""
        frame = self.data_list[idx]
        instances = [
            dict(bbox=[x, y, x + width, y + height], bbox_label=label, ignore_flag=crowd)
            for (x, y, width, height), label, crowd in zip(
                frame.boxes.tolist(), frame.labels.tolist(), frame.crowd.tolist(), strict=True
            )
        ]
        size = dict(width=frame.size[0], height=frame.size[1]) if frame.size else {}
        return dict(img_id=frame.id, img_path=str(frame.path), instances=instances, **size)

    def get_cat_ids(self, idx: int) -> list[int]:
        """The labels in a frame, for MMEngine's ``ClassBalancedDataset``."""
        return self.data_list[idx].labels[~self.data_list[idx].crowd].tolist()

    def prepare_data(self, idx: int) -> PackedImage | None:
        """Run the pipeline. ``Mosaic`` and ``MixUp`` are handed other frames, as ``MultiImageMixDataset`` does it."""
        steps = self.pipeline.transforms
        results = self.get_data_info(idx)
        for step in steps:
            if _mixes(step):
                loaded = _Loaded(self, Compose(list(takewhile(lambda step: not _mixes(step), steps))))
                others = [loaded[index] for index in as_list(step.get_indexes(loaded))]
                if None in others:
                    return None
                results['mix_results'] = others
            if (results := step(results)) is None:
                return None
            results.pop('mix_results', None)
        return results

    def __getitem__(self, index: int | SampleKey) -> PackedImage:
        position = seeded_position(index)
        # A pipeline may reject what it drew, such as a crop that has no box.
        for attempt in range(1, _TRIES + 1):
            frame = self.data_list[position]
            try:
                packed = self.prepare_data(position)
            except Exception as error:
                raise InputError(f'Cannot load the image {frame.path} ({_reason(frame, error)}).') from error
            if packed is not None:
                return packed
            if attempt % _TRIES_PER_IMAGE == 0 and not self.test_mode:
                position = np.random.randint(len(self))
        raise InputError(f'The pipeline keeps rejecting images, last {frame.path}. Loosen its crops and filters.')


@DATASETS.register_module()
class DomainDataset(FrameDataset):
    """One split of some of a scenario's domains.

    Args:
        scenario: The classes, the files and the tasks, as in a config's ``scenario``.
        pipeline: MMDetection's transforms.
        domains: The name of a task, or several. None takes them all.
        split: ``train``, ``val`` or ``test``.
    """

    def __init__(
        self,
        scenario: Mapping[str, Any],
        pipeline: Sequence[Any],
        domains: str | Sequence[str] | None = None,
        split: SplitName = 'train',
        **kwargs: Any,
    ) -> None:
        classes, splits = read_domains(scenario, domains, split)
        frames = distinct_frames(frame for domain in splits for frame in domain.frames)
        super().__init__(frames, classes, pipeline, **kwargs)


@DATASETS.register_module()
class ReplayDataset(Dataset[PackedImage]):
    """The images of ``dataset``, ``memory`` and ``unlabelled``, which are configs of datasets with the same classes.

    Each data sample says whether it is ``replayed``, and whether it is ``unlabelled``.
    """

    def __init__(
        self, dataset: Mapping[str, Any], memory: Mapping[str, Any], unlabelled: Mapping[str, Any] | None = None
    ) -> None:
        self.dataset = DATASETS.build(dataset)
        self.memory = DATASETS.build(memory)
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
        if isinstance(source, FrameDataset):
            packed['data_samples'].set_metainfo(dict(model_labelled=source.data_list[position].is_model_labelled))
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


@dataclass(frozen=True)
class _Loaded:
    """A dataset's frames after the steps that come before any mixing."""

    dataset: FrameDataset
    steps: Compose

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any] | None:
        return self.steps(self.dataset.get_data_info(index))


def _mixes(step: Callable[..., Any]) -> bool:
    return hasattr(step, 'get_indexes') and not hasattr(step, 'results_cache')


def _reason(frame: Frame, error: Exception) -> str:
    is_empty = frame.path.is_file() and frame.path.stat().st_size == 0
    return 'the file is empty' if is_empty else f'{type(error).__name__}: {error}'.strip()
