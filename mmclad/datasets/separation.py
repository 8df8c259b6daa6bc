"""Makes sure that no held-out frame has a twin in training, by holding out whole groups of near-duplicates."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmclad.config.schema import TaskSpec
from mmclad.datasets.frames import Frame, frames_where
from mmclad.datasets.holdout import box_counts, hold_out, hold_out_each_class, shared_tracks
from mmclad.datasets.near_duplicates import Fingerprints, View
from mmclad.datasets.scenario import Scenario
from mmclad.errors import InputError, listing

logger = logging.getLogger(__name__)

# A cut through a long clip may cost this share of the clip, or as many frames as it holds out.
_MOST_LEFT_OUT = 0.1
_LONGEST_GROUP = 1.5  # that is held out whole, as a multiple of the frames that are wanted


@dataclass(frozen=True)
class Division:
    """Frames to train on, and frames to hold out. Those between the two are in neither."""

    train: list[Frame]
    held: list[Frame]


def widen_hold_out(scenario: Scenario) -> None:
    """Where the one task's val split is cut from its training data, give it its share of every class."""
    task = scenario.tasks[0]
    if (fraction := scenario.spec.hold_out) and task.uses_labels and scenario.is_divided(task):
        train, val = _frames_of(scenario, task)
        train[:], val[:] = hold_out_each_class(train, val, fraction, len(scenario.classes))


def separate_splits(scenario: Scenario, is_from_flags: bool = False, trained: Fingerprints | None = None) -> None:
    """Divide each task again where a val frame has a twin in training, or among the images ``trained`` on before.

    This is for the splits that ``hold_out`` cuts, and those that flags name. A config's own stay as it defines them.
    """
    for task in scenario.tasks if scenario.spec.hold_out else ():
        if not (is_from_flags or (task.uses_labels and scenario.is_divided(task))):
            continue
        train, val = _frames_of(scenario, task)
        fraction = scenario.spec.hold_out if scenario.is_divided(task) else None
        division = separated(Division(train, val), len(scenario.classes), fraction, trained)
        if division is None:
            raise InputError(
                f'Every image of "{task.name}" that could be held out is a near-duplicate of one that is trained on, '
                'so its scores would say nothing of other footage. Add other scenes, or give them with --val-data.'
            )
        division = _without_shared_tracks(division, task.name)
        if fraction and not division.held:
            logger.info('No further image of "%s" can be held out: the model has trained on them all.', task.name)
        elif set(division.held) != set(val) or len(division.train) != len(train):
            logger.info(
                'Some val images of "%s" are trained on, now or earlier, or are near-duplicates of such. So others '
                'are held out, in whole groups: %d images, with %d to train on and %d left out.',
                *(task.name, len(division.held), len(division.train)),
                len(train) + len(val) - len(division.held) - len(division.train),
            )
        train[:] = division.train
        val[:] = _with_distinct_ids(division.held)


def divide_new_footage(scenario: Scenario, checked: Sequence[Frame], trained: Fingerprints) -> list[Frame]:
    """Make the splits of an update's one task, and give those of its labelled frames that are ``checked`` already.

    Those are in neither split. No val frame has a twin in training, or among the images ``trained`` on before.
    """
    task = scenario.tasks[0]
    widen_hold_out(scenario)
    digests = Fingerprints.of(checked).digests
    checked_before = []
    for frames in _frames_of(scenario, task):
        is_checked = np.isin(Fingerprints.of(frames).digests, digests)
        checked_before += frames_where(frames, is_checked)
        frames[:] = frames_where(frames, ~is_checked)
    if checked_before:
        logger.info('%d of the images are check images already, and are not trained on.', len(checked_before))
    separate_splits(scenario, is_from_flags=True, trained=trained)
    return checked_before


def separated(
    given: Division, classes: int, fraction: float | None, trained: Fingerprints | None = None
) -> Division | None:
    """A division near the ``given`` one in which no held-out frame has a twin in training. None if there is none.

    With the ``fraction`` that it was cut by, any frame may change sides. Without it, the held-out frames are the
    user's choice and are never trained on. If every candidate was ``trained`` on before, nothing is held out.
    """
    frames = [*given.train, *given.held]
    prints = Fingerprints.of(frames)
    is_given = np.arange(len(frames)) >= len(given.train)
    is_unseen = prints.unseen(trained) if trained else np.ones(len(frames), bool)
    is_held = is_given & is_unseen
    if fraction and not (is_unseen.all() and is_held.any()):
        unseen = frames_where(frames, is_unseen)
        chosen = set(hold_out_each_class(*hold_out(unseen, fraction), fraction, classes)[1] if unseen else ())
        is_held = np.array([frame in chosen for frame in frames])
    may_train = np.ones(len(frames), bool) if fraction else ~is_given
    if not is_held.any():
        return Division(frames_where(frames, may_train), [])

    has_class = box_counts(frames, classes) > 0
    for view in View:
        held, left_out = _Grouping(prints, view, has_class, is_unseen).regrouped(is_held)
        train = may_train & ~held & ~left_out
        least = 1 if view is View.STILL else math.ceil(is_held.sum() / 2)
        if held.sum() >= least and (train.any() or not given.train):
            return Division(frames_where(frames, train), frames_where(frames, held))
    return None


