"""``select`` from end to end, and the folder that it writes for labelling tools."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from mmclad.boxes import Boxes
from mmclad.datasets.footage import Footage
from mmclad.datasets.formats import pre_labels
from mmclad.datasets.formats.finder import files_under
from mmclad.datasets.images import read_header
from mmclad.datasets.pictures import COLOURS
from mmclad.deploy.predict import Predictor, with_fallback
from mmclad.deploy.selection.survey import KnownImages, Novelty, Survey, choose, evened, judge_novelty, survey
from mmclad.deploy.thresholds import class_thresholds
from mmclad.engine.hooks import ProgressBar
from mmclad.errors import InputError, listing
from mmclad.files import write_json, write_text
from mmclad.files.outputs import Output
from mmclad.files.scratch import Scratch
from mmclad.runs.folder import RunFolder

logger = logging.getLogger(__name__)
# A score of 0 or 1 would pass for the placeholder of a box that a person drew.
_SCORES = 0.0001, 0.9999
# Only what has a meaning in an address, since Label Studio's other exports take the name as it is written.
_ESCAPES = {ord(char): f'%{ord(char):02X}' for char in '%&#+?;'}
MOST_PICKS = 10_000
# What describing one of the run's images costs, in frames of the footage.
_DESCRIBING_COST = 0.2
_LABEL_SUFFIXES = ('.zip', '.json', '.xml', '.yaml', '.yml', '.names', '.csv')


@dataclass(frozen=True)
class PreLabelled:
    """A picked image with the model's boxes."""

    name: str
    size: tuple[int, int]
    origin: dict[str, Any]
    detections: Boxes

    def boxes(self) -> list[tuple[list[float], float, int]]:
        """Each box within the image, to the hundredth of a pixel that CVAT exports, with its score and label."""
        boxes, scores, labels = self.detections
        starts, ends = (corner.clip(0, self.size).round(2) for corner in (boxes[:, :2], boxes[:, :2] + boxes[:, 2:]))
        columns = np.c_[starts, ends - starts].round(2), scores.round(4).clip(*_SCORES), labels
        return [row for row in zip(*(column.tolist() for column in columns), strict=True) if min(row[0][2:]) > 0]


def write_tool_files(out: Path, images: Sequence[PreLabelled], classes: Sequence[str]) -> None:
    """Write all that the two tools need beside ``out/images``."""
    write_json(out / pre_labels.CVAT_LABELS, _cvat_labels(classes), indent=1)
    write_text(out / pre_labels.STUDIO_CONFIG, _studio_config(classes))
    write_json(out / pre_labels.STUDIO_TASKS, [_studio_task(image, classes) for image in images])
    write_json(out / pre_labels.ANNOTATIONS, _coco(images, classes))


def _coco(images: Sequence[PreLabelled], classes: Sequence[str]) -> dict[str, Any]:
    # CVAT makes a rectangle of a box whose segmentation is empty.
    annotations = [
        dict(image_id=number, category_id=label + 1, bbox=box, area=round(box[2] * box[3], 2), score=score)
        for number, image in enumerate(images, 1)
        for box, score, label in image.boxes()
    ]
    return dict(
        info=dict(description=pre_labels.DESCRIPTION),
        licenses=[],
        images=[
            dict(id=number, file_name=image.name, width=image.size[0], height=image.size[1], **image.origin)
            for number, image in enumerate(images, 1)
        ],
        annotations=[dict(id=number, **box, iscrowd=0, segmentation=[]) for number, box in enumerate(annotations, 1)],
        categories=[dict(id=label, name=name, supercategory='') for label, name in enumerate(classes, 1)],
    )


def _cvat_labels(classes: Sequence[str]) -> list[dict[str, Any]]:
    """Without an attribute for the score, CVAT drops it, and so its export counts as labels."""
    return [
        dict(name=name, color=COLOURS[label % len(COLOURS)], type='rectangle', attributes=[])
        for label, name in enumerate(classes)
    ]


def _studio_config(classes: Sequence[str]) -> str:
    view = ElementTree.Element('View')
    ElementTree.SubElement(view, 'Image', name='image', value='$image', zoom='true', zoomControl='true')
    control = ElementTree.SubElement(view, 'RectangleLabels', name='label', toName='image')
    for label, name in enumerate(classes):
        ElementTree.SubElement(control, 'Label', value=name, background=COLOURS[label % len(COLOURS)])
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding='unicode') + '\n'


def _studio_task(image: PreLabelled, classes: Sequence[str]) -> dict[str, Any]:
    """The boxes are predictions, which become an annotation only when a person submits them."""
    results = []
    for number, (box, score, label) in enumerate(image.boxes()):
        percent = (100 * np.array(box) / (image.size * 2)).tolist()
        value = dict(zip(('x', 'y', 'width', 'height'), percent, strict=True))
        results.append(
            dict(
                id=f'box{number}',
                type='rectanglelabels',
                from_name='label',
                to_name='image',
                original_width=image.size[0],
                original_height=image.size[1],
                image_rotation=0,
                value=dict(value, rotation=0, rectanglelabels=[classes[label]]),
                score=score,
            )
        )
    data = dict(image=f'/data/local-files/?d={pre_labels.IMAGES}/{image.name.translate(_ESCAPES)}', **image.origin)
    return dict(data=data, predictions=[dict(model_version='mmclad', result=results)])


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
    images = {}
    row_of = {found.stills[row]: row for row in rows}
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
