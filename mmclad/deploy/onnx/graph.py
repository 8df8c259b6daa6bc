"""Traces a detector, with its normalisation and its routing, into one ONNX graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import cv2
import mmcv
import numpy as np
import onnx
import torch
from mmdet.datasets.transforms import Resize
from mmengine.model import revert_sync_batchnorm
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn import functional

from mmclad.config.experiment import Experiment
from mmclad.datasets.frame_dataset import FrameDataset
from mmclad.datasets.frames import Frame
from mmclad.datasets.loading import build_pipeline
from mmclad.deploy.onnx.heads import Found, Routing, find_boxes
from mmclad.deploy.onnx.model import INPUT, OUTPUTS
from mmclad.errors import InputError, listing

# A width and a height.
Size = tuple[int, int]
OPSET = 17
_YOLOS_RESIZERS = ('InterpolateInitialPositionEmbeddings', 'InterpolateMidPositionEmbeddings')


@dataclass(frozen=True)
class Geometry:
    """How a frame is resized before the graph, and padded by the pipeline, which the graph does itself."""

    frame_size: Size
    size: Size
    interpolation: str
    library: str  # `cv2` or `pillow`
    padded_size: Size
    padding_colour: tuple[int, ...]  # RGB

    @classmethod
    def of(cls, experiment: Experiment, frame_size: Size, scratch: Path) -> 'Geometry':
        """Found by passing an image of noise through the test pipeline, which may only resize and pad."""
        probe = scratch / 'probe.bmp'
        noise = np.random.default_rng(0).integers(256, size=(*frame_size[::-1], 3), dtype=np.uint8)
        probe.write_bytes(cv2.imencode('.bmp', noise)[1].tobytes())  # imwrite would keep quiet about a full disk
        steps = build_pipeline(experiment.section('test_pipeline'), is_training=False, is_fast=False)
        packed: Any = FrameDataset([Frame.unlabelled(1, probe)], [], steps, test_mode=True)[0]
        pixels = packed['inputs'].permute(1, 2, 0).numpy()[..., ::-1]
        width, height = (np.array(frame_size) * packed['data_samples'].get('scale_factor', 1)).round().astype(int)
        resize = next((step for step in steps if isinstance(step, Resize)), Resize(scale_factor=1.0))
        geometry = cls(
            frame_size,
            (int(width), int(height)),
            resize.interpolation,
            resize.backend,
            (pixels.shape[1], pixels.shape[0]),
            tuple(map(int, pixels[-1, -1])),
        )
        expected = geometry.read(probe)[0]
        resized = pixels[:height, :width]
        if resized.shape != expected.shape or not np.allclose(resized, expected, atol=1):
            names = listing(type(step).__name__ for step in steps)
            raise InputError(f'The ONNX export takes a test_pipeline that only resizes and pads, and this has {names}.')
        return geometry

    @property
    def scale(self) -> np.ndarray:
        """What a box on the frame is multiplied by, to lie on the graph's input."""
        return np.tile(np.divide(self.size, self.frame_size), 2)

    def read(self, image: Path) -> np.ndarray:
        """An image file as the graph's input."""
        pixels = mmcv.imread(str(image), channel_order='rgb')
        if pixels is None:
            raise InputError(f'Cannot load the image {image}.')
        return mmcv.imresize(pixels, self.size, interpolation=self.interpolation, backend=self.library)[None]


def trace(detector: nn.Module, geometry: Geometry) -> onnx.ModelProto:
    """The graph of a detector that has no fast paths. The detector is of no other use afterwards."""
    network = _PixelsToBoxes(revert_sync_batchnorm(detector), geometry).eval().requires_grad_(False)
    image = torch.zeros(1, *geometry.size[::-1], 3, dtype=torch.uint8)
    file = BytesIO()
    _fix_position_encodings(network)
    with _tracing():
        network(image)  # some modules prepare themselves in their first pass, which must not be traced
        # The tracing exporter runs other people's backbones as they are, and needs no further package. torch has
        # deprecated it, so the `onnx` extra bounds torch.
        torch.onnx.export(
            network,
            (image,),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=OPSET,
            input_names=[INPUT],
            output_names=list(OUTPUTS),
            dynamic_axes={name: {0: 'detections'} for name in OUTPUTS},
        )
        graph = onnx.load_from_string(file.getvalue())
        graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4
        _without_float64(graph.graph)
        onnx.checker.check_model(graph)
    return graph


