"""Refuses labels that can be read, but are plainly something else."""

from pathlib import Path

import numpy as np

from mmclad.datasets.formats.pre_labels import check_reviewed
from mmclad.datasets.frames import FrameTable
from mmclad.errors import InputError

# No number of a box in fractions is larger, even if the box sticks out of its image.
_LARGEST_FRACTION = 1.5


def check_labels(table: FrameTable, path: Path, is_reviewed: bool) -> list[str]:
    """Refuse predictions and boxes in fractions. Give the table's warnings, each with the file's name."""
    if table.scored_boxes and not is_reviewed:
        raise InputError(
            f"{path} holds a detector's predictions, and not labels: {table.scored_boxes} of its boxes have a score. "
            "They would pass that detector's mistakes off as the truth. Correct them in a labelling tool, and give its "
            'export. If a person has checked them already, add --reviewed or set scenario.reviewed.'
        )
    if table.doubts and not is_reviewed:
        raise InputError(
            f'{path}: {table.doubts[0]} Correct the labels. To see them, run mmclad inspect with --reviewed --draw '
            'DIR. If they are right, add --reviewed or set scenario.reviewed.'
        )
    if '' in table.classes and any(table.classes.index('') in frame.labels for frame in table.frames):
        raise InputError(f'{path} has boxes of a class without a name. Give it one.')
    # The boxes of a measured frame were fractions or percentages by right.
    boxes = [frame.boxes for frame in table.frames if not frame.is_measured]
    warnings = [*table.warnings, *table.doubts, *(check_pixels(np.concatenate(boxes), path) if boxes else ())]
    if not is_reviewed:
        check_reviewed(table, path)
    return [f'{path}: {warning}' for warning in warnings]


def check_pixels(boxes: np.ndarray, path: Path) -> list[str]:
    """Refuse boxes that are all in fractions of their image, and give a warning if some are."""
    tiny = boxes[boxes[:, 2] <= _LARGEST_FRACTION]
    tiny = tiny[(np.abs(tiny) <= _LARGEST_FRACTION).all(axis=1)]
    if not (fractions := int((tiny % 1).any(axis=1).sum())):
        return []
    if len(tiny) == len(boxes):
        raise InputError(
            f"The boxes in {path} are in fractions of the image's size, and this format has them in pixels. "
            "Multiply them by each image's width and height."
        )
    return [f"{fractions} boxes lie within their image's first pixel. Are they in fractions, and not in pixels?"]
