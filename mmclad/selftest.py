"""``mmclad doctor --gpu``: compares the batched step with MMDetection's own, on noise and with random weights.

Each check gives a line about what it found, or raises an error.
"""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from mmdet.models.task_modules import RandomSampler
from mmdet.structures import DetDataSample
from mmengine.optim import build_optim_wrapper
from mmengine.structures import InstanceData
from torch import Tensor

from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.experiment import load_experiment, read_config
from mmclad.config.schema import TuningSpec
from mmclad.engine.process import mmdetection_process
from mmclad.engine.runner import keep_boxes_in_float32, with_amp
from mmclad.errors import MmcladError
from mmclad.models.building import ModelBuilder
from mmclad.models.necks import fit_neck
from mmclad.models.pretrained import without_pretrained
from mmclad.speedups.layers import send_images_ahead
from mmclad.speedups.rcnn import targets
from mmclad.speedups.rcnn.detector import batch_training_step, proposal_config
from mmclad.speedups.rcnn.heads import roi_losses, rpn_step
from mmclad.speedups.rcnn.targets import BatchLabels
from mmclad.speedups.switches import tune_model

Size = tuple[int, int]  # a width and a height

_MODELS = ('faster-rcnn_r50', 'cascade-rcnn_swin-t')
_IMAGE_SIZE = (1333, 750)  # as CLAD-D's recipes resize them
_BATCH_SIZE = 2  # small, so that it suits small cards too
_OBJECTS = 12  # in a timed image
_TOLERANCE = 0.01  # a ReLU near zero may fall either way, which moves a gradient by more than rounding does
_LEAST_SHARED = 0.99  # of the proposals. An IoU at the threshold may round either way
_MOST_CANDIDATES = 2**20


def self_test(device: torch.device) -> list[tuple[str, Callable[[], str]]]:
    """The checks, with their names."""

    def on_packaged(check: Callable[[Any, torch.device], str], name: str) -> str:
        model = read_config(PACKAGED_CONFIGS / '_base_' / 'models' / f'{name}.py').model
        return f'{name} is {check(model, device)}'

    return [
        *(('fast paths', partial(on_packaged, check_fast_paths, name)) for name in _MODELS),
        *(('speed', partial(on_packaged, check_speed, name)) for name in _MODELS),
    ]


