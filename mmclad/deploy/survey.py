"""Surveys footage with a model: whether it is new, and which frames are worth labelling."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mmclad.boxes import Boxes
from mmclad.config.schema import normalize_name
from mmclad.datasets.footage import Footage, Still, spool_footage, warn_of_unreadable
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import spread
from mmclad.datasets.near_duplicates import FINGERPRINT_LENGTH, fingerprint, is_near
from mmclad.deploy.models import Model, image_of
from mmclad.deploy.predict import in_chunks
from mmclad.deploy.run import Run
from mmclad.deploy.thresholds import frames_with_images
from mmclad.errors import InputError, listing
from mmclad.files import portable_path
from mmclad.logs import ProgressBar
from mmclad.runs.check_data import check_domain_names

logger = logging.getLogger(__name__)
# What a box that the model is sure of teaches, where one with a score of 0.5 teaches 1 more.
_SURE_INFORMATION = 0.5
# A class counts as if this much of it were picked already, so that stray low scores do not make it precious.
_HEAD_START = 5
# Any frame teaches this much, so that diversity decides where the model finds nothing.
_FRAME_INFORMATION = 1e-3
_KNOWN_DISCOUNT = 1e-12
_DIMENSIONS = 64
_FITTED_ROWS = _ROWS_AT_ONCE = 4096
_MOST_BOXES = 100
_STATUS = 'looking through the footage'
_IMAGES_PER_DOMAIN = 100
FEWEST_IMAGES = 3
# A frame is familiar if it lies as near to a domain as this share of the domain's own held-out images.
_FAMILIAR = 0.9
_FOLDS = 10
# Added to the variance in each direction, since a hundred images cannot fix a whole covariance.
_RIDGE = 0.5
_JUDGED_FRAMES = 2000


@dataclass(frozen=True)
class UnlabelledPool:
    """What the choice goes by, a row for each frame. The arrays may be on disk."""

    information: np.ndarray  # for each class, from ``informativeness``
    features: np.ndarray
    fingerprints: np.ndarray
    is_known: np.ndarray  # the run already has this picture with its labels


def informativeness(scores: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """What labelling a frame would teach of each class: most for the boxes that the model is in doubt of."""
    scores = scores.clip(0, 1)
    return np.bincount(labels, 4 * scores * (1 - scores) + _SURE_INFORMATION * scores, classes)


def choose(pool: UnlabelledPool, count: int) -> list[int]:
    """The rows of ``count`` frames, best first, or of as many as are no near-duplicates of each other.

    A frame's information on each class is divided by what is picked of that class so far, since a class's AP grows with
    the logarithm of its examples. The sum is cut as far as the frame is nearer to a picked one than is usual.
    Both follow PPAL (Yang et al., arXiv 2211.11612).
    """
    information = np.array(pool.information, np.float32)
    points = _embedded(pool.features)
    norms = np.einsum('ij,ij->i', points, points)
    usual = max(2 * float(norms.mean()), 1e-12)  # the squared distance of two frames, on average
    distinctness = np.ones(len(points), np.float32)
    picked_information = np.full(information.shape[1], _HEAD_START, np.float32)
    openness = np.where(pool.is_known, _KNOWN_DISCOUNT, 1).astype(np.float32)
    prints = np.empty((min(count, len(points)), pool.fingerprints.shape[1]), np.float32)
    picked: list[int] = []
    while len(picked) < len(prints):
        gains = (information @ (1 / picked_information) + _FRAME_INFORMATION) * distinctness * openness
        while gains[best := int(gains.argmax())] > 0:
            gains[best] = openness[best] = 0
            prints[len(picked)] = pool.fingerprints[best]
            if not is_near(prints[len(picked)], prints[: len(picked)]):
                break
        else:
            break
        picked.append(best)
        picked_information += information[best]
        distances = norms + norms[best] - 2 * (points @ points[best])
        distinctness = np.minimum(distinctness, (distances / usual).clip(min=1e-4))
    return picked


def _embedded(features: np.ndarray) -> np.ndarray:
    """The features in their principal components, so that a pick costs little however wide the backbone is."""
    sample = np.array(features[:: -(-len(features) // _FITTED_ROWS)], np.float32)
    mean = sample.mean(0)
    scale = channel_scales(sample)
    standard = (sample - mean) / scale
    axes = np.linalg.eigh(standard.T @ standard)[1][:, -_DIMENSIONS:] / scale[:, None]
    starts = range(0, len(features), _ROWS_AT_ONCE)
    return np.concatenate([(features[start : start + _ROWS_AT_ONCE] - mean) @ axes for start in starts])


def channel_scales(features: np.ndarray) -> np.ndarray:
    """Each channel's spread, with a floor that keeps a nearly silent one from deciding alone."""
    variances = features.var(0)
    return np.sqrt(variances + 0.1 * variances.mean() + 1e-12)


