"""The plan of an import."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmengine.model import BaseModule

from mmclad.datasets.checks import check_images
from mmclad.datasets.near_duplicates import without_near_duplicates
from mmclad.datasets.scenario import Split
from mmclad.datasets.separation import widen_hold_out
from mmclad.detection.plans.deployed import DeployedPlan
from mmclad.detection.stages import Stage
from mmclad.errors import InputError
from mmclad.evaluation.own_predictions import OwnPredictions
from mmclad.models.building import ModelBuilder
from mmclad.runs.check_sets import CheckSet

logger = logging.getLogger(__name__)


class ImportPlan(DeployedPlan):
    """A checkpoint stands in for training. Methods still see the task, so that they can remember some of it."""

    _knows_all_training = False

    def weight_sources(self, builder: ModelBuilder) -> list[str]:
        return [str(self._settings.imported)]

    def first_model(self, builder: ModelBuilder) -> BaseModule:
        return builder.imported(Path(str(self._settings.imported)))

    def _divide(self) -> None:
        """The model has trained on its sample, so none of that can join the val images that the user named."""
        scenario = self.scenario
        widen_hold_out(scenario)
        if scenario.is_divided(scenario.tasks[0]):
            logger.info('The check set is split off --data. The run records that the model may have trained on it.')
            return
        (train,), (val,) = scenario.splits('train'), scenario.splits('val')
        check_images([train, val])
        unseen = without_near_duplicates(val.frames, train.frames)
        if not unseen:
            raise InputError(f'Every image in {val.ann_file} is a near-duplicate of one in --data. Hold out others.')
        if left_out := len(val.frames) - len(unseen):
            logger.info('Left out %d val images that are near-duplicates of training images.', left_out)
        val.frames[:] = unseen

    def _keep_check_set(self, column: int, check: CheckSet) -> None:
        own = OwnPredictions.of(check.frames, [image.learned for image in check.images if image.learned])
        images = [image for image, is_own in zip(check.images, own.is_own, strict=True) if not is_own]
        if not any(len(image.frame.boxes) for image in images):
            raise InputError(
                f'The labels of "{check.name}" are the model\'s own predictions, so they cannot check it. Give '
                'labels that a person made, with --val-data.'
            )
        provenance = replace(check.provenance, maybe_trained_on=self.scenario.is_divided(self.scenario.tasks[0]))
        super()._keep_check_set(column, replace(check, images=images, provenance=provenance))

    def _stages(self, splits: Sequence[Split], first_task: int) -> list[Stage]:
        return [replace(stage, steps=0) for stage in super()._stages(splits, first_task)]
