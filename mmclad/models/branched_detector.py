"""Any detector, with a small dense head on its frozen backbone for each group of classes that it learned later."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast

import torch
from mmcv.cnn import ConvModule
from mmdet.models import BaseDetector, GFLHead
from mmdet.registry import MODELS as MMDET_MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.config import ConfigDict
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional

from mmclad.config.experiment import set_num_classes
from mmclad.models.adapted_detector import mixed_into
from mmclad.models.hub.frozen import Cache
from mmclad.registry import MODELS

_PROBE_SIDE = 128
_COARSEST_STRIDE = 128
_ANCHOR_CELLS = 3.5  # few, so that an object goes to a level whose cells see all of it
_NORM = dict(type='GN', num_groups=8)
# The backbone's maps are the same in every epoch, and would be learned by heart. A few fixed zooms still fit a cache.
_DROPOUT = 0.1
_ZOOMS = (1.0, 0.7, 0.5)


class NarrowPyramid(BaseModule):
    """An FPN whose added, coarser levels are on its top-down path. So every level sees what is round a large object."""

    def __init__(self, channels: Sequence[int], width: int, levels: int) -> None:
        super().__init__(init_cfg=dict(type='Xavier', layer='Conv2d', distribution='uniform'))
        layer = partial(ConvModule, out_channels=width, norm_cfg=_NORM)
        self.lateral = nn.ModuleList(layer(count, kernel_size=1, act_cfg=None) for count in channels)
        self.coarser = nn.ModuleList(
            layer(width, kernel_size=3, stride=2, padding=1) for _ in range(levels - len(channels))
        )
        self.output = nn.ModuleList(layer(width, kernel_size=3, padding=1, act_cfg=None) for _ in channels)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        levels = [layer(level) for layer, level in zip(self.lateral, maps, strict=True)]
        for layer in self.coarser:
            levels.append(layer(levels[-1]))
        for at in reversed(range(len(levels) - 1)):
            levels[at] = levels[at] + functional.interpolate(levels[at + 1], size=levels[at].shape[2:])
        smoothed = [layer(level) for layer, level in zip(self.output, levels, strict=False)]
        return (*smoothed, *levels[len(smoothed) :])


class Branch(nn.Module):
    """A narrow FPN and a head of GFL (Li et al., 2020). A dense head learns a class in fewer steps than a decoder."""

    def __init__(self, maps: Sequence[Tensor], labels: range, stride: int = 16, width: int = 64) -> None:
        """``maps`` are the backbone's for a probe. It takes those from ``stride`` up, or else the last."""
        super().__init__()
        self.labels = labels
        by_stride = {2 ** round(math.log2(_PROBE_SIDE / level.shape[2])): at for at, level in enumerate(maps)}
        strides = sorted(step for step in by_stride if step >= stride) or [max(by_stride)]
        self.levels = [by_stride[step] for step in strides]
        while strides[-1] < _COARSEST_STRIDE:
            strides.append(2 * strides[-1])
        self.neck = NarrowPyramid([maps[level].shape[1] for level in self.levels], width, len(strides))
        self.head = GFLHead(
            len(labels),
            width,
            feat_channels=width,
            stacked_convs=2,
            norm_cfg=_NORM,
            anchor_generator=dict(type='AnchorGenerator', ratios=[1.0], scales=[_ANCHOR_CELLS], strides=strides),
            loss_cls=dict(type='QualityFocalLoss', use_sigmoid=True),
            loss_bbox=dict(type='GIoULoss', loss_weight=2.0),
            train_cfg=ConfigDict(
                assigner=dict(type='ATSSAssigner', topk=9, ignore_iof_thr=0.5), allowed_border=-1, pos_weight=-1
            ),
            test_cfg=ConfigDict(
                nms_pre=300, min_bbox_size=0, score_thr=0.02, nms=dict(type='nms', iou_threshold=0.5), max_per_img=100
            ),
        )

    def init_weights(self) -> None:
        """MMEngine calls this, and does not look further into a plain module."""
        self.neck.init_weights()
        self.head.init_weights()

    def forward(self, maps: Any) -> tuple[Tensor, ...]:
        """The head's input, from the backbone's maps by level."""
        return self.neck([functional.dropout2d(maps[level], _DROPOUT, self.training) for level in self.levels])