@dataclass(frozen=True)
class Survey:
    """The stills that differ from the one before them, and what the model made of each."""

    stills: list[Still]
    seen: int  # with those that were passed over
    pool: UnlabelledPool
    _boxes: np.ndarray  # for each still, rows of the corners, the score and label; a score of -1 pads

    def boxes(self, row: int) -> Boxes:
        """Those of one still."""
        rows = self._boxes[row][self._boxes[row, :, 4] >= 0]
        return Boxes(rows[:, :4], rows[:, 4], rows[:, 5])


class _Rows:
    """An array that grows by rows in a file."""

    def __init__(self, path: Path, dtype: type) -> None:
        self._path = path
        self._dtype = dtype

    def extend(self, rows: list[np.ndarray]) -> None:
        self._shape = rows[0].shape
        with self._path.open('ab') as file:
            file.write(np.array(rows, self._dtype).tobytes())

    def array(self) -> np.ndarray:
        return np.memmap(self._path, self._dtype, 'r').reshape(-1, *self._shape)


def power_normalised(features: np.ndarray) -> np.ndarray:
    """Square roots of the features. A few channels fire rarely but strongly, and would rule any distance."""
    return np.sign(features) * np.sqrt(np.abs(features))


def survey(model: Model, footage: Footage, known: np.ndarray, scratch: Path, bar: ProgressBar) -> Survey:
    """Look at all the footage. ``known`` has the fingerprints of the images that the run has.

    What the model finds goes to disk, so that hours of video fit in memory.
    """
    information = _Rows(scratch / 'information', np.float32)
    boxes = _Rows(scratch / 'boxes', np.float64)
    features, prints = (_Rows(scratch / name, np.float16) for name in ('features', 'fingerprints'))
    stills: list[Still] = []
    is_known: list[bool] = []
    waiting: deque[np.ndarray] = deque()
    seen = 0

    def changing_stills() -> Iterator[Still]:
        """While the car stands, the model has nothing to do."""
        nonlocal seen
        last = None
        unreadable = []
        for seen, still in enumerate(footage, 1):  # noqa: B007
            try:
                print_ = fingerprint(still.source if still.pixels is None else still.pixels)
            except InputError:
                unreadable.append(still.source)
                print_ = None
            if print_ is None or (last is not None and is_near(print_, last[None])):
                bar.advance(1, _STATUS)
            else:
                waiting.append(last := print_)
                yield still
        warn_of_unreadable(unreadable, seen)

    for chunk in in_chunks(changing_stills()):
        results = model.detect_and_describe(list(map(image_of, chunk)), partial(bar.advance, status=_STATUS))
        stills += (still.without_pixels() for still in chunk)
        information.extend([informativeness(found.scores, found.labels, len(model.classes)) for found, _ in results])
        boxes.extend([_padded(found) for found, _ in results])
        features.extend([power_normalised(row) for _, row in results])
        prints.extend(chunk_prints := [waiting.popleft() for _ in chunk])
        is_known += (is_near(print_, known) for print_ in chunk_prints)
    pool = UnlabelledPool(information.array(), features.array(), prints.array(), np.array(is_known))
    return Survey(stills, seen, pool, boxes.array())


def _padded(boxes: Boxes) -> np.ndarray:
    best = boxes.surest_first()[:_MOST_BOXES]
    rows = np.column_stack([best.xyxy, best.scores, best.labels])
    return np.r_[rows, np.full((_MOST_BOXES - len(rows), 6), -1)]


@dataclass(frozen=True)
class KnownImages:
    """A run's check images and memory, and what the user supplies in their place."""

    by_domain: dict[str, list[Path]]  # a sample of each domain, without near-duplicates
    fingerprints: np.ndarray  # of all the images

    @classmethod
    def of(cls, model: Model, supplied: Mapping[str, str], scratch: Path) -> 'KnownImages':
        """``supplied`` names footage of some domains. Of a model that is no run, only that is known."""
        stored = _stored_frames(model, supplied) if isinstance(model, Run) else {name: [] for name in supplied}
        places = {normalize_name(name): portable_path(path) for name, path in supplied.items()}
        by_domain: dict[str, list[Path]] = {}
        prints: dict[Frame, np.ndarray] = {}
        for column, (name, frames) in enumerate(stored.items()):
            if place := places.get(normalize_name(name)):
                frames += spool_footage([place], scratch / str(column), every=None, most=_IMAGES_PER_DOMAIN)
            prints |= {frame: fingerprint(frame.path) for frame in frames}
            by_domain[name] = [frame.path for frame in spread(_distinct(frames, prints), _IMAGES_PER_DOMAIN)]
        return cls(by_domain, np.array(list(prints.values()), np.float32).reshape(-1, FINGERPRINT_LENGTH))


