"""Makes a scenario a stream: its tasks are the segments, and their boxes the samples."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from mmclad.classification.crops import Crop, crops_of
from mmclad.config.names import SplitName, normalize_name
from mmclad.config.schema import HeldOutSpec, Settings, TaskSpec
from mmclad.datasets.formats.coco import coco_table
from mmclad.datasets.formats.finder import ImageFinder
from mmclad.datasets.formats.label_set import LabelSet
from mmclad.datasets.formats.records import Records
from mmclad.datasets.frames import Frame, FrameTable, relabel
from mmclad.datasets.scenario import Scenario, Split, matches
from mmclad.datasets.sizes import fitted
from mmclad.errors import InputError, suggestion
from mmclad.files import portable_path, read_json, sha256

WHERE_TO_GET_THEM = (
    "SODA10M's original annotation files lack what CLAD-C needs. Replace them with those in time_annotations.zip, "
    'which github.com/VerwimpEli/CLAD links to.'
)
# The typing errors in the published files, as the benchmark's authors correct them.
_REPAIRS = dict(
    date={'201810152': '20181015', '50181015': '20181015'},
    time={'145960': '150000', '102360': '102400', '1221831': '122131', '1420214': '142021', '1111523': '111152'},
)
_SPELLINGS = dict(date=('%Y%m%d', '%Y-%m-%d', '%Y/%m/%d', '%Y.%m.%d'), time=('%H%M%S', '%H:%M:%S', '%H:%M'))


class Stream(Scenario):
    """A scenario whose samples are crops around its boxes."""

    def __init__(self, settings: Settings) -> None:
        assert settings.stream
        super().__init__(settings.scenario)
        self._spec = settings.stream
        self._most_samples = settings.limit

    def segment(self, task: TaskSpec) -> list[Crop]:
        """The training crops of one task, in stream order."""
        if (split := self.split(task, 'train')) is None:
            raise InputError(f'Task "{task.name}" has no train split. Give it train=dict(ann_file=...).')
        frames = sorted(split.frames, key=time_order) if self._spec.by_time else split.frames
        if not (crops := self._crops(frames, task.name)):
            raise InputError(
                f'Task "{task.name}" has no box of scenario.classes that is at least stream.min_area '
                f'({self._spec.min_area:g} px²), in {split.ann_file}.'
            )
        return crops[: self._most_samples]

    def held_out(self, name: SplitName) -> list[Crop]:
        """The one val or test set of the whole stream. It is empty if its files have no labels."""
        if (parts := self._spec.held_out.get(self._spec.val if name == 'val' else name)) is not None:
            return [crop for part in parts for crop in self._part(part, name)][: self._most_samples]
        crops: list[Crop] = []
        for split in filter(None, (self.split(task, name) for task in self.tasks)):
            earlier = {crop.image for crop in crops}  # tasks may share images
            crops += [
                crop
                for crop in self._crops(split.frames, split.task)[: self._most_samples]
                if crop.image not in earlier
            ]
        return crops

    def all_splits(self, all_classes: bool = True) -> list[Split]:
        splits = super().all_splits(all_classes)
        self.warn_of_findings()
        return splits

    def _part(self, part: HeldOutSpec, name: SplitName) -> list[Crop]:
        table = self._table(part.ann_file, part.img_dir, name)
        classes = list(map(normalize_name, self.classes))
        for given in part.classes or ():
            if normalize_name(given) not in classes:
                raise InputError(f'stream.held_out has "{given}", which is no class. {suggestion(given, self.classes)}')
        if part.where or part.unless:
            self._require_timestamps(table.frames, self.root / portable_path(part.ann_file))
        frames = [
            frame
            for frame in table.frames
            if matches(frame, part.where) and not any(matches(frame, other) for other in part.unless)
        ]
        wanted = set(map(normalize_name, part.classes or classes))
        return [crop for crop in self._crops(self._prepared(frames, table), name) if classes[crop.label] in wanted]

    def _crops(self, frames: Sequence[Frame], task: str) -> list[Crop]:
        key = normalize_name(self._spec.domain or '')
        return [
            crop
            for frame in frames
            for crop in crops_of(frame, self._spec, str(frame.attributes.get(key, task)).strip())
        ]

    def _require_timestamps(self, frames: Sequence[Frame], path: Path) -> None:
        if self._spec.by_time and not any('date' in frame.attributes for frame in frames):
            raise InputError(f'The images in {path} have no date. {WHERE_TO_GET_THEM}')

    def _prepared(self, frames: Sequence[Frame], table: FrameTable) -> list[Frame]:
        """Boxes are not clipped, since that would move their crops."""
        labels = self._labels(table)
        self._findings.note_unreadable(frames)
        self.warn_of_findings()
        return [relabel(frame, labels, len(self.classes)) for frame in frames]

    def _table(self, ann_file: str, img_dir: str | None, split: SplitName) -> FrameTable:
        table = super()._table(ann_file, img_dir, split)
        if split == 'train':
            self._require_timestamps(table.frames, self.root / portable_path(ann_file))
        return table

    def _read(self, labels: LabelSet, base: Path, root: Path) -> tuple[FrameTable, str]:
        if self._spec.box_flag:
            table = _flagged_boxes(labels.path, self._spec.box_flag, ImageFinder(base, root, labels.path))
            digest = sha256(labels.path)
        else:
            table, digest = super()._read(labels, base, root)
        if self._spec.by_time:
            table = replace(table, frames=[with_timestamp(frame, labels.path) for frame in table.frames])
        return table, digest


def check_no_shared_crop(segments: Iterable[Sequence[Crop]], held_out: Sequence[Crop]) -> None:
    """Refuse an image that gives both training and held-out crops."""
    trained = {crop.image.resolve() for segment in segments for crop in segment}
    if shared := next((crop.image for crop in held_out if crop.image.resolve() in trained), None):
        raise InputError(f'The image {shared} is both in the stream and held out. Take it out of one.')


def with_timestamp(frame: Frame, source: Path) -> Frame:
    """The frame with its date as 20191111 and its time as 093000, where it has them."""
    fields = {key: _tidy(frame, key, source) for key in _SPELLINGS if frame.attributes.get(key) not in (None, '')}
    return replace(frame, attributes={**frame.attributes, **fields})


def time_order(frame: Frame) -> tuple[str, str, list[str]]:
    """A sort key by date and time, then by the numbers in the old file name, compared as text like CLAD-C does."""
    if absent := [key for key in _SPELLINGS if not frame.attributes.get(key)]:
        raise InputError(f'{frame.path.name} has no {absent[0]}. {WHERE_TO_GET_THEM}')
    old_name = portable_path(str(frame.attributes.get('file_name_old', ''))).name
    return frame.attributes['date'], frame.attributes['time'], re.findall(r'\d+', old_name)[:2]


def _tidy(frame: Frame, key: str, source: Path) -> str:
    written = str(frame.attributes[key]).strip()
    text = _REPAIRS[key].get(written, written)
    if text.isdecimal() and isinstance(frame.attributes[key], int):
        text = text.zfill(6)  # as a number, a time has lost its leading zeros
    for spelling in _SPELLINGS[key]:
        try:
            return datetime.strptime(text, spelling).strftime(_SPELLINGS[key][0])
        except ValueError:
            continue
    example = dict(date='2019-11-17', time='09:30:00')[key]
    raise InputError(f'{source}: the {key} of {frame.path.name} is "{written}". Write it as {example}.')


def _flagged_boxes(path: Path, flag: str, finder: ImageFinder) -> FrameTable:
    """A COCO file, with only the boxes whose ``flag`` is not 0."""
    content = read_json(path)
    if isinstance(content, dict) and content.get('annotations'):
        boxes = Records(content['annotations'], path, 'annotations')
        if not any(flag in box for box in boxes.records):
            raise InputError(f'The boxes in {path} have no "{flag}". {WHERE_TO_GET_THEM}')
        content['annotations'] = [box for box, value in zip(boxes.records, boxes.numbers(flag), strict=True) if value]
    return fitted(coco_table(content, path, finder), path)
