"""Runs a finished run's detector on any footage."""

import json
import os
import shutil
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import cv2
import numpy as np
from torch import Tensor

from mmclad.boxes import Boxes
from mmclad.datasets.footage import Footage, Still
from mmclad.datasets.frames import Frame
from mmclad.datasets.images import as_displayed
from mmclad.datasets.pictures import PICTURES, Mark, draw, drawn_name
from mmclad.deploy.detectors import detection_experiment
from mmclad.detection.scoring import Inference, OnImages
from mmclad.detection.stock_runner import boxes_of
from mmclad.engine.distributed import Ranks
from mmclad.engine.hooks import ProgressBar
from mmclad.engine.process import mmdetection_process, to_device
from mmclad.engine.threads import sharing_cores
from mmclad.files import atomic_writer
from mmclad.files.outputs import Output
from mmclad.files.scratch import Scratch
from mmclad.models.adapted_detector import scene_features
from mmclad.models.building import ModelBuilder
from mmclad.runs.folder import RunFolder
from mmclad.speedups.switches import tune_process

# A chunk is long enough to be worth starting the loader's workers for.
_CHUNK_STILLS = 512
_CHUNK_BYTES = 512 * 2**20
PREDICTIONS = 'predictions.json'
_LEAST_FALLBACK = 0.5


class Predictor:
    """A finished run's detector, ready for any images. Predicting changes nothing in the caller's process."""

    def __init__(self, folder: RunFolder) -> None:
        experiment = detection_experiment(folder)
        ranks = Ranks('none')
        self.classes = experiment.settings.scenario.classes
        self.tuning = experiment.settings.tuning
        with mmdetection_process(experiment.config, ranks.device):
            detector = ModelBuilder.of(experiment).trained(folder.model)
            self._detector = to_device(detector, ranks, experiment.uses_amp, self.tuning)
            self._inference = Inference.of(experiment, ranks, is_seeded=False)

    @contextmanager
    def tuned_process(self) -> Iterator[None]:
        """Fit the allocator and torch's threads to long predicting. For commands, which own their process."""
        tune_process(self.tuning)
        with sharing_cores(self._inference.ranks.device, self._inference.loader.num_workers):
            yield

    def __call__(self, images: Sequence[Path], on_images: OnImages = lambda _: None) -> list[Boxes]:
        return self._inference.detect(self._detector, _frames(images), on_images)

    def describe(self, images: Sequence[Path], on_images: OnImages) -> np.ndarray:
        """The scene features of each image, which cost a fraction of its boxes."""
        return self._inference.describe(self._detector, _frames(images), self._scene_features, on_images)

    def detect_and_describe(self, images: Sequence[Path], on_images: OnImages) -> list[tuple[Boxes, Any]]:
        """The boxes and the scene features of each image, which is loaded once."""
        results: list[tuple[Boxes, Any]] = []

        def both(_: range, data: Any) -> None:
            features = self._scene_features(self._detector.data_preprocessor(data, False)['inputs'])
            found = (boxes_of(sample.get('pred_instances')) for sample in self._detector.test_step(data))
            results.extend(zip(found, features.float().cpu().numpy(), strict=True))

        self._inference.run(self._detector, _frames(images), both, on_images)
        return results

    def chunks(self, stills: Iterable[Still]) -> Generator[tuple[list[Still], list[Path]]]:
        """Some stills at a time, with an image file of each, since that is what a config's pipeline loads.

        Frames of videos are written without loss to a scratch folder. The next chunk replaces them.
        """
        with Scratch() as folder:
            chunk: list[Still] = []
            images = []
            written = 0
            for still in stills:
                image = still.source
                if still.pixels is not None:
                    image = Path(folder, f'{len(chunk)}.bmp')
                    written += image.write_bytes(cv2.imencode('.bmp', still.pixels)[1].tobytes())
                chunk.append(still.without_pixels())
                images.append(image)
                is_full = len(chunk) >= _CHUNK_STILLS or written >= _CHUNK_BYTES
                if is_full and len(chunk) % self._inference.loader.batch_size == 0:
                    yield chunk, images
                    chunk = []
                    images = []
                    written = 0
            if chunk:
                yield chunk, images

    def _scene_features(self, inputs: Tensor) -> Tensor:
        own = getattr(self._detector, 'scene_features', None)  # a detector with adapters leaves them out
        return own(inputs) if own else scene_features(self._detector.backbone, inputs)


def with_fallback(thresholds: Mapping[str, float | None], fallback: float | None = None) -> dict[str, float]:
    """A threshold for every class. One without is rare or weak, so by default it gets the highest of the others."""
    if fallback is None:
        fallback = max([_LEAST_FALLBACK, *(score for score in thresholds.values() if score is not None)])
    return {name: fallback if score is None else score for name, score in thresholds.items()}


def write_predictions(
    predictor: Predictor, footage: Footage, output: Output, least: Sequence[float], drawn_from: Sequence[float] | None
) -> int:
    """Write the boxes that reach the ``least`` score of their class as COCO JSON, and give the number of images.

    Pictures show those that also reach their class's ``drawn_from``. None draws none. No box stays in memory.
    """
    classes = predictor.classes
    number = 0
    box_ids = count(1)
    with (
        output.writing() as out,
        atomic_writer(out / PREDICTIONS) as file,
        TemporaryFile(dir=out) as annotations,
        closing(ProgressBar(footage.expected_stills)) as bar,
        closing(predictor.chunks(footage)) as chunks,
    ):
        file.write(b'{"images": [')
        for stills, images in chunks:
            found = predictor(images, partial(bar.advance, status='predicting'))
            for still, image, detections in zip(stills, images, found, strict=True):
                number += 1
                name = footage.relative_path(still)
                size = dict(zip(('width', 'height'), as_displayed(*_frames([image])).size or (), strict=False))
                record = dict(id=number, file_name=name.as_posix(), **size, **footage.origin(still))
                _append(file, record, is_first=number == 1)
                marks = []
                for box, score, label in zip(*(column.tolist() for column in detections), strict=True):
                    if score < least[label]:
                        continue
                    ids = dict(id=next(box_ids), image_id=number, category_id=label + 1)
                    record = dict(**ids, bbox=box, score=score, area=box[2] * box[3], iscrowd=0)
                    _append(annotations, record, is_first=ids['id'] == 1)
                    if drawn_from is not None and score >= drawn_from[label]:
                        marks.append(Mark(box, label, f'{classes[label]} {score:.2f}'))
                if drawn_from is not None:
                    picture = PICTURES / drawn_name(name)
                    place = (output.folder / picture).parent.resolve()
                    original = os.path.relpath(image.resolve(), place) if still.number is None else None
                    draw(image, marks[::-1], out / picture, original)
        file.write(b'], "annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        categories = [dict(id=label, name=name) for label, name in enumerate(classes, 1)]
        file.write(f'], "categories": {json.dumps(categories, ensure_ascii=False)}}}\n'.encode())
    return number


def _append(file: IO[bytes], record: dict[str, Any], is_first: bool) -> None:
    text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    file.write(f'{"" if is_first else ", "}{text}'.encode(errors='backslashreplace'))


def _frames(images: Sequence[Path]) -> list[Frame]:
    return [Frame.unlabelled(number, image) for number, image in enumerate(images, 1)]
