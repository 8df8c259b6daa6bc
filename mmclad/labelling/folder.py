"""Writes a model's boxes as COCO JSON, and as the files that CVAT and Label Studio import. They are streamed."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np

from mmclad.boxes import Boxes
from mmclad.datasets.formats import pre_labels
from mmclad.datasets.formats.finder import files_under
from mmclad.datasets.frames import Frame, Size
from mmclad.datasets.pictures import COLOURS
from mmclad.errors import InputError, listing
from mmclad.files import atomic_writer, write_json, write_text
from mmclad.files.outputs import Output

Record = dict[str, Any]

# A score of 0 or 1 would pass for the placeholder of a box that a person drew.
_SCORES = 0.0001, 0.9999
# Only what has a meaning in an address, since Label Studio's other exports take the name as it is written.
_ESCAPES = {ord(char): f'%{ord(char):02X}' for char in '%&#+?;'}
_LABEL_SUFFIXES = ('.zip', '.json', '.xml', '.yaml', '.yml', '.names', '.csv')


@dataclass(frozen=True)
class PreLabelled:
    """An image in the folder's ``images``, with its boxes."""

    name: str
    size: Size
    origin: Record  # what its record says of a frame of a video
    sure: Boxes = field(default_factory=Boxes)
    doubtful: Boxes = field(default_factory=Boxes)
    drawn: Frame | None = None  # has the boxes that a person drew

    @property
    def record(self) -> Record:
        """Its entry in a COCO file, without an id."""
        return dict(file_name=self.name, width=self.size[0], height=self.size[1], **self.origin)

    def annotations(self) -> list[Record]:
        """Its boxes in a COCO file, without ids. A person's have no score, and doubtful ones are crowds."""
        records = []
        if self.drawn:
            columns = (column.tolist() for column in (self.drawn.boxes, self.drawn.labels, self.drawn.crowd))
            records += [annotation(box, label, is_crowd) for box, label, is_crowd in zip(*columns, strict=True)]
        for found, is_crowd in ((self.sure, False), (self.doubtful, True)):
            # Within the image, and to the hundredth of a pixel that CVAT exports.
            corners = found.xyxy.clip(0, self.size * 2).round(2)
            boxes = np.c_[corners[:, :2], corners[:, 2:] - corners[:, :2]].round(2)
            scores = found.scores.round(4).clip(*_SCORES)
            for row in np.flatnonzero(boxes[:, 2:].min(1) > 0):
                track = {} if found.track_ids is None else dict(track_id=int(found.track_ids[row]))
                record = annotation(boxes[row].tolist(), int(found.labels[row]), is_crowd)
                records.append(dict(record, score=float(scores[row]), **track))
        # CVAT makes a rectangle of a box whose segmentation is empty.
        return [dict(record, segmentation=[]) for record in records]


def annotation(box: Sequence[float], label: int, is_crowd: bool = False) -> Record:
    """A box in a COCO file, without ids."""
    return dict(category_id=label + 1, bbox=box, area=round(box[2] * box[3], 2), iscrowd=int(is_crowd))


def write_coco(
    path: Path, images: Iterable[tuple[Record, Iterable[Record]]], classes: Sequence[str], info: Mapping[str, Any]
) -> int:
    """Number and write each image's record and annotations as they come. Gives the number of images."""
    number = 0
    box_ids = count(1)
    categories = [dict(id=label, name=name, supercategory='') for label, name in enumerate(classes, 1)]
    with atomic_writer(path) as file, TemporaryFile(dir=path.parent) as boxes:
        file.write(b'{"info": %b, "licenses": [], "images": [' % _encoded(info))
        for number, (record, annotations) in enumerate(images, 1):
            _append(file, dict(id=number, **record), is_first=number == 1)
            for box, id_ in zip(annotations, box_ids, strict=False):
                _append(boxes, dict(id=id_, image_id=number, **box), is_first=id_ == 1)
        file.write(b'], "annotations": [')
        boxes.seek(0)
        shutil.copyfileobj(boxes, file)
        file.write(b'], "categories": %b}\n' % _encoded(categories))
    return number


def write_pre_labels(
    out: Path, images: Sequence[PreLabelled], classes: Sequence[str], command: str, /, **info: Any
) -> None:
    """Write all that the two tools need beside ``out/images``. A copy of the boxes tells later if nobody moved them."""
    write_json(out / pre_labels.CVAT_LABELS, _cvat_labels(classes), indent=1)
    write_text(out / pre_labels.STUDIO_CONFIG, _studio_config(classes))
    with atomic_writer(out / pre_labels.STUDIO_TASKS) as file:
        file.write(b'[')
        for number, image in enumerate(images):
            _append(file, _studio_task(image, classes), is_first=not number)
        file.write(b']\n')
    records = ((image.record, image.annotations()) for image in images)
    write_coco(
        out / pre_labels.ANNOTATIONS, records, classes, dict(description=f'{pre_labels.DESCRIPTION} {command}', **info)
    )
    if any(len(image.sure) or len(image.doubtful) for image in images):
        pre_labels.remember(out / pre_labels.ANNOTATIONS)


def check_replaceable(output: Output, footage: Iterable[Path], flag: str = '--out') -> None:
    """Earlier pre-labels are replaced, unless labels have come back for their images, or those are the footage."""
    if not (earlier := {file.resolve() for file in output.earlier}):
        return
    stems = {file.stem for file in earlier}
    others = [file for file in files_under(output.folder) if file.resolve() not in earlier]
    if labels := [file for file in others if file.suffix.lower() in _LABEL_SUFFIXES or file.stem in stems]:
        raise InputError(
            f'{output.folder} has an earlier selection and {listing(labels, 3)}, which may hold reviewed labels of its '
            f'images. Choose another {flag}.'
        )
    if any(file.resolve() in earlier for file in footage):
        raise InputError(f'The footage includes the selection in {output.folder}. Choose another {flag}.')


def _cvat_labels(classes: Sequence[str]) -> list[Record]:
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


def _studio_task(image: PreLabelled, classes: Sequence[str]) -> Record:
    """The boxes are predictions, which become an annotation only when a person submits them."""
    data = dict(image=f'/data/local-files/?d={pre_labels.IMAGES}/{image.name.translate(_ESCAPES)}', **image.origin)
    return dict(data=data, predictions=[dict(model_version='mmclad', result=list(_studio_results(image, classes)))])


def _studio_results(image: PreLabelled, classes: Sequence[str]) -> Iterator[Record]:
    """Label Studio knows no crowds, and would show a doubtful box as an object."""
    for number, box in enumerate(box for box in image.annotations() if not box['iscrowd']):
        percent = (100 * np.array(box['bbox']) / (image.size * 2)).tolist()
        value = dict(zip(('x', 'y', 'width', 'height'), percent, strict=True))
        yield dict(
            id=f'box{number}',
            type='rectanglelabels',
            from_name='label',
            to_name='image',
            original_width=image.size[0],
            original_height=image.size[1],
            image_rotation=0,
            value=dict(value, rotation=0, rectanglelabels=[classes[box['category_id'] - 1]]),
            **(dict(score=box['score']) if 'score' in box else {}),
        )


def _append(file: IO[bytes], record: Record, is_first: bool) -> None:
    file.write((b'' if is_first else b', ') + _encoded(record))


def _encoded(content: Any) -> bytes:
    return json.dumps(content, ensure_ascii=False, allow_nan=False).encode(errors='backslashreplace')