def check_fast_paths(model: dict[str, Any], device: torch.device, size: Size = _IMAGE_SIZE) -> str:
    """Compare outputs and gradients on images of different sizes, of which one has crowds and one has no box.

    Each part gets the same input in both. Otherwise a rounding error would now and then swap two proposals, and all
    that is drawn after them would differ.
    """
    width, height = (side // 2 for side in size)
    batch = random_batch([((width, height), 20, 2), ((width * 2 // 3, height), 0, 0), ((width, height // 2), 3, 0)])
    with _plain_detector(model, device) as plain, _full_precision(), same_draws(device):
        fast = copy.deepcopy(plain)
        batch_training_step(fast)
        send_images_ahead(fast)
        data = plain.data_preprocessor(batch, True)
        gaps = {'the images': _gap([fast.data_preprocessor(batch, True)['inputs']], [data['inputs']])}
        features = [level.detach().requires_grad_() for level in plain.extract_feat(data['inputs'])]
        gaps |= _head_gaps(fast, plain, features, data['data_samples'])
    return _verdict(gaps)


def check_speed(model: dict[str, Any], device: torch.device, size: Size = _IMAGE_SIZE, steps: int = 10) -> str:
    """Time training steps in mixed precision. The batch is ready in memory."""
    batch = random_batch([(size, _OBJECTS, 0)] * _BATCH_SIZE)
    with _plain_detector(model, device) as detector:
        plain = _step_seconds(copy.deepcopy(detector), TuningSpec(cpu=False, batched=False), batch, device, steps)
        fast = _step_seconds(detector, TuningSpec(cpu=False, batched=True), batch, device, steps)
    times = f'{1000 * fast:.0f} ms against {1000 * plain:.0f} ms'
    return f'{plain / fast:.2f} times as fast as the plain path: {times} at batch {_BATCH_SIZE}'


def random_batch(images: Sequence[tuple[Size, int, int]]) -> dict[str, Any]:
    """A batch as the loader gives it. An image is its size, and how many objects and crowds it has."""
    random = torch.Generator().manual_seed(0)
    inputs = []
    samples = []

    def boxes(size: Size, count: int, largest: float) -> InstanceData:
        sides = torch.tensor(size) * largest * (0.1 + 0.9 * torch.rand(count, 2, generator=random))
        corners = (torch.tensor(size) - sides) * torch.rand(count, 2, generator=random)
        return InstanceData(bboxes=torch.cat([corners, corners + sides], 1), labels=torch.arange(count) % 3)

    for size, objects, crowds in images:
        inputs.append(torch.randint(256, (3, *size[::-1]), dtype=torch.uint8, generator=random))
        labels = dict(gt_instances=boxes(size, objects, 0.5), ignored_instances=boxes(size, crowds, 0.7))
        samples.append(DetDataSample(metainfo=dict(img_shape=size[::-1], scale_factor=(1, 1)), **labels))
    return dict(inputs=inputs, data_samples=samples)


@contextmanager
def same_draws(device: torch.device) -> Iterator[None]:
    """Within the block, MMDetection's sampler and the batched one draw alike, so that their results can be compared."""
    table = torch.randperm(_MOST_CANDIDATES, generator=torch.Generator().manual_seed(0)).float().to(device)

    # In both, an image's n-th eligible candidate has the table's n-th priority.
    def choice(sampler: RandomSampler, eligible: Tensor, count: int) -> Tensor:
        return eligible[table[1 : len(eligible) + 1].topk(count).indices]

    with (
        mock.patch.object(RandomSampler, 'random_choice', choice),
        mock.patch.object(targets, 'priorities', lambda is_eligible: table[is_eligible.cumsum(1)]),
    ):
        yield


@contextmanager
def _plain_detector(model: dict[str, Any], device: torch.device) -> Iterator[Any]:
    """A detector on the device as a run would build it, without fast paths and ready to train."""
    experiment = load_experiment('demo/finetune', dict(model=without_pretrained(model)))
    with mmdetection_process(experiment.config, device):
        fit_neck(experiment.config.model)
        detector = ModelBuilder.of(experiment).initial().to(device)
        detector.train()
        yield detector


def _step_seconds(detector: Any, tuning: TuningSpec, batch: dict[str, Any], device: torch.device, steps: int) -> float:
    keep_boxes_in_float32(detector)
    tune_model(detector, tuning, device)
    # The weights stay as they are, so that both paths get the same proposals.
    config = dict(type='OptimWrapper', optimizer=dict(type='SGD', lr=0.0, momentum=0.9))
    optimizer = build_optim_wrapper(detector, with_amp(config, device))
    for _ in range(2):  # the first lap warms up
        start = time.perf_counter()
        for _ in range(steps):
            detector.train_step(batch, optimizer)
        torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / steps


def _head_gaps(fast: Any, plain: Any, features: list[Tensor], samples: list[Any]) -> dict[str, float]:
    labels = BatchLabels.of(samples, features[0].device)
    ours, proposals = rpn_step(fast.rpn_head, features, labels, proposal_config(fast))
    ours |= roi_losses(fast.roi_head, features, proposals, labels)

    boxes = [corners[is_real] for corners, is_real in zip(proposals.corners, proposals.is_real, strict=True)]
    classless = copy.deepcopy(samples)
    for sample in classless:
        sample.gt_instances.labels.zero_()
    theirs, proposed = plain.rpn_head.loss_and_predict(features, classless, proposal_config(plain))
    theirs |= plain.roi_head.loss(features, [InstanceData(bboxes=corners) for corners in boxes], samples)
    for corners, found in zip(boxes, proposed, strict=True):
        shared = int((torch.cdist(corners, found.bboxes, p=1) < 0.01).any(1).sum())
        if shared < _LEAST_SHARED * max(len(corners), len(found)):
            raise MmcladError(f"Only {shared} of {len(corners)} proposals are among MMDetection's {len(found)}.")

    terms = []
    gradients = []
    for detector, losses in ((fast, ours), (plain, theirs)):
        total, named = detector.parse_losses(losses)
        terms.append(named)
        heads = [*detector.rpn_head.parameters(), *detector.roi_head.parameters()]
        gradients.append(_gradients([total], [*features, *heads]))
    gaps = {name: _gap([terms[0][name]], [terms[1][name]]) for name in terms[1] if 'loss' in name}
    maps = len(features)
    gaps["the feature maps' gradients"] = _gap(*(found[:maps] for found in gradients))
    return gaps | {"the heads' gradients": _gap(*(found[maps:] for found in gradients))}


def _gradients(losses: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad(losses, inputs, materialize_grads=True)


def _gap(ours: Sequence[Tensor], plain: Sequence[Tensor]) -> float:
    """The length of the difference, over that of the plain tensors."""
    first, second = (torch.cat([tensor.detach().flatten() for tensor in tensors]).double() for tensors in (ours, plain))
    return float((first - second).norm() / second.norm().clamp(min=1e-12))


def _verdict(gaps: dict[str, float]) -> str:
    for name, gap in gaps.items():
        if not gap <= _TOLERANCE:
            raise MmcladError(f'The fast path is off by {gap:.2g} in {name}.')
    return f'equal to the plain path within {max(gaps.values()):.1e}'


@contextmanager
def _full_precision() -> Iterator[None]:
    """A recent GPU otherwise keeps only 10 bits in a float32 convolution."""
    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
        yield
