"""The page of a folder that ``label`` wrote, and the table of what teachers taught, which a run's page shows too."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.datasets.pictures import COLOURS, close_up, thumbnail
from mmclad.labelling.folder import PreLabelled
from mmclad.report.page import template
from mmclad.report.tables import taught_notes, taught_table

PAGE = 'report.html'
_FRAMES = 24
_FRAME_SIDE = 640
_SAMPLES = 8
_MOST_CLASSES = 30  # that get samples
_SAMPLE_SIDE = 128


def label_page(title: str, summary: Mapping[str, Any], images: Sequence[PreLabelled], folder: Path) -> str:
    """Each class's figures, the most doubtful frames, and some boxes of each class. ``folder`` has the images."""
    classes = list(summary['per_class'])
    counts = [figures['boxes'] for figures in summary['per_class'].values()]
    common = sorted(sorted(np.flatnonzero(counts).tolist(), key=lambda label: -counts[label])[:_MOST_CLASSES])
    return template('labels.html').render(
        title=title,
        summary=summary,
        table=taught_table(summary),
        notes=taught_notes(summary),
        frames=[_frame(image, folder, classes) for image in sorted(images, key=_doubt, reverse=True)[:_FRAMES]],
        samples={classes[label]: _samples(images, folder, label) for label in common},
        colours={classes[label]: COLOURS[label % len(COLOURS)] for label in common},
    )


def _doubt(image: PreLabelled) -> float:
    """How many boxes a person would have to remove or add, if the scores hold."""
    return float((1 - image.sure.scores).sum() + image.doubtful.scores.sum())


def _frame(image: PreLabelled, folder: Path, classes: Sequence[str]) -> dict[str, Any]:
    boxes = [
        dict(box, name=classes[box['category_id'] - 1], colour=COLOURS[(box['category_id'] - 1) % len(COLOURS)])
        for box in image.annotations()
    ]
    picture = thumbnail(folder / image.name, _FRAME_SIDE)
    return dict(name=image.name, size=image.size, picture=picture, boxes=boxes, doubt=_doubt(image))


def _samples(images: Sequence[PreLabelled], folder: Path, label: int) -> list[dict[str, Any]]:
    """Boxes evenly through the range of scores, the surest first."""
    places = np.concatenate(
        [
            np.c_[image.sure.scores, np.full(len(image.sure), at), image.sure.xywh][image.sure.labels == label]
            for at, image in enumerate(images)
        ]
    )
    ranks = np.unique(np.linspace(0, len(places) - 1, _SAMPLES).round().astype(int))
    samples = []
    for score, at, *box in places[np.argsort(-places[:, 0])[ranks]].tolist():
        name = images[int(at)].name
        samples.append(dict(name=name, score=score, picture=close_up(folder / name, box, _SAMPLE_SIDE)))
    return samples
