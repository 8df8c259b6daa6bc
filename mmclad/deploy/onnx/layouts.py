"""How each other maker's graph takes an image and gives boxes. It needs no torch."""

import json
import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from mmclad.boxes import Boxes
from mmclad.config.names import normalize_name
from mmclad.deploy.models import Model, pixels_of
from mmclad.deploy.onnx.foreign import UNUSED, ForeignGraph
from mmclad.errors import InputError, as_input_error, listing

logger = logging.getLogger(__name__)

Size = tuple[int, int]  # width and height
Tensors = Mapping[str, np.ndarray]  # those of one image, by name

# AP needs the unsure boxes too. Ultralytics validates down to this score.
_LEAST_SCORE = 0.001
_GREY = 114
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


def foreign_model(graph: ForeignGraph) -> Model:
    """The detector of the maker whose graph this is."""
    if {'task', 'names', 'imgsz', 'stride'} <= set(graph.metadata):
        is_detr = graph.metadata.get('head') == 'RTDETRDecoder'
        return UltralyticsDetr(graph) if is_detr else UltralyticsYolo(graph)
    if set(graph.inputs) == {'input'} and {'dets', 'labels'} <= set(graph.outputs):
        return RfDetr(graph)
    if set(graph.inputs) == {'images', 'orig_target_sizes'} and set(graph.outputs) == {'labels', 'boxes', 'scores'}:
        return DFine(graph)
    raise graph.refusal('it is no export of mmclad, RF-DETR, D-FINE or RT-DETR, nor of Ultralytics with its metadata')


class ForeignModel(Model):
    """A graph that takes batches of RGB planes. Its answers are checked, since a variant may only look the same."""

    image_input = 'images'
    numbering = ''  # how the maker numbers its labels, for a user who has to list them

    def __init__(self, graph: ForeignGraph) -> None:
        self.name = str(graph.path)
        self._graph = graph
        shape = graph.fixed_shape(self.image_input) if self.image_input in graph.inputs else []
        if len(shape) != 4 or shape[1] != 3 or not graph.input_type(self.image_input).startswith('float'):
            raise graph.refusal(f'it has no input "{self.image_input}" of floats, as batch by RGB by height by width')
        batch, _, height, width = shape
        self._batch = batch or 1
        self._has_fixed_size = bool(width and height)
        self._size = (width, height) if width and height else self._size_if_dynamic()
        # A dynamic graph does not declare the shapes of its outputs, so it has to run once.
        blank = np.full((self._size[1], self._size[0], 3), _GREY, np.uint8)
        (outputs,) = graph.run([self._inputs(blank)], self._batch)
        self._names = self._label_names(outputs)
        self.classes = [name for name in self._names if name != UNUSED]
        if not self.classes or len(set(map(normalize_name, self.classes))) < len(self.classes):
            raise InputError(f'{self.name} needs classes with distinct names, and has: {listing(self.classes, 100)}.')

    def __call__(self, images: Sequence[np.ndarray]) -> list[Boxes]:
        found: list[Boxes] = []
        for start in range(0, len(images), self._batch):
            batch = list(map(pixels_of, images[start : start + self._batch]))
            answers = self._graph.run(list(map(self._inputs, batch)), self._batch)
            found += map(self._boxes, answers, map(_size_of, batch))
        return found

    def _size_if_dynamic(self) -> Size:
        """The size to resize to, for a graph that takes any."""
        raise self._graph.refusal('it takes images of any size, and does not say which it was trained on')

    @abstractmethod
    def _inputs(self, image: np.ndarray) -> Tensors:
        """What the maker feeds the graph for an image."""

    @abstractmethod
    def _label_names(self, outputs: Tensors) -> list[str]:
        """Refuse unless the outputs for a blank image have this layout, and then name each label."""

    @abstractmethod
    def _decoded(self, outputs: Tensors, size: Size) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Corners in the pixels of an image of that size, scores, and the graph's own labels."""

    def _boxes(self, outputs: Tensors, size: Size) -> Boxes:
        if not all(np.isfinite(output).all() for output in outputs.values()):
            raise InputError(
                f'{self.name} gave numbers that are not finite. If it has half precision, export it in full.'
            )
        corners, scores, labels = self._decoded({name: each.astype(np.float32) for name, each in outputs.items()}, size)
        if (scores < 0).any() or (scores > 1).any() or (labels < 0).any() or (labels % 1).any():
            raise self._graph.refusal('its scores are not from 0 to 1, or its labels are not whole numbers from 0 up')
        corners = _right_side_out(corners).clip(0, size * 2)
        found = Boxes(corners, scores, labels)[scores > _LEAST_SCORE].surest_first()
        if (highest := found.labels.max(initial=0)) >= len(self._names):
            raise self._wrong_count(f'gave the label {highest}', len(self._names))
        is_class = np.array(self._names) != UNUSED
        found = found[is_class[found.labels]]
        return Boxes(found.xyxy, found.scores, is_class.cumsum()[found.labels] - 1)

    def _wrong_count(self, fault: str, names: int) -> InputError:
        if 'names' in self._graph.metadata:
            return self._graph.refusal(f'it {fault}, and its metadata has {names} names')
        return self._graph.names_needed(f'{fault}, and its list has {names} names', self.numbering)


