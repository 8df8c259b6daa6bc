"""How each kind of detector turns a normalised image into boxes, in ONNX's standard operators.

MMDetection's own code for this branches on what it finds, and a trace would keep only the branches of one image.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torchvision
from mmdet.models import GFLHead, SingleRoIExtractor
from torch import Tensor, nn
from torch.nn import functional

from mmclad.errors import InputError, listing
from mmclad.models.adapted_detector import MOST_CHANNELS, THUMBNAIL, AdaptedDetector
from mmclad.models.adapters import LowRankAdapter, OffsetAdapter
from mmclad.models.branched_detector import BranchedDetector
from mmclad.models.expanding_rcnn import ExpandingRCNN, appearance
from mmclad.models.outputs import roi_stages

# The score of a row that holds no box. With such rows the number of boxes is fixed until the graph's last step.
NO_BOX = -1.0
_RCNNS = ('FasterRCNN', 'CascadeRCNN', 'TwoStageDetector', 'ExpandingRCNN')
_BOX_HEADS = ('BBoxHead', 'ConvFCBBoxHead', 'Shared2FCBBoxHead', 'Shared4Conv1FCBBoxHead', 'TemperedBBoxHead')
_ADVICE = 'It takes Faster R-CNN, Cascade R-CNN, RetinaNet and Hub detectors, with their usual heads and plain NMS.'

# Boxes as corners, their scores, and their labels, while they are traced.
Found = tuple[Tensor, Tensor, Tensor]
# The height and width that boxes are cut to.
Shape = tuple[int, int]


def check_supported(detector: Any) -> None:
    """Raise an ``InputError`` that names the parts in the way. A backbone or neck of any type is traced as it is."""
    if unsupported := list(dict.fromkeys(_unsupported(detector))):
        raise InputError(f'The ONNX export cannot take this model, because of its {listing(unsupported)}. {_ADVICE}')


def find_boxes(detector: Any, inputs: Tensor, shape: Shape) -> Found:
    """A fixed number of boxes, the surest first. Rows that hold none have the score ``NO_BOX``."""
    if not isinstance(detector, BranchedDetector):
        return _own_boxes(detector, inputs, shape)
    with detector.keeping_maps(inputs) as maps:
        parts = [_own_boxes(detector, inputs, shape)]
    for branch in detector.branch_list:
        boxes, scores, labels = _dense(branch.head, branch(maps), shape)
        parts.append((boxes, scores, labels + branch.labels.start))
    boxes, scores, labels = map(torch.cat, zip(*parts, strict=True))
    scores, order = scores.topk(len(scores))
    return boxes[order], scores, labels[order]


def _own_boxes(detector: Any, inputs: Tensor, shape: Shape) -> Found:
    if hasattr(detector, 'find_boxes'):
        boxes, scores, labels = detector.find_boxes(inputs, [shape])[0]
        return boxes, scores.masked_fill(scores < detector.score_thr, NO_BOX), labels
    maps = detector.extract_feat(inputs)
    return _rcnn(detector, maps, shape) if roi_stages(detector) else _dense(detector.bbox_head, maps, shape)


def _rcnn(detector: Any, maps: tuple[Tensor, ...], shape: Shape) -> Found:
    rois, proposal_scores, _ = _dense(detector.rpn_head, maps, shape, is_rpn=True)
    all_logits = []
    for extractor, head in roi_stages(detector):
        logits, deltas = head(_roi_features(extractor, maps, rois))
        all_logits.append(logits)
        boxes = _decoded(head.bbox_coder, rois, deltas, shape).expand(-1, head.num_classes, 4)
        rois = boxes.gather(1, logits[:, :-1].argmax(1)[:, None, None].expand(-1, 1, 4))[:, 0]  # for a next stage
    scores = (torch.stack(all_logits).mean(0) / getattr(head, 'temperature', 1)).softmax(1)[:, :-1]
    scores = scores.masked_fill(proposal_scores[:, None] < 0, NO_BOX)
    config = detector.roi_head.test_cfg
    return _suppress_as_configured(boxes.transpose(0, 1), scores.T, config, config.score_thr)


def _dense(head: Any, maps: tuple[Tensor, ...], shape: Shape, is_rpn: bool = False) -> Found:
    """A dense head's boxes, or an RPN's. NMS takes each class apart for the one, and each level for the other."""
    config = head.test_cfg
    by_level = list(_candidates(head, maps, shape))
    boxes, scores, groups = map(torch.cat, zip(*by_level, strict=True))
    if is_rpn:
        groups = torch.cat([torch.full((len(found[1]),), level) for level, found in enumerate(by_level)])
    is_taken = groups == torch.arange(len(by_level) if is_rpn else head.num_classes)[:, None]
    if (min_side := config.get('min_bbox_size', -1)) >= 0:
        is_taken = is_taken & ((boxes[:, 2:] - boxes[:, :2]).amin(1) > min_side)
    min_score = NO_BOX / 2 if is_rpn else config.get('score_thr', 0)
    return _suppress_as_configured(
        boxes.expand(len(is_taken), -1, 4), torch.where(is_taken, scores, NO_BOX), config, min_score
    )


def _candidates(head: Any, maps: tuple[Tensor, ...], shape: Shape) -> Iterator[Found]:
    """The best pairs of an anchor and a class on each level."""
    all_logits, all_deltas = head(maps)
    sizes = [tuple(map(int, logits.shape[2:])) for logits in all_logits]
    all_anchors = head.prior_generator.grid_priors(sizes, device='cpu')
    strides = head.prior_generator.strides
    for logits, deltas, anchors, (stride, _) in zip(all_logits, all_deltas, all_anchors, strides, strict=True):
        logits = logits.permute(0, 2, 3, 1).reshape(-1, head.cls_out_channels)
        scores = (logits.sigmoid() if head.use_sigmoid_cls else logits.softmax(1)[:, :-1]).flatten()
        scores, pairs = scores.topk(_at_most(head.test_cfg.get('nms_pre', -1), len(scores)))
        places = pairs // head.num_classes
        priors = anchors[places]
        deltas = deltas.permute(0, 2, 3, 1).reshape(len(anchors), -1)[places]
        if isinstance(head, GFLHead):  # it gives a distribution over each side's distance from the anchor's centre
            priors = head.anchor_center(priors)
            deltas = head.integral(deltas) * stride
        yield _decoded(head.bbox_coder, priors, deltas, shape)[:, 0], scores, pairs % head.num_classes


def _decoded(coder: Any, priors: Tensor, deltas: Tensor, shape: Shape) -> Tensor:
    """For each prior, one box or one for each class."""
    boxes = coder.decode(priors, deltas).reshape(len(priors), -1, 4)
    return _clipped(boxes, shape) if coder.clip_border else boxes


def _clipped(boxes: Tensor, shape: Shape) -> Tensor:
    return boxes.clamp(min=0).minimum(torch.tensor(shape[::-1] * 2, dtype=torch.float32))


def _suppress_as_configured(boxes: Tensor, scores: Tensor, config: Any, min_score: float) -> Found:
    most = _at_most(config.max_per_img, int(scores.numel()))
    return _suppress(boxes, scores, config.nms.iou_threshold, min_score, most)


def _at_most(limit: int, count: int) -> int:
    """In MMDetection's configs, a limit of -1 means none."""
    return min(limit, count) if limit > 0 else count


