"""``select`` from end to end: the survey, the verdict on novelty, the choice and the folder to label."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mmclad.datasets.footage import Footage
from mmclad.datasets.formats import pre_labels
from mmclad.datasets.formats.finder import files_under
from mmclad.datasets.images import read_header
from mmclad.deploy.predict import Predictor, with_fallback
from mmclad.deploy.selection.choice import choose
from mmclad.deploy.selection.known import KnownImages
from mmclad.deploy.selection.novelty import Novelty, judge_novelty
from mmclad.deploy.selection.survey import Survey, evened, survey
from mmclad.deploy.selection.tool_files import PreLabelled, write_tool_files
from mmclad.deploy.thresholds import class_thresholds
from mmclad.engine.progress import ProgressBar
from mmclad.errors import InputError, listing
from mmclad.files.outputs import Output
from mmclad.files.scratch import Scratch
from mmclad.runs.folder import RunFolder

logger = logging.getLogger(__name__)

MOST_PICKS = 10_000
# What describing one of the run's images costs, in frames of the footage.
_DESCRIBING_COST = 0.2
_LABEL_SUFFIXES = ('.zip', '.json', '.xml', '.yaml', '.yml', '.names', '.csv')


@dataclass(frozen=True)
class Selection:
    """What ``select`` did."""

    selected: list[str]  # the names of the images, best first
    novelty: Novelty
    frames: int  # in the footage
    boxes: dict[str, int]  # the pre-labels of each class


def select(
    folder: RunFolder, footage: Footage, count: int, out: Path, min_score: float | None, check_data: Mapping[str, str]
) -> Selection:
    """Pick ``count`` frames, and write them into ``out`` with pre-labels.

    Those are the boxes from ``min_score`` up, or without it from the run's threshold for their class.
    """
    if count > MOST_PICKS:
        raise InputError(f'--count may be at most {MOST_PICKS:,}. Label that many, update, and select again.')
    output = Output(out, 'mmclad-select', pre_labels.NAMES)
    _check_nothing_needs_the_picks(output, footage)
    predictor = Predictor(folder)
    thresholds = class_thresholds(folder) if min_score is None else dict.fromkeys(predictor.classes, min_score)
    least = np.array(list(with_fallback(thresholds).values()))
    with output.writing() as staged, predictor.tuned_process(), Scratch() as scratch:
        found, novelty = _look(predictor, footage, KnownImages.of(folder, check_data, scratch), scratch)
        rows = choose(found.candidates, count)
        _warn_of_shortfall(found, rows, count)
        images = _write_images(footage, found, rows, staged / pre_labels.IMAGES, least)
        write_tool_files(staged, images, predictor.classes)
        pre_labels.remember(staged / pre_labels.ANNOTATIONS)
        _check_nothing_needs_the_picks(output, footage)
    labels = [label for image in images for _, _, label in image.boxes()]
    boxes = {name: labels.count(label) for label, name in enumerate(predictor.classes)}
    return Selection([image.name for image in images], novelty, found.seen, boxes)


def _check_nothing_needs_the_picks(output: Output, footage: Footage) -> None:
    """An earlier selection is replaced, unless labels have come back for its images, or they are the footage."""
    if not (earlier := {file.resolve() for file in output.earlier}):
        return
    stems = {file.stem for file in earlier}
    others = [file for file in files_under(output.folder) if file.resolve() not in earlier]
    if labels := [file for file in others if file.suffix.lower() in _LABEL_SUFFIXES or file.stem in stems]:
        raise InputError(
            f'{output.folder} has an earlier selection and {listing(labels, 3)}, which may hold reviewed labels of its '
            'images. Choose another --out.'
        )
    if any(file.resolve() in earlier for file in footage.files):
        raise InputError(f'The footage includes the selection in {output.folder}. Choose another --out.')


def _look(predictor: Predictor, footage: Footage, known: KnownImages, scratch: Path) -> tuple[Survey, Novelty]:
    work = footage.expected_stills + _DESCRIBING_COST * sum(map(len, known.by_domain.values()))
    with closing(ProgressBar(work)) as bar:

        def advance(domain: str, images: int) -> None:
            bar.advance(_DESCRIBING_COST * images, f'recalling {domain}')

        domains = {
            name: evened(predictor.describe(images, partial(advance, name))) if images else np.empty(0)
            for name, images in known.by_domain.items()
        }
        found = survey(predictor, footage, known.fingerprints, scratch, bar)
    return found, judge_novelty(found.candidates.features, domains)


def _warn_of_shortfall(found: Survey, rows: Sequence[int], count: int) -> None:
    if len(rows) < count:
        rest = ' The others are near-duplicates of them, or cannot be read.' * (len(rows) < found.seen)
        logger.warning("Picked %d frames and not %d, of the footage's %d.%s", len(rows), count, found.seen, rest)
    if known := int(found.candidates.is_known[rows].sum()):
        logger.warning(
            'The last %d picks are, or are nearly, images that the run has with their labels. Labelling them again '
            'teaches little.',
            known,
        )


def _write_images(
    footage: Footage, found: Survey, rows: Sequence[int], folder: Path, least: np.ndarray
) -> list[PreLabelled]:
    folder.mkdir()
    images, row_of = {}, {found.stills[row]: row for row in rows}
    with closing(ProgressBar(len(rows))) as bar:
        for still in footage.again(row_of):
            (folder / still.name).write_bytes(still.content())
            if header := read_header(folder / still.name):
                detections = found.detections(row_of[still], least)
                images[still] = PreLabelled(still.name, header.size, footage.origin(still), detections)
            bar.advance(1, 'writing the picks')
    if lost := [still.source for still in row_of if still not in images]:
        raise InputError(f'{lost[0]} changed while it was being read. Select again once it is whole.')
    return [images[still] for still in row_of]
