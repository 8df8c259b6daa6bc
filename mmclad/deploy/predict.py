"""Runs any detector on footage, and writes what it finds as COCO JSON and as pictures."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from mmclad.boxes import Boxes
from mmclad.datasets.footage import Footage
from mmclad.datasets.images import read_header
from mmclad.datasets.pictures import PICTURES, Mark, draw, drawn_name
from mmclad.datasets.video import Still
from mmclad.deploy.models import Model, image_of, least_scores
from mmclad.evaluation.operating_points import DEFAULT_MIN_SCORE
from mmclad.files.outputs import Output
from mmclad.labelling.folder import Record, annotation, write_coco
from mmclad.logs import ProgressBar
from mmclad.results import Predictions

PREDICTIONS = 'predictions.json'
# A chunk of files is long enough to be worth starting a loader's workers for.
_CHUNK_STILLS = 512
_CHUNK_BYTES = 128 * 2**20


def predict(
    model: Model,
    paths: Sequence[Path],
    out: Path,
    every: float | None,
    min_score: float | None,
    rule: str | None,
    has_pictures: bool,
) -> Predictions:
    """Write every box, or with a ``rule`` those that reach its thresholds. Pictures show only the likely ones."""
    footage = Footage(paths, every, without=out / PICTURES)
    output = Output(out, 'mmclad-predict', [PREDICTIONS, PICTURES] if has_pictures else [PREDICTIONS])
    least = [0.0] * len(model.classes)
    if rule:
        thresholds = model.thresholds(rule)
        least = least_scores(thresholds, DEFAULT_MIN_SCORE if min_score is None else min_score)
    else:
        thresholds = model.thresholds() if min_score is None and has_pictures else dict.fromkeys(model.classes)
    drawn_from = least_scores(thresholds, min_score) if has_pictures else None
    with model.working():
        images = _write_predictions(model, footage, output, least, drawn_from)
    return Predictions(path=out / PREDICTIONS, images=images, thresholds=dict(zip(model.classes, least, strict=True)))


def in_chunks(stills: Iterable[Still]) -> Iterator[list[Still]]:
    """Some stills at a time, so that the frames of a video never fill the memory."""
    chunk: list[Still] = []
    size = 0
    for still in stills:
        chunk.append(still)
        size += 0 if still.pixels is None else still.pixels.nbytes
        if len(chunk) >= _CHUNK_STILLS or size >= _CHUNK_BYTES:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def _write_predictions(
    model: Model, footage: Footage, output: Output, least: Sequence[float], drawn_from: Sequence[float] | None
) -> int:
    """Gives the number of images. No box stays in memory."""

    def records() -> Iterator[tuple[Record, list[Record]]]:
        for stills in in_chunks(footage):
            found = model.detect(list(map(image_of, stills)), partial(bar.advance, status='predicting'))
            for still, boxes in zip(stills, found, strict=True):
                kept = boxes.above(least)
                annotations = [dict(annotation(box, label), score=score) for box, score, label in _rows(kept)]
                yield _image_record(footage, still), annotations
                if drawn_from is not None:
                    picture = PICTURES / drawn_name(footage.relative_path(still))
                    _draw(still, kept.above(drawn_from), model.classes, out / picture, output.folder / picture)

    with output.writing() as out, closing(ProgressBar(footage.expected_stills)) as bar:
        return write_coco(out / PREDICTIONS, records(), model.classes, dict(description='Predictions by mmclad'))


def _image_record(footage: Footage, still: Still) -> dict[str, Any]:
    record: dict[str, Any] = dict(file_name=footage.relative_path(still).as_posix())
    if still.pixels is not None:
        record |= dict(width=still.pixels.shape[1], height=still.pixels.shape[0])
    elif header := read_header(still.source):
        record |= dict(width=header.size[0], height=header.size[1])
    return record | footage.origin(still)


def _draw(still: Still, boxes: Boxes, classes: Sequence[str], staged: Path, final: Path) -> None:
    marks = [Mark(box, label, f'{classes[label]} {score:.2f}') for box, score, label in _rows(boxes.surest_first())]
    original = os.path.relpath(still.source.resolve(), final.parent.resolve()) if still.pixels is None else None
    draw(image_of(still), marks[::-1], staged, original)


def _rows(boxes: Boxes) -> Iterator[tuple[list[float], float, int]]:
    return zip(boxes.xywh.tolist(), boxes.scores.tolist(), boxes.labels.tolist(), strict=True)
