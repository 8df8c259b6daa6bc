"""What the gate needs beside the scores of an update's training. Each takes a pass of a model, and trains nothing.

These are: labels that are the parent's own predictions, labels that arrive after training, and the memory's images of
a class that no check set has.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from mmclad.boxes import Boxes
from mmclad.config.schema import Settings, SplitSpec, TaskSpec, normalize_name
from mmclad.datasets.checks import check_images
from mmclad.datasets.frames import Frame, scene_attributes
from mmclad.datasets.holdout import covering_sample, spread
from mmclad.datasets.near_duplicates import Fingerprints, unseen_frames
from mmclad.datasets.scenario import Scenario
from mmclad.deploy.run import Run
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.own_predictions import OwnPredictions
from mmclad.gate.evidence import MEMORY, NEW, OLD, Evidence, write_late_evidence
from mmclad.runs import migrate
from mmclad.runs.check_data import check_sets_with_images, supplied_frames
from mmclad.runs.check_sets import CheckImage, CheckSet, Provenance, Trained, write_check_set
from mmclad.runs.frame_store import name_in_store, stored_name
from mmclad.runs.run import FinishedRun

logger = logging.getLogger(__name__)

_FIRST_LOOK = 16  # images of each set of labels. All are predicted only if one of these has the model's own boxes
_MOST_REMEMBERED = 60


def model_labelled(parent: Run, settings: Settings) -> list[str]:
    """The stored names of an update's images whose labels are the parent's own predictions, and so check nothing."""
    scenario = Scenario(settings.scenario, settings.limit)
    (task,) = scenario.tasks
    splits = [split for split in scenario.all_splits(all_classes=False) if split.frames]
    check_images(splits)
    own = []
    if task.val:
        train, val = (scenario.splits(name)[0] for name in ('train', 'val'))
        _own_frames(parent, train.frames, train.ann_file, settings, finds_all=False)
        own += _own_frames(parent, val.frames, val.ann_file, settings)
    elif splits:  # any of these may come to be held out
        own += _own_frames(parent, [frame for split in splits for frame in split.frames], splits[0].ann_file, settings)
    for check in check_sets_with_images(parent, settings, adds_images=True, is_quiet=True, only=_supplied(settings)):
        own += _own_frames(parent, check.supplied, f'the check data of "{check.name}"', settings)
    if own:
        logger.info("The labels of %d images are the model's own predictions, so they will check nothing.", len(own))
    return sorted({stored_name(frame.path) for frame in own})


def _own_frames(
    model: Run, frames: Sequence[Frame], source: object, settings: Settings, finds_all: bool = True
) -> list[Frame]:
    """Those of the frames that have only the model's own boxes. All of them are refused, unless they were reviewed."""
    boxed = [frame for frame in frames if not frame.crowd.all()]
    sample = spread(boxed, _FIRST_LOOK)
    own = OwnPredictions.of(sample, model.on_frames(sample))
    if own.is_all and not settings.scenario.reviewed:
        raise InputError(
            f'The labels in {source} are the predictions of {model.path}, which would pass its mistakes off as '
            'the truth. Correct them in a labelling tool. To train on them as they are, add --reviewed.'
        )
    if own.is_all:
        return list(frames)
    if not own.is_own.any() or not finds_all:
        return []
    return list(compress(boxed, OwnPredictions.of(boxed, model.on_frames(boxed)).is_own))


def memory_evidence(update: Run, parent: Run, labels: Sequence[int]) -> list[Evidence]:
    """What both models find on the parent's remembered images of these classes."""
    frames = parent.memory.frames()
    having = [frame for frame in frames if np.isin(frame.labels[~frame.crowd], labels).any() and frame.path.is_file()]
    chosen = covering_sample(having, _MOST_REMEMBERED, len(update.classes)) if having else []
    return (
        [_evidence('the memory', MEMORY, chosen, update.on_frames(chosen), parent.on_frames(chosen))] if chosen else []
    )


@dataclass(frozen=True)
class LateEvidence:
    """Evidence on labels that arrived after training, and the check images that they give the update."""

    evidence: Evidence
    check: CheckSet

    def store(self, update: FinishedRun, settings: Settings) -> None:
        """Keep both, so that this update and all later ones are judged on them."""
        names = update.domains
        column = names.index(self.check.name) if self.check.name in names else len(names)
        classes = settings.scenario.classes
        check = self.check
        if column < len(names) and (stored := update.check_sets[column]).is_labelled:
            present = {name_in_store(frame) for frame in stored.frames}
            added = [image for image in check.images if name_in_store(image.frame) not in present]
            grown = replace(stored, images=[*stored.images, *added])
            check = grown.cut_to(settings.check.size, len(classes), {image.frame for image in added})
        write_late_evidence(update.folder, column, self.evidence, classes)
        write_check_set(update.folder, column, check, settings)


