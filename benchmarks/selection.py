"""The choice of `select` among many frames, with features as wide as a ResNet-50's and COCO's 80 classes."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.race import Figures, peak_gb
from mmclad.datasets.near_duplicates import FINGERPRINT_LENGTH
from mmclad.deploy.survey import UnlabelledPool, choose

_WIDTH = 1024
_CLASSES = 80
_FRAMES_PER_SCENE = 20


def select_frames(folder: Path, frames: int = 100_000, count: int = 1000) -> Figures:
    """Time the choice from files as the survey leaves them. Each scene comes as 20 near-duplicates."""
    random = np.random.default_rng(0)
    scenes = np.arange(frames) // _FRAMES_PER_SCENE
    for name, width in dict(features=_WIDTH, fingerprints=FINGERPRINT_LENGTH).items():
        rows = random.standard_normal((scenes[-1] + 1, width), np.float32)[scenes]
        rows += 0.3 * random.random(rows.shape, np.float32)
        np.save(folder / f'{name}.npy', (rows / width**0.5).astype(np.float16))
    information = random.exponential(size=(frames, _CLASSES)) / np.arange(1, _CLASSES + 1)
    np.save(folder / 'information.npy', information.astype(np.float32))
    # A fresh process, so that the peak is that of choosing alone.
    with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as pool:
        return pool.submit(_measure, folder, count).result()


def _measure(folder: Path, count: int) -> Figures:
    information, features, prints = (
        np.load(folder / f'{name}.npy', 'r') for name in ('information', 'features', 'fingerprints')
    )
    began = time.perf_counter()
    cpu_began = time.process_time()
    picked = choose(UnlabelledPool(information, features, prints, np.zeros(len(information), bool)), count)
    return dict(
        frames=len(information),
        picked=len(picked),
        scenes_picked=len({row // _FRAMES_PER_SCENE for row in picked}),
        seconds=time.perf_counter() - began,
        cpu_seconds=time.process_time() - cpu_began,
        peak_gb=peak_gb(),
    )
