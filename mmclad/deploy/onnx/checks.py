"""Runs the graph and the model on the same images, and tells whether they find the same."""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from mmengine.model import revert_sync_batchnorm

from mmclad.boxes import Boxes
from mmclad.config.experiment import Experiment
from mmclad.config.schema import LoaderSpec, Settings, normalize_name
from mmclad.datasets.footage import spool_footage
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import spread
from mmclad.datasets.images import as_displayed, open_rgb, read_header
from mmclad.demo.scenes import write_scenes
from mmclad.deploy.models import pixels_of
from mmclad.deploy.onnx.graph import Size
from mmclad.deploy.onnx.model import OnnxModel
from mmclad.detection.scoring import Inference
from mmclad.detection.stock_runner import boxes_of
from mmclad.engine.distributed import Ranks
from mmclad.errors import InputError, MmcladError, as_input_error, listing, printable
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.precision import score
from mmclad.files import atomic_writer, portable_path
from mmclad.logs import ProgressBar
from mmclad.runs.check_data import check_sets_with_images
from mmclad.runs.run import FinishedRun
from mmclad.speedups.switches import tune_model

logger = logging.getLogger(__name__)
Source = Literal['check images', 'supplied images', 'generated scenes']
_MOST_SUPPLIED = 200
_GENERATED_PER_DOMAIN = 4
CONFIDENT = 0.3
# A weak model has few confident boxes, so at least this many of each side's best are compared.
FEWEST_BOXES = 100
MOST_PIXELS = 1.0
MOST_SCORE_GAP = 0.01
LEAST_PERCENT = 98.0
MOST_MAP50_GAP = 0.2


@dataclass(frozen=True)
class ImageSet:
    """Images to check on. Those with a ``domain`` have labels."""

    source: Source
    domain: str | None
    frames: Sequence[Frame]

    def at_size(self, size: Size, scratch: Path) -> 'ImageSet':
        """The set with all its images at the camera's size, since the graph takes only one."""
        return replace(self, frames=[_stretched(as_displayed(frame), size, scratch) for frame in self.frames])


def images_to_check(
    run: FinishedRun, settings: Settings, check_data: Mapping[str, str], footage: Sequence[str], scratch: Path
) -> list[ImageSet]:
    """The run's check sets and what is supplied, or generated scenes if there is nothing else."""
    supplied = set(map(normalize_name, check_data))
    domains = run.results.columns
    kept = {
        normalize_name(check.name) for check in run.check_sets if any(frame.path.is_file() for frame in check.frames)
    }
    settings = settings.model_copy(update=dict(check=settings.check.model_copy(update=dict(data=check_data))))
    sets = [
        ImageSet(
            'supplied images' if normalize_name(check.name) in supplied else 'check images', check.name, check.frames
        )
        for check in check_sets_with_images(run, settings, only=kept | supplied)
        if check.images
    ]
    if sets and (unchecked := [name for name in domains if name not in {images.domain for images in sets}]):
        logger.info('The run has no check images of %s, so the graph is checked on the others.', listing(unchecked))
    if footage:
        sets.append(ImageSet('supplied images', None, _supplied(footage, scratch)))
    if not sets:
        write_scenes(scratch / 'scenes', train=(0, 0, 0, 0), test=_GENERATED_PER_DOMAIN)
        sets.append(ImageSet('generated scenes', None, _supplied([str(scratch / 'scenes')], scratch)))
    return sets


def usual_frame_size(run: FinishedRun, sets: Sequence[ImageSet]) -> Size:
    """The commonest size of the check images, which a run knows even if it keeps none."""
    sizes = Counter(frame.size for check in run.check_sets for frame in check.frames if frame.size)
    real = (frame for images in sets if images.source != 'generated scenes' for frame in images.frames)
    if not (sizes := sizes or Counter(header.size for frame in real if (header := read_header(frame.path)))):
        raise InputError(f'{run.path} does not tell the size of its frames. Give it with --frame-size.')
    width, height = sizes.most_common(1)[0][0]
    if len(sizes) > 1:
        logger.info('The frames differ in size. The graph is for the commonest, %d x %d.', width, height)
    return width, height


def images_to_calibrate(run: FinishedRun, footage: Sequence[str], scratch: Path) -> list[Path]:
    """The supplied images, or else the memory. Never the check images, which are to judge the result."""
    if footage:
        return [frame.path for frame in _supplied(footage, scratch)]
    store = run.memory
    memory = {domain: records for domain, records in store.tasks().items() if records}
    if not memory:
        raise InputError(
            f'{run.path} has no replay memory to calibrate int8 on. Name images of all its domains: --int8 IMAGES.'
        )
    if missing := [name for name in run.results.columns if normalize_name(name) not in map(normalize_name, memory)]:
        logger.info('The memory has no image of %s to calibrate int8 on. The gate judges it too.', listing(missing))
    records = [record for records in memory.values() for record in records]
    store.check(records)
    return [store.frame(record).path for record in records]


def _supplied(footage: Sequence[str], scratch: Path) -> list[Frame]:
    folder = scratch / f'frames-{len(list(scratch.iterdir()))}'
    frames = spool_footage(list(map(portable_path, footage)), folder, every=None, most=_MOST_SUPPLIED)
    return spread(frames, _MOST_SUPPLIED)


def _stretched(frame: Frame, size: Size, scratch: Path) -> Frame:
    if frame.size == size:
        return frame
    image = open_rgb(frame.path)
    path = scratch / f'stretched-{len(list(scratch.iterdir()))}.jpg'
    with atomic_writer(path) as file:
        image.resize(size).save(file, 'JPEG', quality=95)
    return replace(frame, path=path, size=size, boxes=frame.boxes * np.tile(np.divide(size, image.size), 2))


