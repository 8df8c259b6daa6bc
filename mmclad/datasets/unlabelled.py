"""The footage that a task names: frames without labels, and folders that a teacher has labelled."""

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.config.schema import Filter, ScenarioSpec, TaskSpec, UnlabelledSpec
from mmclad.datasets.class_graph import ClassGraph, new_labels
from mmclad.datasets.footage import Footage, spool_footage
from mmclad.datasets.formats.coco import TEACHER, coco_table
from mmclad.datasets.formats.finder import path_parts
from mmclad.datasets.formats.pre_labels import ANNOTATIONS, IMAGES
from mmclad.datasets.formats.records import Records, image_attributes, read_outline
from mmclad.datasets.frames import Frame, FrameTable
from mmclad.datasets.images import is_whole
from mmclad.datasets.near_duplicates import without_near_duplicates
from mmclad.datasets.scenario import filtered
from mmclad.datasets.sizes import repaired
from mmclad.errors import InputError, as_input_error, listing
from mmclad.files import check_format, first_bytes, portable_path

logger = logging.getLogger(__name__)

LABELS_FORMAT = 1
_BYTES_SAMPLED = 300


def unlabelled_frames(task: TaskSpec, root: Path, folder: Path, limit: int | None = None) -> list[Frame]:
    """The footage of a task that no teacher has labelled, as frames. Those of videos are written into ``folder``.

    Each is one ignored region, which it is until a method labels it. Crops that need a box then accept it too.
    """
    if (spec := task.unlabelled) is None or spec.teachers or not (paths := _paths(spec, root, task.where)):
        return []
    most = min(spec.max_frames, limit or spec.max_frames)
    frames = spool_footage(paths, folder, every=spec.every, most=most)
    label = np.zeros(1, np.int64)
    ignored = np.ones(1, bool)
    return [frame.plus(np.array([[0.0, 0, *(frame.size or ())]]), label, ignored) for frame in frames]


def expected_frames(task: TaskSpec, root: Path) -> int:
    """About how many frames a task's footage gives, without decoding any."""
    if (spec := task.unlabelled) is None:
        return 0
    paths = _paths(spec, root, task.where)
    untaught = min(Footage(paths, spec.every).expected_stills, spec.max_frames) if paths else 0
    return untaught + sum(TeacherLabels.read(folder).summary['images'] for folder in label_folders(spec, root))


def label_folder(path: Path) -> Path | None:
    """The folder of ``label`` that a path names, by itself or by its COCO file."""
    file = path if path.name == ANNOTATIONS else path / ANNOTATIONS
    start = first_bytes(file, _BYTES_SAMPLED)
    return file.parent if re.search(rf'"origin":\s*"{TEACHER}"'.encode(), start) else None


def label_folders(spec: UnlabelledSpec, root: Path) -> list[Path]:
    """Those among a task's footage."""
    return list(dict.fromkeys(filter(None, (label_folder(root / portable_path(path)) for path in spec.footage))))


@dataclass(frozen=True)
class TeacherLabels:
    """The content of a folder that ``label`` wrote."""

    folder: Path
    summary: dict[str, Any]
    table: FrameTable

    @classmethod
    def read(cls, folder: Path) -> 'TeacherLabels':
        """Read its COCO file."""
        file = folder / ANNOTATIONS
        content = read_outline(file)
        with as_input_error(f'{file} is not as mmclad label wrote it'):
            check_format(content['info'], LABELS_FORMAT, file)
            summary = {key: content['info'][key] for key in ('teachers', 'images', 'per_class')}
        return cls(folder, summary, coco_table(content, file, lambda names: [folder / IMAGES / name for name in names]))

    def frames(self, scenario: ScenarioSpec, task: TaskSpec) -> list[Frame]:
        """The frames that have a label, in a scenario's classes. In the others, the teacher may just be blind."""
        synonyms = ClassGraph.load().match(self.table.classes, scenario.classes)
        labels = new_labels(self.table, scenario.classes, {**synonyms, **scenario.class_map})
        if lacking := [scenario.classes[label] for label in scenario.labels_of(task) if label not in labels]:
            raise InputError(
                f'Nobody looked for {listing(lacking)} in {self.folder}, so those would be learned as background. '
                'Label the footage again, with the run as the MODEL of mmclad label.'
            )
        if missing := [frame.path for frame in self.table.frames if not is_whole(frame.path)]:
            raise InputError(f'{len(missing)} images of {self.folder} are missing or damaged: {listing(missing, 3)}.')
        frames = repaired(self.table.frames, labels, len(scenario.classes), Counter())
        taught = [replace(frame, is_model_labelled=True) for frame in frames if not frame.crowd.all()]
        if not taught:
            cause = f'The teacher was sure of no object in {self.folder}'
            if not task.uses_labels:
                raise InputError(f'{cause}. Try a stronger one, or give labels with --data.')
            logger.warning('%s, so it teaches nothing.', cause)
        return taught


def footage_digest(frames: Sequence[Frame]) -> str:
    """A hash of the files' names and lengths, and of a teacher's labels, by which a resume notices other footage."""
    digest = hashlib.sha256(ascii([(frame.path.name, frame.path.stat().st_size) for frame in frames]).encode())
    for frame in (frame for frame in frames if frame.is_model_labelled):
        digest.update(frame.boxes.tobytes() + frame.labels.tobytes() + frame.crowd.tobytes())
    return digest.hexdigest()


def without_held_out(frames: Sequence[Frame], held_out: Sequence[Frame], task: str) -> list[Frame]:
    """The frames that are neither a held-out image nor nearly the same picture."""
    kept = without_near_duplicates(frames, held_out)
    if not kept:
        raise InputError(f'All unlabelled frames of "{task}" are held-out images, or nearly. Give other footage.')
    if left_out := len(frames) - len(kept):
        logger.info('Left out %d unlabelled frames that are held-out images, or nearly.', left_out)
    return kept


def _paths(spec: UnlabelledSpec, root: Path, where: Filter) -> list[Path]:
    paths = [path for path in (root / portable_path(name) for name in spec.footage) if not label_folder(path)]
    return _tagged(Footage(paths).files, root / portable_path(spec.tags), where) if spec.tags and paths else paths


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
