"""Surveys footage with a model: whether it is new, and which frames are worth labelling."""

import logging
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from mmclad.boxes import Boxes
from mmclad.config.schema import normalize_name
from mmclad.datasets.footage import Footage, Still, spool_footage, warn_of_unreadable
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import spread
from mmclad.datasets.near_duplicates import FINGERPRINT_LENGTH, fingerprint, is_near
from mmclad.deploy.detectors import detection_experiment
from mmclad.deploy.predict import Predictor
from mmclad.deploy.thresholds import frames_with_images
from mmclad.engine.hooks import ProgressBar
from mmclad.errors import InputError, listing, suggestion
from mmclad.files import portable_path
from mmclad.models.adapted_detector import Router
from mmclad.runs.check_sets import stored_check_set
from mmclad.runs.folder import RunFolder
from mmclad.runs.frame_store import FrameStore

logger = logging.getLogger(__name__)
# What a box that the model is sure of teaches, where one with a score of 0.5 teaches 1 more.
_SURE_WORTH = 0.5
# A class counts as if this much of it were picked already, so that stray low scores do not make it precious.
_HEAD_START = 5
# Any frame is worth this much, so that diversity decides where the model finds nothing.
_FRAME_WORTH = 1e-3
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


# MERGED: Picks frames one by one, for uncertainty, rare classes and diversity.
# MERGED: As in PPAL (Yang et al., arXiv 2211.11612), doubtful objects count by class, and like frames count against each other.


@dataclass(frozen=True)
class Candidates:
    """What the choice goes by, a row for each frame. The arrays may be on disk."""

    worth: np.ndarray  # for each class, from ``class_worth``
    features: np.ndarray
    fingerprints: np.ndarray
    is_known: np.ndarray  # the run already has this picture with its labels


def class_worth(scores: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """What labelling a frame would teach of each class: most for the boxes that the model is in doubt of."""
    scores = scores.clip(0, 1)
    return np.bincount(labels, 4 * scores * (1 - scores) + _SURE_WORTH * scores, classes)


def choose(candidates: Candidates, count: int) -> list[int]:
    """The rows of ``count`` frames, best first, or of as many as are no near-duplicates of each other.

    A frame's worth for each class is divided by what is picked of that class so far, since a class's AP grows with
    the logarithm of its examples. The sum is cut as far as the frame is nearer to a picked one than is usual.
    """
    worth = np.array(candidates.worth, np.float32)
    points = _embedded(candidates.features)
    norms = np.einsum('ij,ij->i', points, points)
    usual = max(2 * float(norms.mean()), 1e-12)  # the squared distance of two frames, on average
    distinctness = np.ones(len(points), np.float32)
    picked_worth = np.full(worth.shape[1], _HEAD_START, np.float32)
    openness = np.where(candidates.is_known, _KNOWN_DISCOUNT, 1).astype(np.float32)
    prints = np.empty((min(count, len(points)), candidates.fingerprints.shape[1]), np.float32)
    picked: list[int] = []
    while len(picked) < len(prints):
        gains = (worth @ (1 / picked_worth) + _FRAME_WORTH) * distinctness * openness
        while gains[best := int(gains.argmax())] > 0:
            gains[best] = openness[best] = 0
            prints[len(picked)] = candidates.fingerprints[best]
            if not is_near(prints[len(picked)], prints[: len(picked)]):
                break
        else:
            break
        picked.append(best)
        picked_worth += worth[best]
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


# MERGED: The one pass of the model over the footage. What it finds goes to disk, so hours of video fit in memory.


@dataclass(frozen=True)
class Survey:
    """The stills that differ from the one before them, and what the model made of each."""

    stills: list[Still]
    seen: int  # with those that were passed over
    candidates: Candidates
    _boxes: np.ndarray  # for each still, rows of x, y, width, height, score and label; a score of -1 pads

    def detections(self, row: int, least: np.ndarray) -> Boxes:
        """The boxes of one still that reach the ``least`` score of their class."""
        boxes = self._boxes[row]
        kept = boxes[boxes[:, 4] >= least[boxes[:, 5].astype(int)].astype(boxes.dtype)].astype(np.float64)
        return kept[:, :4], kept[:, 4], kept[:, 5].astype(np.int64)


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


def evened(features: np.ndarray) -> np.ndarray:
    """Square roots of the features. A few channels fire rarely but strongly, and would rule any distance."""
    return np.sign(features) * np.sqrt(np.abs(features))


def survey(predictor: Predictor, footage: Footage, known: np.ndarray, scratch: Path, bar: ProgressBar) -> Survey:
    """Look at all the footage. ``known`` has the fingerprints of the images that the run has."""
    worth, boxes = (_Rows(scratch / name, np.float32) for name in ('worth', 'boxes'))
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

    with closing(predictor.chunks(changing_stills())) as chunks:
        for chunk, images in chunks:
            results = predictor.detect_and_describe(images, partial(bar.advance, status=_STATUS))
            stills += chunk
            worth.extend([class_worth(scores, labels, len(predictor.classes)) for (_, scores, labels), _ in results])
            boxes.extend([_padded(detections) for detections, _ in results])
            features.extend([evened(row) for _, row in results])
            prints.extend(chunk_prints := [waiting.popleft() for _ in chunk])
            is_known += (is_near(print_, known) for print_ in chunk_prints)
    candidates = Candidates(worth.array(), features.array(), prints.array(), np.array(is_known))
    return Survey(stills, seen, candidates, boxes.array())


def _padded(detections: Boxes) -> np.ndarray:
    rows = np.column_stack(detections)[np.argsort(-detections[1], kind='stable')[:_MOST_BOXES]]
    return np.r_[rows, np.full((_MOST_BOXES - len(rows), 6), -1)]


@dataclass(frozen=True)
class KnownImages:
    """A run's check images and memory, and what the user supplies in their place."""

    by_domain: dict[str, list[Path]]  # a sample of each domain, without near-duplicates
    fingerprints: np.ndarray  # of all the images

    @classmethod
    def of(cls, folder: RunFolder, supplied: Mapping[str, str], scratch: Path) -> 'KnownImages':
        """``supplied`` names footage of some domains. A run that keeps no images may still find its data."""
        settings = detection_experiment(folder).settings
        results = folder.read_results()
        names = results['columns']
        store = FrameStore(folder.memory, results['classes'])
        places = {normalize_name(name): portable_path(path) for name, path in supplied.items()}
        for name in places.keys() - set(map(normalize_name, names)):
            raise InputError(f'There is check data for "{name}", which {folder.path} lacks. {suggestion(name, names)}')
        memory = {normalize_name(name): records for name, records in store.tasks().items()}
        by_domain: dict[str, list[Path]] = {}
        prints: dict[Frame, np.ndarray] = {}
        for column, name in enumerate(names):
            store.check(records := memory.get(normalize_name(name), []))
            frames = frames_with_images(stored_check_set(folder, column, results['classes']), settings)
            frames += map(store.frame, records)
            if place := places.get(normalize_name(name)):
                frames += spool_footage([place], scratch / str(column), every=None, most=_IMAGES_PER_DOMAIN)
            prints |= {frame: fingerprint(frame.path) for frame in frames}
            by_domain[name] = [frame.path for frame in spread(_distinct(frames, prints), _IMAGES_PER_DOMAIN)]
        return cls(by_domain, np.array(list(prints.values()), np.float32).reshape(-1, FINGERPRINT_LENGTH))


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
    router = Router()
    for rows in domains:
        router.add_domain(torch.from_numpy(rows))
    return int(torch.cat([router(part) for part in torch.from_numpy(frames).split(256)]).bincount().argmax())
