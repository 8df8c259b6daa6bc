"""Draws the labels of a few images, so that a wrong reading shows before training."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from mmclad.classification.crops import Crop
from mmclad.datasets.frames import Frame
from mmclad.datasets.pictures import GREY, Mark, draw
from mmclad.datasets.scenario import Split
from mmclad.files.outputs import Output

logger = logging.getLogger(__name__)

_PER_SPLIT = 6


def draw_frames(splits: Sequence[Split], classes: Sequence[str], out: Path) -> None:
    """Draw the boxes on a few images of each split."""
    chosen = {
        f'{split.task}-{split.name}': {frame.path: _marks(frame, classes) for frame in _some(split.frames)}
        for split in splits
    }
    _draw_all(chosen, out)


def draw_crops(sets: Sequence[tuple[str, str, Sequence[Crop]]], classes: Sequence[str], out: Path) -> None:
    """Draw the squares on a few images of each set of crops."""
    chosen = {}
    for segment, split, crops in sets:
        marks = defaultdict(list)
        for crop in crops:
            left, top, right, bottom = crop.square
            marks[crop.image].append(Mark((left, top, right - left, bottom - top), crop.label, classes[crop.label]))
        chosen[f'{segment}-{split}'] = dict(list(marks.items())[:: len(marks) // _PER_SPLIT or 1][:_PER_SPLIT])
    _draw_all(chosen, out)


def _some(frames: Sequence[Frame]) -> Sequence[Frame]:
    frames = [frame for frame in frames if len(frame.boxes)] or frames
    return frames[:: len(frames) // _PER_SPLIT or 1][:_PER_SPLIT]


def _marks(frame: Frame, classes: Sequence[str]) -> list[Mark]:
    objects = frame.only(~frame.crowd)
    marks = [
        Mark(box, label, classes[label])
        for box, label in zip(objects.boxes.tolist(), objects.labels.tolist(), strict=True)
    ]
    return [Mark(box, GREY, 'ignored') for box in frame.ignored_boxes.tolist()] + marks


def _draw_all(chosen: Mapping[str, Mapping[Path, Sequence[Mark]]], out: Path) -> None:
    with Output(out, 'mmclad-inspect', flag='--draw').writing() as staged:
        for title, pictures in chosen.items():
            for number, (image, marks) in enumerate(pictures.items(), 1):
                name = re.sub(r'[^\w-]+', '_', f'{title}-{number}-{image.stem}')  # a task's name is no path
                draw(image, marks, staged / f'{name:.80}.jpg')
    logger.info('Drew %d images in %s.', sum(map(len, chosen.values())), out)