def _suppress(boxes: Tensor, scores: Tensor, iou: float, min_score: float, most: int) -> Found:
    """NMS within each group, and then the ``most`` best boxes of all groups, labelled with their group.

    ``boxes`` is groups x candidates x 4, and ``scores`` is groups x candidates.
    """
    kept = _NonMaxSuppression.apply(boxes, scores[:, None], most, iou, min_score)
    groups = functional.pad(kept[:, 0], (0, most))
    places = groups * scores.shape[1] + functional.pad(kept[:, 2], (0, most))
    kept_scores = functional.pad(scores.flatten()[kept[:, 0] * scores.shape[1] + kept[:, 2]], (0, most), value=NO_BOX)
    best_scores, best = kept_scores.topk(most)
    return boxes.reshape(-1, 4)[places[best]], best_scores, groups[best]


def _roi_features(extractor: SingleRoIExtractor, maps: tuple[Tensor, ...], boxes: Tensor) -> Tensor:
    """Each box's features, from the level that suits its size."""
    layers = list(extractor.roi_layers)
    if len(layers) == 1:
        return _align(layers[0], maps[0], boxes)
    levels = extractor.map_roi_levels(functional.pad(boxes, (1, 0)), len(layers))
    rows = [(levels == level).nonzero()[:, 0] for level in range(len(layers))]
    pooled = [_align(layer, maps[level], boxes[rows[level]]) for level, layer in enumerate(layers)]
    # Sorting the rows puts the features back into the order of the boxes.
    order = torch.cat(rows).float().topk(len(boxes), largest=False).indices
    return torch.cat(pooled)[order]


