"""Chooses each class's threshold for a run's final model, on held-out images."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from mmclad.boxes import Boxes
from mmclad.config.schema import Settings, SplitName
from mmclad.datasets.frames import STORED_FROM, Frame
from mmclad.datasets.holdout import ENOUGH
from mmclad.datasets.scenario import Scenario
from mmclad.deploy.detectors import detection_experiment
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
from mmclad.runs.check_sets import CheckSet, read_provenance, stored_check_set
from mmclad.runs.folder import RunFolder
from mmclad.runs.frame_store import check_stored_images, stored_name
from mmclad.runs.results import evaluation_spec, read_predicted

logger = logging.getLogger(__name__)

_WORKING_F1 = 0.5
_CLEAR_GAIN = 0.1

Thresholds = dict[str, float | None]
Predict = Callable[[Sequence[Path]], list[Boxes]]


def class_thresholds(folder: RunFolder, rule: str = BEST_F1) -> Thresholds:
    """The least score to keep for each class, by the rule ``f1``, ``precision=0.9`` or ``recall=0.8``.

    A class that has too few held-out boxes, or cannot meet the rule, gets None and a warning.
    """
    chosen = choose_thresholds(folder, ThresholdRule.parse(rule))
    for note in chosen.notes:
        logger.warning('%s', note)
    return chosen.classes


def choose_thresholds(
    folder: RunFolder, rule: ThresholdRule, on_check_sets: Mapping[str, Predicted] | None = None
) -> ChosenThresholds:
    """The thresholds, and what the user must know of them. ``on_check_sets`` saves the pass over those domains."""
    held_out, notes = _held_out(folder, on_check_sets or {})
    results = folder.read_results()
    classes = results['classes']
    spec = evaluation_spec(results)
    matches = match(held_out.frames, held_out.found, iou_thresholds(spec.metric, classes, spec)[:1])
    thresholds: Thresholds = dict.fromkeys(classes)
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


def _held_out(folder: RunFolder, on_check_sets: Mapping[str, Predicted]) -> tuple[Predicted, list[str]]:
    """What the final model finds on the val images of all domains, or on the test images if it has no others."""
    settings = detection_experiment(folder).settings
    results = folder.read_results()
    names = results['columns']
    last_row = len(results['rows']) - 1
    provenances = [read_provenance(folder, column) for column in range(len(names))]

    @cache
    def predictor() -> Predict:
        from mmclad.deploy.predict import Predictor

        return Predictor(folder)

    def scored(column: int) -> Predicted:
        if late_evidence(folder, column):
            parts = [part for part in stored_evidence(folder) if part.domain == names[column]]
            return pool([Predicted(part.frames, part.now) for part in parts])
        # An update needs only its parent's check sets, so the parent may have come without its predictions.
        if names[column] in on_check_sets and not folder.predictions_file(last_row, column).is_file():
            return on_check_sets[names[column]]
        return read_predicted(folder, last_row, column)

    def on_val(column: int) -> Predicted | None:
        if provenances[column].is_test:
            return None
        if results['split'] == 'val':
            return scored(column)
        if names[column] in on_check_sets:
            return on_check_sets[names[column]]
        check = stored_check_set(folder, column, results['classes'])
        if first_rows(len(names), results['known'])[column] == last_row:  # so the final model made what it stores
            return Predicted(
                check.frames, Detections.join([image.learned for image in check.images if image.learned is not None])
            )
        frames = frames_with_images(check, settings)
        return Predicted(frames, Detections.join(predictor()([frame.path for frame in frames]))) if frames else None

    labelled = [column for column, provenance in enumerate(provenances) if provenance.classes]
    parts = {column: part for column in labelled if (part := on_val(column))}
    notes = []
    if not parts:
        parts = {column: scored(column) for column in labelled}
        notes.append(
            f'{folder.path} has no val images, so its thresholds are chosen on its test split, and will look better '
            'there than on other images.'
        )
    elif left_out := [names[column] for column in labelled if column not in parts]:
        notes.append(f'The thresholds leave out {listing(left_out)}, of which {folder.path} has no val images.')
    return pool([part.of_labels(provenances[at].labels(results['classes'])) for at, part in parts.items()]), notes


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
