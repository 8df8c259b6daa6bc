"""Measures what an update changed, each figure with its interval, and sets every change against its limit.

A limit that the user set goes by the measured change. A default limit also asks that the fall is no chance, since an
update has dozens of lines, and a rare class swings by ten points from one harmless update to the next.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from mmclad.config.schema import EvaluationSpec
from mmclad.datasets.frames import Frame
from mmclad.datasets.holdout import ENOUGH, box_counts
from mmclad.evaluation.bootstrap import RESAMPLES, Difference, draws, resampled_precision, weighted_sums
from mmclad.evaluation.detections import Detections, Predicted
from mmclad.evaluation.matching import ClassMatches, best_scores
from mmclad.evaluation.operating_points import DEFAULT_MIN_SCORE, f1_score, precision_and_recall
from mmclad.evaluation.precision import iou_thresholds
from mmclad.evaluation.slices import AttributeIndex, Slice, SliceMatcher
from mmclad.evaluation.summary import mean_of_defined
from mmclad.gate.evidence import MEMORY, NEW, OLD, Evidence
from mmclad.gate.limits import AP, F1, KEPT, PRECISION, RECALL, TIGHT_AP, Limits
from mmclad.gate.verdict import FEWEST_BOXES, ChosenThresholds, GateLine, Verdict

# A fall is sure if the score rose in at most this share of the resamples: for a domain, and for one of its classes.
_DOUBT = (0.025, 0.005)
# A domain that falls by so many times its limit fails even if its images are too few to be sure.
_FAR = 5
# A fall of precision or recall by this much confirms a doubtful fall of AP: then new thresholds cannot mend it.
_COLLAPSE = 25.0
_TIGHT_IOU = 0.75
_CONFIDENT = 0.5  # a box is confident from this score, or from its class's threshold if that is lower
_STILL_FOUND = 0.5  # as a share of that score, so that a box which only hovers around it does not count as lost
# The parent has not learned the new footage, so its boxes there may be wrong. A class may lose all but a few.
_MOST_LOST_ON_NEW = 90.0

Thresholds = Mapping[str, float | None]
_Model = TypeVar('_Model')
_Result = TypeVar('_Result')


@dataclass(frozen=True)
class Judged:
    """A verdict, and what it was made from."""

    verdict: Verdict
    evidence: Sequence[Evidence]
    classes: list[str]  # which the evidence's labels are indices of
    spec: EvaluationSpec


def judge(
    evidence: Sequence[Evidence],
    classes: list[str],
    spec: EvaluationSpec,
    limits: Limits,
    thresholds: ChosenThresholds | None = None,
    own_thresholds: ChosenThresholds | None = None,
) -> Verdict:
    """Score the evidence, and set each change against its limit.

    With the parent's ``thresholds``, precision and recall at those are measured too. With the update's own as well,
    each model is judged as it would ship.
    """
    cuts = [chosen.classes if chosen else {} for chosen in (own_thresholds or thresholds, thresholds)]
    unchecked = unchecked_labels(evidence, len(classes))
    boxes = box_counts([frame for part in evidence for frame in part.frames], len(classes)).sum(0)
    unlabelled = set(np.flatnonzero(boxes == 0).tolist())
    lines: list[GateLine] = []
    slice_lines: list[GateLine] = []
    tight_lines: list[GateLine] = []
    threshold_lines: list[GateLine] = []
    shipping_lines: list[GateLine] = []
    kept_lines: list[GateLine] = []
    for part in evidence:
        measurer = _Measurer(part, classes, spec, limits)
        kept_lines += measurer.kept_lines(unchecked, unlabelled, *cuts)
        if not part.is_labelled or part.footage == MEMORY:
            continue
        at_thresholds = list(measurer.threshold_lines(thresholds.classes)) if thresholds else []
        lines += [_confirmed(line, at_thresholds) for line in measurer.whole_lines()]
        slice_lines += measurer.slice_lines()
        tight_lines += measurer.tight_lines()
        threshold_lines += at_thresholds
        shipping_lines += measurer.shipping_lines(*cuts) if thresholds and own_thresholds else []
    return Verdict(
        spec.metric,
        classes,
        limits,
        _with_gains(lines, limits.min_gain),
        rechecked_on={part.domain: part.supplied for part in evidence if part.supplied},
        slice_lines=slice_lines,
        tight_lines=tight_lines,
        threshold_lines=threshold_lines,
        shipping_lines=shipping_lines,
        kept_lines=kept_lines,
        thresholds=thresholds,
        own_thresholds=own_thresholds,
        maybe_trained_on=list(dict.fromkeys(part.domain for part in evidence if _may_be_trained_on(part))),
    )


def side_by_side(function: Callable[[_Model], _Result], models: Sequence[_Model]) -> list[_Result]:
    """A result for each model, from a thread each, since NumPy lets them run at once."""
    with ThreadPoolExecutor(len(models)) as threads:
        return list(threads.map(function, models))


def unchecked_labels(evidence: Sequence[Evidence], classes: int) -> list[int]:
    """The classes of which the old check images have too few boxes to show a loss."""
    frames = [frame for part in evidence if part.footage == OLD for frame in part.frames]
    return np.flatnonzero(box_counts(frames, classes).sum(0) < FEWEST_BOXES).tolist()


@dataclass(frozen=True)
class _Subject:
    """What a line is about, and how much there is of it."""

    measure: str
    name: str | None
    boxes: int
    part: Slice


class _Measurer:
    """Makes the gate's lines for one piece of evidence."""

    def __init__(self, evidence: Evidence, classes: Sequence[str], spec: EvaluationSpec, limits: Limits) -> None:
        self._evidence = evidence
        self._classes = classes
        self._spec = spec
        self._limits = limits
        self._index = AttributeIndex(evidence.frames)
        self._weights = draws('gate', len(evidence.frames), RESAMPLES)
        self._found = [found for found in (evidence.now, evidence.parent, evidence.learned) if found]
        ious = iou_thresholds(spec.metric, classes, spec)
        predicted = [Predicted(evidence.frames, found) for found in self._found]
        self._matchers = side_by_side(lambda part: SliceMatcher(part, self._index, ious, spec.interpolation), predicted)

    def whole_lines(self, part: Slice | None = None) -> list[GateLine]:
        """The mean AP, and then each class's."""
        part = part or Slice()
        return self._class_lines(AP, part, self._average_precision(lambda matcher: matcher.match(part)))

    def slice_lines(self) -> Iterator[GateLine]:
        """The AP of each guarded slice."""
        for part in self._guarded_slices(AP):
            yield from (line for line in self.whole_lines(part) if self._is_guarded(line, AP))

    def tight_lines(self) -> list[GateLine]:
        """The AP at an IoU of 0.75, which shows boxes that have come to fit their objects badly."""
        ious = np.full((1, len(self._classes)), _TIGHT_IOU)
        by_model = self._average_precision(lambda matcher: matcher.matcher.match(ious))
        return [line for line in self._class_lines(TIGHT_AP, Slice(), by_model) if line.boxes]

    def threshold_lines(self, thresholds: Thresholds) -> Iterator[GateLine]:
        """A line for precision and then one for recall: of all that has boxes, and of all that is guarded."""
        cuts = self._cuts(thresholds)
        for part in [Slice(), *self._guarded_slices(PRECISION, RECALL)]:
            # The thresholds are the parent's, so they say nothing of the model that learned the footage.
            now, parent = (self._precision_and_recall(matcher.match(part), cuts) for matcher in self._matchers[:2])
            precision = self._class_lines(PRECISION, part, [now[0], parent[0]], cuts)
            recall = self._class_lines(RECALL, part, [now[1], parent[1]], cuts)
            for pair in zip(precision, recall, strict=True):
                if self._is_guarded(pair[0], PRECISION, RECALL) or (pair[0].boxes and not pair[0].slice):
                    yield from pair

    def shipping_lines(self, own: Thresholds, parents: Thresholds) -> list[GateLine]:
        """The F1 of each model at its own thresholds."""
        by_model = []
        for matcher, thresholds in zip(self._matchers, (own, parents), strict=False):
            by_model.append(f1_score(*self._precision_and_recall(matcher.match(Slice()), self._cuts(thresholds))))
        return [line for line in self._class_lines(F1, Slice(), by_model, self._cuts(own)) if line.boxes]

    def kept_lines(
        self, unchecked: Sequence[int], unlabelled: set[int], own: Thresholds, parents: Thresholds
    ) -> list[GateLine]:
        """How many of the earlier models' confident boxes are still found, for the classes that labels cannot judge.

        In an old domain without labels, a class that is ``unlabelled`` everywhere gets a line even if it has no box.
        """
        evidence = self._evidence
        boxes = box_counts(evidence.frames, len(self._classes)).sum(0)
        labels = [label for label in unchecked if evidence.footage != NEW or boxes[label] < FEWEST_BOXES]
        if evidence.footage == OLD and evidence.provenance:
            labels += [label for label, name in enumerate(self._classes) if name not in evidence.provenance.classes]
        if not labels:
            return []
        counts = [self._confident_and_kept(earlier, own, parents) for earlier in self._found[1:]]
        subjects: dict[str | None, list[int]] = {self._classes[label]: [label] for label in sorted(labels)}
        if evidence.footage == OLD and not evidence.is_labelled:
            subjects = {None: list(range(len(self._classes)))} | subjects
        lines = []
        for name, columns in subjects.items():
            totals = [weighted_sums(self._weights, by_image[:, :, columns].sum(2).T) for by_image in counts]
            with np.errstate(invalid='ignore'):
                shares = [100 * total[:, 1] / total[:, 0] for total in totals]
            most = max(int(total[0, 0]) for total in totals)
            # Beside a model with enough confident boxes, the few of the other must not decide.
            least = min(most, FEWEST_BOXES)
            shares = [
                share if total[0, 0] >= least else share * np.nan for share, total in zip(shares, totals, strict=True)
            ]
            if most or not name or (None in subjects and columns[0] in unlabelled):
                pairs = [(share * 0 + 100, share) for share in shares]
                lines.append(self._line(_Subject(KEPT, name, most, Slice()), pairs))
        return lines

    def _average_precision(self, matches_of: Callable[[SliceMatcher], list[ClassMatches]]) -> list[np.ndarray]:
        """That of each model, by draw and class."""

        def of_model(matcher: SliceMatcher) -> np.ndarray:
            return resampled_precision(matches_of(matcher), self._weights, self._spec.interpolation)

        return side_by_side(of_model, self._matchers)

    def _confident_and_kept(self, earlier: Detections, own: Thresholds, parents: Thresholds) -> np.ndarray:
        """By image and class: an earlier model's confident boxes, and those of them that the update still finds."""
        confident_from, found_from = (
            np.array([min(thresholds.get(name) or _CONFIDENT, _CONFIDENT) for name in self._classes])
            for thresholds in (parents, own)
        )
        confident = earlier.above(confident_from)
        confident = confident.only(confident.images.argsort(kind='stable'))
        frames = [_with_boxes(frame, confident, image) for image, frame in enumerate(self._evidence.frames)]
        is_kept = best_scores(frames, self._evidence.now) >= _STILL_FOUND * found_from[confident.labels]
        counts = np.zeros((2, len(frames), len(self._classes)), np.int64)
        np.add.at(counts[0], (confident.images, confident.labels), 1)
        np.add.at(counts[1], (confident.images, confident.labels), is_kept)
        return counts

    def _guarded_slices(self, *measures: str) -> list[Slice]:
        """A domain whose images are known to have other attributes has nothing of such a slice to lose."""
        parts = dict.fromkeys(guard.part for guard in self._limits.guards if guard.slice and guard.measure in measures)
        index = self._index
        return [part for part in parts if index.images_of(part).any() or not part.attributes.keys() <= set(index.keys)]

    def _is_guarded(self, line: GateLine, *measures: str) -> bool:
        return any(self._limits.of(measure, line.name, line.slice) is not None for measure in measures)

    def _cuts(self, thresholds: Thresholds) -> list[float]:
        return [thresholds.get(name) or DEFAULT_MIN_SCORE for name in self._classes]

    def _precision_and_recall(self, matches: Sequence[ClassMatches], cuts: Sequence[float]) -> np.ndarray:
        """Both in percent, by draw of the images and by class."""
        pairs = [precision_and_recall(found, cut, self._weights) for found, cut in zip(matches, cuts, strict=True)]
        return 100 * np.stack(pairs, axis=-1)

    def _class_lines(
        self, measure: str, part: Slice, by_model: Sequence[np.ndarray], cuts: Sequence[float] = ()
    ) -> list[GateLine]:
        """The mean's line and then each class's, from the scores by draw and class of the update and earlier models."""
        boxes = [int(found.objects.sum()) for found in self._matchers[0].match(part)]
        now, *earlier = ([mean_of_defined(scores), *scores.T] for scores in by_model)
        lines = []
        for at, (name, count) in enumerate(zip([None, *self._classes], [sum(boxes), *boxes], strict=True)):
            line = self._line(_Subject(measure, name, count, part), [(before[at], now[at]) for before in earlier])
            lines.append(replace(line, threshold=cuts[at - 1]) if name and cuts else line)
        return lines

    def _line(self, subject: _Subject, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> GateLine:
        """A judged line. Each pair has an earlier model's score and the update's, on every draw of the images."""
        evidence = self._evidence
        since_parent, *since_learned = (Difference.between(*pair) for pair in pairs)
        line = GateLine(
            evidence.domain,
            evidence.footage,
            subject.name,
            images=int(self._index.images_of(subject.part).sum()),
            boxes=subject.boxes,
            since_parent=since_parent,
            since_learned=since_learned[0] if since_learned else None,
            max_drop=None,
            measure=subject.measure,
            slice=str(subject.part) or None,
        )
        limit = self._limits.of(line.measure, line.name, line.slice)
        if limit is not None and (line.name or line.footage == OLD):
            return _by_set_limit(line, limit)
        limit = self._limits.default(line.measure, line.name)
        if limit is None or line.slice or not line.boxes:
            return line
        if line.measure == KEPT and line.footage == NEW:
            limit = max(limit, _MOST_LOST_ON_NEW)
        return _by_default_limit(line, limit, [after - before for before, after in pairs])


def _by_set_limit(line: GateLine, limit: float) -> GateLine:
    failed = line.drop > limit
    is_surely_below = any(gap.high is not None and gap.high < -limit for gap in line.gaps)
    is_surely_above = all(gap.low is not None and gap.low >= -limit for gap in line.gaps)
    is_sure = line.boxes and line.images >= ENOUGH and (is_surely_below if failed else is_surely_above)
    return replace(line, max_drop=limit, failed=failed, too_small=not is_sure)


def _by_default_limit(line: GateLine, limit: float, changes: Sequence[np.ndarray]) -> GateLine:
    # No update keeps every box, so a sure loss of some is no news.
    margin = limit / 2 if line.measure == KEPT else 0
    doubt = _DOUBT[line.name is not None]
    is_sure = line.boxes >= FEWEST_BOXES and any(
        change[0] < -limit and (change[1:] >= -margin).sum() <= doubt * np.isfinite(change[1:]).sum()
        for change in changes
    )
    is_domain = line.measure == AP and not line.name
    failed = is_sure or (is_domain and line.drop > _FAR * limit)
    too_small = _by_set_limit(line, limit).too_small if is_domain else line.drop > limit
    is_doubtful = not is_sure and (too_small or line.drop > limit)
    return replace(line, max_drop=limit, is_default=True, failed=bool(failed), too_small=is_doubtful)


def _confirmed(line: GateLine, at_thresholds: Sequence[GateLine]) -> GateLine:
    """Fail a doubtful fall of AP past its default limit, if precision or recall collapsed with it."""
    if line.failed or not line.is_default or line.boxes < ENOUGH or line.drop <= (line.max_drop or 0):
        return line
    same_subject = [other for other in at_thresholds if other.target == line.target]
    has_collapsed = any(other.drop > _COLLAPSE and (other.since_parent.high or 0) < 0 for other in same_subject)
    return replace(line, failed=True, too_small=False) if has_collapsed else line


def _with_gains(lines: Sequence[GateLine], min_gain: Mapping[str, float]) -> list[GateLine]:
    """Fail a domain that gained less than was demanded. Where it has new footage, that must show the gain."""
    means = {line.domain: line for line in sorted(lines, key=lambda line: line.footage == NEW) if not line.name}
    judged = list(lines)
    for domain, points in min_gain.items():
        line = means[domain]
        gap = line.since_parent
        has_failed = line.failed or gap.difference is None or gap.difference < points
        is_doubtful = line.too_small or (gap.low or 0) < points <= (gap.high or 0)
        judged[lines.index(line)] = replace(line, min_gain=points, failed=has_failed, too_small=is_doubtful)
    return judged


def _with_boxes(frame: Frame, found: Detections, image: int) -> Frame:
    boxes = found.of_image(image)
    return Frame(frame.id, frame.path, frame.size, {}, boxes.xywh, boxes.labels, np.zeros(len(boxes), bool))


def _may_be_trained_on(evidence: Evidence) -> bool:
    return evidence.provenance is not None and evidence.provenance.maybe_trained_on
