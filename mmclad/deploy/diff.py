"""Runs two models on footage without labels, and writes a page that asks a person about where they disagree."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.boxes import Boxes
from mmclad.datasets.footage import Footage, warn_of_unreadable
from mmclad.datasets.near_duplicates import Fingerprints
from mmclad.datasets.video import Still
from mmclad.deploy.models import Model, image_of, least_scores, pixels_of, shared_labels
from mmclad.deploy.predict import in_chunks
from mmclad.deploy.run import Run
from mmclad.errors import InputError, listing
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.operating_points import DEFAULT_MIN_SCORE
from mmclad.files import write_json, write_text
from mmclad.files.outputs import Output
from mmclad.gate.disagreements import Disagreements, flicker
from mmclad.gate.limits import Limits
from mmclad.gate.review import QUESTIONS, REVIEW_FORMAT, Drawn, Review, Sampling, draw, estimate, read_answers
from mmclad.logs import ProgressBar
from mmclad.report.review_page import PAGE, Pictures, review_page
from mmclad.results import Diff

logger = logging.getLogger(__name__)

MOST_QUESTIONS = 2000  # their page then takes about 200 MB
# Weaker boxes are not kept in memory. They would only help a little to sort the disagreements.
_LEAST_KEPT = 0.05


def diff(
    old: Model, new: Model, footage: Footage, questions: int, out: Path, min_score: float | None, seed: int
) -> Diff:
    """Write ``questions.json`` and ``review.html``. Gives the signs that need no answers."""
    if not 2 <= questions <= MOST_QUESTIONS:
        raise InputError(f'--questions must be from 2 to {MOST_QUESTIONS:,}, and is {questions}.')
    output = Output(out, 'mmclad-diff', [QUESTIONS, PAGE])
    labels = shared_labels(old.classes, new.classes)
    if dropped := list(compress(old.classes, labels[0] < 0)):
        logger.warning('%s dropped these classes, which are not compared: %s.', new.name, listing(dropped, 100))
    models = list(zip((old, new), labels, strict=True))
    thresholds = [shipped_cuts(model, own, len(old.classes), min_score) for model, own in models]
    is_usable = _usable(footage, Fingerprints.join([old.trained_on, new.trained_on]))
    found = []
    for (model, own), least in zip(models, thresholds, strict=True):
        stills, boxes = _predicted(model, compress(footage, is_usable), int(is_usable.sum()), least.min())
        found.append(boxes.relabelled(own))
    disagreements = Disagreements.of(stills, found, thresholds)
    drawn = draw(disagreements, questions, seed)
    asked = {row: _question(footage, stills, disagreements.boxes, row, old.classes) for row in _in_turn(drawn, seed)}
    kept = dict(old=found[0].above(thresholds[0]), new=found[1].above(thresholds[1]))
    strata = [part.as_stratum({row: question['id'] for row, question in asked.items()}) for part in drawn]
    sampling = Sampling.of(disagreements, strata, (old.identity, new.identity), len(stills), kept['old'].size)
    shown = [stills[disagreements.boxes.images[row]] for row in asked]
    with output.writing() as staged:
        content = dict(format=REVIEW_FORMAT, questions=list(asked.values()), sampling=sampling.model_dump())
        write_json(staged / QUESTIONS, content, indent=1)
        write_text(staged / PAGE, review_page(list(asked.values()), _pictures(footage, shown, list(asked.values()))))
    flickers = {side: flicker(boxes, stills) for side, boxes in kept.items()}
    return Diff(
        path=out / PAGE,
        frames=len(stills),
        boxes={side: boxes.size for side, boxes in kept.items()},
        per_class=disagreements.counts(old.classes),
        flicker=flickers if flickers['old'] else None,
        dropped_classes=dropped,
        questions=list(asked.values()),
    )


def reviewed(old: Model, new: Model, answers: Path, limits: Limits) -> Review:
    """What some answers show of these two models, which must be those that were asked about."""
    sampling, given = read_answers(answers)
    identities = old.identity, new.identity
    if identities != sampling.models:
        cause = 'these models the other way round' if identities[::-1] == sampling.models else 'other models'
        raise InputError(f'The questions beside {answers} are about {cause}. Give OLD and NEW as mmclad diff had them.')
    return estimate(sampling, given, limits.domain)


def shipped_cuts(model: Model, labels: np.ndarray, classes: int, min_score: float | None) -> np.ndarray:
    """The score from which a model would ship each of the old model's classes. Its own have these ``labels``."""
    if min_score is not None:
        return np.full(classes, min_score)
    own = model.thresholds(model.threshold_rule) if isinstance(model, Run) else model.thresholds()
    if not (isinstance(model, Run) or model.shipped):
        logger.info(
            '%s has no thresholds, so it is cut at %s. --min-score changes that.', model.name, DEFAULT_MIN_SCORE
        )
    thresholds = np.ones(classes)
    thresholds[labels[labels >= 0]] = np.array(least_scores(own, DEFAULT_MIN_SCORE))[labels >= 0]
    return thresholds