def _align(layer: Any, features: Tensor, boxes: Tensor) -> Tensor:
    images = torch.zeros_like(boxes[:, 0], dtype=torch.long)
    size = tuple(layer.output_size)
    return _RoiAlign.apply(features, boxes, images, size, layer.spatial_scale, layer.sampling_ratio, layer.aligned)


class _NonMaxSuppression(torch.autograd.Function):
    """ONNX's operator, with each group as an image of one class. A row of the result is a group, 0 and a candidate."""

    @staticmethod
    def forward(context: Any, boxes: Tensor, scores: Tensor, most: int, iou: float, min_score: float) -> Tensor:
        # The graph takes only the shape and type of this result, so any rows will do.
        return torch.zeros(1, 3, dtype=torch.long)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, most: int, iou: float, min_score: float) -> Any:
        limits = [graph.op('Constant', value_t=torch.tensor([limit])) for limit in (most, float(iou), float(min_score))]
        return graph.op('NonMaxSuppression', boxes, scores, *limits)


class _RoiAlign(torch.autograd.Function):
    """ONNX's operator, with average pooling."""

    @staticmethod
    def forward(context: Any, features: Tensor, boxes: Tensor, images: Tensor, *settings: Any) -> Tensor:
        return torchvision.ops.roi_align(features, functional.pad(boxes, (1, 0)), *settings)

    @staticmethod
    def symbolic(graph: Any, features: Any, boxes: Any, images: Any, *settings: Any) -> Any:
        (height, width), scale, samples, is_aligned = settings
        return graph.op(
            'RoiAlign',
            features,
            boxes,
            images,
            output_height_i=height,
            output_width_i=width,
            spatial_scale_f=scale,
            sampling_ratio_i=samples,
            coordinate_transformation_mode_s='half_pixel' if is_aligned else 'output_half_pixel',
        )


def _unsupported(detector: Any) -> Iterator[str]:
    kind = type(detector).__name__  # an AdaptedDetector has the name of the detector within it
    if kind in _RCNNS:
        yield from _of_rcnn(detector)
    elif kind in ('RetinaNet', 'SingleStageDetector'):
        yield from _of_dense_head(detector.bbox_head, 'RetinaHead', 'RetinaSepBNHead')
    elif not hasattr(detector, 'find_boxes'):
        yield f'type {kind}'
    yield from _unless(detector.data_preprocessor, 'DetDataPreprocessor')


def _of_rcnn(detector: Any) -> Iterator[str]:
    roi_head = detector.roi_head
    stages: list[Any] = roi_stages(detector)
    yield from _of_dense_head(detector.rpn_head, 'RPNHead')
    yield from _unless(roi_head, 'StandardRoIHead', 'CascadeRoIHead')
    if roi_head.with_shared_head:
        yield 'shared head'
    yield from _of_nms(roi_head.test_cfg.nms)
    for extractor, head in stages:
        yield from _unless(extractor, 'SingleRoIExtractor') or _unless(extractor.roi_layers[0], 'RoIAlign')
        yield from _unless(head, *_BOX_HEADS) or _of_outputs(head)
        if getattr(detector, 'extra_heads', None) and any(weight.ndim > 2 for weight in head.parameters()):
            yield 'convolutional box heads for several domains'


def _of_dense_head(head: Any, *kinds: str) -> list[str]:
    return _unless(head, *kinds) or [*_of_outputs(head), *_of_nms(head.test_cfg.nms)]


def _of_outputs(head: Any) -> list[str]:
    has_other_scores = getattr(head.loss_cls, 'custom_cls_channels', False)
    return _unless(head.bbox_coder, 'DeltaXYWHBBoxCoder') + (_unless(head.loss_cls) if has_other_scores else [])


def _of_nms(config: dict[str, Any]) -> list[str]:
    if (kind := config.get('type', 'nms')) != 'nms':
        return [kind]
    return [
        f'NMS with {key}'
        for key, value in config.items()
        if value and key not in ('type', 'iou_threshold', 'split_thr')
    ]


def _unless(part: Any, *kinds: str) -> list[str]:
    """The name of the part's type, unless it is one of these. A subclass may find boxes differently."""
    return [] if type(part).__name__ in kinds else [type(part).__name__]


