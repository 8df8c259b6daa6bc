"""``select`` from end to end, and the folder that it writes for labelling tools."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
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
from mmclad.deploy.models import Model, least_scores
from mmclad.deploy.survey import KnownImages, Novelty, Survey, choose, judge_novelty, power_normalised, survey
from mmclad.errors import InputError, listing
from mmclad.files import write_json, write_text
from mmclad.files.outputs import Output
from mmclad.files.scratch import Scratch
from mmclad.logs import ProgressBar
from mmclad.results import Selection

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
    found: Boxes

    def boxes(self) -> list[tuple[list[float], float, int]]:
        """Each box within the image, to the hundredth of a pixel that CVAT exports, with its score and label."""
        corners = self.found.xyxy.clip(0, self.size * 2).round(2)
        boxes = np.c_[corners[:, :2], corners[:, 2:] - corners[:, :2]].round(2)
        columns = boxes, self.found.scores.round(4).clip(*_SCORES), self.found.labels
        return [row for row in zip(*(column.tolist() for column in columns), strict=True) if min(row[0][2:]) > 0]


def select(
    model: Model, footage: Footage, count: int, out: Path, min_score: float | None, check_data: Mapping[str, str]
) -> Selection:
    """Pick ``count`` frames, and write them into ``out`` with pre-labels.

    Those are the boxes from ``min_score`` up, or without it from the model's threshold for their class.
    """
    if count > MOST_PICKS:
        raise InputError(f'--count may be at most {MOST_PICKS:,}. Label that many, update, and select again.')
    output = Output(out, 'mmclad-select', pre_labels.NAMES)
    _check_nothing_needs_the_picks(output, footage)
    least = least_scores(model.thresholds() if min_score is None else dict.fromkeys(model.classes), min_score)
    with output.writing() as staged, Scratch() as scratch:
        known = KnownImages.of(model, check_data, scratch)
        with model.working():
            found, novelty = _look(model, footage, known, scratch)
        rows = choose(found.pool, count)
        _warn_of_shortfall(found, rows, count)
        images = _write_images(footage, found, rows, staged / pre_labels.IMAGES, least)
        write_tool_files(staged, images, model.classes)
        pre_labels.remember(staged / pre_labels.ANNOTATIONS)
        _check_nothing_needs_the_picks(output, footage)
    labels = [label for image in images for _, _, label in image.boxes()]
    boxes = {name: labels.count(label) for label, name in enumerate(model.classes)}
    return Selection(selected=[image.name for image in images], novelty=asdict(novelty), frames=found.seen, boxes=boxes)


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
