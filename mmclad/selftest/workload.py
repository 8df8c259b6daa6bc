"""Detectors with random weights, and batches of noise with random boxes."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import read_config
from mmclad.engine.process import mmdetection_process
from mmclad.models.building import ModelBuilder
from mmclad.models.necks import fit_neck
from mmclad.models.pretrained import without_pretrained
from mmclad.selftest.short_runs import ShortRuns


@dataclass(frozen=True)
class Workload:
    """What the fast paths are compared and timed on."""

    models: Mapping[str, Any]  # configs, by name
    image_size: tuple[int, int] = (1333, 750)
    batch_size: int = 2  # small, so that it suits small cards too
    timed_steps: int = 10
    compiler: str = 'inductor'

    @classmethod
    def full_size(cls) -> 'Workload':
        """Faster R-CNN R50 and Cascade Swin-T, on images as CLAD-D's recipes resize them."""
        folder = PACKAGED_CONFIGS / '_base_' / 'models'
        names = ('faster-rcnn_r50', 'cascade-rcnn_swin-t')
        return cls({name: read_config(folder / f'{name}.py').model for name in names})


@contextmanager
def plain_detector(runs: ShortRuns, model: Any = None) -> Iterator[Any]:
    """A detector on the device, without fast paths and ready to train. By default it is the demo's."""
    experiment = runs.detection({} if model is None else dict(model=without_pretrained(copy.deepcopy(model))))
    with mmdetection_process(experiment.config, runs.device):
        fit_neck(experiment.config.model)
        torch.manual_seed(0)
        detector = ModelBuilder.of(experiment).initial().to(runs.device)
        detector.train()
        yield detector


def random_batch(images: Sequence[tuple[tuple[int, int], int, int]], seed: int = 0) -> dict[str, Any]:
    """A batch as the loader gives it. An image is its width and height, and how many objects and crowds it has."""
    random = torch.Generator().manual_seed(seed)
    inputs = []
    samples = []

    def boxes(size: tuple[int, int], count: int, largest: float) -> InstanceData:
        sides = torch.tensor(size) * largest * (0.1 + 0.9 * torch.rand(count, 2, generator=random))
        corners = (torch.tensor(size) - sides) * torch.rand(count, 2, generator=random)
        return InstanceData(bboxes=torch.cat([corners, corners + sides], 1), labels=torch.arange(count) % 3)

    for size, objects, crowds in images:
        inputs.append(torch.randint(256, (3, *size[::-1]), dtype=torch.uint8, generator=random))
        labels = dict(gt_instances=boxes(size, objects, 0.5), ignored_instances=boxes(size, crowds, 0.7))
        samples.append(DetDataSample(metainfo=dict(img_shape=size[::-1], scale_factor=(1, 1)), **labels))
    return dict(inputs=inputs, data_samples=samples)