def _stored_frames(run: Run, supplied: Mapping[str, str]) -> dict[str, list[Frame]]:
    """Each domain's check images and memory. A run that keeps no images may still find its data."""
    run.check_is_detection()
    check_domain_names(run, supplied)
    memory = {normalize_name(name): records for name, records in run.memory.tasks().items()}
    frames = {}
    for check in run.check_sets:
        records = memory.get(normalize_name(check.name), [])
        run.memory.check(records)
        frames[check.name] = [*frames_with_images(check, run.settings), *map(run.memory.frame, records)]
    return frames


def _distinct(frames: list[Frame], prints: Mapping[Frame, np.ndarray]) -> list[Frame]:
    """With its twins among them, a domain's held-out images would seem nearer to it than any other footage can be."""
    rows = np.array([prints[frame] for frame in frames])
    return [frame for at, frame in enumerate(frames) if not is_near(rows[at], rows[:at])]


@dataclass(frozen=True)
class Novelty:
    """The verdict on some footage. None stands for what the run has too few images to tell."""

    is_new: bool | None
    nearest: str | None
    unfamiliar_share: float | None  # of the frames, those that are like no domain
    familiar_shares: dict[str, float | None]  # for each domain, those that are like it


def judge_novelty(features: np.ndarray, domains: Mapping[str, np.ndarray]) -> Novelty:
    """Footage is new if most of its frames are like none of the domains, whose features come a row an image.

    Each frame is judged alone. A test of the whole would call any one drive new, since its frames are all alike.
    """
    frames = np.array(features[:: math.ceil(len(features) / _JUDGED_FRAMES)], np.float32)
    known = {name: rows for name, rows in domains.items() if len(rows) >= FEWEST_IMAGES}
    if lacking := [name for name in domains if name not in known]:
        logger.warning(
            'The run has under %d distinct images of %s to compare with. Supply some: --check-data %s=PATH.',
            *(FEWEST_IMAGES, listing(lacking), lacking[0]),
        )
    if not known:
        return Novelty(None, next(iter(domains)) if len(domains) == 1 else None, None, dict.fromkeys(domains))
    is_familiar = {name: _distances(frames, rows) <= _limit(rows) for name, rows in known.items()}
    shares = {name: round(float(flags.mean()), 3) for name, flags in is_familiar.items()}
    unfamiliar = 1 - float(np.any(list(is_familiar.values()), axis=0).mean())
    return Novelty(
        is_new=None if lacking and unfamiliar > 0.5 else unfamiliar > 0.5,
        nearest=list(known)[_nearest(frames, list(known.values()))],
        unfamiliar_share=round(unfamiliar, 3),
        familiar_shares={name: shares.get(name) for name in domains},
    )


def _distances(frames: np.ndarray, domain: np.ndarray) -> np.ndarray:
    """Each frame's squared Mahalanobis distance from a domain, up to a factor."""
    mean = domain.mean(0)
    scale = channel_scales(domain)
    _, singular, axes = np.linalg.svd((domain - mean) / scale, full_matrices=False)
    variances = singular**2 / len(domain)
    standard = (frames - mean) / scale
    return (standard**2).sum(1) - (standard @ axes.T) ** 2 @ (variances / (variances + _RIDGE))


def _limit(domain: np.ndarray) -> float:
    """How far the domain's own images lie from the rest of it. So no distance is fixed, for any model or footage."""
    folds = np.array_split(np.arange(len(domain)), min(_FOLDS, len(domain)))
    own = np.sort(np.concatenate([_distances(domain[fold], np.delete(domain, fold, 0)) for fold in folds]))
    return own[min(math.ceil(_FAMILIAR * (len(own) + 1)), len(own)) - 1]


def _nearest(frames: np.ndarray, domains: Sequence[np.ndarray]) -> int:
    """The domain that most frames are routed to. Each domain's own distances would favour the most varied one."""
    if len(domains) == 1:
        return 0
    import torch  # only now, since an ONNX graph needs none

    from mmclad.models.adapted_detector import Router

    router = Router()
    for rows in domains:
        router.add_domain(torch.from_numpy(rows))
    return int(torch.cat([router(part) for part in torch.from_numpy(frames).split(256)]).bincount().argmax())
