"""``label`` against a plain loop of ``transformers``, and its memory on a long video."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import cv2
import numpy as np

from benchmarks.race import Figures, peak_gb, race, with_speedup
from benchmarks.workload import write_images
from mmclad import api

_EDGES = dict(shortest_edge=576, longest_edge=1024)
_OBJECTS = 10


def label_frames(folder: Path, images: int = 8, laps: int = 3) -> Figures:
    """Time DETR-R50 with random weights, from the files to the boxes. Ours also writes the folder and its page."""
    import transformers

    write_images(folder, 'frame', images, (640, 360))
    transformers.AutoModelForObjectDetection.from_config(transformers.DetrConfig()).save_pretrained(folder / 'detr')
    transformers.DetrImageProcessor(size=_EDGES).save_pretrained(folder / 'detr')
    return with_speedup(race(dict(plain=partial(_plain, folder), ours=partial(_ours, folder)), laps))


def label_video(folder: Path) -> Figures:
    """The time and memory for a minute and an hour of video, with a teacher that costs nothing."""
    figures = {}
    for name, seconds in dict(minute=60, hour=3600).items():
        with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as pool:
            figures[name] = pool.submit(_label_video, folder / name, seconds).result()
    return figures


def _plain(folder: Path, lap: Callable[[], None]) -> None:
    import torch
    import transformers
    from PIL import Image

    model = transformers.AutoModelForObjectDetection.from_pretrained(folder / 'detr').eval()
    processor = transformers.AutoImageProcessor.from_pretrained(folder / 'detr')
    while True:
        lap()
        for file in folder.glob('*.jpg'):
            image = Image.open(file)
            with torch.inference_mode():
                outputs = model(**processor(images=image, return_tensors='pt'))
            processor.post_process_object_detection(outputs, threshold=0.3, target_sizes=[image.size[::-1]])


def _ours(folder: Path, lap: Callable[[], None]) -> None:
    teacher = api.load_model(folder / 'detr')
    for number in count():
        os.environ['XDG_CACHE_HOME'] = str(folder / f'cache-{number}')  # so that no lap finds its boxes in the cache
        lap()
        api.label(teacher, sorted(folder.glob('*.jpg')), out=folder / f'labels-{number}')


class _Traffic:
    """Sees cars that drive across the frame."""

    classes = ('car',)
    _frames = 0

    def __call__(self, images: Sequence[np.ndarray]) -> list[api.Boxes]:
        found = []
        for _ in images:
            self._frames += 1
            lefts = (4 * self._frames + 30 * np.arange(_OBJECTS)) % 300
            boxes = np.c_[lefts, np.tile([80, 20, 20], (_OBJECTS, 1))]
            found.append(api.Boxes.from_xywh(boxes, [0.9] * _OBJECTS, [0] * _OBJECTS))
        return found


def _label_video(folder: Path, seconds: int) -> Figures:
    os.environ['XDG_CACHE_HOME'] = str(folder / 'cache')
    folder.mkdir()
    random = np.random.default_rng(0)
    writer = cv2.VideoWriter(str(folder / 'drive.avi'), cv2.VideoWriter.fourcc(*'MJPG'), 2, (320, 180))
    for _ in range(2 * seconds):
        writer.write(cv2.resize(random.integers(256, size=(9, 16, 3), dtype=np.uint8), (320, 180)))
    writer.release()
    began = time.process_time()
    labelling = api.label(_Traffic(), folder / 'drive.avi', out=folder / 'labels')
    return dict(images=labelling.images, cpu_seconds=time.process_time() - began, peak_gb=peak_gb())
