"""Gives what earlier releases stored the shape that it has today. No other module knows of an earlier format.

A run's files are never rewritten: each is migrated as it is read.

- Format 1 had no ``config.json``. Its check sets had no provenance, its images no attributes, and its verdicts no
  counts of boxes.
- Format 2 stored no fingerprints, and held out images whose near-duplicates it trained on. Its verdicts had no default
  limits but the domain's, its results no date, and its updates did not store their ancestors.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmengine.config import ConfigDict

from mmclad.config.schema import Settings
from mmclad.datasets.checks import check_images
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import box_counts, covering_sample, spread
from mmclad.datasets.near_duplicates import Fingerprints
from mmclad.datasets.scenario import Scenario
from mmclad.datasets.separation import widen_hold_out
from mmclad.datasets.unlabelled import unlabelled_frames
from mmclad.files import portable_path, read_json
from mmclad.files.scratch import Scratch
from mmclad.runs.frame_store import Contents, FrameStore
from mmclad.runs.stored_config import read_literal_config

if TYPE_CHECKING:
    from mmclad.runs.folder import RunFolder
    from mmclad.runs.run import FinishedRun

Content = dict[str, Any]

_FIRST_WITH_FINGERPRINTS = 3
_RELEASED_MAX_DROP = 2.0
_UNKNOWN_ANCESTOR: Content = dict(
    id=None,
    name=None,
    domains=None,
    verdict=None,
    forced=False,
    date=None,
    data=None,
    images=None,
    metric=None,
    scores=None,
    parent_scores=None,
)


def config(folder: 'RunFolder') -> tuple[ConfigDict, Path] | None:
    """The config of a run of format 1 and its file, whose plain values are read without running it."""
    return None if folder.stored_config.is_file() else (read_literal_config(folder.config), folder.config)


def settings(config: ConfigDict) -> ConfigDict:
    """A stored config, which has the keys that were defaults then. Nothing is compiled any more."""
    (config.get('tuning') or {}).pop('compile', None)
    return config


def results(content: Content, folder: 'RunFolder') -> Content:
    """A run's ``results.json``, which did not say when the run finished, or whether it began with ``train MODEL``."""
    content['run'].setdefault('date', None)  # the file's own time is lost when a run is copied
    if 'public_model' not in content['run']:
        stored = read_json(folder.stored_config).get('config', {}) if folder.stored_config.is_file() else {}
        content['run']['public_model'] = stored.get('public_model')
    return content


def truth(content: Content) -> Content:
    """A file of the labels that a domain was scored against."""
    _drop_marks(content.get('images', ()))
    return dict(format=1) | content


def check_set(content: Content, provenance_of: Callable[[str], Content]) -> Content:
    """A check set. ``provenance_of`` says what the run's config tells of a domain."""
    _drop_marks(content['images'])
    return content if 'provenance' in content else dict(content, provenance=provenance_of(content['name']))


def _drop_marks(images: Sequence[Content]) -> None:
    """An update of format 2 marked the images that it took over from format 1."""
    for image in images:
        image.get('attributes', {}).pop('attributes not stored', None)


def checkpoint(content: Content) -> Content:
    """A checkpoint. SGD was once stored as fused, which fails when a weight's first gradient comes late."""
    for group in content['training'].get('optimizer', {}).get('param_groups', ()):
        if 'nesterov' in group:
            group['fused'] = None
    return content


def verdict(content: Content, run: 'FinishedRun') -> Content:
    """An update's ``gate.json``. Its lines keep the verdict that they were given."""
    if content['format'] == 1:
        _count_boxes(content['lines'], run)
    limits = content['max_drop']
    lacking = dict(
        classes=run.classes,
        is_update=True,
        rechecked_on={},
        maybe_trained_on=[],
        earlier=[],
        dropped_classes=[],
        review=None,
        slice_lines=[],
        tight_lines=[],
        threshold_lines=[],
        shipping_lines=[],
        kept_lines=[],
        thresholds=None,
        own_thresholds=None,
    )
    limits = dict(guards=[], min_gain={}, is_domain_set=limits['domain'] != _RELEASED_MAX_DROP) | limits
    return lacking | content | dict(max_drop=limits)