@MODELS.register_module()
class BranchedDetector(BaseDetector):
    """A detector of the type ``detector``, with a ``Branch`` for each group of later classes. Weights keep their names.

    A branch only reads the backbone, which never learns. So adding one leaves every earlier box as it was.

    Args:
        branches: ``num_classes`` counts all classes. Each of its ``groups`` has the ``first_label`` of a branch, and
            any further arguments for it.
    """

    def __new__(cls, detector: str | None = None, **arguments: Any) -> 'BranchedDetector':
        return object.__new__(mixed_into(cast(type, cls), MMDET_MODELS.get(detector)) if detector else cls)

    def __init__(self, detector: str, branches: dict[str, Any], **arguments: Any) -> None:
        classes = branches['num_classes']
        groups = [dict(group) for group in branches['groups'] if group['first_label'] < classes]
        bounds = [*(group.pop('first_label') for group in groups), classes]
        set_num_classes(arguments, bounds[0])
        arguments.pop('frozen', None)  # a Hub detector would then skip the maps that a branch reads
        super().__init__(**arguments)
        self.own_labels = range(bounds[0])
        self._map_source.requires_grad_(False)
        self._map_source.eval()
        self._can_learn = {name for name, parameter in self.named_parameters() if parameter.requires_grad}
        maps = self._maps(torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE))
        self.branches = nn.ModuleList(
            Branch(maps, range(*bounds[at : at + 2]), **group) for at, group in enumerate(groups)
        )
        self.can_cache = True
        self.use_cache(None)
        self._learning = self._label_groups()

    def use_cache(self, cache: Cache | None) -> None:
        """Keep the backbone's maps of each training image in this cache."""
        self._cache = cache
        self._features = None  # a Hub detector's own use of the cache
        self._backbone_hash = ''

    def init_weights(self) -> None:
        super().init_weights()
        for branch in self.branch_list:
            branch.init_weights()

    def learning_groups(self, labelled: Sequence[int], new_classes: int) -> list[range]:
        """The groups of labels that a task teaches: only the newest if it brings classes, or else all that it has."""
        groups = self._label_groups()
        return groups[-1:] if new_classes else [group for group in groups if set(group) & set(labelled)]

    def let_learn(self, groups: Sequence[range]) -> None:
        """Freeze all but the parts that find these groups of labels."""
        self._learning = list(groups)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in self._can_learn and self.own_labels in groups)
        for branch in self.branch_list:
            branch.requires_grad_(branch.labels in groups)

    def train(self, mode: bool = True) -> 'BranchedDetector':
        super().train(mode and self.own_labels in self._learning)
        self.training = mode
        self._map_source.eval()
        for branch in self.branch_list:
            branch.train(mode and branch.labels in self._learning)
        return self

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Any]:
        losses: dict[str, Any] = {}
        if self.own_labels in self._learning:
            losses |= _loss_of_group(super().loss, batch_inputs, batch_data_samples, self.own_labels)
        for number, branch in enumerate(self.branch_list):
            if branch.labels in self._learning:
                terms = _loss_of_group(
                    partial(self._branch_loss, branch), batch_inputs, batch_data_samples, branch.labels
                )
                losses |= {f'branch{number}.{name}': term for name, term in terms.items()}
        return losses

    def predict(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True) -> list[Any]:
        with self.keeping_maps(batch_inputs) as maps:
            samples = super().predict(batch_inputs, batch_data_samples, rescale=rescale)
        for branch in self.branch_list:
            for sample, found in zip(samples, branch.head.predict(branch(maps), samples, rescale), strict=True):
                found.labels = found.labels + branch.labels.start
                parts = (sample.pred_instances, found)
                joined = {key: torch.cat([part[key] for part in parts]) for key in ('bboxes', 'scores', 'labels')}
                sample.pred_instances = InstanceData(**joined)[joined['scores'].argsort(descending=True, stable=True)]
        return samples

    @contextmanager
    def keeping_maps(self, inputs: Tensor) -> Iterator[list[Tensor]]:
        """Fills a list with the backbone's maps, when that runs on these images within the block."""
        maps: list[Tensor] = []

        def note(module: nn.Module, arguments: Any, output: Any) -> None:
            maps[:] = self.maps_of(output, inputs) if hasattr(self, 'maps_of') else output

        with self._map_source.register_forward_hook(note):
            yield maps

    @property
    def branch_list(self) -> list[Branch]:
        """The branches. There are none yet while the detector within is being built."""
        return list(self._modules.get('branches') or ())

    def _label_groups(self) -> list[range]:
        return [self.own_labels, *(branch.labels for branch in self.branch_list)]

    @property
    def _map_source(self) -> Any:
        return getattr(self, 'map_source', self.backbone)

    @torch.no_grad()
    def _maps(self, inputs: Tensor) -> list[Tensor]:
        with self.keeping_maps(inputs) as maps:
            self.backbone(inputs)
        return maps

    def _branch_loss(self, branch: Branch, inputs: Tensor, samples: list[DetDataSample]) -> dict[str, Any]:
        zoom = _ZOOMS[int(torch.randint(len(_ZOOMS), ()))]
        by_image = [self._training_maps(image[None], zoom, branch.levels) for image in inputs]
        maps = {level: torch.cat(rows).float() for level, *rows in zip(branch.levels, *by_image, strict=True)}
        return branch.head.loss(branch(maps), [_zoomed(sample, zoom) for sample in samples])

    def _training_maps(self, image: Tensor, zoom: float, levels: Sequence[int]) -> list[Tensor]:
        """In bfloat16, which halves the cache. Without a cache they are rounded alike, so that it changes no result."""

        @cache
        def maps() -> list[Tensor]:
            return self._maps(functional.interpolate(image, scale_factor=zoom, mode='bilinear', antialias=True))

        def rounded(level: int) -> Tensor:
            return maps()[level].to(torch.bfloat16).contiguous()

        if self._cache is None:
            return list(map(rounded, levels))
        self._backbone_hash = self._backbone_hash or _hash_of(self._map_source)
        key = hashlib.sha256(f'{self._backbone_hash} {image.device.type} {image.shape} {zoom}'.encode())
        key.update(f'{torch.is_autocast_enabled(image.device.type)}'.encode())
        key.update(image.cpu().float().contiguous().numpy().data)
        return [self._cache(f'{key.hexdigest()}-{level}', partial(rounded, level)).to(image.device) for level in levels]


