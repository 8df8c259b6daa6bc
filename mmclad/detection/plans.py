"""What a run trains on in turn, and for how long: a task at a time, or all of them jointly."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import accumulate, chain
from typing import Any

from mmengine.model import BaseModule

from mmclad.boxes import Boxes
from mmclad.config.schema import EvaluationSpec, Settings, TaskSpec, TrainSpec, UnlabelledSpec
from mmclad.datasets.checks import check_boxes, check_empty_frames, check_images, check_no_leak
from mmclad.datasets.frames import Frame, distinct_frames
from mmclad.datasets.holdout import ENOUGH, box_counts, covering_sample
from mmclad.datasets.near_duplicates import Fingerprints, unseen_frames
from mmclad.datasets.samplers import TrainingData
from mmclad.datasets.scenario import Scenario, Split
from mmclad.datasets.separation import widen_hold_out
from mmclad.datasets.unlabelled import TeacherLabels, footage_digest, label_folders, unlabelled_frames, without_held_out
from mmclad.detection.held_out import rules_of
from mmclad.engine.distributed import Ranks
from mmclad.engine.trainer import JOINT, Plan
from mmclad.errors import InputError, listing
from mmclad.files.scratch import Scratch
from mmclad.methods import Method
from mmclad.models.building import ModelBuilder
from mmclad.runs.check_sets import (
    CheckImage,
    CheckSet,
    Provenance,
    Trained,
    read_trained,
    write_check_set,
    write_trained,
)
from mmclad.runs.checkpoints import Checkpoint
from mmclad.runs.folder import RunFolder, RunRecord
from mmclad.runs.frame_store import Contents
from mmclad.runs.results import write_taught
from mmclad.runs.run import FinishedRun

logger = logging.getLogger(__name__)

# Runs the detector as it stands, on all ranks.
Detect = Callable[[Sequence[Frame]], list[Boxes]]


@dataclass(frozen=True)
class Stage:
    """What one row trains on, and for how long: a task, or all tasks at once."""

    index: int
    name: str
    data: TrainingData
    epoch_length: int  # in optimizer steps
    steps: int


@dataclass(frozen=True)
class Schedule:
    """Works out how long each task is trained."""

    spec: TrainSpec
    batch_size: int
    is_trial: bool  # then each task has one pass

    def stage(self, index: int, name: str, data: TrainingData) -> Stage:
        """The stage of the task with this index."""
        epoch_length = data.epoch_length(self.batch_size)
        lengths = self.spec.lengths
        length = lengths[min(index, len(lengths) - 1)]
        steps = length if self.spec.max_iters else length * epoch_length
        if self.spec.for_images:
            images = len(data.frames) + len(data.unlabelled)
            # Never fewer: a short task ends before the old domains have recovered from its high rate.
            steps = math.ceil(steps * math.sqrt(max(images / self.spec.for_images, 1)))
        return Stage(index, name, data, epoch_length, epoch_length if self.is_trial and steps else steps)

    def with_data(self, stage: Stage, data: TrainingData) -> Stage:
        """The stage with other data. Replay lengthens an epoch, and so a task whose length is given in epochs."""
        return stage if data == stage.data else self.stage(stage.index, stage.name, data)


class DetectionPlan(Plan):
    """Trains a scenario's tasks in turn. A resumed run does not open the files of those that it has finished."""

    parent: FinishedRun | None = None  # the run that an update starts from, whose model is its first row
    is_trained = False  # whether its first row is the first model as it comes, and so has no stage
    known: int = 1  # how many of the scored splits the first row has learned
    class_counts: list[int]  # for each row, how many of the classes the model has
    labelled: list[list[int]]  # for each row, the labels that its training images have
    stages: list[Stage]  # those that are not finished
    spec: EvaluationSpec
    scored: list[Split]
    only_predicted: list[Split]  # test splits without labels
    broken_rules: tuple[str, ...] = ()  # the challenge's rules that every run of this kind breaks
    needs_every_class = True  # whether some annotation file must list each class
    _knows_all_training = True  # and otherwise the model was trained elsewhere, on more than its task has

    def __init__(self, settings: Settings, resumed: Checkpoint | None) -> None:
        self._settings = settings
        self._folder = RunFolder(settings.work_dir)
        self.schedule = Schedule(settings.train_cfg, settings.train_dataloader.batch_size, bool(settings.limit))
        self._taught: dict[int, list[dict[str, Any]]] = {}  # for a row, the summary of each folder of `label`
        self._rules = rules_of(self._folder, has_begun=resumed is not None)
        self.scenario = Scenario(settings.scenario, settings.limit, keeps_pre_labels=self._rules.keeps_pre_labels)
        if any(task.unlabelled for task in self.scenario.tasks):
            self.broken_rules += ('it learned from unlabelled footage',)
        if resumed is None:
            splits = self.scenario.all_splits(self.needs_every_class)
            check_no_leak(splits)
            check_empty_frames(self.scenario, splits)
        try:
            self._arrange(resumed.task if resumed else 0)
        finally:  # what was left out may be why a split is refused
            self.scenario.warn_of_findings()

    @classmethod
    def check_methods(cls, methods: Sequence[Method]) -> None:
        """Refuse methods that this kind of run cannot have."""

    @classmethod
    def splits_to_test(cls, settings: Settings, run: FinishedRun) -> tuple[EvaluationSpec, list[Split]]:
        """How a finished run of this kind is scored again, and on what."""
        rules = rules_of(run.folder)
        scenario = Scenario(settings.scenario, settings.limit, keeps_pre_labels=rules.keeps_pre_labels)
        is_val = settings.evaluation.split == 'val'
        if settings.public_model:
            widen_hold_out(scenario)
        if is_val:
            rules.separate(scenario, is_from_flags=False)
        spec, splits, _ = scored_splits(scenario, settings.evaluation)
        if scenario.changed_since(run.record.annotation_hashes):
            splits = [replace(split, frames=unseen_frames(split.frames, run.trained.prints)) for split in splits]
        elif is_val and settings.public_model and not scenario.is_divided(scenario.tasks[0]):
            # Flags named this val split, and training may have regrouped it.
            splits = [replace(split, frames=rules.unseen(split.frames, lambda: run.trained.prints)) for split in splits]
        check_boxes(splits)
        scenario.warn_of_findings()
        scenario.warn_if_changed(run.record.annotation_hashes)
        return spec, splits

    @property
    def learned(self) -> list[str]:
        return [split.task for split in self.scored]

    def new_record(self, world_size: int) -> RunRecord:
        by_row = {stage.index: stage.steps for stage in self.stages}
        steps = [by_row.get(row, 0) for row in range(len(self.rows))]
        return RunRecord(steps, self.scenario.annotation_hashes, world_size, parent=self.parent_id)

    def weight_sources(self, builder: ModelBuilder) -> list[str]:
        """Where the first model's weights come from. Empty if they are random."""
        return builder.weight_sources()

    def first_model(self, builder: ModelBuilder) -> BaseModule:
        """The model before the first row."""
        return builder.initial()

    def classes_at(self, task: int, step: int) -> int:
        """How many classes the model has at that place in the run. Its heads grow when a task starts."""
        return self.class_counts[task if step else max(task - 1, 0)]

    def keep_check_sets(self, row: int, detect: Detect, ranks: Ranks) -> None:
        """Store what a row has trained on, and the check sets of the domains that it has just learned."""
        ranks.on_main(partial(self._write_trained, row))
        for column in range(self.known) if row == 0 else [self.known + row - 1]:
            check = self._checked[column]
            found = replace(check, images=list(map(CheckImage, check.frames, detect(check.frames))))
            ranks.on_main(partial(self._keep_check_set, column, found))

    def _keep_check_set(self, column: int, check: CheckSet) -> None:
        write_check_set(self._folder, column, check, self._settings)

    def _write_trained(self, row: int) -> None:
        (data,) = (stage.data for stage in self.stages if stage.index == row)
        prints = Fingerprints.of([*data.frames, *data.unlabelled])
        write_trained(self._folder, row, Trained(prints, self._knows_all_training))
        if summaries := self._taught.get(row):
            taught = [frame for frame in data.frames if frame.is_model_labelled]
            numbered = [replace(frame, id=number) for number, frame in enumerate(taught, 1)]
            write_taught(self._folder, row, numbered, self.scenario.classes, summaries)

    def _arrange(self, first_row: int) -> None:
        scenario = self.scenario
        self._divide()
        self.rows, self.labelled = self._rows()
        self.class_counts = _class_counts(self.labelled, scenario.classes)
        first_task = len(scenario.tasks) if first_row == len(self.rows) else first_row
        train_splits = self._train_splits(first_task)
        self.spec, self.scored, self.only_predicted = scored_splits(scenario, self._settings.evaluation)
        self.stages = self._stages(train_splits, first_task)
        trained = cache(partial(self._all_training, first_row))
        self._checked = {}
        for column, train in enumerate(train_splits, first_task):
            split = scenario.split(scenario.tasks[column], 'val') or self.scored[column]
            self._checked[column] = self._check_set(split, trained)
            self._warn_of_unchecked_classes(train, self._checked[column].frames)

    def _divide(self) -> None:
        """Settle which frames are held out. Splits that flags name get a share of every class."""
        is_from_flags = bool(self._settings.public_model)
        if is_from_flags:
            widen_hold_out(self.scenario)
        self._rules.separate(self.scenario, is_from_flags)

    def _all_training(self, first_row: int) -> Fingerprints:
        """What the finished rows have trained on, and the others will."""
        frames = [frame for stage in self.stages for frame in (*stage.data.frames, *stage.data.unlabelled)]
        finished = [read_trained(self._folder, self.scenario.classes, first_row).prints] if first_row else []
        return Fingerprints.join([*finished, Fingerprints.of(frames)])

    def _check_set(self, split: Split, trained: Callable[[], Fingerprints]) -> CheckSet:
        """A config's split is scored as it stands, but its check set has no twin of a training image if it can."""
        check_images([split])
        unseen = self._rules.unseen(split.frames, trained)
        can_check = any(not frame.crowd.all() for frame in unseen)
        provenance = replace(Provenance.of_task(self.scenario.spec, split.task), maybe_trained_on=not can_check)
        offered = unseen if can_check else split.frames
        frames = covering_sample(offered, self._settings.check.size, len(self.scenario.classes))
        return CheckSet(split.task, list(map(CheckImage, frames)), provenance)

    def _warn_of_unchecked_classes(self, train: Split, checked: Sequence[Frame]) -> None:
        """Name each class that has enough boxes to be learned, and none to be checked."""
        classes = self.scenario.classes
        trained, held = (box_counts(frames, len(classes)).sum(0) for frames in (train.frames, checked))
        if unchecked := [name for label, name in enumerate(classes) if trained[label] >= ENOUGH and not held[label]]:
            logger.warning(
                'The training images of "%s" have %s, but its check images do not, so the gate of an update can guard '
                'that only by what this model finds. Hold out images that have it, or raise check.size.',
                train.task,
                listing(unchecked),
            )

    def _rows(self) -> tuple[list[str], list[list[int]]]:
        """The name of each row, and the labels that its training images have."""
        tasks = self.scenario.tasks
        return [task.name for task in tasks], list(map(self.scenario.spec.labels_of, tasks))

    def _stages(self, splits: Sequence[Split], first_task: int) -> list[Stage]:
        tasks = self.scenario.tasks[len(self.scenario.tasks) - len(splits) :]
        stages = []
        for index, (task, split) in enumerate(zip(tasks, splits, strict=True), first_task):
            footage = self._footage(task, index, self._held_out_frames()) if task.unlabelled else []
            data = TrainingData.of(split.frames, footage)
            if index == 0 and not data.frames and not self._settings.load_from:
                raise InputError(f'The first task, "{task.name}", needs labels, since nothing could label its footage.')
            stages.append(self.schedule.stage(index, split.task, data))
        return stages

    def _held_out_frames(self) -> list[Frame]:
        vals = filter(None, (self.scenario.split(task, 'val') for task in self.scenario.tasks))
        return distinct_frames(frame for split in (*self.scored, *vals) for frame in split.frames)

    def _footage(self, task: TaskSpec, index: int, held_out: Sequence[Frame]) -> list[Frame]:
        """A task's frames that no person has labelled, without those that are held out or nearly so."""
        if not task.unlabelled:
            return []
        frames = unlabelled_frames(task, self.scenario.root, self._scratch.path / str(index), self._settings.limit)
        frames += self._taught_frames(task, task.unlabelled, index)
        self.scenario.annotation_hashes[f'the footage of "{task.name}"'] = footage_digest(frames)
        return (
            without_held_out(frames, [frame for frame in held_out if frame.path.is_file()], task.name) if frames else []
        )

    def _taught_frames(self, task: TaskSpec, spec: UnlabelledSpec, index: int) -> list[Frame]:
        """Those that teachers have labelled, but for any that a person has since."""
        if spec.teachers and not self.parent:
            raise InputError('In a config, have mmclad label write a folder, and name that as the footage.')
        own = [self._folder.teacher_labels] if spec.teachers else []
        folders = list(map(TeacherLabels.read, [*label_folders(spec, self.scenario.root), *own]))
        self._taught[index] = [folder.summary for folder in folders]
        frames = [frame for folder in folders for frame in folder.frames(self.scenario.spec, task)]
        if frames and (train := self.scenario.split(task, 'train')):
            corrected = Contents(frame.path for frame in train.frames if frame.path.is_file())
            frames = [frame for frame in frames if frame.path not in corrected]
        return frames[: self._settings.limit]

    @cached_property
    def _scratch(self) -> Scratch:
        """For the frames of videos. It goes when the plan does, and a resume decodes them again."""
        return Scratch()

    def _train_splits(self, first_task: int) -> list[Split]:
        splits = self.scenario.splits('train', first_task)
        check_images(splits)
        check_boxes(split for split in splits if split.is_labelled)
        return splits


