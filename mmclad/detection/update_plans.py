"""The plans of an import and of an update, and the choice among all plans."""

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
from mmclad.datasets.holdout import hold_out, spread
from mmclad.datasets.near_duplicates import Fingerprints, View, unseen_frames, without_near_duplicates
from mmclad.datasets.samplers import TrainingData
from mmclad.datasets.scenario import Split
from mmclad.datasets.separation import Division, divide_new_footage, separated, widen_hold_out
from mmclad.detection.plans import Detect, DetectionPlan, JointPlan, Stage
from mmclad.engine.distributed import Ranks
from mmclad.errors import InputError
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.prediction_files import OwnPredictions
from mmclad.files import read_json, write_json
from mmclad.memory.policies import blend
from mmclad.models.building import ModelBuilder
from mmclad.runs.check_sets import (
    CheckImage,
    CheckSet,
    Provenance,
    labelled_by_a_person,
    read_check_sets,
    write_check_set,
)
from mmclad.runs.folder import RunFolder
from mmclad.runs.frame_store import Contents, FrameStore
from mmclad.runs.trained import read_trained, write_trained

logger = logging.getLogger(__name__)
PARENT = 'parent'
# Of the files learned-<j>.json. Those of format 1 have no number, and their check images were chosen without labels.
_LEARNED_FORMAT = 2
# Of unlabelled footage, enough is held out to fill a check set, but no less and no more than these shares.
_HELD_FOOTAGE = (0.05, 0.2)
_GIVE_VAL = 'Give labelled images that the model never trained on, with --val-data.'
__all__ = ['DetectionPlan', 'plan_kind']


class DeployedPlan(DetectionPlan):
    """A run on a sample of a user's data, which need not have every class and may be gone by the next command."""

    needs_every_class = False

    @classmethod
    def splits_to_test(
        cls, settings: Settings, folder: RunFolder, hashes: dict[str, str]
    ) -> tuple[EvaluationSpec, list[Split]]:
        if settings.evaluation.split != 'val':
            raise InputError(f'{folder.path} has no test split, only its check sets. Leave out --split.')
        classes = len(settings.scenario.classes)
        return settings.evaluation, [check.as_split(folder, classes) for check in read_check_sets(folder, settings)]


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
        own = OwnPredictions.of(check.frames, [image.learned for image in check.images if image.learned is not None])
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


