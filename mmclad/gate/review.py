"""Asks a person about a sample of two models' disagreements, and estimates from the answers what has changed.

Where the models agree, their errors cancel. A box that only the new model has is an object found if the answer is
yes, and otherwise a false alarm. One that only the old model has counts the other way.

The boxes are put into strata by direction, class and support. Within one, tracks are drawn in proportion to their
length, and one box of each is asked about. Its weight is the number of boxes that it stands for (Horvitz and Thompson).
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from mmclad.errors import InputError, as_input_error, listing
from mmclad.files import check_format, read_json
from mmclad.gate.disagreements import Disagreements

logger = logging.getLogger(__name__)

QUESTIONS = 'questions.json'
REVIEW_FORMAT = 1
FEWEST_QUESTIONS = 2  # one for each direction
_PER_STRATUM = 10  # questions
_OWN_STRATUM = 4  # a class that would get fewer questions shares a stratum with the others that would
_Z = 1.96  # for 95%

Answers = Mapping[str, bool | None]  # by a question's id. None is "unsure"


class Stratum(BaseModel):
    """Some of the disagreements, and the questions about them."""

    direction: Literal['gained', 'lost']
    boxes: int = Field(ge=1)
    weights: dict[str, float]  # by a question's id, how many of the boxes it stands for


class Sampling(BaseModel):
    """What ``questions.json`` says of how its questions came about. The page has none of it."""

    models: tuple[str, str]  # the identities of the old and the new one
    frames: int
    old_boxes: int  # all that the old model keeps in them
    tracks: int  # no more questions could be asked
    repeats: tuple[int, int]  # second boxes on an object that only the old model has, and only the new one
    unasked_variance: float = Field(ge=0)
    strata: list[Stratum]

    @classmethod
    def of(
        cls, disagreements: Disagreements, strata: list[Stratum], models: tuple[str, str], frames: int, old_boxes: int
    ) -> 'Sampling':
        """That of some strata of these disagreements."""
        return cls(
            models=models,
            frames=frames,
            old_boxes=old_boxes,
            tracks=len(np.unique(disagreements.tracks)),
            repeats=disagreements.repeats,
            unasked_variance=disagreements.unasked_variance,
            strata=strata,
        )


@dataclass(frozen=True)
class Estimate:
    """A change in objects over all the frames, and its 95% interval."""

    difference: float
    low: float
    high: float

    def __str__(self) -> str:
        return f'{self.difference:+.0f} (95%: {self.low:+.0f} to {self.high:+.0f})'


@dataclass(frozen=True)
class Review:
    """What some answers show. ``tolerance`` is the change, in objects, that is too small to matter."""

    found: Estimate
    false_alarms: Estimate
    frames: int
    disagreements: int
    questions: int
    answered: int  # with yes or no
    unsure: int
    tolerance: float
    more_answers: int  # about so many further ones would tell whether more objects are found; 0 if that is known

    @property
    def has_gained(self) -> bool:
        """Whether surely more objects are found."""
        return self.found.low > 0

    @property
    def has_lost(self) -> bool:
        """Whether surely fewer objects are found."""
        return self.found.high < 0

    @property
    def failures(self) -> list[str]:
        """What surely got worse, and by enough to matter. More false alarms may be the price of more objects."""
        is_noisier = self.false_alarms.low > 0 and self.false_alarms.difference > self.tolerance
        failures = ['objects found'] if self.has_lost and -self.found.difference > self.tolerance else []
        return failures + (['false alarms'] if is_noisier and self.found.difference <= 0 else [])

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> 'Review':
        """The review that ``asdict`` gave."""
        estimates: dict[str, Any] = {key: Estimate(**stored[key]) for key in ('found', 'false_alarms')}
        return cls(**{**stored, **estimates})


@dataclass(frozen=True)
class Drawn:
    """The disagreements of one stratum that are asked about."""

    is_gained: bool
    boxes: int
    rows: np.ndarray
    weights: np.ndarray

    def as_stratum(self, ids: Mapping[int, str]) -> Stratum:
        """With each row's question in its place."""
        weights = {ids[row]: weight for row, weight in zip(self.rows.tolist(), self.weights.tolist(), strict=True)}
        return Stratum(direction='gained' if self.is_gained else 'lost', boxes=self.boxes, weights=weights)