class LateJudge:
    """Runs a finished update and its parent on labels that were supplied only afterwards."""

    def __init__(self, update: Run, parent: Run, settings: Settings, stored: Sequence[Evidence]) -> None:
        self._update = update
        self._parent = parent
        self._settings = settings
        self._stored = stored

    def of_old_domains(self) -> list[LateEvidence]:
        """Those of ``check.data``, for each domain where they are not what the update was judged on."""
        settings = self._settings
        scored = {part.domain: part.frames for part in self._stored if part.footage == OLD}
        late = []
        for name, path in settings.check.data.items():
            only = {normalize_name(name)}
            (check,) = check_sets_with_images(
                self._parent, settings, adds_images=True, only=only, trained=self._trained
            )
            earlier = scored.get(check.name, [])
            brings_attributes = _attribute_keys(check.frames) - _attribute_keys(earlier)
            if check.has_labels_of(earlier) and not brings_attributes:
                continue
            own = set(_own_frames(self._parent, check.supplied, path, settings))
            check = replace(check, images=[image for image in check.images if image.frame not in own])
            frames = self._numbered(check, path)
            before = self._parent.on_frames(frames)
            learned = check.as_learned(before)
            evidence = _evidence(check.name, OLD, frames, self._update.on_frames(frames), before)
            evidence = replace(evidence, learned=Detections.join(learned), provenance=check.provenance, supplied=path)
            late.append(LateEvidence(evidence, replace(check, images=list(map(CheckImage, check.frames, learned)))))
        return late

    def of_new_domain(self, val: SplitSpec) -> LateEvidence:
        """Those of ``--val-data``, beside the labelled images that the update held out itself."""
        settings = self._settings
        (task,) = settings.scenario.tasks
        name = self._update.results.rows[-1]
        offered = supplied_frames(settings, TaskSpec(name=task.name, val=val, classes=task.classes))
        own = {
            frame
            for model in (self._parent, self._update)
            for frame in _own_frames(model, offered, val.ann_file, settings)
        }
        unseen = unseen_frames([frame for frame in offered if frame not in own], self._trained.prints)
        if left_out := len(offered) - len(unseen):
            logger.info('Left out %d images that were trained on, or nearly so, or labelled by the model.', left_out)
        old = {name_in_store(frame) for check in _labelled_checks(self._parent) for frame in check.frames}
        held = [frame for check in _labelled_checks(self._update) if check.name == name for frame in check.frames]
        held = [frame for frame in held if frame.path.name not in old and frame.path.is_file()]
        present = old | {frame.path.name for frame in held}
        others = [frame for frame in unseen if stored_name(frame.path) not in present]
        added = covering_sample(others, settings.check.size, len(settings.scenario.classes)) if others else []
        provenance = replace(Provenance.of_task(settings.scenario, task.name), is_test=False)
        check = CheckSet(name, list(map(CheckImage, [*held, *added] if unseen else [])), provenance)
        frames = self._numbered(check, val.ann_file)
        now = self._update.on_frames(frames)
        evidence = _evidence(name, NEW, frames, now, self._parent.on_frames(frames))
        evidence = replace(evidence, provenance=provenance, supplied=val.ann_file)
        return LateEvidence(evidence, replace(check, images=list(map(CheckImage, check.frames, now))))

    def _numbered(self, check: CheckSet, source: object) -> list[Frame]:
        if all(frame.crowd.all() for frame in check.frames):
            raise InputError(
                f'{source} has no image of "{check.name}" that a person labelled and the update never trained on. '
                'Supply other footage.'
            )
        return check.as_split(self._update.folder, len(self._settings.scenario.classes)).frames

    @cached_property
    def _trained(self) -> Trained:
        trained = self._update.trained
        unrecorded = migrate.unrecorded_training(self._update, self._parent, self._settings)
        return replace(trained, prints=Fingerprints.join([trained.prints, *unrecorded]))


def _labelled_checks(run: FinishedRun) -> list[CheckSet]:
    return [check for check in run.check_sets if check.is_labelled]


def _attribute_keys(frames: Sequence[Frame]) -> set[str]:
    return {key for frame in frames for key in scene_attributes(frame)}


def _supplied(settings: Settings) -> set[str]:
    return set(map(normalize_name, settings.check.data))


def _evidence(
    domain: str,
    footage: str,
    frames: Sequence[Frame],
    now: Sequence[Boxes],
    before: Sequence[Boxes],
) -> Evidence:
    return Evidence(domain, footage, frames, Detections.join(now), Detections.join(before))
