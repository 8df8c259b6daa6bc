"""Exports a run as ``model.onnx`` and ``model.json``, and as int8 if the gate accepts what that costs."""

import copy
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from onnxruntime import quantization

from mmclad.config.experiment import Experiment
from mmclad.deploy.export import Shipment, verdict_summary
from mmclad.deploy.onnx.checks import (
    Agreement,
    ImageSet,
    images_to_calibrate,
    images_to_check,
    run_graph,
    run_model,
    usual_frame_size,
)
from mmclad.deploy.onnx.graph import OPSET, Geometry, Size, trace
from mmclad.deploy.onnx.heads import check_supported
from mmclad.deploy.onnx.model import CPU, DESCRIPTION, GRAPH, INPUT, MODEL_FORMAT, OnnxModel
from mmclad.engine.process import mmdetection_process
from mmclad.errors import GateFailed, InputError, as_input_error, listing
from mmclad.evaluation.detections import Detections
from mmclad.files.scratch import Scratch
from mmclad.gate.evidence import OLD, Evidence
from mmclad.gate.judging import judge
from mmclad.gate.limits import AP, Limits, check_measurable, set_limits
from mmclad.gate.verdict import Verdict
from mmclad.logs import ProgressBar
from mmclad.models.building import ModelBuilder
from mmclad.report.verdicts import verdict_text
from mmclad.results import Export
from mmclad.runs.check_sets import Provenance
from mmclad.runs.run import FinishedRun

# The layers that give scores and box offsets stay in float32, since 256 steps are too few for those.
_PREDICTING = re.compile(r'(rpn|fc|retina)_(cls|reg)|class_embed|bbox_embed|score_head|enc_bbox_head')
# Between quantised layers these are quantised too, or the runtime would convert to float32 and back around each.
_CONNECTING = ('Relu', 'Add', 'MaxPool')


@dataclass(frozen=True)
class OnnxOptions:
    """The flags of ``export --format onnx``."""

    frame_size: Size | None = None
    check_data: Mapping[str, str] = field(default_factory=dict)
    check_images: Sequence[str] = ()
    int8: Sequence[str] | None = None  # the images to calibrate on; an empty list means the memory
    max_drop: Mapping[str, float] = field(default_factory=dict)


def export_onnx(shipment: Shipment, options: OnnxOptions) -> Export:
    """Trace a run's model, check the graph against it, quantise it if asked, and write it if all is well."""
    experiment = _in_float32(shipment.run.built_experiment)
    shipment.claim([GRAPH])
    with mmdetection_process(experiment.config, torch.device('cpu')), Scratch() as scratch:
        graph, description, verdict = _checked_graph(shipment, experiment, options, scratch)
    export = Export(description)
    export.paths = shipment.write({GRAPH: graph.SerializeToString(), DESCRIPTION: description})
    export.int8_gate = verdict.as_json() if verdict else None
    return export


def _checked_graph(
    shipment: Shipment, experiment: Experiment, options: OnnxOptions, scratch: Path
) -> tuple[onnx.ModelProto, dict[str, Any], Verdict | None]:
    run = shipment.run
    builder = ModelBuilder.of(experiment)
    settings = experiment.settings
    detector = builder.trained(run.folder.model)
    check_supported(detector)
    sets = images_to_check(run, settings, options.check_data, options.check_images, scratch)
    geometry = Geometry.of(experiment, options.frame_size or usual_frame_size(run, sets), scratch)
    sets = [images.at_size(geometry.frame_size, scratch) for images in sets]
    if options.int8 is not None:
        limits = _int8_limits(options.max_drop, sets, run)
        calibration = images_to_calibrate(run, options.int8, scratch)

    graph = trace(detector, geometry)
    description = dict(format=MODEL_FORMAT, **shipment.description, **_describe(geometry))
    in_graph = run_graph(_as_model(graph, description), sets)
    in_torch = run_model(builder.trained(run.folder.model), experiment, sets)
    agreement = Agreement.of(sets, in_torch.detections, in_graph.detections, geometry.scale, settings)
    agreement.enforce()
    if not agreement.boxes:
        raise InputError(
            f'The model finds nothing on the {sets[0].source}, so the graph cannot be checked, and nothing was '
            'written. Give images on which it finds something, with --check-images.'
        )
    milliseconds = dict(torch=round(in_torch.milliseconds, 1), onnxruntime=round(in_graph.milliseconds, 1))
    description |= dict(opset=OPSET, precision='float32', int8=None)
    description['check'] = dict(
        images=[dict(source=images.source, domain=images.domain, count=len(images.frames)) for images in sets],
        confident_boxes=agreement.boxes,
        percent_within_a_pixel=agreement.percent,
        mAP50=agreement.mAP50,
        milliseconds=milliseconds,
        threads=torch.get_num_threads(),
        onnxruntime=onnxruntime.__version__,
    )
    if options.int8 is None:
        return graph, description, None

    graph = quantised(graph, geometry, calibration, scratch)
    in_int8 = run_graph(_as_model(graph, description), sets)
    verdict = judge_int8(sets, in_graph.detections, in_int8.detections, run, limits)
    if not verdict.passed:
        raise GateFailed(f'int8 loses more than --max-drop allows. Nothing was written.\n{verdict_text(verdict)}')
    milliseconds['int8'] = round(in_int8.milliseconds, 1)
    calibrated_on = dict(source='supplied images' if options.int8 else 'memory', count=len(calibration))
    description |= dict(precision='int8', int8=dict(calibrated_on=calibrated_on, gate=verdict_summary(verdict)))
    return graph, description, verdict