def draw(disagreements: Disagreements, questions: int, seed: int) -> list[Drawn]:
    """That many questions, or one for every track. With the same seed, a larger sample has most of a smaller one."""
    random = np.random.default_rng(seed)
    tracks = disagreements.tracks
    shuffled = random.permutation(len(tracks))
    asked = shuffled[np.unique(tracks[shuffled], return_index=True)[1]]  # any one box of each track
    lengths = np.bincount(tracks)
    lots = random.random(len(lengths))
    support = np.bincount(tracks, disagreements.support) / lengths
    is_gained = disagreements.is_gained[asked]
    shares = _probabilities(lengths, questions)
    strata = list(_strata(is_gained, disagreements.boxes.labels[asked], support, shares))
    drawn = []
    for members, count in zip(strata, _allotted(strata, shares, questions), strict=True):
        chances = _probabilities(lengths[members], count)
        # Pareto sampling (Rosen, 1997), which draws just so many, each with very nearly its chance.
        ranks = lots[members] * (1 - chances) / ((1 - lots[members]) * chances)
        picked = np.argsort(ranks)[:count]
        weights = lengths[members][picked] / chances[picked]
        drawn.append(Drawn(bool(is_gained[members[0]]), int(lengths[members].sum()), asked[members[picked]], weights))
    return drawn


def _probabilities(lengths: np.ndarray, count: int) -> np.ndarray:
    """Each track's chance to be among ``count``. It goes by its length, and is at most 1."""
    if count >= len(lengths):
        return np.ones(len(lengths))
    is_certain = np.zeros(len(lengths), bool)
    while True:
        chances = np.where(is_certain, 1, lengths * (count - is_certain.sum()) / lengths[~is_certain].sum())
        if chances.max() <= 1:
            return chances
        is_certain |= chances > 1


def _strata(is_gained: np.ndarray, labels: np.ndarray, support: np.ndarray, shares: np.ndarray) -> Iterator[np.ndarray]:
    """The tracks of each stratum. ``shares`` says how much of a question falls to each track."""
    for is_side in (is_gained, ~is_gained):
        is_common = np.bincount(labels, shares * is_side)[labels] >= _OWN_STRATUM
        groups = np.where(is_common, labels, -1)
        for group in np.unique(groups[is_side]):
            members = np.flatnonzero(is_side & (groups == group))
            members = members[np.argsort(support[members], kind='stable')]
            so_far = shares[members].cumsum() - shares[members] / 2
            bands = (so_far / shares[members].sum() * max(round(shares[members].sum() / _PER_STRATUM), 1)).astype(int)
            yield from (members[bands == band] for band in np.unique(bands))


def _allotted(strata: Sequence[np.ndarray], shares: np.ndarray, questions: int) -> list[int]:
    """How many questions each stratum gets: one, and then each next goes where it stands for the most."""
    due = np.array([shares[members].sum() for members in strata])
    sizes = np.array(list(map(len, strata)))
    counts = np.ones(len(strata), int)
    for _ in range(min(questions, sizes.sum()) - len(strata)):
        counts[np.argmax(np.where(counts < sizes, due / np.sqrt(counts * (counts + 1)), 0))] += 1
    return counts.tolist()