def _hash_of(module: nn.Module) -> str:
    digest = hashlib.sha256(repr(module).encode())
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()


def _loss_of_group(
    loss: Callable[[Tensor, list[DetDataSample]], dict[str, Any]],
    inputs: Tensor,
    samples: Sequence[DetDataSample],
    labels: range,
) -> dict[str, Any]:
    """A part's losses, on the boxes of its labels. A remembered image without any may never have been searched."""
    own = []
    for sample in samples:
        objects = sample.gt_instances
        objects = objects[(objects.labels >= labels.start) & (objects.labels < labels.stop)]
        objects.labels = objects.labels - labels.start
        own.append(_with_objects(sample, objects))
    teaching = [at for at, sample in enumerate(own) if len(sample.gt_instances) or not sample.get('replayed')]
    # Even so, all ranks must make the same calls, and each weight needs a gradient.
    rows = teaching or [0]
    terms = loss(inputs[rows], [own[row] for row in rows])
    share = len(teaching) / len(samples)
    return {name: share * (sum(term) if isinstance(term, list) else term) for name, term in terms.items()}


def _zoomed(sample: DetDataSample, zoom: float) -> DetDataSample:
    """What a dense head's loss reads of a sample, for its image scaled by this factor."""
    shapes = {key: tuple(int(zoom * side) for side in sample.get(key)[:2]) for key in ('img_shape', 'pad_shape')}
    zoomed = DetDataSample(metainfo=shapes)
    for key in {'gt_instances', 'ignored_instances'} & set(sample.keys()):
        objects = sample.get(key).new()
        objects.bboxes = zoom * get_box_tensor(objects.bboxes)
        setattr(zoomed, key, objects)
    return zoomed


def _with_objects(sample: DetDataSample, objects: InstanceData) -> DetDataSample:
    copy = sample.new()
    copy.gt_instances = objects
    return copy
