"""Exports a run as ``model.onnx`` and ``model.json``, from end to end. Nothing is written unless the checks pass."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch

from mmclad.config.experiment import Experiment
from mmclad.deploy.onnx.agreement import Agreement
from mmclad.deploy.onnx.geometry import Geometry, Size
from mmclad.deploy.onnx.graph import trace
from mmclad.deploy.onnx.images import ImageSet, images_to_calibrate, images_to_check, usual_frame_size
from mmclad.deploy.onnx.int8 import judge_int8, quantised
from mmclad.deploy.onnx.running import run_graph, run_model
from mmclad.deploy.onnx.support import check_supported
from mmclad.deploy.onnx.tracing import OPSET
from mmclad.deploy.shipping import ONNX_DESCRIPTION, ONNX_GRAPH, Shipment, verdict_summary
from mmclad.engine.process import mmdetection_process
from mmclad.errors import InputError, listing
from mmclad.files.scratch import Scratch
from mmclad.gate.clearance import GateFailed
from mmclad.gate.limits import Limits, check_measurable, parse_limits
from mmclad.gate.verdict import Verdict
from mmclad.models.building import ModelBuilder
from mmclad.report.verdicts import verdict_text

MODEL_FORMAT = 1


@dataclass(frozen=True)
class OnnxOptions:
    """The flags of ``export --format onnx``."""

    frame_size: Size | None = None
    check_data: Mapping[str, str] = field(default_factory=dict)
    check_images: Sequence[str] = ()
    int8: Sequence[str] | None = None  # the images to calibrate on; an empty list means the memory
    max_drop: Sequence[str] = ()


@dataclass(frozen=True)
class Exported:
    """The files that were written, the content of ``model.json``, and the gate's verdict on int8."""

    paths: list[Path]
    description: dict[str, Any]
    int8_verdict: Verdict | None


def export_onnx(shipment: Shipment, options: OnnxOptions) -> Exported:
    """Trace a run's model, check the graph against it, quantise it if asked, and write it."""
    experiment = _in_float32(shipment.experiment)
    shipment.claim([ONNX_GRAPH])
    with mmdetection_process(experiment.config, torch.device('cpu')), Scratch() as scratch:
        graph, description, verdict = _checked_graph(shipment, experiment, options, scratch)
    paths = shipment.write({ONNX_GRAPH: graph.SerializeToString(), ONNX_DESCRIPTION: description})
    return Exported(paths, description, verdict)


def _checked_graph(
    shipment: Shipment, experiment: Experiment, options: OnnxOptions, scratch: Path
) -> tuple[onnx.ModelProto, dict[str, Any], Verdict | None]:
    folder = shipment.folder
    builder, settings = ModelBuilder.of(experiment), experiment.settings
    detector = builder.trained(folder.model)
    check_supported(detector)
    sets = images_to_check(folder, settings, options.check_data, options.check_images, scratch)
    geometry = Geometry.of(experiment, options.frame_size or usual_frame_size(folder, sets), scratch)
    sets = [images.at_size(geometry.frame_size, scratch) for images in sets]
    if options.int8 is not None:
        limits = _int8_limits(options.max_drop, sets, folder.read_results())
        calibration = images_to_calibrate(folder, options.int8, scratch)

    graph = trace(detector, geometry)
    description = dict(format=MODEL_FORMAT, **shipment.description, **_describe(geometry))
    in_graph, in_torch = run_graph(graph, geometry, sets), run_model(builder.trained(folder.model), experiment, sets)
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
    in_int8 = run_graph(graph, geometry, sets)
    verdict = judge_int8(sets, in_graph.detections, in_int8.detections, folder.read_results(), limits)
    if not verdict.passed:
        raise GateFailed(f'int8 loses more than --max-drop allows. Nothing was written.\n{verdict_text(verdict)}')
    milliseconds['int8'] = round(in_int8.milliseconds, 1)
    calibrated_on = dict(source='supplied images' if options.int8 else 'memory', count=len(calibration))
    description |= dict(precision='int8', int8=dict(calibrated_on=calibrated_on, gate=verdict_summary(verdict)))
    return graph, description, verdict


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


def _int8_limits(max_drop: Sequence[str], sets: Sequence[ImageSet], results: Mapping[str, Any]) -> Limits:
    limits = parse_limits(max_drop, results['classes'])
    judged = {images.domain: images.frames for images in sets if images.domain}
    if unjudged := [name for name in results['columns'] if name not in judged]:
        raise InputError(
            f'int8 can lose a domain, so the gate needs labelled images of each, and the run has none of '
            f'{listing(unjudged)}. Give --check-data {unjudged[0]}=PATH.'
        )
    labelled = {name: frames for name, frames in judged.items() if any(len(frame.boxes) for frame in frames)}
    check_measurable(limits, labelled, results['classes'])
    return limits