def _class_counts(labelled: Sequence[Sequence[int]], classes: Sequence[str]) -> list[int]:
    brought = list(dict.fromkeys(chain(*labelled)))
    if brought != list(range(len(classes))):
        raise InputError(
            'scenario.classes must be the classes in the order in which the tasks bring them: '
            f'{listing([classes[label] for label in brought], 100)}.'
        )
    return list(accumulate((labels[-1] + 1 for labels in labelled), max))


def scored_splits(scenario: Scenario, spec: EvaluationSpec) -> tuple[EvaluationSpec, list[Split], list[Split]]:
    """How scores are made, on which splits, and the splits without labels that are only predicted."""
    if unlabelled := [split for split in scenario.splits(spec.split) if not split.is_labelled]:
        logger.warning(
            '%s has no labels, so scores are on val. Predictions for test are written.', unlabelled[0].ann_file
        )
        spec = spec.model_copy(update=dict(split='val'))
    scored = scenario.splits(spec.split)
    check_images([*scored, *unlabelled])
    check_boxes(scored)
    return spec, scored, unlabelled


class JointPlan(DetectionPlan):
    """All tasks at once, for the sum of their steps."""

    broken_rules = ('it trained on all tasks at once',)

    @classmethod
    def check_methods(cls, methods: Sequence[Method]) -> None:
        if methods:
            raise InputError('Joint training has no earlier task for a method to keep. Set methods=[].')

    def _arrange(self, first_row: int) -> None:
        if self._settings.first_task_from:
            raise InputError('Leave out first_task_from: joint training has no first task.')
        self.known = len(self.scenario.tasks)
        super()._arrange(first_row)

    def _rows(self) -> tuple[list[str], list[list[int]]]:
        return [JOINT], [sorted(set(chain(*super()._rows()[1])))]

    def _stages(self, splits: Sequence[Split], first_task: int) -> list[Stage]:
        tasks = super()._stages(splits, first_task)
        data = TrainingData(distinct_frames(frame for split in splits for frame in split.frames))
        epoch_length = sum(task.epoch_length for task in tasks)
        steps = sum(task.steps for task in tasks)
        return [Stage(0, JOINT, data, epoch_length, steps)] if tasks else []
