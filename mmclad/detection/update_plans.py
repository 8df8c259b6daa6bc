"""The plans of an import, of public weights and of an update, and the choice among all plans."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from mmengine.model import BaseModule

from mmclad.boxes import Boxes
from mmclad.config.schema import EvaluationSpec, Settings, TaskSpec, normalize_name
from mmclad.datasets.checks import check_boxes, check_images
from mmclad.datasets.formats.coco import read_coco
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import spread
from mmclad.datasets.near_duplicates import Fingerprints, without_near_duplicates
from mmclad.datasets.samplers import TrainingData
from mmclad.datasets.scenario import Split
from mmclad.datasets.separation import widen_hold_out
from mmclad.detection.held_out import GIVE_VAL
from mmclad.detection.plans import Detect, DetectionPlan, JointPlan, Stage
from mmclad.engine.distributed import Ranks
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.own_predictions import OwnPredictions
from mmclad.files import write_json
from mmclad.memory.policies import blend
from mmclad.models.building import ModelBuilder
from mmclad.runs.check_data import check_sets_with_images
from mmclad.runs.check_sets import CheckImage, CheckSet, Provenance, Trained, write_check_set, write_trained
from mmclad.runs.frame_store import Contents
from mmclad.runs.run import FinishedRun

logger = logging.getLogger(__name__)
PARENT = 'parent'
_LEARNED_FORMAT = 2


def plan_kind(settings: Settings) -> type[DetectionPlan]:
    """The class of plan that a config asks for."""
    if settings.parent:
        return UpdatePlan
    if settings.imported:
        return PublicPlan if settings.public_model else ImportPlan
    return JointPlan if settings.joint else DetectionPlan


class DeployedPlan(DetectionPlan):
    """A run on a sample of a user's data, which need not have every class and may be gone by the next command."""

    needs_every_class = False

    @classmethod
    def splits_to_test(cls, settings: Settings, run: FinishedRun) -> tuple[EvaluationSpec, list[Split]]:
        if settings.evaluation.split != 'val':
            raise InputError(f'{run.path} has no test split, only its check sets. Leave out --split.')
        checks = check_sets_with_images(run, settings)
        return settings.evaluation, [check.as_split(run.folder, len(run.classes)) for check in checks]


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
        (train,) = scenario.splits('train')
        (val,) = scenario.splits('val')
        check_images([train, val])
        unseen = without_near_duplicates(val.frames, train.frames)
        if not unseen:
            raise InputError(f'Every image in {val.ann_file} is a near-duplicate of one in --data. Hold out others.')
        if left_out := len(val.frames) - len(unseen):
            logger.info('Left out %d val images that are near-duplicates of training images.', left_out)
        val.frames[:] = unseen

    def _keep_check_set(self, column: int, check: CheckSet) -> None:
        own = OwnPredictions.of(check.frames, check.learned)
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


class PublicPlan(DeployedPlan):
    """Public weights as they are. Their old data is unknown, so their boxes in some footage are what they know."""

    is_trained = True

    def keep_check_sets(self, row: int, detect: Detect, ranks: Ranks) -> None:
        frames = self._check.frames
        check = replace(self._check, images=list(map(CheckImage, frames, detect(frames))))
        ranks.on_main(partial(write_trained, self._folder, 0, Trained(Fingerprints.of([]), is_whole=False)))
        ranks.on_main(partial(self._keep_check_set, 0, check))

    def _arrange(self, first_row: int) -> None:
        (task,) = self.scenario.tasks
        frames = spread(self._footage(task, 0, []), self._settings.check.size)
        images = [CheckImage(frame.only(np.zeros(len(frame.boxes), bool))) for frame in frames]
        self._check = CheckSet(task.name, images, Provenance([]))
        self.rows = [task.name]
        self.class_counts = [len(self.scenario.classes)]
        self.labelled = [[]]
        self.stages = []
        self.spec = self._settings.evaluation
        self.scored = [self._check.as_split(self._folder, len(self.scenario.classes))]
        self.only_predicted = []


