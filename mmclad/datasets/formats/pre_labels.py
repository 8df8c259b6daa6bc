"""Tells a model's boxes from labels: those that have a score, and our own pre-labels that nobody reviewed.

CVAT exports untouched boxes without their scores, so they are known by their coordinates. For that, a copy of each
selection's boxes is kept in the user's cache, since an export may come back with its own images and other names.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmclad.datasets.formats.coco import read_coco
from mmclad.datasets.frames import FIRST_NAME, Frame, FrameTable
from mmclad.errors import InputError, listing
from mmclad.files import MAX_JSON_BYTES, cache_folder, first_bytes, read_bytes, write_bytes

IMAGES = 'images'
ANNOTATIONS = 'annotations.json'
CVAT_LABELS = 'cvat-labels.json'
STUDIO_CONFIG = 'label-studio-config.xml'
STUDIO_TASKS = 'label-studio-tasks.json'
NAMES = (IMAGES, ANNOTATIONS, CVAT_LABELS, STUDIO_CONFIG, STUDIO_TASKS)
DESCRIPTION = 'Pre-labels by mmclad'  # which goes on with the command's name
_REMEMBERED_SELECTIONS = 20
# In pixels. Most exports round to a hundredth. Pascal VOC's has whole pixels, which only a name can tell from chance.
_SAME = 0.06
_SAME_IF_NAMED_ALIKE = 1.01


def check_labels(table: FrameTable, path: Path, is_reviewed: bool) -> list[str]:
    """Refuse predictions and boxes that seem misplaced. Give the table's warnings, each with the file's name."""
    if table.scored_boxes and any(frame.is_model_labelled for frame in table.frames):
        raise InputError(
            f"{path} holds a teacher's labels, which never count as the truth. To learn from them, give their folder "
            'to mmclad update as --unlabelled. Frames that a person has corrected come back as the export of a '
            'labelling tool.'
        )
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
        _check_reviewed(table, path)
    return [f'{path}: {warning}' for warning in (*table.warnings, *table.doubts)]


def without_unreviewed(table: FrameTable) -> FrameTable:
    """The table without the images that still have just their pre-labels. If all do, ``check_labels`` refuses it."""
    untouched = set() if table.scored_boxes else set(_untouched(table))
    frames = [frame for frame in table.frames if frame not in untouched]
    if not untouched or not any(len(frame.boxes) for frame in frames):
        return table
    names = listing(sorted(frame.path.name for frame in untouched), 3)
    note = (
        f'{len(untouched)} images still have just their pre-labels, and are left out: {names}. If a person found '
        'them right, add --reviewed.'
    )
    return replace(table, frames=frames, warnings=[*table.warnings, note])


def without_tool_files(files: Sequence[Path]) -> list[Path]:
    """A folder's files without those that only set a labelling tool up."""
    return [file for file in files if file.name not in (CVAT_LABELS, STUDIO_CONFIG, STUDIO_TASKS)]


def is_pre_labels(file: Path) -> bool:
    """Whether a file is the COCO JSON of ``select`` or ``label``, and nobody has taken its scores out."""
    if file.name != ANNOTATIONS or not file.is_file() or DESCRIPTION.encode() not in first_bytes(file, 200):
        return False
    content = read_bytes(file, MAX_JSON_BYTES)
    return b'"score"' in content or b'"bbox"' not in content


def remember(annotations: Path) -> None:
    """Keep a copy of a selection's COCO file, which holds no pixels, in the place of the oldest."""
    content = read_bytes(annotations, MAX_JSON_BYTES)
    try:
        write_bytes(_copies() / f'{hashlib.sha256(content).hexdigest()[:32]}.json', content)
        for old in sorted(_copies().glob('*.json'), key=lambda file: file.stat().st_mtime)[:-_REMEMBERED_SELECTIONS]:
            old.unlink()
    except OSError as error:
        raise InputError(
            f'Cannot keep a copy of the pre-labels in {_copies()}: {error.strerror}. Set XDG_CACHE_HOME to a folder '
            'that can be written.'
        ) from error


def _check_reviewed(table: FrameTable, path: Path) -> None:
    """Refuse an export that only repeats pre-labels."""
    if (untouched := _untouched(table)) and len(untouched) == sum(bool(len(frame.boxes)) for frame in table.frames):
        raise InputError(
            f'Every box in {path} is still the pre-label that a model drew for mmclad, so nobody seems to '
            'have reviewed them. Correct them in the labelling tool, save, and export again. If a person has checked '
            'them all, add --reviewed or set scenario.reviewed.'
        )


def _copies() -> Path:
    return cache_folder('pre-labels') / 'format1'


def _selections(frames: Sequence[Frame]) -> Iterator[FrameTable]:
    """The pre-labels that lie beside the images, and those that are remembered."""
    # CVAT puts the images one folder deeper.
    beside = [folder / ANNOTATIONS for frame in frames[:1] for folder in frame.path.absolute().parents[1:3]]
    for file in (*filter(is_pre_labels, beside), *_copies().glob('*.json')):
        with suppress(InputError):  # another selection may just have replaced it
            table = read_coco(file)
            # `label --data` also writes frames that have only a person's boxes.
            yield replace(table, frames=[frame for frame in table.frames if frame.is_model_labelled] or table.frames)


def _untouched(table: FrameTable) -> list[Frame]:
    # Label Studio exports only what a person has submitted.
    frames = [frame for frame in table.frames if len(frame.boxes) and FIRST_NAME not in frame.attributes]
    # Only frames with as many boxes, which begin about as far left, need a closer look.
    offered = defaultdict(list)
    for selection in _selections(frames):
        for other in (other for other in selection.frames if len(other.boxes)):
            count, left = _key(other)
            for near in range(left - 2, left + 3):
                offered[count, near].append((other, selection.classes))
    return [
        frame
        for frame in (frames if offered else ())
        if any(_is_same(frame, table.classes, *other) for other in offered.get(_key(frame), ()))
    ]


def _key(frame: Frame) -> tuple[int, int]:
    left = frame.boxes[:, 0].min()
    return len(frame.boxes), int(left) if np.isfinite(left) else -1


def _is_same(frame: Frame, classes: Sequence[str], other: Frame, other_classes: Sequence[str]) -> bool:
    has_same_name = frame.path.stem == other.path.stem
    if not has_same_name and not (other.boxes.round(2) % 1).any():
        return False  # a box that was cut to the whole image may well be a person's too
    is_rounded = has_same_name and not (frame.boxes % 1).any()
    gaps = frame.boxes[:, None] - other.boxes
    gaps[..., 2:] += gaps[..., :2]  # from sides to corners
    is_near = (np.abs(gaps) <= (_SAME_IF_NAMED_ALIKE if is_rounded else _SAME)).all(2)
    if not is_near.any(1).all():
        return False
    names = np.char.lower(classes)[frame.labels]
    other_names = np.char.lower(other_classes)[other.labels]
    return bool((is_near & (names[:, None] == other_names)).any(1).all())
