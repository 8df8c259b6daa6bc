"""Traces a detector, with its normalisation and its routing, into one ONNX graph."""

from io import BytesIO
from typing import Any

import onnx
import torch
from mmengine.model import revert_sync_batchnorm
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn import functional

from mmclad.deploy.onnx.geometry import Geometry
from mmclad.deploy.onnx.heads import find_boxes
from mmclad.deploy.onnx.operators import Found
from mmclad.deploy.onnx.routing import Routing
from mmclad.deploy.onnx.tracing import OPSET, fix_position_encodings, tracing, with_known_shape

INPUT, OUTPUTS = 'image', ('boxes', 'scores', 'labels')


def trace(detector: nn.Module, geometry: Geometry) -> onnx.ModelProto:
    """The graph of a detector that has no fast paths. The detector is of no other use afterwards."""
    network = _PixelsToBoxes(revert_sync_batchnorm(detector), geometry).eval().requires_grad_(False)
    image, file = torch.zeros(1, *geometry.size[::-1], 3, dtype=torch.uint8), BytesIO()
    fix_position_encodings(network)
    with tracing():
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


class _PixelsToBoxes(nn.Module):
    """All that the graph does: from one RGB image of bytes to its boxes, the surest first."""

    def __init__(self, detector: Any, geometry: Geometry) -> None:
        super().__init__()
        self.detector, self._geometry, self._routing = detector, geometry, Routing(detector)
        # The pipeline gives BGR, so a preprocessor that swaps the channels makes RGB.
        self._is_rgb = detector.data_preprocessor._channel_conversion

    def forward(self, image: Tensor) -> Found:
        # TensorRT takes uint8 only where it goes straight into a Cast.
        pixels = self._padded_as_in_pipeline(image.float().permute(0, 3, 1, 2))
        inputs = with_known_shape(self._normalised(pixels))
        self._routing.route(inputs)
        boxes, scores, labels = find_boxes(self.detector, inputs, self._geometry.padded_size[::-1])
        rows = (scores >= 0).nonzero()[:, 0]
        return boxes[rows], scores[rows], labels[rows]

    def _padded_as_in_pipeline(self, pixels: Tensor) -> Tensor:
        (width, height), (padded_width, padded_height) = self._geometry.size, self._geometry.padded_size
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