def _usable(footage: Footage, trained: Fingerprints) -> np.ndarray:
    """Which stills can be read, and were not trained on. A model may know by heart what it was trained on."""
    prints = []
    sources = []
    with closing(ProgressBar(footage.expected_stills)) as bar:
        for still in footage:
            prints.append(Fingerprints.of_still(still))
            sources.append(still.source)
            bar.advance(1, 'looking through the footage')
    seen = Fingerprints.join(prints)
    is_readable = seen.is_readable
    warn_of_unreadable(list(compress(sources, ~is_readable)), len(sources))
    is_usable = is_readable & seen.unseen(trained)
    if not is_usable.any():
        raise InputError('A model was trained on all of this footage, or on near-duplicates. Give other footage.')
    if left_out := int((is_readable & ~is_usable).sum()):
        logger.info('Left out %d frames that a model was trained on, or on near-duplicates of them.', left_out)
    return is_usable


def _predicted(model: Model, stills: Iterable[Still], count: int, least: float) -> tuple[list[Still], Detections]:
    """The stills without their pixels, and what the model finds in them."""
    seen: list[Still] = []
    found: list[Boxes] = []
    with model.working(), closing(ProgressBar(count)) as bar:
        for chunk in in_chunks(stills):
            every = model.detect(list(map(image_of, chunk)), partial(bar.advance, status=f'running {model.name}'))
            found += (boxes.above(min(least, _LEAST_KEPT)) for boxes in every)
            seen += (still.without_pixels() for still in chunk)
    return seen, Detections.join(found)


def _in_turn(drawn: Sequence[Drawn], seed: int) -> list[int]:
    """The rows in a random order that takes from all strata evenly, so that a person may stop at any point."""
    random = np.random.default_rng(seed)
    places: dict[int, float] = {}
    for part in drawn:
        turns = (random.permutation(len(part.rows)) + random.random(len(part.rows))) / len(part.rows)
        places.update(zip(part.rows.tolist(), turns, strict=True))
    return sorted(places, key=places.__getitem__)


def _question(
    footage: Footage, stills: Sequence[Still], boxes: Detections, row: int, classes: Sequence[str]
) -> dict[str, Any]:
    still = stills[boxes.images[row]]
    question: dict[str, Any] = dict(file_name=footage.relative_path(still).as_posix(), **footage.origin(still))
    question |= {'bbox': boxes.boxes[row].round(2).tolist(), 'class': classes[boxes.labels[row]]}
    # The same box gets the same id in a later review, and an answer never fits another box.
    content = json.dumps([question, boxes.scores[row]])
    return dict(id=hashlib.sha256(content.encode()).hexdigest()[:12], **question)


def _pictures(footage: Footage, stills: Sequence[Still], questions: Sequence[dict[str, Any]]) -> Iterator[Pictures]:
    """Each frame that is asked about once, with the crops of its questions."""
    for still in footage.again(dict.fromkeys(stills)):
        asked = [question for question, other in zip(questions, stills, strict=True) if other == still]
        yield Pictures.of(pixels_of(image_of(still)), {question['id']: question['bbox'] for question in asked})