def _as_model(graph: onnx.ModelProto, description: Mapping[str, Any]) -> OnnxModel:
    """On as many threads as torch has, so that their times compare."""
    return OnnxModel('this model', graph.SerializeToString(), description, torch.get_num_threads())


def _in_float32(experiment: Experiment) -> Experiment:
    """A Hub detector's frozen parts may run in bfloat16, which few runtimes have."""
    config = copy.deepcopy(experiment.config)
    config.model.pop('frozen_dtype', None)
    return replace(experiment, config=config)


def _describe(geometry: Geometry) -> dict[str, Any]:
    """How to feed the graph."""
    frames: dict[str, Any] = dict(zip(('width', 'height'), geometry.frame_size, strict=True))
    frames |= dict(interpolation=geometry.interpolation, library=geometry.library)
    return dict(width=geometry.size[0], height=geometry.size[1], frames=frames)


def _int8_limits(max_drop: Mapping[str, float], sets: Sequence[ImageSet], run: FinishedRun) -> Limits:
    limits = set_limits({AP: max_drop}, run.classes)
    judged = {images.domain: images.frames for images in sets if images.domain}
    if unjudged := [name for name in run.results.columns if name not in judged]:
        raise InputError(
            f'int8 can lose a domain, so the gate needs labelled images of each, and the run has none of '
            f'{listing(unjudged)}. Give --check-data {unjudged[0]}=PATH.'
        )
    labelled = {name: frames for name, frames in judged.items() if any(len(frame.boxes) for frame in frames)}
    check_measurable(limits, labelled, run.classes, '--check-data')
    return limits


def quantised(graph: onnx.ModelProto, geometry: Geometry, images: Sequence[Path], scratch: Path) -> onnx.ModelProto:
    """The graph with its convolutions and box head in int8, as pairs of QuantizeLinear and DequantizeLinear."""
    folded = scratch / 'folded.onnx'
    target = scratch / 'int8.onnx'
    with as_input_error('Cannot quantise the graph'), closing(ProgressBar(len(images))) as bar, _without_advice():
        _fold_constants(graph, folded)
        quantization.quantize_static(
            folded,
            target,
            _ImageReader(images, geometry, bar),
            nodes_to_quantize=_layers_to_quantise(onnx.load(folded).graph),
            per_channel=True,
            reduce_range=True,  # with weights of more than 7 bits, sums overflow on an x86 processor without VNNI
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
    run: FinishedRun,
    limits: Limits,
) -> Verdict:
    """The gate's verdict, with the float32 graph in the place of an update's parent."""
    evidence = [
        Evidence(images.domain, OLD, images.frames, now, parent, provenance=_provenance(images))
        for images, parent, now in zip(sets, before, after, strict=True)
        if images.domain
    ]
    # Rounding is no matter of chance, as training is, so a domain goes by its measured change.
    verdict = judge(evidence, run.classes, run.evaluation, replace(limits, is_domain_set=True))
    return replace(verdict, is_update=False)


def _provenance(images: ImageSet) -> Provenance | None:
    return None if any(len(frame.boxes) for frame in images.frames) else Provenance([])


class _ImageReader(quantization.CalibrationDataReader):
    """Hands the quantiser one image after another."""

    def __init__(self, images: Sequence[Path], geometry: Geometry, bar: ProgressBar) -> None:
        self._images = iter(images)
        self._geometry = geometry
        self._bar = bar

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
    weights = {tensor.name for tensor in graph.initializer}
    layers = []
    outputs = set[str]()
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
