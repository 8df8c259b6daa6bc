"""Which frames a run holds out, so that none of them has a twin in its training, or in that of an ancestor."""

from collections.abc import Callable, Sequence

import numpy as np

from mmclad.config.schema import Settings, normalize_name
from mmclad.datasets.checks import check_boxes, check_images
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import covering_sample, hold_out, spread
from mmclad.datasets.near_duplicates import Fingerprints, View, unseen_frames
from mmclad.datasets.scenario import Scenario
from mmclad.datasets.separation import Division, divide_new_footage, separate_splits, separated
from mmclad.errors import InputError
from mmclad.runs import migrate
from mmclad.runs.check_data import labelled_by_a_person
from mmclad.runs.check_sets import CheckSet
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun

GIVE_VAL = 'Give labelled images that the model never trained on, with --val-data.'
# Of unlabelled footage, enough is held out to fill a check set, but no less and no more than these shares.
_HELD_FOOTAGE = (0.05, 0.2)


class HoldOutRules:
    """Whole groups of near-duplicates go to one side."""

    keeps_pre_labels = False  # whether the untouched boxes of `select` count as labels
    covers_classes = True  # whether supplied images join a check set that lacks a class

    def separate(self, scenario: Scenario, is_from_flags: bool) -> None:
        """Regroup a scenario's train and val splits."""
        separate_splits(scenario, is_from_flags)

    def unseen(self, frames: list[Frame], others: Callable[[], Fingerprints]) -> list[Frame]:
        """The frames that have no twin among the others."""
        return unseen_frames(frames, others())

    def divide_labels(
        self, scenario: Scenario, settings: Settings, parent: FinishedRun, old: Sequence[CheckSet]
    ) -> tuple[list[Frame], list[Frame], bool]:
        """An update's held-out frames, its fresh check images, and whether those may have been trained on after all."""
        (task,) = scenario.tasks
        (train,) = scenario.splits('train')
        (val,) = scenario.splits('val')
        check_images([train, val])
        offered = len(val.frames)
        checked = [frame for check in old if check.is_labelled for frame in check.frames]
        checked_before = divide_new_footage(scenario, checked, parent.trained.prints)
        if len(scenario.classes) > len(parent.classes):  # their new labels make old check images the best there are
            val.frames.extend(checked_before)
        is_new_domain = normalize_name(task.name) not in map(normalize_name, parent.domains)
        if task.val and not val.frames and (is_new_domain or not checked_before):
            cause = 'are in the check set of another domain' if checked_before else 'were trained on before'
            raise InputError(f'All {offered} val images in {val.ann_file} {cause}. {GIVE_VAL}')
        if val.frames:
            check_boxes([val])
        is_doubtful = False
        if not task.val and not parent.trained.is_whole:
            # Only a sample of the old training data is known. New footage that has some of it may have more.
            is_doubtful = bool(Fingerprints.of(train.frames).have_twin(parent.trained.prints, View.STILL).any())
        fresh = covering_sample(labelled_by_a_person(val.frames, settings), settings.check.size, len(scenario.classes))
        return val.frames, fresh, is_doubtful

    def divide_footage(
        self, footage: list[Frame], held_out: list[Frame], settings: Settings, parent: FinishedRun
    ) -> tuple[list[Frame], list[Frame]]:
        """Unlabelled frames to train on, and others by which later updates can tell whether they lose this domain."""
        if footage and not held_out:
            fraction = float(np.clip(settings.check.size / len(footage), *_HELD_FOOTAGE))
            classes = len(settings.scenario.classes)
            division = separated(Division(*hold_out(footage, fraction)), classes, fraction, parent.trained.prints)
            if not division or not division.train:
                raise InputError(
                    f'The footage of "{settings.scenario.tasks[0].name}" shows one scene, so none of it can be held '
                    'out to guard that domain. Give more footage, or labelled frames with --val-data.'
                )
            footage = division.train
            held_out = division.held
        return footage, [
            frame.only(np.zeros(len(frame.boxes), bool)) for frame in spread(held_out, settings.check.size)
        ]


def rules_of(folder: RunFolder, has_begun: bool = True) -> HoldOutRules | migrate.EarlierHoldOut:
    """The rules that a run began with."""
    return (has_begun and migrate.hold_out_rules(folder)) or HoldOutRules()