class Routing:
    """Takes over the routing of a detector, which is of no other use afterwards. Most detectors have none.

    The image's domain picks a set of weights, so that the graph has no branches.
    """

    def __init__(self, detector: Any) -> None:
        self._detector = detector
        self._adapters = None
        self._heads = None
        if isinstance(detector, AdaptedDetector) and detector.adapters:
            self._adapters = _adapter_switch(detector.adapters)
        if isinstance(detector, ExpandingRCNN) and detector.extra_heads:
            first_heads = nn.ModuleList(head for _, head in roi_stages(detector))
            self._heads = _Switch(first_heads, list(map(_tensors, [first_heads, *detector.extra_heads])))
            del detector.extra_heads[:]

    def route(self, inputs: Tensor) -> None:
        """Give the detector the weights of this image's domain."""
        detector = self._detector
        if self._adapters:
            self._adapters.choose(0)
            if len(detector.router.means) > 1:
                self._adapters.choose(detector.router(traceable_scene_features(detector.backbone, inputs))[0])
        if self._heads:
            nearest = (appearance(inputs) - detector.domains).square().sum(1).argmin()
            self._heads.choose(detector.domain_heads[nearest])


class _Switch:
    """Several sets of weights for one module."""

    def __init__(self, module: nn.Module, choices: Sequence[dict[str, Tensor]]) -> None:
        self._slots = []
        for name in choices[0]:
            path, _, key = name.rpartition('.')
            self._slots.append((module.get_submodule(path), key, torch.stack([choice[name] for choice in choices])))
            delattr(module.get_submodule(path), key)  # a parameter could not be replaced by a traced tensor

    def choose(self, number: int | Tensor) -> None:
        """Put one set into the module."""
        for layer, key, stacked in self._slots:
            setattr(layer, key, stacked[number])


def _adapter_switch(domains: nn.ModuleList) -> _Switch:
    """The newest adapters are the attached ones. With weights of zero they change nothing, as in domain 0."""
    attached = domains[-1]
    later = list(map(_tensors, domains))
    for name, adapter in attached.named_children():
        if isinstance(adapter, LowRankAdapter):
            _share_down(adapter, name, later)
        elif isinstance(adapter, OffsetAdapter):
            _fold_offset(adapter, name, later)
    return _Switch(attached, [{name: torch.zeros_like(tensor) for name, tensor in later[0].items()}, *later])


def _share_down(adapter: LowRankAdapter, name: str, domains: Sequence[dict[str, Tensor]]) -> None:
    """A convolution needs fixed weights. So the first factor holds all domains', and the second picks among them."""
    rank = len(adapter.down)
    adapter.down.data = torch.cat([tensors.pop(f'{name}.down') for tensors in domains])
    for number, tensors in enumerate(domains):
        before = rank * number
        after = rank * (len(domains) - number - 1)
        tensors[f'{name}.up'] = functional.pad(tensors[f'{name}.up'], (before, after))


def _fold_offset(adapter: OffsetAdapter, name: str, domains: Sequence[dict[str, Tensor]]) -> None:
    """A norm needs fixed weights too. Its result is the same for all images, and so becomes the bias."""
    for tensors in domains:
        embedding = tensors.pop(f'{name}.embedding')
        gain = tensors.pop(f'{name}.gain')
        tensors[f'{name}.bias'] = functional.layer_norm(embedding, embedding.shape, gain, tensors[f'{name}.bias'])
    adapter.gain.data = torch.zeros_like(adapter.gain)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in module.state_dict().items() if tensor.is_floating_point()}


def traceable_scene_features(backbone: nn.Module, inputs: Tensor) -> Tensor:
    """As the router's ``scene_features``, whose pooling to any size ONNX lacks."""
    inside = (inputs[0] != 0).float().amax(0)
    rows, columns = (
        _averaging(_used_length(used), len(used), side)
        for used, side in zip((inside.amax(1), inside.amax(0)), THUMBNAIL, strict=True)
    )
    means = [level.mean((2, 3)) for level in backbone(rows.T @ inputs @ columns)]
    widths = [int(mean.shape[1]) for mean in means]
    return torch.cat(
        [
            mean @ _averaging(torch.tensor(width), width, MOST_CHANNELS) if width > MOST_CHANNELS else mean
            for mean, width in zip(means, widths, strict=True)
        ],
        dim=1,
    )


def _used_length(used: Tensor) -> Tensor:
    return len(used) - used.flip(0).argmax()


def _averaging(length: Tensor, total: int, bins: int) -> Tensor:
    """The matrix that averages the first ``length`` of ``total`` values into bins, as adaptive pooling does."""
    places = torch.arange(total)[:, None]
    starts = torch.arange(bins)
    is_inside = (((places + 1) * bins > starts * length) & (places * bins < (starts + 1) * length)).float()
    return is_inside / is_inside.sum(0)
