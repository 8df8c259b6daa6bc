"""Compares the GPU's fast paths with the plain ones, in outputs and gradients.

Each part gets the same input in both. Otherwise a rounding error would now and then swap two proposals, and all that
is drawn after them would differ.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from mmclad.errors import MmcladError
from mmclad.selftest.same_draws import same_draws
from mmclad.selftest.short_runs import ShortRuns
from mmclad.selftest.workload import Workload, plain_detector, random_batch
from mmclad.speedups.layers import send_images_ahead
from mmclad.speedups.rcnn.detector import batch_training_step, proposal_config
from mmclad.speedups.rcnn.heads import roi_losses, rpn_step
from mmclad.speedups.rcnn.targets import BatchLabels
from mmclad.speedups.switches import tune_features_for_gpu

_TOLERANCE = 0.01  # a ReLU near zero may fall either way, which moves a gradient by more than rounding does
_LEAST_SHARED = 0.99  # of the proposals. An IoU at the threshold may round either way


def check_fast_paths(runs: ShortRuns, workload: Workload, name: str) -> str:
    """On images of different sizes, of which one has crowds and one has no box."""
    width, height = (side // 2 for side in workload.image_size)
    batch = random_batch([((width, height), 20, 2), ((width * 2 // 3, height), 0, 0), ((width, height // 2), 3, 0)])
    with plain_detector(runs, workload.models[name]) as plain, _full_precision(), same_draws(runs.device):
        fast = copy.deepcopy(plain)
        batch_training_step(fast)
        send_images_ahead(fast)
        tune_features_for_gpu(fast, compiler=None)
        gaps = _feature_gaps(fast, plain, batch)
        data = plain.data_preprocessor(batch, True)
        features = [level.detach().requires_grad_() for level in plain.extract_feat(data['inputs'])]
        gaps |= _head_gaps(fast, plain, features, data['data_samples'])
    return _verdict(gaps)


def check_compiling(runs: ShortRuns, workload: Workload) -> str:
    """On the demo's detector, since a full one takes minutes to compile."""
    with plain_detector(runs) as plain, _full_precision():
        tune_features_for_gpu(fast := copy.deepcopy(plain), workload.compiler)
        return _verdict(_feature_gaps(fast, plain, random_batch([((96, 64), 1, 0)] * 2)))


def _feature_gaps(fast: Any, plain: Any, batch: dict[str, Any]) -> dict[str, float]:
    maps = []
    gradients = []
    for detector in (fast, plain):
        detector.eval()  # a compiled graph would drop other paths and neurons
        detector.backbone.training = detector.neck.training = True  # which is when they run compiled
        maps.append(detector.extract_feat(detector.data_preprocessor(batch, True)['inputs']))
        learning = [weight for weight in detector.parameters() if weight.requires_grad]
        gradients.append(_gradients([level.square().mean() for level in maps[-1]], learning))
    return {'feature maps': _gap(*maps), "the backbone's and neck's gradients": _gap(*gradients)}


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