@dataclass(frozen=True)
class TimedDetections:
    """What was found on each set of images, in the frames' pixels, and the median time for one image."""

    detections: list[Detections]
    milliseconds: float


def run_model(detector: Any, experiment: Experiment, sets: Sequence[ImageSet]) -> TimedDetections:
    """As ``mmclad predict`` runs the model on a CPU, with the fast paths, but in float32 and one image at a time."""
    detector = tune_model(revert_sync_batchnorm(detector), experiment.settings.tuning, torch.device('cpu'))
    inference = replace(Inference.of(experiment, Ranks('none')), loader=LoaderSpec())
    seconds = []

    def detect(frame: Frame) -> Boxes:
        samples = []

        def step(_: range, data: Any) -> None:
            start = time.perf_counter()
            samples.extend(detector.test_step(data))
            seconds.append(time.perf_counter() - start)

        inference.run(detector, [frame], step, lambda _: None)
        boxes = boxes_of(samples[0].pred_instances)
        # MMDetection lets a box reach into a pipeline's padding. The graph ends it at the frame's edge.
        return Boxes(boxes.xyxy.clip(0, samples[0].ori_shape[::-1] * 2), boxes.scores, boxes.labels)

    return TimedDetections(_over(sets, detect, 'checking in torch'), 1000 * statistics.median(seconds))


def run_graph(graph: OnnxModel, sets: Sequence[ImageSet]) -> TimedDetections:
    """As ``mmclad predict`` runs the export."""
    seconds = []

    def detect(frame: Frame) -> Boxes:
        image = pixels_of(frame.path)
        start = time.perf_counter()
        (boxes,) = graph([image])
        seconds.append(time.perf_counter() - start)
        return boxes

    with as_input_error('onnxruntime cannot run the graph of this model'):
        return TimedDetections(_over(sets, detect, 'checking in onnxruntime'), 1000 * statistics.median(seconds))


def _over(sets: Sequence[ImageSet], detect: Callable[[Frame], Boxes], status: str) -> list[Detections]:
    with closing(ProgressBar(sum(len(images.frames) for images in sets))) as bar:

        def counted(frame: Frame) -> Boxes:
            bar.advance(1, status)
            return detect(frame)

        return [Detections.join(list(map(counted, images.frames))) for images in sets]


class ExportMismatch(MmcladError):
    """The graph does not find what the model finds."""


@dataclass(frozen=True)
class Agreement:
    """How many confident boxes of either side the other side has too, and both sides' mAP50 on each domain."""

    boxes: int
    matched: int
    mAP50: dict[str, dict[str, float]]

    @classmethod
    def of(
        cls,
        sets: Sequence[ImageSet],
        model: Sequence[Detections],
        graph: Sequence[Detections],
        scale: np.ndarray,
        settings: Settings,
    ) -> 'Agreement':
        """Compare the detections on each set. ``scale`` takes a box from a frame's pixels to the graph's."""
        is_matched = np.concatenate([_matched(model, graph, scale), _matched(graph, model, scale)])
        by_domain = {
            images.domain: {
                runtime: score(images.frames, found, settings.scenario.classes, settings.evaluation)['mAP50']
                for runtime, found in dict(torch=in_torch, onnxruntime=in_graph).items()
            }
            for images, in_torch, in_graph in zip(sets, model, graph, strict=True)
            if images.domain
        }
        scored = {domain: both for domain, both in by_domain.items() if both['torch'] is not None}
        return cls(len(is_matched), int(is_matched.sum()), scored)

    @property
    def percent(self) -> float | None:
        """The share of the confident boxes that are matched, or None if neither side found any box."""
        return 100 * self.matched / self.boxes if self.boxes else None

    def enforce(self) -> None:
        """Raise ``ExportMismatch`` unless the boxes and the scores agree."""
        faults = [
            f'mAP50 on {domain} is {both["onnxruntime"]:.2f}, and {both["torch"]:.2f} in torch'
            for domain, both in self.mAP50.items()
            if abs(both['onnxruntime'] - both['torch']) > MOST_MAP50_GAP
        ]
        if self.percent is not None and self.percent < LEAST_PERCENT:
            faults.insert(0, f'only {self.percent:.1f}% of {self.boxes} confident boxes are within a pixel')
        if faults:
            raise ExportMismatch(
                printable(f'The graph differs from the model: {"; ".join(faults)}. ')
                + f'It needs {LEAST_PERCENT:.0f}% of the boxes, and mAP50 within {MOST_MAP50_GAP}. Nothing was written.'
            )


def _matched(ours: Sequence[Detections], theirs: Sequence[Detections], scale: np.ndarray) -> np.ndarray:
    """For each of our confident boxes, whether they have one of its class with the same corners and score."""
    best = np.sort(np.concatenate([found.scores for found in ours]))[-FEWEST_BOXES:]
    floor = best.min(initial=CONFIDENT)
    is_matched = [np.zeros(0, bool)]
    for found, other in zip(ours, theirs, strict=True):
        confident = found.only(~(found.scores < floor))  # a score that is not a number is compared too
        for image in np.unique(confident.images):
            boxes = confident.of_image(image)
            others = other.of_image(image)
            gaps = (boxes.xyxy[:, None] - others.xyxy) * scale
            is_same = boxes.labels[:, None] == others.labels
            is_same &= abs(boxes.scores[:, None] - others.scores) <= MOST_SCORE_GAP
            is_matched.append((is_same & (abs(gaps) <= MOST_PIXELS).all(2)).any(1))
    return np.concatenate(is_matched)
