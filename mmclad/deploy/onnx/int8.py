"""Quantises a graph to int8, and has the gate judge what that costs each domain."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnxruntime import quantization

from mmclad.deploy.onnx.geometry import Geometry
from mmclad.deploy.onnx.graph import INPUT
from mmclad.deploy.onnx.images import ImageSet
from mmclad.deploy.onnx.running import CPU
from mmclad.engine.progress import ProgressBar
from mmclad.errors import as_input_error
from mmclad.evaluation.detections import Detections
from mmclad.gate.evidence import OLD, Evidence
from mmclad.gate.judging import judge
from mmclad.gate.limits import Limits
from mmclad.gate.verdict import Verdict
from mmclad.runs.provenance import Provenance

# The layers that give scores and box offsets stay in float32, since 256 steps are too few for those.
_PREDICTING = re.compile(r'(rpn|fc|retina)_(cls|reg)|class_embed|bbox_embed|score_head|enc_bbox_head')
# Between quantised layers these are quantised too, or the runtime would convert to float32 and back around each.
_CONNECTING = ('Relu', 'Add', 'MaxPool')


def quantised(graph: onnx.ModelProto, geometry: Geometry, images: Sequence[Path], scratch: Path) -> onnx.ModelProto:
    """The graph with its convolutions and box head in int8, as pairs of QuantizeLinear and DequantizeLinear."""
    folded, target = scratch / 'folded.onnx', scratch / 'int8.onnx'
    with as_input_error('Cannot quantise the graph'), closing(ProgressBar(len(images))) as bar, _without_advice():
        _fold_constants(graph, folded)
        quantization.quantize_static(
            folded,
            target,
            _Calibration(images, geometry, bar),
            nodes_to_quantize=_layers_to_quantise(onnx.load(folded).graph),
            per_channel=True,
            # TensorRT takes only int8 with a zero point of 0, and so no bias in int32 either.
            extra_options=dict(
                ActivationSymmetric=True, WeightSymmetric=True, QuantizeBias=False, DedicatedQDQPair=True
            ),
            activation_type=quantization.QuantType.QInt8,
            weight_type=quantization.QuantType.QInt8,
        )
    graph = onnx.load(target)
    _keep_pairs_apart(graph.graph)
    return _standard_only(graph)


def judge_int8(
    sets: Sequence[ImageSet],
    before: Sequence[Detections],
    after: Sequence[Detections],
    results: Mapping[str, Any],
    limits: Limits,
) -> Verdict:
    """The gate's verdict, with the float32 graph in the place of an update's parent."""
    evidence = [
        Evidence(images.domain, OLD, images.frames, now, parent, provenance=_provenance(images))
        for images, parent, now in zip(sets, before, after, strict=True)
        if images.domain
    ]
    # Rounding is no matter of chance, as training is, so a domain goes by its measured change.
    return judge(evidence, results, replace(limits, is_domain_set=True))


def _provenance(images: ImageSet) -> Provenance | None:
    return None if any(len(frame.boxes) for frame in images.frames) else Provenance([])


class _Calibration(quantization.CalibrationDataReader):
    """Hands the quantiser one image after another."""

    def __init__(self, images: Sequence[Path], geometry: Geometry, bar: ProgressBar) -> None:
        self._images, self._geometry, self._bar = iter(images), geometry, bar

    def get_next(self) -> dict[str, np.ndarray] | None:
        if (image := next(self._images, None)) is None:
            return None
        self._bar.advance(1, 'calibrating int8')
        return {INPUT: self._geometry.read(image)}


def _fold_constants(graph: onnx.ModelProto, path: Path) -> None:
    """Folds norms into their convolutions too. onnxruntime's basic level uses standard operators only."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=CPU)


def _layers_to_quantise(graph: onnx.GraphProto) -> list[str]:
    weights, layers, outputs = {tensor.name for tensor in graph.initializer}, [], set[str]()
    for node in graph.node:
        is_layer = node.op_type in ('Conv', 'Gemm') and node.input[1] in weights and not _PREDICTING.search(node.name)
        if is_layer or (node.op_type in _CONNECTING and outputs.issuperset(node.input)):
            layers.append(node.name)
            outputs.update(node.output)
    return layers


def _keep_pairs_apart(graph: onnx.GraphProto) -> None:
    """Where several layers quantise one tensor, give each a scale that differs in its last bit.

    Otherwise onnxruntime merges their QuantizeLinear nodes, and on x86 then runs those layers in float32.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    scales: dict[str, np.ndarray] = {}
    for node in graph.node:
        if node.op_type != 'QuantizeLinear':
            continue
        tensor = node.input[0]
        if tensor not in scales:
            scales[tensor] = numpy_helper.to_array(constants[node.input[1]])
            continue
        scales[tensor] = np.asarray(np.nextafter(scales[tensor], np.float32(np.inf)))
        name = f'{node.output[0]}_scale'
        graph.initializer.append(numpy_helper.from_array(scales[tensor], name))
        for member in (node, *(other for other in graph.node if node.output[0] in other.input)):
            member.input[1] = name


def _standard_only(graph: onnx.ModelProto) -> onnx.ModelProto:
    """onnxruntime lists its other sets of operators even where no node needs them."""
    used = {node.domain for node in graph.graph.node}
    for unused in [entry for entry in graph.opset_import if entry.domain not in used]:
        graph.opset_import.remove(unused)
    return graph


@contextmanager
def _without_advice() -> Iterator[None]:
    """The quantiser logs advice to the root logger, which would give that logger a handler for good."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
