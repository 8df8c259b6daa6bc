"""The frames without labels that a task names."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmclad.config.schema import Filter, TaskSpec, UnlabelledSpec
from mmclad.datasets.footage import Footage, spool_footage
from mmclad.datasets.formats.finder import path_parts
from mmclad.datasets.formats.records import Records, image_attributes, read_outline
from mmclad.datasets.frames import Frame
from mmclad.datasets.near_duplicates import without_near_duplicates
from mmclad.datasets.scenario import filtered
from mmclad.errors import InputError, listing
from mmclad.files import portable_path

logger = logging.getLogger(__name__)


def unlabelled_frames(task: TaskSpec, root: Path, folder: Path, limit: int | None = None) -> list[Frame]:
    """A task's footage as frames to train on. Those of videos are written into ``folder``.

    Each is one ignored region, which it is until a teacher labels it. Crops that need a box then accept it too.
    """
    if (spec := task.unlabelled) is None:
        return []
    most = min(spec.max_frames, limit or spec.max_frames)
    frames = spool_footage(_paths(spec, root, task.where), folder, every=spec.every, most=most)
    label = np.zeros(1, np.int64)
    ignored = np.ones(1, bool)
    return [frame.plus(np.array([[0.0, 0, *(frame.size or ())]]), label, ignored) for frame in frames]


def expected_frames(task: TaskSpec, root: Path) -> int:
    """About how many frames ``unlabelled_frames`` gives, without decoding any."""
    spec = task.unlabelled
    return min(Footage(_paths(spec, root, task.where), spec.every).expected_stills, spec.max_frames) if spec else 0


def footage_digest(frames: Sequence[Frame]) -> str:
    """A hash of the files' names and lengths, by which a resume notices other footage."""
    return hashlib.sha256(
        ascii([(frame.path.name, frame.path.stat().st_size) for frame in frames]).encode()
    ).hexdigest()


def without_held_out(frames: Sequence[Frame], held_out: Sequence[Frame], task: str) -> list[Frame]:
    """The frames that are neither a held-out image nor nearly the same picture."""
    kept = without_near_duplicates(frames, held_out)
    if not kept:
        raise InputError(f'All unlabelled frames of "{task}" are held-out images, or nearly. Give other footage.')
    if left_out := len(frames) - len(kept):
        logger.info('Left out %d unlabelled frames that are held-out images, or nearly.', left_out)
    return kept


def _paths(spec: UnlabelledSpec, root: Path, where: Filter) -> list[Path]:
    paths = [root / portable_path(path) for path in spec.footage]
    return _tagged(Footage(paths).files, root / portable_path(spec.tags), where) if spec.tags else paths


def _tagged(files: Sequence[Path], tags: Path, where: Filter) -> list[Path]:
    """The files whose record passes the filter. ``tags`` is a list of COCO's image records, or a COCO file."""
    content = read_outline(tags)
    records = Records(content.get('images') if isinstance(content, dict) else content, tags, 'images')
    names = [path_parts(portable_path(str(name))) for name in records.column('file_name')]
    uses = Counter(name[-1:] for name in names)
    by_ending = defaultdict(list)
    depths = {1, *map(len, names)}
    for file in files:
        parts = path_parts(file)
        for ending in {parts[-depth:] for depth in depths}:
            by_ending[ending].append(file)
    frames: list[Frame] = []
    for index, name in enumerate(names):
        # Cameras reuse names. So a record's folders may differ from the file's only if no other record has its name.
        found = by_ending.get(name) or (by_ending.get(name[-1:], []) if uses[name[-1:]] == 1 else [])
        if len(found) > 1:
            raise InputError(f'{records.place(index)} could be of {listing(found, 3)}. Give its folder in "file_name".')
        attributes = image_attributes(records.records[index])
        frames += (replace(Frame.unlabelled(index, file), attributes=attributes) for file in found)
    if not frames:
        raise InputError(f'{tags} names none of the {len(files)} files of the footage.')
    return [frame.path for frame in filtered(frames, where, str(tags))]
