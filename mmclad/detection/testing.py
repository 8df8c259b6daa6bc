"""What ``mmclad test`` needs to score a detector on other labels, and by slice."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from mmclad.config.schema import EvaluationSpec, ScenarioSpec, Settings
from mmclad.datasets.attributes import lost_attributes
from mmclad.datasets.checks import check_empty_frames
from mmclad.datasets.near_duplicates import Fingerprints, unseen_frames
from mmclad.datasets.scenario import Scenario, Split
from mmclad.detection.plans.sequential import scored_splits
from mmclad.errors import listing
from mmclad.evaluation.slices import NOT_STORED_NOTE, SIZE, UNSET, AttributeIndex, parse_keys
from mmclad.runs.folder import RunFolder
from mmclad.runs.provenance import Provenance, read_provenance
from mmclad.runs.trained import read_trained

logger = logging.getLogger(__name__)


def given_splits(settings: Settings, data: ScenarioSpec, folder: RunFolder) -> tuple[EvaluationSpec, list[Split]]:
    """The images of labels that the user named, and how they are scored.

    Those that the model trained on are left out, unless there are no others. Then the split is named ``train``.
    """
    scenario = Scenario(data)
    spec, splits, _ = scored_splits(scenario, settings.evaluation)
    check_empty_frames(scenario, splits)
    scenario.note_unused_files()
    scenario.warn_of_findings()
    trained = read_trained(folder, data.classes).prints
    return spec, [_unseen(split, trained) for split in splits]


def _unseen(split: Split, trained: Fingerprints) -> Split:
    frames = unseen_frames(split.frames, trained)
    if all(frame.crowd.all() for frame in frames):
        logger.info('The model was trained on these images, so its scores say nothing of other footage.')
        return replace(split, name='train')
    if left_out := len(split.frames) - len(frames):
        logger.info('Left out %d images that the model was trained on, or on near-duplicates of them.', left_out)
    return replace(split, frames=frames)


def check_slice_keys(splits: Sequence[Split], by: Sequence[str]) -> None:
    """Refuse a key that no image has, before any image is scored."""
    if not (crossed := parse_keys(by).values()):
        return
    index = AttributeIndex([frame for split in splits for frame in split.frames])
    for keys in crossed:
        index.slices(keys)
    lost = [split.task for split in splits if lost_attributes(split.frames)]
    if lost and any(keys != [SIZE] for keys in crossed):
        logger.warning('Images of %s %s, so they count under %s.', listing(lost), NOT_STORED_NOTE, UNSET)


def labels_of_splits(splits: Sequence[Split], scenario: ScenarioSpec, folder: RunFolder) -> list[list[int]]:
    """The classes that are labelled in each split. A check set states them, and otherwise the scenario does."""
    provenances = [
        read_provenance(folder, column) if split.ann_file == folder.check else Provenance.of_task(scenario, split.task)
        for column, split in enumerate(splits)
    ]
    return [provenance.labels(scenario.classes) for provenance in provenances]
