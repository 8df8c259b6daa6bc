"""Chooses each class's threshold on held-out images."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mmclad.config.schema import EvaluationSpec, Settings, SplitName
from mmclad.datasets.frames import STORED_FROM, Frame
from mmclad.datasets.holdout import ENOUGH
from mmclad.datasets.scenario import Scenario
from mmclad.deploy.models import Model, Thresholds
from mmclad.errors import InputError, listing
from mmclad.evaluation.detections import Detections, Predicted, pool
from mmclad.evaluation.matching import ClassMatches, match
from mmclad.evaluation.operating_points import (
    BEST_F1,
    DEFAULT_MIN_SCORE,
    OperatingPoints,
    ThresholdRule,
    f1_score,
    precision_and_recall,
)
from mmclad.evaluation.precision import iou_thresholds
from mmclad.evaluation.summary import first_rows
from mmclad.gate.evidence import late_evidence, stored_evidence
from mmclad.gate.verdict import FEWEST_BOXES, ChosenThresholds
from mmclad.runs.check_sets import CheckSet
from mmclad.runs.frame_store import check_stored_images, stored_name
from mmclad.runs.run import FinishedRun

_WORKING_F1 = 0.5
_CLEAR_GAIN = 0.1


def choose_thresholds(
    run: FinishedRun, model: Model, rule: ThresholdRule, on_check_sets: Mapping[str, Predicted] | None = None
) -> ChosenThresholds:
    """Those of a run, whose detector is ``model``. ``on_check_sets`` saves the pass over those domains."""
    if not any(check.is_labelled for check in run.check_sets):
        return ChosenThresholds(str(rule), dict.fromkeys(run.classes), [])
    held_out, notes = _held_out(run, model, on_check_sets or {})
    chosen = thresholds_on(held_out, run.classes, run.evaluation, rule)
    return replace(chosen, notes=[*notes, *chosen.notes])


def thresholds_on(
    held_out: Predicted, classes: Sequence[str], spec: EvaluationSpec, rule: ThresholdRule
) -> ChosenThresholds:
    """The thresholds that suit what a model found on some labelled images, and what the user must know of them."""
    matches = match(held_out.frames, held_out.found, iou_thresholds(spec.metric, classes, spec)[:1], spec.interpolation)
    thresholds: Thresholds = dict.fromkeys(classes)
    notes = []
    scarce = []
    unreached = []
    for name, found in zip(classes, matches, strict=True):
        if (boxes := int(found.objects.sum())) < ENOUGH:
            thresholds[name] = _if_clearly_needed(found, rule) if boxes >= FEWEST_BOXES else None
            scarce += [f'{name} ({boxes})'] if thresholds[name] is None else []
            continue
        thresholds[name] = rule.choose(OperatingPoints.of(found))
        if thresholds[name] is None:
            unreached.append(name)
    if scarce:
        notes.append(f'These have under {ENOUGH} held-out boxes, and so no threshold: {listing(scarce, 100)}.')
    if unreached:
        goal = 'finds an object' if rule.measure == BEST_F1 else f'reaches {rule}'
        notes.append(f'No threshold {goal} on the held-out images for: {listing(unreached, 100)}.')
    return ChosenThresholds(str(rule), thresholds, notes)


def _if_clearly_needed(found: ClassMatches, rule: ThresholdRule) -> float | None:
    """Few boxes give a poor threshold. It is taken only if it works, and the usual cut would lose much of the class."""
    if (threshold := rule.choose(OperatingPoints.of(found))) is None:
        return None
    once = np.ones((1, len(found.objects)), np.int64)
    chosen, usual = (f1_score(*precision_and_recall(found, cut, once))[0] for cut in (threshold, DEFAULT_MIN_SCORE))
    return threshold if chosen >= _WORKING_F1 and chosen - usual > _CLEAR_GAIN else None


def _held_out(run: FinishedRun, model: Model, on_check_sets: Mapping[str, Predicted]) -> tuple[Predicted, list[str]]:
    """What the final model finds on the val images of all domains, or on the test images if it has no others."""
    names = run.results.columns
    checks = run.check_sets[: len(names)]

    def scored(column: int) -> Predicted:
        if late_evidence(run.folder, column):
            parts = [part for part in stored_evidence(run) if part.domain == names[column]]
            return pool([Predicted(part.frames, part.now) for part in parts])
        # An update needs only its parent's check sets, so the parent may have come without its predictions.
        if names[column] in on_check_sets and not run.folder.predictions_file(run.last_row, column).is_file():
            return on_check_sets[names[column]]
        return run.predicted(run.last_row, column)

    def on_val(column: int) -> Predicted | None:
        check = checks[column]
        if check.provenance.is_test:
            return None
        if run.results.split == 'val':
            return scored(column)
        if names[column] in on_check_sets:
            return on_check_sets[names[column]]
        if first_rows(len(names), run.results.known)[column] == run.last_row:  # so the final model made what it stores
            return Predicted(check.frames, Detections.join(check.learned))
        frames = frames_with_images(check, run.settings)
        return Predicted(frames, Detections.join(model.on_frames(frames))) if frames else None

    labelled = [column for column, check in enumerate(checks) if check.is_labelled]
    parts = {column: part for column in labelled if (part := on_val(column))}
    notes = []
    if not parts:
        parts = {column: scored(column) for column in labelled}
        notes.append(
            f'{run.path} has no val images, so its thresholds are chosen on its test split, and will look better '
            'there than on other images.'
        )
    elif left_out := [names[column] for column in labelled if column not in parts]:
        notes.append(f'The thresholds leave out {listing(left_out)}, of which {run.path} has no val images.')
    return pool([part.of_labels(checks[at].provenance.labels(run.classes)) for at, part in parts.items()]), notes


def frames_with_images(check: CheckSet, settings: Settings) -> list[Frame]:
    """The frames whose images the run has, or else that are still where it was trained."""
    if all(frame.path.is_file() for frame in check.frames):
        check_stored_images(check.frames)
        return check.frames
    if not check.is_labelled or all(task.name != check.name for task in settings.scenario.tasks):
        return []
    sources = {frame.attributes[STORED_FROM] for frame in check.frames}
    with suppress(InputError):  # the data may be gone
        scenario = Scenario(settings.scenario.model_copy(update=dict(order=[check.name])), settings.limit)
        # Where a run cuts its own val split, that may have frames from either side of the first cut.
        names: tuple[SplitName, ...] = ('train', 'val') if scenario.is_divided(scenario.tasks[0]) else ('val',)
        offered = [frame.path for name in names for frame in scenario.splits(name)[0].frames]
        paths = {stored_name(path): path for path in offered if path.name in sources}
        return [replace(frame, path=paths[frame.path.name]) for frame in check.frames if frame.path.name in paths]
    return []