@dataclass(frozen=True)
class _Letterbox:
    """Where an image lies on a grey canvas, scaled to fit and centred. An odd pixel goes below, or to the right."""

    scaled: Size
    corner: Size
    canvas: Size

    @classmethod
    def of(cls, size: Size, largest: Size, stride: int | None) -> '_Letterbox':
        """With a ``stride``, the canvas sheds as many whole strides as it can."""
        gain = np.divide(largest, size).min()
        scaled = np.multiply(size, gain).round().clip(1).astype(int)
        margin = largest - scaled
        if stride:
            margin %= stride
        return cls(tuple(scaled.tolist()), tuple((margin // 2).tolist()), tuple((scaled + margin).tolist()))

    def drawn(self, image: np.ndarray) -> np.ndarray:
        left, top = self.corner
        width, height = self.scaled
        canvas = np.full((self.canvas[1], self.canvas[0], 3), _GREY, np.uint8)
        canvas[top : top + height, left : left + width] = cv2.resize(image, self.scaled)
        return canvas

    def undone(self, corners: np.ndarray, size: Size) -> np.ndarray:
        return (corners - self.corner * 2) / (self.scaled * 2) * (size * 2)


class _Ultralytics(ForeignModel):
    """An export of Ultralytics, whose metadata says what it is."""

    def __init__(self, graph: ForeignGraph) -> None:
        if (task := graph.metadata['task']) != 'detect':
            raise graph.refusal(f'its task is {task!r}, and of Ultralytics\' tasks only "detect" is read')
        if len(graph.inputs) != 1 or set(graph.outputs) != {'output0'}:
            raise graph.refusal('a detector of Ultralytics has one input, and the one output "output0"')
        with as_input_error(f'The metadata of {graph.path}'):
            height, width = map(int, graph.literal('imgsz'))
            self._exported_size = width, height
            self._stride = int(graph.literal('stride'))
            self._has_nms = bool(graph.literal('args', {}).get('nms'))
        if min(width, height, self._stride) < 1:
            raise graph.refusal('"imgsz" or "stride" in its metadata is not positive')
        super().__init__(graph)

    def _size_if_dynamic(self) -> Size:
        return self._exported_size


class UltralyticsYolo(_Ultralytics):
    """A letterboxed image gives either a column for each anchor, or finished rows of corners, score and label.

    Columns are cut as Ultralytics' ``predict`` does it: an anchor has its best class, NMS runs in each class at an IoU
    of 0.7 over the best 30,000 anchors, and 300 boxes stay.
    """

    _NMS_IOU = 0.7
    _MOST_ANCHORS = 30_000
    _MOST_BOXES = 300
    _CLASS_SHIFT = 7680  # pixels

    def _letterbox(self, size: Size) -> _Letterbox:
        return _Letterbox.of(size, self._size, None if self._has_fixed_size else self._stride)

    def _inputs(self, image: np.ndarray) -> Tensors:
        return dict(images=_planes(self._letterbox(_size_of(image)).drawn(image)))

    def _label_names(self, outputs: Tensors) -> list[str]:
        names = self._graph.label_names(self.numbering)
        output = outputs['output0']
        self._gives_rows = output.shape[1:] == (6,)
        is_finished = self._has_nms or self._graph.literal('end2end')
        if not self._gives_rows and (is_finished or output.shape[:-1] != (4 + len(names),)):
            raise self._graph.refusal(
                f'its output has neither {4 + len(names)} numbers for each anchor nor 6 for each box. If it is an '
                'RT-DETR, export it with a newer Ultralytics'
            )
        # Older exports do not name their head. RT-DETR's rows then differ only in being fractions of the image.
        if self._gives_rows and not self._has_nms and 'head' not in self._graph.metadata and (output[:, :4] <= 1).all():
            raise self._graph.refusal(
                'its boxes are not in pixels. If it is an RT-DETR, export it with a newer Ultralytics'
            )
        if self._has_nms:
            logger.warning(
                '%s was exported with nms=True. Unless you also gave conf=%s, it hides the boxes under a score of '
                '0.25 or so, which lowers its AP.',
                self.name,
                _LEAST_SCORE,
            )
        return names

    def _decoded(self, outputs: Tensors, size: Size) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = outputs['output0'] if self._gives_rows else self._after_nms(outputs['output0'].T)
        return self._letterbox(size).undone(rows[:, :4], size), rows[:, 4], rows[:, 5]

    def _after_nms(self, anchors: np.ndarray) -> np.ndarray:
        anchors = anchors[(anchors[:, 4:] > _LEAST_SCORE).any(axis=1)]
        corners = _corners(anchors[:, :4])
        scores = anchors[:, 4:].max(axis=1)
        labels = anchors[:, 4:].argmax(axis=1)
        # Classes are kept apart by a shift in float32, as in Ultralytics. Its rounding decides an IoU near the limit.
        shifted = corners + labels[:, None].astype(np.float32) * self._CLASS_SHIFT
        xywh = np.hstack([shifted[:, :2], shifted[:, 2:] - shifted[:, :2]])
        kept = cv2.dnn.NMSBoxes(xywh.tolist(), scores.tolist(), _LEAST_SCORE, self._NMS_IOU, top_k=self._MOST_ANCHORS)
        return np.column_stack([corners, scores, labels])[list(kept[: self._MOST_BOXES])]


class UltralyticsDetr(_Ultralytics):
    """A stretched image gives rows of centre and size in fractions, score and label."""

    def _inputs(self, image: np.ndarray) -> Tensors:
        return dict(images=_planes(cv2.resize(image, self._size)))

    def _label_names(self, outputs: Tensors) -> list[str]:
        if outputs['output0'].shape[1:] != (6,):
            raise self._graph.refusal('its RT-DETR has not 6 numbers for each box. Export it with a newer Ultralytics')
        return self._graph.label_names(self.numbering)

    def _decoded(self, outputs: Tensors, size: Size) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = outputs['output0']
        return _corners(rows[:, :4]) * (size * 2), rows[:, 4], rows[:, 5]


class RfDetr(ForeignModel):
    """A stretched and normalised image gives each query's centre and size in fractions, and a logit for each label.

    One label has no class. It is the first or the last, by the version and the data, so a list must name them all.
    """

    image_input = 'input'
    numbering = (
        "RF-DETR's COCO weights use COCO's category ids, from 1 to 90 with gaps. A fine-tuned one has a spare label: "
        'the last, or else label 0 if an older version trained it on category ids from 1.'
    )
    _METADATA = 'rfdetr_inference'

    def __init__(self, graph: ForeignGraph) -> None:
        if others := sorted(set(graph.outputs) - {'dets', 'labels'}):
            raise graph.refusal(f'it also gives {listing(map(repr, others))}, and only detectors of boxes are read')
        with as_input_error(f'The metadata of {graph.path}'):
            stated = json.loads(graph.metadata.get(self._METADATA, '{}'))
            if stated.get('schema_version', 1) != 1 or stated.get('resize_antialias'):
                raise graph.refusal(f'"{self._METADATA}" in its metadata has a version or a resizing that is not known')
            self._mean = np.array(stated.get('means', _IMAGENET_MEAN), np.float32).reshape(3, 1, 1)
            self._deviation = np.array(stated.get('stds', _IMAGENET_DEVIATION), np.float32).reshape(3, 1, 1)
            self._most_boxes = int(stated.get('num_select', 0))
            self._stated_names = {int(label): str(name) for label, name in stated.get('class_id_to_name', {}).items()}
        super().__init__(graph)

    def _inputs(self, image: np.ndarray) -> Tensors:
        # It resizes floats, so nothing is rounded to a grey level.
        planes = _planes(cv2.resize(image.astype(np.float32), self._size))
        return dict(input=(planes - self._mean) / self._deviation)

    def _label_names(self, outputs: Tensors) -> list[str]:
        boxes, logits = outputs['dets'], outputs['labels']
        if logits.ndim != 2 or boxes.shape != (len(logits), 4):
            raise self._graph.refusal("its outputs are named as RF-DETR's, but are not a box and logits for each query")
        count = logits.shape[1]
        if self._stated_names:
            return [self._stated_names.get(label, UNUSED) for label in range(count)]
        names = self._graph.label_names(f'It has {count} labels. {self.numbering}')
        if len(names) != count:
            raise self._wrong_count(f'has {count} labels', len(names))
        return names

    def _decoded(self, outputs: Tensors, size: Size) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        logits = outputs['labels']
        best = np.argsort(-logits, axis=None, kind='stable')[: self._most_boxes or len(logits)]
        queries, labels = np.unravel_index(best, logits.shape)
        scores = np.exp(-np.logaddexp(0, -logits[queries, labels]))  # a sigmoid that cannot overflow
        return _corners(outputs['dets'][queries]) * (size * 2), scores, labels


class DFine(ForeignModel):
    """D-FINE, and the RT-DETR of its authors' repository. A stretched image and its size give finished boxes.

    D-FINE's own ONNX demo pads the image, but its training and validation stretch it, so that is done here.
    """

    numbering = (
        "The COCO weights of D-FINE and RT-DETR number COCO's 80 classes from 0, without gaps. With "
        'remap_mscoco_category off, a label is the category id in the training file.'
    )

    def __init__(self, graph: ForeignGraph) -> None:
        # The larger DEIMv2 models have the same tensors. Only the names of their weights tell them apart.
        if b'backbone.dinov3.' in graph.path.read_bytes():
            raise graph.refusal("it has DEIMv2's DINOv3 backbone, which takes normalised images, unlike D-FINE")
        super().__init__(graph)

    def _inputs(self, image: np.ndarray) -> Tensors:
        stretched = Image.fromarray(image).resize(self._size, Image.Resampling.BILINEAR)
        return dict(images=_planes(np.asarray(stretched)), orig_target_sizes=np.array(_size_of(image)))

    def _label_names(self, outputs: Tensors) -> list[str]:
        count = len(outputs['boxes'])
        if [outputs[name].shape for name in ('boxes', 'scores', 'labels')] != [(count, 4), (count,), (count,)]:
            raise self._graph.refusal("its outputs are named as D-FINE's, but are not a box, score and label each")
        return self._graph.label_names(self.numbering)

    def _decoded(self, outputs: Tensors, size: Size) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return outputs['boxes'], outputs['scores'], outputs['labels']


def _size_of(image: np.ndarray) -> Size:
    return image.shape[1], image.shape[0]


def _planes(image: np.ndarray) -> np.ndarray:
    """RGB by height by width, from 0 to 1."""
    return image.transpose(2, 0, 1).astype(np.float32) / 255


def _corners(centred: np.ndarray) -> np.ndarray:
    """From rows of a centre's x and y, width and height."""
    centres, sizes = np.hsplit(centred, 2)
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _right_side_out(corners: np.ndarray) -> np.ndarray:
    """Some heads can give a negative width or height. The box then shrinks to its centre, as in RF-DETR."""
    starts, ends = np.hsplit(corners, 2)
    centres = (starts + ends) / 2
    return np.hstack([np.minimum(starts, centres), np.maximum(ends, centres)])