def _count_boxes(lines: Sequence[Content], run: 'FinishedRun') -> None:
    """The run has the labels. A domain's old footage comes before its new."""
    counts = {
        domain: box_counts(run.truth(column).frames, len(run.classes))
        for column, domain in enumerate(run.results.columns)
    }
    for line in lines:
        by_image = counts[line['domain']]
        rows = by_image[: line['images']] if line['footage'] == 'old' else by_image[-line['images'] :]
        line['boxes'] = int((rows if line['name'] is None else rows[:, run.classes.index(line['name'])]).sum())


def ancestors(run: 'FinishedRun', lineage_of: Callable[['FinishedRun'], list[Content]]) -> list[Content]:
    """The entries of a run's parent and its ancestors. If they are not stored, they are looked for where they were."""
    if run.settings.gate and run.settings.gate.ancestors:
        return [_UNKNOWN_ANCESTOR | entry for entry in run.settings.gate.ancestors]
    if not run.record.parent:
        return []
    if parent := run.find_parent():
        return lineage_of(parent)
    name = portable_path(str(run.settings.parent)).name
    return [_UNKNOWN_ANCESTOR | dict(id=run.record.parent, name=name)]


def remembered_training(folder: 'RunFolder', classes: Sequence[str]) -> Fingerprints | None:
    """Of a run that stored no fingerprints, those of its memory, which is all that is known of its training."""
    if _has_fingerprints(folder):
        return None
    return Fingerprints.of(FrameStore(folder.memory, classes).frames())


def unrecorded_training(update: 'FinishedRun', parent: 'FinishedRun', settings: Settings) -> list[Fingerprints]:
    """What an update that stored no fingerprints has trained on. Its data, which ``settings`` name, is read again."""
    if _has_fingerprints(update.folder):
        return []
    scenario = Scenario(settings.scenario, settings.limit)
    (train,) = scenario.splits('train')
    check_images([train])
    with Scratch() as scratch:
        footage = unlabelled_frames(scenario.tasks[0], scenario.root, scratch, settings.limit)
        return [parent.trained.prints, Fingerprints.of([*train.frames, *footage])]


def hold_out_rules(folder: 'RunFolder') -> 'EarlierHoldOut | None':
    """The rules of a run that an earlier release began. It goes on with, and is tested on, the splits that it had."""
    if _has_fingerprints(folder):
        return None
    learned = folder.learned_file(0)
    return EarlierHoldOut(covers_classes=not learned.is_file() or 'format' in read_json(learned))


def _has_fingerprints(folder: 'RunFolder') -> bool:
    return folder.read_record().format >= _FIRST_WITH_FINGERPRINTS


class EarlierHoldOut:
    """``HoldOutRules`` as formats 1 and 2 had them: by names and bytes alone. Format 1 did not look at the classes."""

    keeps_pre_labels = True

    def __init__(self, covers_classes: bool) -> None:
        self.covers_classes = covers_classes

    def separate(self, scenario: Scenario, is_from_flags: bool) -> None:
        pass

    def unseen(self, frames: list[Frame], others: Callable[[], Fingerprints]) -> list[Frame]:
        return frames

    def divide_labels(
        self, scenario: Scenario, settings: Settings, parent: 'FinishedRun', old: Sequence[Any]
    ) -> tuple[list[Frame], list[Frame], bool]:
        if self.covers_classes:
            widen_hold_out(scenario)
        remembered = Contents(parent.memory.files())
        checked = Contents(frame.path for check in old for frame in check.frames)
        (val,) = scenario.splits('val')
        check_images([val])
        held_out = [frame for frame in val.frames if frame.path not in remembered]
        offered = held_out if self.covers_classes else spread(held_out, settings.check.size)
        fresh = [frame for frame in offered if frame.path not in checked]
        if self.covers_classes:
            fresh = covering_sample(fresh, settings.check.size, len(scenario.classes))
        return held_out, fresh, False

    def divide_footage(
        self, footage: list[Frame], held_out: list[Frame], settings: Settings, parent: 'FinishedRun'
    ) -> tuple[list[Frame], list[Frame]]:
        return footage, []
