"""``select`` from end to end: surveys some footage, and writes the frames that are worth labelling."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from mmclad.datasets.footage import Footage
from mmclad.datasets.formats import pre_labels
from mmclad.datasets.images import read_header
from mmclad.deploy.models import Model, least_scores
from mmclad.deploy.survey import KnownImages, Novelty, Survey, choose, judge_novelty, power_normalised, survey
from mmclad.errors import InputError
from mmclad.files.outputs import Output
from mmclad.files.scratch import Scratch
from mmclad.labelling.folder import PreLabelled, check_replaceable, write_pre_labels
from mmclad.logs import ProgressBar
from mmclad.results import Selection

logger = logging.getLogger(__name__)
MOST_PICKS = 10_000
# What describing one of the run's images costs, in frames of the footage.
_DESCRIBING_COST = 0.2


def select(
    model: Model, footage: Footage, count: int, out: Path, min_score: float | None, check_data: Mapping[str, str]
) -> Selection:
    """Pick ``count`` frames, and write them into ``out`` with pre-labels.

    Those are the boxes from ``min_score`` up, or without it from the model's threshold for their class.
    """
    if count > MOST_PICKS:
        raise InputError(f'--count may be at most {MOST_PICKS:,}. Label that many, update, and select again.')
    output = Output(out, 'mmclad-select', pre_labels.NAMES)
    check_replaceable(output, footage.files)
    least = least_scores(model.thresholds() if min_score is None else dict.fromkeys(model.classes), min_score)
    with output.writing() as staged, Scratch() as scratch:
        known = KnownImages.of(model, check_data, scratch)
        with model.working():
            found, novelty = _look(model, footage, known, scratch)
        rows = choose(found.pool, count)
        _warn_of_shortfall(found, rows, count)
        images = _write_images(footage, found, rows, staged / pre_labels.IMAGES, least)
        write_pre_labels(staged, images, model.classes, 'select')
        check_replaceable(output, footage.files)
    labels = [box['category_id'] - 1 for image in images for box in image.annotations()]
    boxes = {name: labels.count(label) for label, name in enumerate(model.classes)}
    return Selection(selected=[image.name for image in images], novelty=asdict(novelty), frames=found.seen, boxes=boxes)


def _look(model: Model, footage: Footage, known: KnownImages, scratch: Path) -> tuple[Survey, Novelty]:
    work = footage.expected_stills + _DESCRIBING_COST * sum(map(len, known.by_domain.values()))
    with closing(ProgressBar(work)) as bar:

        def advance(domain: str, images: int) -> None:
            bar.advance(_DESCRIBING_COST * images, f'recalling {domain}')

        domains = {
            name: power_normalised(model.describe(images, partial(advance, name))) if images else np.empty(0)
            for name, images in known.by_domain.items()
        }
        found = survey(model, footage, known.fingerprints, scratch, bar)
    return found, judge_novelty(found.pool.features, domains)


def _warn_of_shortfall(found: Survey, rows: Sequence[int], count: int) -> None:
    if len(rows) < count:
        rest = ' The others are near-duplicates of them, or cannot be read.' * (len(rows) < found.seen)
        logger.warning("Picked %d frames and not %d, of the footage's %d.%s", len(rows), count, found.seen, rest)
    if known := int(found.pool.is_known[rows].sum()):
        logger.warning(
            'The last %d picks are, or are nearly, images that the run has with their labels. Labelling them again '
            'teaches little.',
            known,
        )


def _write_images(
    footage: Footage, found: Survey, rows: Sequence[int], folder: Path, least: Sequence[float]
) -> list[PreLabelled]:
    folder.mkdir()
    images = {}
    row_of = {found.stills[row]: row for row in rows}
    with closing(ProgressBar(len(rows))) as bar:
        for still in footage.again(row_of):
            (folder / still.name).write_bytes(still.content())
            if header := read_header(folder / still.name):
                boxes = found.boxes(row_of[still]).above(least)
                images[still] = PreLabelled(still.name, header.size, footage.origin(still), boxes)
            bar.advance(1, 'writing the picks')
    if lost := [still.source for still in row_of if still not in images]:
        raise InputError(f'{lost[0]} changed while it was being read. Select again once it is whole.')
    return [images[still] for still in row_of]