class UpdatePlan(DeployedPlan):
    """Takes the parent's weights and methods on to one more domain, or to more footage of one that it has."""

    _is_doubtful = False  # whether the held-out frames may have been trained on all the same

    def weight_sources(self, builder: ModelBuilder) -> list[str]:
        return [str(self._parent.model)]

    def first_model(self, builder: ModelBuilder) -> BaseModule:
        return builder.trained(self._parent.model)

    def keep_check_sets(self, row: int, detect: Detect, ranks: Ranks) -> None:
        if row == 0:
            ranks.on_main(partial(write_trained, self._folder, 0, self._trained))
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
        self._parent = parent = RunFolder(str(settings.parent))
        self.parent_id = parent.read_record().id
        if len(self.scenario.tasks) > 1 or settings.joint or settings.first_task_from:
            raise InputError('An update learns one task, and takes neither joint nor first_task_from.')
        (task,) = self.scenario.tasks
        old_classes = parent.read_results()['classes']
        self.class_counts = [len(old_classes), len(settings.scenario.classes)]
        self.labelled = [[], self.scenario.spec.labels_of(task)]
        self.spec = settings.evaluation.model_copy(update=dict(split='val'))
        self.only_predicted = []
        # An update that was stopped must go on with the images that its parent was scored on.
        covers_classes = first_row == 0 or 'format' in read_json(self._folder.learned_file(0))
        self._old = read_check_sets(parent, settings, adds_images=covers_classes)
        self._trained = read_trained(parent, old_classes)
        known = {normalize_name(check.name): check for check in self._old}.get(normalize_name(task.name))
        name = known.name if known else task.name
        self.rows = [PARENT, name]
        self.known = len(self._old)

        if self._separates:
            held_out = self._unseen_val_frames(task, is_new_domain=not known)
            labelled = self._check_frames(labelled_by_a_person(held_out, settings))
        else:
            held_out, labelled = self._val_frames_before_format_3(task, covers_classes)
        footage = self._footage(task, 1, [*self._old_frames, *held_out])
        self._fresh = CheckSet(name, [], Provenance([]))
        if any(len(frame.boxes) for frame in labelled):
            provenance = replace(Provenance.of_task(settings.scenario, task.name), maybe_trained_on=self._is_doubtful)
            self._fresh = CheckSet(name, list(map(CheckImage, labelled)), provenance)
            if known and not known.is_labelled:  # labels judge better than what an earlier model found
                self._old[self._old.index(known)] = replace(self._fresh, images=[])
        elif self._separates and not (known and known.is_labelled):
            if not held_out:
                footage, held_out = self._divided_footage(footage, name)
            unlabelled = map(_without_boxes, spread(held_out, settings.check.size))
            self._fresh = replace(self._fresh, images=list(map(CheckImage, unlabelled)))
        self._arrange_columns(first_row)

        self.stages = [Stage(0, PARENT, TrainingData([]), 1, 0, inherits_from=parent)] if first_row == 0 else []
        if first_row < 2:
            train = self._without_held_out(self._train_splits(0)[0], held_out)
            self.stages.append(self.schedule.stage(1, name, TrainingData(train.frames, unlabelled=footage)))
            checked = (frame for split in self.scored if split.task == name for frame in split.frames)
            self._warn_of_unchecked_classes(train, list(checked))

    def _arrange_columns(self, first_row: int) -> None:
        """The old domains, and then a new one. If an old one is taught again, its fresh images come at its end."""
        name = self._fresh.name
        columns = {check.name: check for check in self._old}
        if name in columns:
            columns[name] = replace(columns[name], images=[*columns[name].images, *self._fresh.images])
        elif self._fresh.images:
            columns[name] = self._fresh
        if self._adds_classes and not (len(columns) > len(self._old) and self._fresh.is_labelled):
            cause = 'Choose another --name.' if len(columns) == len(self._old) and name in columns else _GIVE_VAL
            raise InputError(f'The check images of "{name}" have no labels for new classes. {cause}')
        self.scored = [check.as_split(self._parent, self.class_counts[1]) for check in columns.values()]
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

    def _unseen_val_frames(self, task: TaskSpec, is_new_domain: bool) -> list[Frame]:
        """The labelled frames to hold out, none of which this lineage has trained on or will."""
        if not (task.uses_labels or task.val):
            return []
        (val,) = self.scenario.splits('val')
        check_images([*self.scenario.splits('train'), val])
        offered = len(val.frames)
        checked = [frame for check in self._old if check.is_labelled for frame in check.frames]
        checked_before = divide_new_footage(self.scenario, checked, self._trained.prints)
        if self._adds_classes:  # their new labels make old check images the best ones there are
            val.frames.extend(checked_before)
        if task.val and not val.frames and (is_new_domain or not checked_before):
            cause = 'are in the check set of another domain' if checked_before else 'were trained on before'
            raise InputError(f'All {offered} val images in {val.ann_file} {cause}. {_GIVE_VAL}')
        if val.frames:
            check_boxes([val])
        if not task.val and not self._trained.is_whole:
            # Only a sample of the old training data is known. New footage that has some of it may have more.
            prints = Fingerprints.of(self.scenario.splits('train')[0].frames)
            self._is_doubtful = bool(prints.have_twin(self._trained.prints, View.STILL).any())
        return val.frames

    def _val_frames_before_format_3(self, task: TaskSpec, covers_classes: bool) -> tuple[list[Frame], list[Frame]]:
        """All that such a run held out, and its fresh check images. It knew only its parent's memory."""
        if not (task.uses_labels or task.val):
            return [], []
        if covers_classes:
            widen_hold_out(self.scenario)
        remembered = Contents(FrameStore(self._parent.memory, self.scenario.classes).files())
        checked = Contents(frame.path for frame in self._old_frames)
        (val,) = self.scenario.splits('val')
        check_images([val])
        held_out = [frame for frame in val.frames if frame.path not in remembered]
        offered = held_out if covers_classes else spread(held_out, self._settings.check.size)
        unchecked = [frame for frame in offered if frame.path not in checked]
        return held_out, self._check_frames(unchecked) if covers_classes else unchecked

    def _divided_footage(self, footage: list[Frame], name: str) -> tuple[list[Frame], list[Frame]]:
        """Unlabelled frames to train on, and others by which later updates can tell whether they lose this domain."""
        if not footage:
            return [], []
        fraction = float(np.clip(self._settings.check.size / len(footage), *_HELD_FOOTAGE))
        division = separated(Division(*hold_out(footage, fraction)), 0, fraction, self._trained.prints)
        if not division or not division.train:
            raise InputError(
                f'The footage of "{name}" shows one scene, so none of it can be held out to guard that domain. Give '
                'more footage, or labelled frames with --val-data.'
            )
        return division.train, division.held

    def _without_held_out(self, train: Split, held_out: Sequence[Frame]) -> Split:
        scored = [frame for split in self.scored for frame in split.frames]
        copies = Contents(frame.path for frame in (*held_out, *scored))
        frames = [frame for frame in train.frames if frame.path not in copies]
        if self._separates:
            frames = unseen_frames(frames, Fingerprints.of(self._old_frames))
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
            learned = Detections.read(self._folder.learned_file(column), table)
            images = [CheckImage(image.frame, learned.of_image(index)) for index, image in enumerate(old.images)]
            is_doubtful = old.provenance.maybe_trained_on or bool(fresh and self._is_doubtful)
            provenance = replace(old.provenance, maybe_trained_on=is_doubtful)
            check = CheckSet(old.name, blend(images, fresh, old.rounds), provenance, old.rounds + bool(fresh))
            if fresh or any(image.learned is None for image in old.images):  # it has grown
                check = check.cut_to(self._settings.check.size, len(self.scenario.classes), set(self._fresh.frames))
        write_check_set(self._folder, column, check, self._settings)


def _without_boxes(frame: Frame) -> Frame:
    return frame.only(np.zeros(len(frame.boxes), bool))


# MERGED: One plan for each kind of detection run. No code outside this package asks which kind it is.


def plan_kind(settings: Settings) -> type[DetectionPlan]:
    """The class of plan that a config asks for."""
    if settings.parent:
        return UpdatePlan
    if settings.imported:
        return ImportPlan
    return JointPlan if settings.joint else DetectionPlan
