"""Refuses labels that can be read, but are plainly something else."""

from pathlib import Path

from mmclad.datasets.formats.pre_labels import check_reviewed
from mmclad.datasets.frames import FrameTable
from mmclad.errors import InputError


def check_labels(table: FrameTable, path: Path, is_reviewed: bool) -> list[str]:
    """Refuse predictions and boxes that seem misplaced. Give the table's warnings, each with the file's name."""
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
    if not is_reviewed:
        check_reviewed(table, path)
    return [f'{path}: {warning}' for warning in (*table.warnings, *table.doubts)]
