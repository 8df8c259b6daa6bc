"""Decides who labels each class: the teachers that are better at it than the student, or else the student."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmclad.boxes import Boxes
from mmclad.datasets.frames import Frame
from mmclad.labelling.calibration import ScoreCurves, Trial
from mmclad.labelling.fusion import fuse, one_class_each

_FAINTEST = 0.02  # a box with a lower chance of being right changes no label
_WORTH_FUSING = 1.0  # the points of AP that a further voice must add
# Labelled images are of the student's own domains, so they flatter it. The footage shows who is blind in the new one.
_LIKELY = 0.3  # the chance from which a box there is counted
_BLIND = 0.5  # finding under this share of what the best finds there
_CLEARLY_MORE = 1.25
_FEW = 2  # objects, by which two counts may differ by chance


@dataclass(frozen=True, eq=False)
class Member:
    """A detector that may have a say. Its labels are those of the classes to label."""

    name: str
    knows: np.ndarray  # whether it can find each class
    detect: Callable[[Sequence[Path]], list[Boxes]]
    even_odds_at: float = 0.5  # the score at which its kind of model is usually right half of the time


@dataclass(frozen=True)
class Panel:
    """The members that label, with all that turns their boxes into one set of calibrated ones."""

    curves: Mapping[Member, ScoreCurves]
    speakers: np.ndarray  # whether each member (rows) has a say on each class (columns)
    fused_curves: ScoreCurves
    trial: Trial  # of the final boxes

    @classmethod
    def choose(
        cls, teachers: Sequence[Member], student: Member | None, labelled: Sequence[Frame], sample: Sequence[Path]
    ) -> 'Panel':
        """Try all members on the ``labelled`` frames, and on a ``sample`` of the footage."""
        members = [*teachers, *filter(None, [student])]
        audition = _Audition(members, labelled, sample if len(members) > 1 else [])
        speakers = audition.speakers(has_student=student is not None)
        fused = audition.fused(speakers)
        fused_curves = ScoreCurves.fit(audition.trial(fused))
        trial = audition.trial([one_class_each(fused_curves(found)) for found in fused])
        rows = np.flatnonzero(speakers.any(1))
        return cls({members[row]: audition.curves[row] for row in rows}, speakers[rows], fused_curves, trial)

    def __call__(self, images: Sequence[Path]) -> list[Boxes]:
        """The boxes in each image. A score is the chance that its box is right."""
        by_member = [_calibrated(member.detect(images), curves) for member, curves in self.curves.items()]
        fused = (fuse(opinions, self.speakers) for opinions in zip(*by_member, strict=True))
        return [one_class_each(self.fused_curves(found).above(_FAINTEST)) for found in fused]

    def describe(self, label: int) -> dict[str, Any]:
        """Who labels a class, from which score, and how well on the labelled images."""
        threshold = float(self.trial.thresholds[label])
        precision, recall = self.trial.precision_and_recall(label, threshold)
        names = [member.name for member, speaks in zip(self.curves, self.speakers, strict=True) if speaks[label]]
        objects = int(self.trial.objects[label])
        return dict(labelled_by=names, threshold=threshold, precision=precision, recall=recall, measured_on=objects)


class _Audition:
    """What each member finds on the labelled frames, and how much on the footage. Tables have a row for each."""

    def __init__(self, members: Sequence[Member], labelled: Sequence[Frame], sample: Sequence[Path]) -> None:
        self._frames = labelled
        self._knows = np.array([member.knows for member in members])
        self._classes = self._knows.shape[1]
        self.curves = []
        self._found = []
        expected = []
        for member in members:
            raw = member.detect([frame.path for frame in labelled])
            curves = ScoreCurves.fit(self.trial(raw), member.even_odds_at)
            self.curves.append(curves)
            self._found.append(_calibrated(raw, curves))
            likely = Boxes.join(_calibrated(member.detect(sample), curves)).above(_LIKELY)
            expected.append(np.bincount(likely.labels, likely.scores, self._classes))
        self._expected_hits = np.array(expected)

    def trial(self, found: Sequence[Boxes]) -> Trial:
        """That of some boxes for each labelled frame."""
        return Trial.of(self._frames, found, self._classes)

    def fused(self, speakers: np.ndarray) -> list[Boxes]:
        """The boxes on each labelled frame, if these members have a say."""
        return [fuse(opinions, speakers) for opinions in zip(*self._found, strict=True)]

    def speakers(self, has_student: bool) -> np.ndarray:
        """Who has a say on each class. The student is the last member."""
        trials = list(map(self.trial, self._found))
        is_measured = trials[0].is_measured
        scores = np.array([trial.average_precision for trial in trials])
        hits = self._expected_hits
        can_see = self._knows & (hits + _FEW >= _BLIND * hits.max(0))
        may_teach = np.where(is_measured, can_see, self._knows)
        if has_student:
            is_better = (scores > scores[-1]) | (hits > _CLEARLY_MORE * hits[-1] + _FEW)
            may_teach &= is_better | ~is_measured | ~self._knows[-1]
            may_teach[-1] = False

        # The best teacher comes first, and others join it only where the labelled frames show that they help.
        is_best = np.arange(len(scores))[:, None] == np.where(may_teach, scores, -1).argmax(0)
        speakers = may_teach & (is_best | ~is_measured)
        is_taught = speakers.any(0)
        may_join = may_teach.copy()
        if has_student:
            speakers[-1] = self._knows[-1] & ~is_taught
            may_join[-1] = can_see[-1] & is_taught & is_measured
        for row in np.flatnonzero((may_join & ~speakers).any(1)):
            joined = speakers.copy()
            joined[row] |= may_join[row]
            before, after = (self.trial(self.fused(table)).average_precision for table in (speakers, joined))
            speakers = np.where(after - before >= _WORTH_FUSING, joined, speakers)
        return speakers


def _calibrated(found: Sequence[Boxes], curves: ScoreCurves) -> list[Boxes]:
    return [curves(boxes).above(_FAINTEST) for boxes in found]