@dataclass(frozen=True)
class _Grouping:
    """Finds the groups of frames that twins link, such as a clip whose frames each look like the next."""

    prints: Fingerprints
    view: View
    has_class: np.ndarray  # by frame and class
    is_unseen: np.ndarray

    def regrouped(self, is_held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """About as many frames to hold out, in whole groups or with a gap around them, and the frames in the gaps."""
        wanted = int(is_held.sum())
        is_grouped = np.zeros(len(is_held), bool)
        seeds = np.flatnonzero(is_held)[self.prints[is_held].have_twin(self.prints[~is_held], View.MOVING)]
        split_groups = [group for group in self._groups(seeds, is_grouped) if not is_held[group].all()]
        held = is_held.copy()
        for group in split_groups:
            held[group] = False
        # The groups with the rarest classes choose first, since nothing else could check those.
        rarity = np.where(self.has_class, self.has_class.sum(0), np.inf).min(1, initial=np.inf)
        split_groups.sort(key=lambda group: (rarity[group].min(), -is_held[group].mean()))
        long_groups = []
        for group in split_groups:
            if not self._fits(group, held, wanted):
                long_groups.append(group)
            elif self._is_needed(group, held, wanted):
                held[group] = True
        left_out = np.zeros(len(held), bool)
        for group in long_groups:
            if (missing := wanted - held.sum()) > 0:
                cut, gap = self._cut(group, group[is_held[group]], missing)
                held[cut] = True
                left_out[gap] = True
        for group in self._groups(np.flatnonzero(self.is_unseen & ~held & ~left_out), is_grouped):
            if 2 * held.sum() >= wanted:
                break
            if self._fits(group, held, wanted) and self._is_needed(group, held, wanted):
                held[group] = True
        # In a crowd, being twins is not quite mutual.
        return held, (left_out | self.prints[held].twins_among(self.prints, self.view)) & ~held

    def _groups(self, seeds: np.ndarray, is_grouped: np.ndarray) -> Iterator[np.ndarray]:
        """The group of each of these frames, from the last one back, unless it is grouped already."""
        return (self._reached(seed, is_grouped) for seed in seeds[::-1] if not is_grouped[seed])

    def _fits(self, group: np.ndarray, held: np.ndarray, wanted: int) -> bool:
        """Whether a group may be held out whole."""
        most = min(2 * wanted, max(len(held) / 2, wanted))
        is_short = len(group) <= _LONGEST_GROUP * wanted and held.sum() + len(group) <= most
        return bool(is_short and self.is_unseen[group].all())

    def _reached(self, start: int, is_taken: np.ndarray) -> np.ndarray:
        """The frames that twins link to one, nearest first. They are marked as taken."""
        rings = [np.array([start])]
        is_taken[start] = True
        while len(rings[-1]) and not is_taken.all():
            rings.append(np.flatnonzero(self.prints[rings[-1]].twins_among(self.prints, self.view) & ~is_taken))
            is_taken[rings[-1]] = True
        return np.concatenate(rings)

    def _is_needed(self, group: np.ndarray, held: np.ndarray, wanted: int) -> bool:
        """Whether frames or one of its classes are still wanted. Each class keeps a training image."""
        classes = self.has_class[group].any(0)
        is_left = ~held
        is_left[group] = False
        is_wanted = held.sum() < wanted or (classes & ~self.has_class[held].any(0)).any()
        return bool(is_wanted and self.has_class[is_left].any(0)[classes].all())

    def _cut(self, group: np.ndarray, given: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """A part of a long group to hold out, and the gap around it: the ``given`` frames, or else one end of it."""
        is_outside = np.ones(len(self.prints), bool)
        is_outside[group] = False
        from_an_end = self._reached(group[-1], is_outside)
        candidates = [given, from_an_end[self.is_unseen[from_an_end]][:count]]
        cuts = [(cut, np.setdiff1d(self._neighbours_of(cut), cut)) for cut in candidates if len(cut)]
        cuts = [
            (cut, gap)
            for cut, gap in cuts
            if len(gap) <= max(len(cut), _MOST_LEFT_OUT * len(group)) and 2 * len(gap) <= len(group) - len(cut)
        ]
        # The given frames cover the classes, so they may have a wider gap.
        narrowest = min((len(gap) for _, gap in cuts), default=0)
        return next(((cut, gap) for cut, gap in cuts if len(gap) <= 2 * narrowest + 1), (given[:0], given[:0]))

    def _neighbours_of(self, rows: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self.prints[rows].twins_among(self.prints, self.view, is_one_clip=True))


def _without_shared_tracks(division: Division, task: str) -> Division:
    """Leave out the held-out frames of objects that are trained on. Ids that are in most frames link no twins."""
    tracks = shared_tracks(division.held, division.train)
    kept = [frame for frame, shared in zip(division.held, tracks, strict=True) if not shared]
    if len(kept) == len(tracks) or 2 * len(kept) < len(tracks):
        return division
    ids = sorted(set().union(*tracks))
    logger.info('Train and val of "%s" share %d track ids (%s).', task, len(ids), listing(ids, 5))
    return replace(division, held=kept)


def _with_distinct_ids(frames: list[Frame]) -> list[Frame]:
    """Frames of two label files may have the same id."""
    if len({frame.id for frame in frames}) == len(frames):
        return frames
    return [replace(frame, id=number) for number, frame in enumerate(frames, 1)]


def _frames_of(scenario: Scenario, task: TaskSpec) -> tuple[list[Frame], list[Frame]]:
    """The scenario's own lists, so that whatever asks for the splits after a change gets the same division."""
    train, val = (scenario.split(task, name) for name in ('train', 'val'))
    assert train and val
    return train.frames, val.frames