class _PixelsToBoxes(nn.Module):
    """All that the graph does: from one RGB image of bytes to its boxes, the surest first."""

    def __init__(self, detector: Any, geometry: Geometry) -> None:
        super().__init__()
        self.detector = detector
        self._geometry = geometry
        self._routing = Routing(detector)
        # The pipeline gives BGR, so a preprocessor that swaps the channels makes RGB.
        self._is_rgb = detector.data_preprocessor._channel_conversion

    def forward(self, image: Tensor) -> Found:
        # TensorRT takes uint8 only where it goes straight into a Cast.
        pixels = self._padded_as_in_pipeline(image.float().permute(0, 3, 1, 2))
        inputs = _with_known_shape(self._normalised(pixels))
        self._routing.route(inputs)
        boxes, scores, labels = find_boxes(self.detector, inputs, self._geometry.padded_size[::-1])
        rows = (scores >= 0).nonzero()[:, 0]
        return boxes[rows], scores[rows], labels[rows]

    def _padded_as_in_pipeline(self, pixels: Tensor) -> Tensor:
        width, height = self._geometry.size
        padded_width, padded_height = self._geometry.padded_size
        if (width, height) == (padded_width, padded_height):
            return pixels
        colour = torch.tensor(self._geometry.padding_colour, dtype=torch.float32)[:, None, None]
        return functional.pad(pixels - colour, (0, padded_width - width, 0, padded_height - height)) + colour

    def _normalised(self, pixels: Tensor) -> Tensor:
        preprocessor = self.detector.data_preprocessor
        pixels = pixels if self._is_rgb else pixels[:, [2, 1, 0]]
        if hasattr(preprocessor, 'mean'):
            pixels = (pixels - preprocessor.mean) / preprocessor.std
        right, bottom = (-side % preprocessor.pad_size_divisor for side in self._geometry.padded_size)
        return functional.pad(pixels, (0, right, 0, bottom), value=preprocessor.pad_value)


@contextmanager
def _tracing() -> Iterator[None]:
    """Within the block the exporter is quiet and knows two more operators. Its failure becomes a short message."""
    operators: dict[str, Callable[..., Any]] = {'aten::mT': _matrix_transpose, 'aten::movedim': _move_axis}
    for name, symbolic in operators.items():
        torch.onnx.register_custom_op_symbolic(name, symbolic, OPSET)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter('ignore')  # it warns of each size that it takes as fixed, and all are
            yield
    except Exception as error:
        cause = str(error).partition('\n')[0].partition('[Caused by')[0].strip()  # the rest is a dump of the graph
        raise InputError(f'Cannot export the model as ONNX: {type(error).__name__}: {cause}') from error
    finally:
        for name in operators:
            torch.onnx.unregister_custom_op_symbolic(name, OPSET)


def _with_known_shape(tensor: Tensor) -> Tensor:
    """The same tensor. The exporter loses track of shapes, and needs them for some operators."""
    return tensor.reshape([int(side) for side in tensor.shape])


def _fix_position_encodings(model: nn.Module) -> None:
    """Have each ViT of ``transformers`` resize its position encodings once, since runtimes lack some ways to."""
    for module in model.modules():
        if resize := getattr(module, 'interpolate_pos_encoding', None):
            module.interpolate_pos_encoding = _once_for_each_size(resize)  # type: ignore[assignment]
        elif type(module).__name__ in _YOLOS_RESIZERS:
            module.forward = _once_for_each_size(module.forward)


def _once_for_each_size(resize: Callable[..., Tensor]) -> Callable[..., Tensor]:
    kept: dict[tuple[int, ...], Tensor] = {}

    def resized(*arguments: Any) -> Tensor:
        # The last arguments are a height and a width, or a pair of them.
        size = tuple(map(int, arguments[-1] if isinstance(arguments[-1], tuple | list) else arguments[-2:]))
        if size not in kept:
            kept[size] = resize(*arguments)
        return kept[size]

    return resized


def _matrix_transpose(graph: Any, value: Any) -> Any:
    *batch, rows, columns = range(value.type().dim())
    return graph.op('Transpose', value, perm_i=[*batch, columns, rows])


def _move_axis(graph: Any, value: Any, *places: Any) -> Any:
    """torch's translation gives an invalid graph for an axis that is counted from the end."""
    order = list(range(value.type().dim()))
    sources, targets = ((place.node().t('value').flatten() % len(order)).tolist() for place in places)
    order = [axis for axis in order if axis not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    return graph.op('Transpose', value, perm_i=order)


def _without_float64(graph: onnx.GraphProto) -> None:
    """D-FINE and RT-DETR compute their position encodings so, and onnxruntime before 1.24 has no such Cos."""
    tensors = list(graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == 'Cast' and attribute.name == 'to' and attribute.i == onnx.TensorProto.DOUBLE:
                attribute.i = onnx.TensorProto.FLOAT
            elif attribute.HasField('t'):
                tensors.append(attribute.t)
            elif attribute.HasField('g'):
                _without_float64(attribute.g)
    for tensor in tensors:
        if tensor.data_type == onnx.TensorProto.DOUBLE:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype('float32'), tensor.name))
    for value in (*graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
