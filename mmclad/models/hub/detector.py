"""DETR, RT-DETR, D-FINE and YOLOS of ``transformers``, as one MMDetection detector."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, Literal

import safetensors.torch
import torch
from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_cxcywh_to_xyxy, bbox_xyxy_to_cxcywh, get_box_tensor
from mmengine.structures import InstanceData
from pydantic import NonNegativeFloat, validate_call
from torch import Tensor, nn
from torch.nn import functional

from mmclad.errors import InputError
from mmclad.files import read_json
from mmclad.models.hub.architecture import build_network, family_of, renamed_tensors
from mmclad.models.hub.frozen import Cache, FrozenFeatures
from mmclad.models.hub.outputs import QueryRecorder
from mmclad.models.weights import Weights, file_beside
from mmclad.registry import MODELS

_CLASS_PRIOR = 0.01
_SOFTMAX_LAYERS = ('class_labels_classifier', 'class_labels_classifier.layers.2')  # DETR's and YOLOS's
_PREFIX = 'network.'
_MOST_CLASSES = 100_000

# An image's height and width, without its padding.
Shape = Sequence[int]


@MODELS.register_module()
class HubDetector(BaseDetector):
    """Wraps a detector of ``transformers``, which computes its outputs and its loss.

    All that is particular to these detectors is here. Other code asks any detector for the members below, and
    takes one that lacks them for MMDetection's own: ``recorder_type``, ``export_names``, ``export_files``,
    ``adopt_weights``, ``find_boxes``, ``float32_layers``, ``frozen_parts``, ``encoder_name``, ``has_softmax_queries``,
    ``timm_resnet``, ``map_source``, ``maps_of``, ``can_cache`` and ``use_cache``.

    Args:
        architecture: The keys of its ``config.json`` that shape the network.
        frozen: The last part that does not learn.
        frozen_dtype: The type in which DETR's frozen parts run.
        auxiliary_loss: Whether each layer of DETR's decoder is trained to detect, as in its paper.
        score_thr: Detections with a lower score are left out.
    """

    recorder_type = QueryRecorder
    export_names = ('config.json', 'preprocessor_config.json', 'model.safetensors')

    @validate_call
    def __init__(
        self,
        architecture: dict[str, Any],
        num_classes: int,
        frozen: Literal['backbone', 'encoder'] | None = None,
        frozen_dtype: Literal['float32', 'bfloat16'] = 'float32',
        score_thr: NonNegativeFloat = 0,
        data_preprocessor: dict[str, Any] | None = None,
        auxiliary_loss: bool = False,
    ) -> None:
        super().__init__(data_preprocessor or dict(type='DetDataPreprocessor'))
        family = family_of(architecture.get('model_type'))
        self.family = family
        self.network = build_network(architecture, num_classes)
        self.backbone = _Maps(self._describe)
        self.num_classes = num_classes
        self.frozen = frozen
        self.score_thr = score_thr
        self._frozen_dtype = getattr(torch, frozen_dtype)
        self.has_softmax_queries = family.has_background
        self.encoder_name = _PREFIX + family.encoder
        parts = dict(backbone=[family.backbone], encoder=[family.backbone, *family.between, family.encoder])
        self.frozen_parts = [_PREFIX + name for name in (parts[frozen] if frozen else ())]
        for name in self.frozen_parts:
            self.get_submodule(name).requires_grad_(False).eval()
        is_detr = architecture['model_type'] == 'detr'
        if auxiliary_loss and not is_detr:
            raise InputError("auxiliary_loss is for DETR. The other kinds have theirs in the model's architecture.")
        self._has_auxiliary_loss = auxiliary_loss
        self.can_cache = is_detr and frozen is not None
        self.use_cache(None)

    def use_cache(self, cache: Cache | None) -> None:
        """Keep the frozen parts' output for each image in this cache."""
        self._cache = cache
        self._features = None
        if self.can_cache:
            self._features = FrozenFeatures(self.network.model, self.frozen == 'encoder', self._frozen_dtype, cache)

    @property
    def float32_layers(self) -> list[nn.Module]:
        """The layers that give positions, for which bfloat16 is too coarse."""
        modules = self.network.named_modules()
        return [layer for name, layer in modules if isinstance(layer, nn.Linear) and 'bbox' in name]

    @property
    def timm_resnet(self) -> nn.Module | None:
        """DETR's backbone, if that is one of timm's plain ResNets, whose norms can be folded."""
        config = self.network.config
        is_plain = config.model_type == 'detr' and re.fullmatch(
            r'resnet\d+', getattr(config.backbone_config, 'backbone', '')
        )
        return self.network.model.backbone if is_plain else None

    @property
    def map_source(self) -> nn.Module:
        """The module whose output has the backbone's maps. All of YOLOS's transformer is its backbone."""
        return self.network.get_submodule(self.family.backbone) if self.family.takes_mask else self.network.base_model

    def maps_of(self, output: Any, inputs: Tensor) -> list[Tensor]:
        """The maps in what that module gave for these images."""
        if self.family.takes_mask:
            return [level for level, _ in output]
        config = self.network.config
        patches = output[0][:, 1 : -config.num_detection_tokens].mT
        return [patches.unflatten(2, [int(side) // config.patch_size for side in inputs.shape[2:]])]

    def init_weights(self) -> None:
        """``transformers`` has drawn the weights. Its first sigmoid scores are too high where classes are few."""
        if self.family.has_background:
            return
        for name, layer in self.network.named_modules():
            if isinstance(layer, nn.Linear) and ('class_embed' in name or 'score_head' in name):
                nn.init.constant_(layer.bias, math.log(_CLASS_PRIOR / (1 - _CLASS_PRIOR)))

    def adopt_weights(self, weights: Weights, classes: Sequence[str] | None) -> Weights:
        """Get ready to load these weights, and give them under this detector's names.

        Without ``classes``, the ``config.json`` beside published weights names their rows.
        """
        is_of_a_run = any(key.startswith(_PREFIX) for key in weights.tensors)
        if not is_of_a_run:
            classes = classes or class_names(read_json(file_beside(weights.source, 'config.json')))
            tensors = renamed_tensors(self.network, weights.tensors, len(classes), weights.source)
            weights = Weights(weights.source, {_PREFIX + key: value for key, value in tensors.items()}, list(classes))
        self._start_as_any_object(weights.tensors)
        return weights

    def export_files(self, config: Mapping[str, Any], classes: Sequence[str]) -> dict[str, bytes]:
        """The content of each file that ``transformers`` reads. ``config`` is the run's."""
        network = self.network
        network.config.id2label = dict(enumerate(classes))
        network.config.label2id = {name: label for label, name in enumerate(classes)}
        network.config.architectures = [type(network).__name__]
        processor = dict(image_processor_type=self.family.processor, **_processor_settings(config))
        # Copies, since safetensors refuses the tensors that D-FINE has under two names.
        tensors = {key: tensor.clone().contiguous() for key, tensor in network.state_dict().items()}
        contents = (
            network.config.to_json_string().encode(),
            json.dumps(processor, indent=2).encode(),
            safetensors.torch.save(tensors, metadata=dict(format='pt')),
        )
        return dict(zip(self.export_names, contents, strict=True))

    def train(self, mode: bool = True) -> 'HubDetector':
        super().train(mode)
        for name in self.frozen_parts:
            self.get_submodule(name).eval()
        return self

    def run_network(self, inputs: Tensor, shapes: Sequence[Shape] = (), **arguments: Any) -> Any:
        """The output of the ``transformers`` model. Without ``shapes``, the images are taken to have no padding."""
        mask = _mask(inputs, shapes)
        if self.family.takes_mask:
            arguments['pixel_mask'] = mask
        with self._features.standing_in(inputs, mask) if self._features else nullcontext():
            return self.network(pixel_values=inputs, **arguments)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor]:
        return (self.run_network(batch_inputs).last_hidden_state,)

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample]) -> dict[str, Tensor]:
        shapes = _shapes(batch_data_samples)
        labels = []
        units = self.box_units(batch_inputs, _mask(batch_inputs, shapes))
        for sample, size in zip(batch_data_samples, units, strict=True):
            objects = sample.gt_instances
            boxes = bbox_xyxy_to_cxcywh(get_box_tensor(objects.bboxes)) / size
            labels.append(dict(class_labels=objects.labels, boxes=boxes))
        try:
            return self._losses(batch_inputs, shapes, labels)
        except ValueError:
            # The matcher refuses outputs that are not finite. The training loop explains such a loss better.
            logits, boxes = self._forward(batch_inputs, batch_data_samples)
            if (total := logits.sum() + boxes.sum()).isfinite():
                raise
            return dict(loss_detection=total)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        found = self.find_boxes(batch_inputs, _shapes(batch_data_samples))
        results = []
        for sample, (boxes, scores, labels) in zip(batch_data_samples, found, strict=True):
            if rescale:
                boxes = boxes / boxes.new_tensor(sample.scale_factor).repeat(2)
            results.append(InstanceData(bboxes=boxes, scores=scores, labels=labels)[scores >= self.score_thr])
        return self.add_pred_to_datasample(batch_data_samples, results)

    def find_boxes(self, inputs: Tensor, shapes: Sequence[Shape]) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each image's corners, scores and labels, the surest first. Their number is fixed, so this can be traced."""
        outputs = self.run_network(inputs, shapes)
        units = self.box_units(inputs, _mask(inputs, shapes))
        corners = bbox_cxcywh_to_xyxy(outputs.pred_boxes.float()) * units[:, None]
        found = []
        for image, shape in enumerate(shapes):
            scores, labels, queries = self._best(outputs.logits[image].float())
            boxes = corners[image][queries].clamp(min=0).minimum(_corner(inputs, shape))
            found.append((boxes, scores, labels))
        return found

    def box_units(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        """For each image, the pixels that the network's boxes are fractions of. Only DETR leaves out the padding."""
        if mask is None or not (self.family.takes_mask and self.family.has_fixed_queries):
            return _corner(inputs, inputs.shape[2:]).expand(len(inputs), 4)
        return torch.stack([mask[:, 0].sum(1), mask[:, :, 0].sum(1)] * 2, dim=1).float()

    @torch.no_grad()
    def _start_as_any_object(self, tensors: Mapping[str, Tensor]) -> None:
        """Under a softmax, start every class as the mean of those in these weights, before known ones get their rows.

        Against the row for "no object", that tells objects from their copies and from the background at once.
        """
        for name, ours in self.network.named_parameters():
            theirs = tensors.get(_PREFIX + name)
            is_row = name.rpartition('.')[0] in _SOFTMAX_LAYERS
            if is_row and theirs is not None and theirs.shape[1:] == ours.shape[1:]:
                ours[:-1] = theirs[:-1].mean(0) + (math.log(len(theirs) - 1) if ours.ndim == 1 else 0)

    def _describe(self, inputs: Tensor) -> list[Tensor]:
        """The backbone's maps, or the encoder's output where that is in the cache or there are no maps."""
        mask = _mask(inputs, ())
        if self._features and self.frozen == 'encoder':
            return [self._features(inputs, mask)]
        if self.family.takes_mask:
            return [level for level, _ in self.network.get_submodule(self.family.backbone)(inputs, mask)]
        return [self.network.base_model(inputs)[0].mT[..., None]]

    def _forward(self, batch_inputs: Tensor, batch_data_samples: Any = None) -> tuple[Tensor, Tensor]:
        outputs = self.run_network(batch_inputs, _shapes(batch_data_samples or ()))
        return outputs.logits.float(), outputs.pred_boxes.float()

    def _losses(self, inputs: Tensor, shapes: Sequence[Shape], labels: list[dict[str, Any]]) -> dict[str, Tensor]:
        # The option of transformers also normalises what each layer hands to the next, which DETR's weights never saw.
        network = self.network
        states: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in network.model.decoder.layers[:-1] if self._has_auxiliary_loss else ():
                hooks.enter_context(layer.register_forward_hook(lambda _, __, state: states.append(state)))
            losses = dict(loss_detection=self.run_network(inputs, shapes, labels=labels).loss)
        for index, state in enumerate(states):
            state = network.model.decoder.layernorm(state)
            logits = network.class_labels_classifier(state)
            boxes = network.bbox_predictor(state).sigmoid()
            losses[f'd{index}.loss'] = network.loss_function(logits, labels, inputs.device, boxes, network.config)[0]
        return losses

    def _best(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scores, labels and queries of one image's detections, chosen as ``transformers`` does."""
        if self.family.has_background:
            scores, labels = logits.softmax(1)[:, :-1].max(1)
            # The exporter knows no stable sort. ONNX's TopK is one, and torch's is not.
            is_traced = torch.jit.is_tracing()
            scores, queries = scores.topk(len(scores)) if is_traced else scores.sort(descending=True, stable=True)
            return scores, labels[queries], queries
        scores, pairs = logits.sigmoid().flatten().topk(len(logits))
        return scores, pairs % self.num_classes, pairs // self.num_classes

    def _apply(self, *args: Any, **kwargs: Any) -> 'HubDetector':
        self.use_cache(self._cache)  # the frozen copy would stay on the old device
        return super()._apply(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        self.use_cache(self._cache)  # the frozen copy would keep the old weights
        super()._load_from_state_dict(*args)


def class_names(config: Mapping[str, Any]) -> list[str]:
    """The classes that a ``config.json`` names, in the order of the model's rows."""
    names = config.get('id2label') or {}
    count = len(names) or config.get('num_labels', 2)  # transformers leaves its default of two classes out
    if count > _MOST_CLASSES:
        raise InputError(f'It has {count} classes, and the most is {_MOST_CLASSES}.')
    return [str(names.get(str(label), f'LABEL_{label}')) for label in range(count)]


class _Maps(nn.Module):
    """Is the ``backbone`` that methods describe images with. The network's backbone takes and gives masks too."""

    def __init__(self, describe: Callable[[Tensor], list[Tensor]]) -> None:
        super().__init__()
        self._describe = describe

    def forward(self, inputs: Tensor) -> list[Tensor]:
        return self._describe(inputs)


def _processor_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """A run's test pipeline and normalisation, as the settings of an image processor."""
    steps = [step for step in config['test_pipeline'] if not step['type'].startswith(('Load', 'Pack'))]
    preprocessor = config['model'].get('data_preprocessor') or {}
    is_one_resize = [step['type'] for step in steps] in (['Resize'], ['YolosResize'])
    if not is_one_resize or not steps[0].get('scale') or not preprocessor.get('bgr_to_rgb'):
        raise InputError(
            "An image processor of transformers cannot do what this run's test_pipeline does. It takes RGB images and "
            'one Resize with a scale.'
        )
    width, height = steps[0]['scale']
    edges = dict(longest_edge=max(width, height), shortest_edge=min(width, height))
    return dict(
        size=edges if steps[0].get('keep_ratio') else dict(width=width, height=height),
        do_normalize=True,
        image_mean=[round(value / 255, 8) for value in preprocessor.get('mean', [0] * 3)],
        image_std=[round(value / 255, 8) for value in preprocessor.get('std', [1] * 3)],
    )


def _shapes(samples: Sequence[DetDataSample]) -> list[Shape]:
    return [sample.img_shape[:2] for sample in samples]


def _corner(like: Tensor, shape: Shape) -> Tensor:
    return like.new_tensor([shape[1], shape[0]] * 2, dtype=torch.float32)


def _mask(inputs: Tensor, shapes: Sequence[Shape]) -> Tensor:
    """1 on each image, and 0 on its padding."""
    full_height, full_width = map(int, inputs.shape[2:])
    masks = []
    for height, width in shapes or [(full_height, full_width)] * len(inputs):
        inside = torch.ones(height, width, dtype=torch.long, device=inputs.device)
        masks.append(functional.pad(inside, (0, full_width - width, 0, full_height - height)))
    return torch.stack(masks)