class UpdatePlan(DeployedPlan):
    """Takes the parent's weights and methods on to one more domain, or to more footage of one that it has."""

    parent: FinishedRun
    is_trained = True
    _is_doubtful = False  # whether the held-out frames may have been trained on all the same

    def weight_sources(self, builder: ModelBuilder) -> list[str]:
        return [str(self.parent.folder.model)]

    def first_model(self, builder: ModelBuilder) -> BaseModule:
        return builder.trained(self.parent.folder.model)

    def keep_check_sets(self, row: int, detect: Detect, ranks: Ranks) -> None:
        if row == 0:
            ranks.on_main(partial(write_trained, self._folder, 0, self.parent.trained))
            for column, check in enumerate(self._old):
                learned = check.as_learned(detect(check.frames))
                ranks.on_main(partial(self._write_learned, column, learned))
            return
        ranks.on_main(self._forget_verdict)
        ranks.on_main(partial(self._write_trained, row))
        fresh = list(map(CheckImage, self._fresh.frames, detect(self._fresh.frames)))
        for column, split in enumerate(self.scored):
            ranks.on_main(partial(self._write_check_set, column, fresh if split.task == self.rows[1] else []))

    def _arrange(self, first_row: int) -> None:
        settings = self._settings
        self.parent = FinishedRun(str(settings.parent))
        self.parent_id = self.parent.record.id
        if len(self.scenario.tasks) > 1 or settings.joint or settings.first_task_from:
            raise InputError('An update learns one task, and takes neither joint nor first_task_from.')
        (task,) = self.scenario.tasks
        self.class_counts = [len(self.parent.classes), len(settings.scenario.classes)]
        self.labelled = [[], self.scenario.spec.labels_of(task)]
        self.spec = settings.evaluation.model_copy(update=dict(split='val'))
        self.only_predicted = []
        self._old = check_sets_with_images(self.parent, settings, adds_images=self._rules.covers_classes)
        self.known = len(self._old)
        wanted = normalize_name(task.name)
        name = next((check.name for check in self._old if normalize_name(check.name) == wanted), task.name)
        self.rows = [PARENT, name]
        held_out, footage = self._hold_out(task, name)
        self._arrange_columns(first_row)
        self.stages = []
        if first_row < len(self.rows):
            train = self._without_held_out(self._train_splits(0)[0], held_out)
            self.stages.append(self.schedule.stage(1, name, TrainingData.of(train.frames, footage)))
            checked = (frame for split in self.scored if split.task == name for frame in split.frames)
            self._warn_of_unchecked_classes(train, list(checked))

    def _hold_out(self, task: TaskSpec, name: str) -> tuple[list[Frame], list[Frame]]:
        """Choose the fresh check images. Gives all frames that are held out, and the unlabelled ones to train on."""
        settings = self._settings
        held_out: list[Frame] = []
        fresh: list[Frame] = []
        if task.uses_labels or task.val:
            held_out, fresh, self._is_doubtful = self._rules.divide_labels(
                self.scenario, settings, self.parent, self._old
            )
        footage = self._footage(task, 1, [*self._old_frames, *held_out])
        known = next((check for check in self._old if check.name == name), None)
        self._fresh = CheckSet(name, [], Provenance([]))
        if any(len(frame.boxes) for frame in fresh):
            provenance = replace(Provenance.of_task(settings.scenario, task.name), maybe_trained_on=self._is_doubtful)
            self._fresh = CheckSet(name, list(map(CheckImage, fresh)), provenance)
            if known and not known.is_labelled:  # labels judge better than what an earlier model found
                self._old[self._old.index(known)] = replace(self._fresh, images=[])
        elif not (known and known.is_labelled):
            footage, fresh = self._rules.divide_footage(footage, held_out, settings, self.parent)
            self._fresh = replace(self._fresh, images=list(map(CheckImage, fresh)))
        return held_out, footage

    def _arrange_columns(self, first_row: int) -> None:
        """The old domains, and then a new one. If an old one is taught again, its fresh images come at its end."""
        name = self._fresh.name
        columns = {check.name: check for check in self._old}
        if name in columns:
            columns[name] = replace(columns[name], images=[*columns[name].images, *self._fresh.images])
        elif self._fresh.images:
            columns[name] = self._fresh
        if self._adds_classes and not (len(columns) > len(self._old) and self._fresh.is_labelled):
            cause = 'Choose another --name.' if len(columns) == len(self._old) and name in columns else GIVE_VAL
            raise InputError(f'The check images of "{name}" have no labels for new classes. {cause}')
        self.scored = [check.as_split(self.parent.folder, self.class_counts[1]) for check in columns.values()]
        check_boxes(split for split in self.scored if split.is_labelled)
        for column, check in enumerate(columns.values()) if first_row else ():
            if not check.has_labels_of(read_coco(self._folder.truth_file(column)).frames):
                raise InputError(
                    f'Cannot resume {self._folder.path}, since the check images of "{check.name}" changed. Restore '
                    'them, or choose another --work-dir.'
                )

    @property
    def _old_frames(self) -> list[Frame]:
        return [frame for check in self._old for frame in check.frames]

    @property
    def _adds_classes(self) -> bool:
        return self.class_counts[1] > self.class_counts[0]

    def _without_held_out(self, train: Split, held_out: Sequence[Frame]) -> Split:
        scored = [frame for split in self.scored for frame in split.frames]
        copies = Contents(frame.path for frame in (*held_out, *scored))
        frames = [frame for frame in train.frames if frame.path not in copies]
        frames = self._rules.unseen(frames, lambda: Fingerprints.of(self._old_frames))
        if train.is_labelled and not frames:
            raise InputError(f'All train images in {train.ann_file} are held out, now or earlier. Give other footage.')
        if left_out := len(train.frames) - len(frames):
            logger.info('Left out %d train images that are held out, now or earlier, or nearly so.', left_out)
        return replace(train, frames=frames)

    def _forget_verdict(self) -> None:
        """A verdict that is in the folder while the model is still being scored was on another model."""
        late = map(self._folder.late_file, range(len(self.scored) + 1))
        for path in (self._folder.report, self._folder.gate, *late):
            path.unlink(missing_ok=True)

    def _write_learned(self, column: int, learned: Sequence[Boxes]) -> None:
        """Store what the gate compares with. An old domain's earlier images are the first of its column."""
        split = self.scored[column]
        annotations = Detections.join(learned).to_coco(split.frames, split.category_ids) if learned else []
        content = dict(format=_LEARNED_FORMAT, images=len(learned), annotations=annotations)
        write_json(self._folder.learned_file(column), content)

    def _write_check_set(self, column: int, fresh: list[CheckImage]) -> None:
        check = replace(self._fresh, images=fresh)
        if column < len(self._old) and (old := self._old[column]).images:
            table = self.scored[column].as_table(self._settings.scenario.classes)
            learned = Detections.read(self._folder.learned_file(column), table).per_image(len(old.images))
            images = [CheckImage(image.frame, found) for image, found in zip(old.images, learned, strict=True)]
            is_doubtful = old.provenance.maybe_trained_on or bool(fresh and self._is_doubtful)
            provenance = replace(old.provenance, maybe_trained_on=is_doubtful)
            check = CheckSet(old.name, blend(images, fresh, old.rounds), provenance, old.rounds + bool(fresh))
            if fresh or old.supplied:  # it has grown
                check = check.cut_to(self._settings.check.size, len(self.scenario.classes), set(self._fresh.frames))
        write_check_set(self._folder, column, check, self._settings)