def estimate(sampling: Sampling, answers: Answers, max_drop: float) -> Review:
    """What the answers show. The objects found may fall by ``max_drop`` percent of the old model's boxes."""
    found = variance = unknown = 0.0
    least = most = 0  # what the answers rule out, whatever the other boxes are
    for stratum in sampling.strata:
        sign = 1 if stratum.direction == 'gained' else -1
        given = [answers[id_] for id_ in stratum.weights if id_ in answers]
        bounds = sign * given.count(True), sign * (stratum.boxes - given.count(False))
        least += min(bounds)
        most += max(bounds)
        objects, spread, unsure = _objects(stratum, answers)
        found += sign * objects
        variance += spread
        unknown += unsure
    # What nobody could tell counts as half an object, and the interval allows for none or all.
    margin = _Z * math.sqrt(variance + sampling.unasked_variance) + unknown / 2
    slack = _Z * math.sqrt(sampling.unasked_variance)
    found = round(min(max(found, least), most), 6)
    low = round(max(found - margin, least - slack), 6)
    high = round(min(found + margin, most + slack), 6)
    objects_found = Estimate(found, low, high)
    boxes = sum(stratum.boxes if stratum.direction == 'gained' else -stratum.boxes for stratum in sampling.strata)
    boxes += sampling.repeats[1] - sampling.repeats[0]
    false_alarms = Estimate(boxes - found, boxes - high, boxes - low)
    given = [answers[id_] for stratum in sampling.strata for id_ in stratum.weights if id_ in answers]
    tolerance = max_drop / 100 * sampling.old_boxes
    return Review(
        objects_found,
        false_alarms,
        sampling.frames,
        disagreements=sum(stratum.boxes for stratum in sampling.strata),
        questions=sum(len(stratum.weights) for stratum in sampling.strata),
        answered=len(given) - given.count(None),
        unsure=given.count(None),
        tolerance=tolerance,
        more_answers=_more_answers(objects_found, tolerance, len(given) - given.count(None), sampling.tracks),
    )


def _objects(stratum: Stratum, answers: Answers) -> tuple[float, float, float]:
    """How many of a stratum's boxes are objects, the variance of that, and for how many boxes nobody could tell."""
    ids = [id_ for id_ in stratum.weights if id_ in answers]
    if not ids:
        return stratum.boxes / 2, 0, stratum.boxes
    weights = np.array([stratum.weights[id_] for id_ in ids])
    weights *= stratum.boxes / weights.sum()  # the questions that were not reached are like those that were
    is_yes, is_sure = np.array([(answers[id_] is True, answers[id_] is not None) for id_ in ids]).T
    unsure = weights[~is_sure].sum()
    # Half an answer of each kind is added, since a few that all agree do not show that the rest would.
    share = (is_yes.sum() + 0.5) / (is_sure.sum() + 1)
    variance = share * (1 - share) * (weights * (weights - 1).clip(0))[is_sure].sum()
    return float(weights[is_yes].sum() + unsure / 2), float(variance), float(unsure)


def _more_answers(found: Estimate, tolerance: float, answered: int, tracks: int) -> int:
    if found.low > 0 or found.high < 0 or (-tolerance <= found.low and found.high <= tolerance):
        return 0
    # The margin shrinks with the root of the answers, and must fit between the estimate and zero or the tolerance.
    wanted = max(abs(found.difference), tolerance - abs(found.difference), 1)
    needed = math.ceil(max(answered, _PER_STRATUM) * ((found.high - found.low) / 2 / wanted) ** 2)
    return min(max(needed - answered, _PER_STRATUM), tracks - answered)


def read_answers(path: Path) -> tuple[Sampling, Answers]:
    """A file of answers, and the sampling in the ``questions.json`` beside it."""
    content = read_json(path)
    answers = content.get('answers') if isinstance(content, dict) else None
    if not isinstance(answers, dict) or not all(isinstance(answer, bool | None) for answer in answers.values()):
        raise InputError(f'{path} must be {{"answers": {{ID: true, false or null}}}}, as review.html saves it.')
    check_format(dict(format=REVIEW_FORMAT) | content, REVIEW_FORMAT, path)
    if not (questions := path.with_name(QUESTIONS)).is_file():
        raise InputError(f'{path} needs its {QUESTIONS} beside it. Move it into the folder that mmclad diff wrote.')
    asked = read_json(questions)
    check_format(asked, REVIEW_FORMAT, questions)
    with as_input_error(str(questions)):
        sampling = Sampling.model_validate(asked['sampling'])
    strays = answers.keys() - {id_ for stratum in sampling.strata for id_ in stratum.weights}
    if sampling.strata and len(strays) == len(answers):
        raise InputError(f'{path} answers none of the questions in {questions}. Save the answers of that review.')
    if strays:
        logger.warning('Left out %d answers that %s does not ask for: %s.', len(strays), questions, listing(strays, 3))
    return sampling, answers
