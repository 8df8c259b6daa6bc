"""Judges a finished update on check images that were supplied only afterwards. Nothing is trained."""

import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from mmclad.config.schema import Settings
from mmclad.datasets.checks import check_images
from mmclad.datasets.near_duplicates import without_near_duplicates
from mmclad.datasets.scenario import Scenario
from mmclad.datasets.unlabelled import unlabelled_frames
from mmclad.deploy.predict import Predictor
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections
from mmclad.gate.judging import Evidence
from mmclad.runs.check_sets import CheckSet
from mmclad.runs.folder import RunFolder
from mmclad.runs.frame_store import Contents

logger = logging.getLogger(__name__)


def fresh_evidence(checks: Sequence[CheckSet], parent: RunFolder, settings: Settings) -> dict[str, Evidence]:
    """What the update and its parent find on each of these check sets, without the images that it trained on."""
    scenario = Scenario(settings.scenario, settings.limit)
    (train,) = scenario.splits('train')
    check_images([train])
    trained_on = Contents(frame.path for frame in train.frames)
    with TemporaryDirectory() as spool:
        footage = unlabelled_frames(scenario.tasks[0], scenario.root, Path(spool), settings.limit)
        offered = [frame for check in checks for frame in check.frames if frame.path not in trained_on]
        unseen = set(without_near_duplicates(offered, footage) if footage else offered)
    predictors, evidence = [Predictor(RunFolder(settings.work_dir)), Predictor(parent)], {}
    for check in checks:
        images = [image for image in check.images if image.learned or image.frame in unseen]
        if not images:
            raise InputError(f'The update trained on all the check images of "{check.name}". Supply other footage.')
        if left_out := len(check.images) - len(images):
            logger.warning('Left out %d check images of "%s" that the update trained on.', left_out, check.name)
        kept = CheckSet(check.name, images)
        frames = kept.as_split(parent, len(settings.scenario.classes)).frames
        now, before = (predict([frame.path for frame in frames]) for predict in predictors)
        evidence[check.name] = Evidence(
            check.name, 'old', frames, *map(Detections.join, (now, before, kept.as_learned(before)))
        )
    return evidence
