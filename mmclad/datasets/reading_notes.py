"""What reading a scenario repaired, found odd or left unused. It is said once, when all splits are read."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mmclad.datasets.formats import kitti, mot
from mmclad.datasets.formats.discovery import data_files, data_set_root, may_hold_labels
from mmclad.datasets.formats.label_set import LabelSet, by_split
from mmclad.datasets.formats.pre_labels import is_pre_labels
from mmclad.datasets.formats.text_files import files_of_rows
from mmclad.datasets.formats.yolo import parse_numbers
from mmclad.datasets.frames import Frame, FrameTable
from mmclad.datasets.images import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from mmclad.errors import listing
from mmclad.files.scratch import is_archive, unpacked

logger = logging.getLogger(__name__)

_OTHER_IMAGES = frozenset(
    (
        *('.heic', '.heif', '.avif', '.gif', '.jfif', '.jpe', '.jp2', '.jxl', '.ppm', '.pgm', '.pnm', '.exr'),
        *('.dng', '.cr2', '.cr3', '.nef', '.arw', '.raw'),
    )
)
_OTHER_LABELS = frozenset(('.xml', '.csv', '.tsv', '.jsonl', '.ndjson', '.zip', '.tar', '.tgz', '.gz', '.7z', '.rar'))
_MESSAGES = dict(
    images='{} images lie among the labelled ones or in the folders given, but the labels that were read do not name '
    'them, so they are not used: {}.',
    unknown='{} images are of a kind that is not read, so they are not used: {}. Convert them to JPEG or PNG.',
    videos='{} videos are not used, since no label names a frame that only they have: {}.',
    labels='{} files that may hold labels are not used, since they are of another format, split or layout than those '
    'that were read: {}. To use one, name it, or move it to a folder of its own.',
)


@dataclass
class ReadingNotes:
    """Counts of what reading repaired, left out or found odd."""

    repairs: Counter[str] = field(default_factory=Counter)
    unknown_classes: Counter[str] = field(default_factory=Counter)
    empty_frames: int = 0
    count_mismatches: list[str] = field(default_factory=list)
    unreadable: dict[Path, None] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def note_unreadable(self, frames: Sequence[Frame]) -> None:
        """Note the frames whose image is there and could not be measured."""
        for frame in frames:
            if not (frame.is_measured and frame.size) and frame.path.is_file():
                self.unreadable[frame.path] = None

    def warn(self) -> None:
        """Log one warning for each kind of note."""
        for remark in dict.fromkeys(self.remarks):
            logger.warning('%s', remark)
        if self.unreadable:
            logger.warning(
                '%d images cannot be read, and training would stop: %s.',
                len(self.unreadable),
                listing(self.unreadable, 3),
            )
        if self.repairs['clipped'] or self.repairs['dropped']:
            logger.warning(
                'Boxes repaired: %d clipped to their frame, and %d dropped as empty or outside it.',
                self.repairs['clipped'],
                self.repairs['dropped'],
            )
        if self.repairs['copies']:
            logger.warning('Left out %d copies of boxes that an image has more than once.', self.repairs['copies'])
        if unknown := +self.unknown_classes:
            logger.warning(
                'Left out %d boxes of classes that the model lacks: %s. To learn them as another class, use --map or '
                'scenario.class_map.',
                unknown.total(),
                listing(f'{name} ({count})' for name, count in unknown.most_common()),
            )
        if self.empty_frames:
            logger.warning(
                '%d images have no boxes, and count as having no objects. If they are unlabelled, use --drop-empty or '
                'scenario.drop_empty.',
                self.empty_frames,
            )
        if self.count_mismatches:
            logger.warning(
                'The image counts differ from the published ones, so scores do not compare with published scores: %s.',
                '; '.join(self.count_mismatches),
            )


def unused_files(
    tables: Collection[FrameTable],
    given: Iterable[tuple[Path, Path | None]],
    unread: Sequence[LabelSet],
    footage: Iterable[Path] = (),
) -> list[str]:
    """A message for each kind of file that no table has used, and for each split that is ``unread``.

    ``given`` has the paths of the labels, each with that of its images. ``footage`` is used without labels.
    """
    used = _names_by_folder(frame.path for table in tables for frame in table.frames)
    found = defaultdict(set, {folder: _other_images(folder, names) for folder, names in used.items()})
    for folder, names in _names_by_folder(source for table in tables for source in table.sources).items():
        used[folder] |= names
    of_unread = {path for labels in unread for path in (labels.path, *(other.path for other in labels.others))}
    for root in dict.fromkeys(_roots(given)):
        groups = by_split(data_files(root), root)
        of_unread.update(file for labels in unread if labels.split for file in groups.get(labels.split, ()))
        for folder, names in _names_by_folder(file for files in groups.values() for file in files).items():
            found[folder] |= names
    spoken_for = _names_by_folder(of_unread)
    without_labels = [path.resolve() for path in footage]
    rest = [
        folder / name for folder, names in found.items() for name in sorted(names - used[folder] - spoken_for[folder])
    ]
    kinds = _by_kind([file for file in rest if not any(map(file.is_relative_to, without_labels))])
    return [
        *(
            f'The {labels.split or "train"} split ({labels.path}) is not used here.' + _how_to_use(labels)
            for labels in unread
        ),
        *(_MESSAGES[kind].format(len(files), listing(files, 3)) for kind, files in kinds.items() if files),
    ]


def _how_to_use(labels: LabelSet) -> str:
    return ' mmclad test --data scores a model on it.' if labels.split == 'test' else ''


def _roots(given: Iterable[tuple[Path, Path | None]]) -> Iterator[Path]:
    for labels, images in given:
        if labels.is_dir() or is_archive(labels):
            yield labels if labels.is_dir() else unpacked(labels)
        # Without --images, the images are sought around the labels, which may be all of a home folder.
        if images and images.is_dir() and images.resolve() != data_set_root(labels).resolve():
            yield images


def _names_by_folder(files: Iterable[Path]) -> dict[Path, set[str]]:
    """The names of files in each real folder. Resolving each of a million paths would take long."""
    written = defaultdict(set)
    for file in files:
        folder, slash, name = str(file).rpartition(os.sep)
        written[folder + slash].add(name)
    real: dict[Path, set[str]] = defaultdict(set)
    for folder, names in written.items():
        with suppress(OSError, ValueError):
            real[Path(folder).resolve()] |= names
    return real


def _other_images(folder: Path, named: set[str]) -> set[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        others = {entry.name for entry in entries} - named
        return {name for name in others if name[0] != '.' and Path(name).suffix.lower() in IMAGE_SUFFIXES}
    return set()


def _by_kind(files: Sequence[Path]) -> dict[str, list[Path]]:
    def ending_in(suffixes: Collection[str]) -> list[Path]:
        return [file for file in files if file.suffix.lower() in suffixes]

    texts = ending_in(['.txt'])
    labels = {file for parse in (parse_numbers, kitti.parse_row, mot.parse_row) for file in files_of_rows(texts, parse)}
    labels.update(file for file in ending_in(['.json']) if may_hold_labels(file) and not is_pre_labels(file))
    return dict(
        images=ending_in(IMAGE_SUFFIXES),
        unknown=ending_in(_OTHER_IMAGES),
        videos=ending_in(VIDEO_SUFFIXES),
        labels=sorted(labels.union(ending_in(_OTHER_LABELS))),
    )
