"""A paired bootstrap over images, for the difference between runs.

Each function gives a figure on the real images first, and then on each resample. The draws depend on nothing but the
images' number and the set's name, so figures of different runs are paired.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmclad.config.names import Interpolation
from mmclad.evaluation.matching import ClassMatches
from mmclad.evaluation.precision import area_under_curves, average_precision
from mmclad.evaluation.summary import CropLabels, class_accuracy, to_json

RESAMPLES = 1000
_CELLS_AT_ONCE = 2**22
_MOST_POINTS = 400


@dataclass(frozen=True)
class Difference:
    """The change from ``baseline`` to ``other``, and its 95% percentile interval."""

    baseline: float | None
    other: float | None
    difference: float | None
    low: float | None
    high: float | None

    @classmethod
    def between(cls, baseline: np.ndarray, other: np.ndarray) -> 'Difference':
        """Compare two figures, each given on the real images first and then on every resample."""
        gaps = other - baseline
        defined = gaps[1:][np.isfinite(gaps[1:])]
        interval = np.percentile(defined, [2.5, 97.5]) if len(defined) else (np.nan, np.nan)
        return cls(*map(to_json, (baseline[0], other[0], gaps[0], *interval)))

    @classmethod
    def over_seeds(cls, baseline: np.ndarray, other: np.ndarray) -> 'Difference':
        """As ``between``, for figures with a row for each seed. The interval also covers the choice of seeds.

        Resampling so few seeds would give far too narrow an interval. So each draw of the images is moved by a draw of
        the mean gap's error from Student's t.
        """
        seeds, count = other.shape
        drawn = other.mean(axis=0)
        if seeds > 1:
            error = np.std(other[:, 0] - baseline[:, 0], ddof=1) / np.sqrt(seeds)
            # Evenly spaced quantiles, since a thousand plain draws hit the tails of so wide a distribution poorly.
            generator = np.random.default_rng(0)
            steps = np.arange(0.5, count - 1) / (count - 1)
            drawn[1:] += error * generator.permutation(np.quantile(generator.standard_t(seeds - 1, 200_000), steps))
        return cls.between(baseline.mean(axis=0), drawn)


def draws(name: str, images: int, resamples: int) -> np.ndarray:
    """How often each image counts: once in the first row, and drawn with replacement in the others."""
    drawn = np.random.default_rng(zlib.crc32(name.encode())).multinomial(images, np.full(images, 1 / images), resamples)
    # With an image's weights side by side, which is how they are summed.
    return np.asfortranarray(np.vstack([np.ones(images), drawn], dtype=np.float32, casting='unsafe'))


def resampled_precision(
    matches: Sequence[ClassMatches], weights: np.ndarray, interpolation: Interpolation
) -> np.ndarray:
    """The average precision of each class (columns) on each draw of the images (rows). The first is the real one."""
    by_image = np.ascontiguousarray(weights.T, np.float32)
    objects = weighted_sums(by_image.T, np.stack([found.objects for found in matches], axis=1))
    scores = np.full(objects.shape, np.nan)
    for label in np.flatnonzero(objects[0]).tolist():
        found = matches[label]
        curves = (_curves(found.images, hit, miss, by_image) for hit, miss in zip(found.hit, found.miss, strict=True))
        areas = [area_under_curves(hits, judged, objects[:, label], interpolation) for hits, judged in curves]
        drawn = np.mean(areas, axis=0)
        # A thinned curve is a little off, by about as much in each draw.
        exact = average_precision(found, interpolation).mean()
        scores[:, label] = np.r_[exact, drawn[1:] + (exact - drawn[0])]
    return scores


def weighted_sums(weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The sum of some counts by image, on each draw. In float32 it is quick, and exact up to 16 million."""
    return (weights.astype(np.float32, copy=False) @ counts.astype(np.float32)).astype(np.float64)


def _curves(images: np.ndarray, hit: np.ndarray, miss: np.ndarray, by_image: np.ndarray) -> list[np.ndarray]:
    """On each draw, the hits and all judged detections so far. A curve has a point for each hit, or for several."""
    from scipy.sparse import csr_array  # only now, since it takes a moment

    total = max(int(hit.sum()), 1)
    points = min(total, _MOST_POINTS)
    point = (hit.cumsum() - hit) * points // total  # a miss counts against the next hit
    curves = []
    for is_counted in (hit, (hit | miss) & (point < points)):
        places = point[is_counted], images[is_counted]
        counts = csr_array((np.ones(len(places[0]), np.float32), places), shape=(points, len(by_image)))
        curves.append((counts @ by_image).T.cumsum(axis=1, dtype=np.float64))
    return curves


def resampled_accuracy(truth: CropLabels, rows: Sequence[Sequence[int]], classes: int, resamples: int) -> np.ndarray:
    """The accuracy by draw, matrix row and class. The crops of one frame are drawn together."""
    files, frames = np.unique(truth.files, return_inverse=True)
    labels = np.array(truth.labels)
    chunks = _chunks(draws('crops', len(files), resamples), len(frames))
    rights = [np.array(predicted) == labels for predicted in rows]
    by_chunk = [[class_accuracy(labels, right, classes, chunk[:, frames]) for right in rights] for chunk in chunks]
    return np.concatenate([np.stack(chunk, axis=1) for chunk in by_chunk])


def _chunks(weights: np.ndarray, width: int) -> list[np.ndarray]:
    return np.array_split(weights, min(len(weights), 1 + len(weights) * width // _CELLS_AT_ONCE))
