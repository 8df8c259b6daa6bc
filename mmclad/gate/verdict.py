"""The gate's verdict on a new model, and its file ``gate.json``."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from mmclad.datasets.holdout import ENOUGH
from mmclad.evaluation.bootstrap import Difference
from mmclad.files import check_format, read_json, write_json
from mmclad.gate.evidence import NEW, OLD
from mmclad.gate.limits import AP, Limits, target_text
from mmclad.gate.review import Review
from mmclad.results import Gate
from mmclad.runs import migrate
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun

GATE_FORMAT = 4
# A class is named if it falls by more than this many points, even where a domain may fall further.
NOTABLE_DROP = 5.0
FEWEST_BOXES = 5  # on fewer, no change is sure
BETTER = 'better'
WORSE = 'worse'
UNCHANGED = 'not surely changed'
NOT_MEASURED = 'not measured'
_OTHER_LINES = ('slice_lines', 'tight_lines', 'threshold_lines', 'shipping_lines', 'kept_lines')


@dataclass(frozen=True)
class ChosenThresholds:
    """Each class's threshold, the rule that chose them, and what the user must know of that choice."""

    rule: str
    classes: dict[str, float | None]
    notes: list[str]


@dataclass(frozen=True)
class GateLine:
    """The scores on one domain's old or new footage, for one class or, without a ``name``, for all."""

    domain: str
    footage: str
    name: str | None
    images: int
    boxes: int
    since_parent: Difference
    since_learned: Difference | None
    max_drop: float | None
    is_default: bool = False  # no flag set its limit
    failed: bool = False
    too_small: bool = False
    measure: str = AP
    slice: str | None = None
    threshold: float | None = None  # at which the update's precision, recall or F1 of a class was measured
    min_gain: float | None = None

    @property
    def gaps(self) -> list[Difference]:
        """The comparisons that could be made."""
        return [gap for gap in (self.since_parent, self.since_learned) if gap and gap.difference is not None]

    @property
    def drop(self) -> float:
        """How many points the score fell in the worse comparison, or 0."""
        return max([0.0, *(-(gap.difference or 0) for gap in self.gaps)])

    @property
    def change(self) -> str:
        """What became of the score since the parent."""
        if self.boxes >= FEWEST_BOXES and (self.since_parent.low or 0) > 0:
            return BETTER
        is_sure = self.boxes >= FEWEST_BOXES and (self.since_parent.high or 0) < 0
        return WORSE if is_sure or (self.failed and self.drop > (self.max_drop or 0)) else UNCHANGED

    @property
    def lacks_gain(self) -> bool:
        """Whether it rose by less than was demanded."""
        return self.min_gain is not None and (self.since_parent.difference or 0) < self.min_gain

    @property
    def has_set_limit(self) -> bool:
        """Whether a flag set its limit."""
        return self.max_drop is not None and not self.is_default

    @property
    def place(self) -> str:
        """The domain, marked if this is the footage that the update brought."""
        return self.domain + (' (new)' if self.footage == NEW else '')

    @property
    def target(self) -> str:
        """Its class and slice, as in "person@small". It is empty for the mean on all objects."""
        return target_text(self.name, self.slice)

    @property
    def label(self) -> str:
        """Its target, and its measure unless that is AP, as in "recall of person"."""
        return self.target if self.measure == AP else f'{self.measure} of {self.target}'.removesuffix(' of ')

    @property
    def subject(self) -> str:
        """What the line is about, as in "person in day"."""
        return f'{self.label} in {self.place}' if self.label else self.place


@dataclass(frozen=True)
class Verdict:
    """What the gate found. It has a line for every class in every labelled domain, also for those without boxes."""

    metric: str
    classes: list[str]
    limits: Limits
    lines: Sequence[GateLine]
    rechecked_on: dict[str, str] = field(default_factory=dict)  # labels that were supplied after training
    slice_lines: Sequence[GateLine] = ()
    tight_lines: Sequence[GateLine] = ()
    threshold_lines: Sequence[GateLine] = ()  # in pairs: precision, and then recall
    shipping_lines: Sequence[GateLine] = ()
    kept_lines: Sequence[GateLine] = ()
    thresholds: ChosenThresholds | None = None  # the parent's
    own_thresholds: ChosenThresholds | None = None
    maybe_trained_on: list[str] = field(default_factory=list)  # the domains whose check images may have been
    earlier: list[dict[str, Any]] = field(default_factory=list)  # summaries of earlier verdicts on the same model
    is_update: bool = True  # and otherwise any two models are compared, with no new domain
    dropped_classes: list[str] = field(default_factory=list)  # the old model's, which the new one lacks
    review: Review | None = None  # what a person's answers showed

    @property
    def failed_lines(self) -> list[GateLine]:
        """The lines of any measure that fell past their limit."""
        return [line for line in (*self.lines, *self._other_lines) if line.failed]

    @property
    def passed(self) -> bool:
        """Whether nothing that was measured is past its limit."""
        return not self.failures

    @property
    def failures(self) -> list[str]:
        """The subject of all that failed."""
        return [*(line.subject for line in self.failed_lines), *(self.review.failures if self.review else ())]

    @property
    def listed_lines(self) -> list[GateLine]:
        """The lines that have a score or a limit."""
        return [line for line in self.lines if line.boxes or line.max_drop is not None]

    @property
    def reservations(self) -> dict[str, list[GateLine]]:
        """What ``passed`` does not vouch for, by kind."""
        guarded = [*self.lines, *(line for line in self._other_lines if line.has_set_limit)]
        measured = [line for line in guarded if line.boxes]
        notable = min(self.limits.domain, NOTABLE_DROP)
        unguarded = [line for line in measured if line.name and not line.has_set_limit and not line.failed]
        doubtful = [line for line in self._other_lines if line.is_default and line.too_small]
        return dict(
            unguarded_falls=[line for line in unguarded if line.drop > notable],
            falls_at_thresholds=list(filter(_is_notable_at_threshold, self.threshold_lines)),
            not_measured=[line for line in (*guarded, *self.kept_lines) if not line.boxes],
            too_few_boxes=[line for line in measured if line.target and line.boxes < ENOUGH],
            uncertain=[line for line in measured if line.too_small] + doubtful,
            without_labels=[line for line in self.kept_lines if line.boxes and not line.name],
        )

    @property
    def replace_thresholds(self) -> bool:
        """Whether the thresholds in use would lose objects, or add false ones, with the new model."""
        return bool(self.reservations['falls_at_thresholds'])

    @property
    def new_line(self) -> GateLine | None:
        """The mean AP on the new footage, if any of that was scored."""
        return next((line for line in self.lines if line.footage == NEW and not line.name and line.boxes), None)

    @property
    def gain_measured(self) -> bool:
        """Whether any of the new footage was scored, or a person has answered questions."""
        return self.new_line is not None or self.review is not None

    @property
    def new_domain(self) -> str:
        """What became of the new domain."""
        if line := self.new_line:
            return line.change
        if not self.review:
            return NOT_MEASURED
        return BETTER if self.review.has_gained else (WORSE if self.review.has_lost else UNCHANGED)

    @property
    def outcome(self) -> str:
        """The verdict in words. A bare "passed" means that there is no reservation."""
        if not self.passed:
            return 'failed'
        lacks_gain = self.is_update and not self.gain_measured
        is_review_open = self.review and (self.review.more_answers or self.review.false_alarms.low > 0)
        doubts = (*self.reservations.values(), self.maybe_trained_on, self.dropped_classes, lacks_gain, is_review_open)
        has_reservations = any(doubts)
        return 'passed with reservations' if has_reservations else 'passed'

    @property
    def summary(self) -> dict[str, Any]:
        """What is kept of it when a later verdict takes its place."""
        return dict(
            passed=self.passed,
            verdict=self.outcome,
            failed=self.failures,
            max_drop=asdict(self.limits),
            threshold_rule=self.thresholds and self.thresholds.rule,
            rechecked_on=self.rechecked_on,
        )

    def after(self, earlier: 'Verdict | None') -> 'Verdict':
        """This verdict, with the record of those before it. The same verdict again adds nothing."""
        if earlier is None:
            return self
        replaced = [] if earlier.summary == self.summary else [earlier.summary]
        return replace(self, earlier=[*earlier.earlier, *replaced])

    def as_json(self) -> Gate:
        """The content of ``gate.json``."""
        reservations = {kind: list(map(_reservation, lines)) for kind, lines in self.reservations.items()}
        return Gate(
            format=GATE_FORMAT,
            passed=self.passed,
            verdict=self.outcome,
            is_update=self.is_update,
            new_domain=self.new_domain,
            gain_measured=self.gain_measured,
            replace_thresholds=self.replace_thresholds,
            **reservations,
            maybe_trained_on=self.maybe_trained_on,
            metric=self.metric,
            classes=self.classes,
            max_drop=asdict(self.limits),
            rechecked_on=self.rechecked_on,
            earlier=self.earlier,
            dropped_classes=self.dropped_classes,
            review=self.review and asdict(self.review),
            lines=list(map(asdict, self.listed_lines)),
            **{kind: list(map(asdict, getattr(self, kind))) for kind in _OTHER_LINES},
            thresholds=self.thresholds and asdict(self.thresholds),
            own_thresholds=self.own_thresholds and asdict(self.own_thresholds),
        )

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> 'Verdict':
        """The verdict that ``as_json`` gave."""
        parts: dict[str, Any] = {kind: list(map(_line, content[kind])) for kind in _OTHER_LINES}
        parts |= {key: content[key] and ChosenThresholds(**content[key]) for key in ('thresholds', 'own_thresholds')}
        parts |= {key: content[key] for key in ('rechecked_on', 'maybe_trained_on', 'earlier', 'is_update')}
        parts |= dict(dropped_classes=content['dropped_classes'])
        parts |= dict(review=content['review'] and Review.from_json(content['review']))
        lines = _with_unlisted(content['lines'], content['classes'])
        return cls(content['metric'], content['classes'], Limits.from_json(content['max_drop']), lines, **parts)

    @property
    def _other_lines(self) -> list[GateLine]:
        return [line for kind in _OTHER_LINES for line in getattr(self, kind)]


def _is_notable_at_threshold(line: GateLine) -> bool:
    """The thresholds were fitted to the parent on these very images, so only a fall that is sure counts."""
    is_sure = line.boxes >= ENOUGH and (line.since_parent.high or 0) < 0
    return bool(line.name) and line.footage == OLD and line.max_drop is None and line.drop > NOTABLE_DROP and is_sure


def write_verdict(folder: RunFolder, verdict: Verdict) -> None:
    """Write ``gate.json``. The report is removed first, so that a crash cannot leave it with an earlier verdict."""
    folder.report.unlink(missing_ok=True)
    write_json(folder.gate, verdict.as_json(), indent=1)


def read_verdict(run: FinishedRun) -> Verdict | None:
    """The stored verdict, or None if the gate has not judged the run."""
    if not run.folder.gate.is_file():
        return None
    content = read_json(run.folder.gate)
    check_format(content, GATE_FORMAT, run.folder.gate)
    return Verdict.from_json(migrate.verdict(content, run))


def _with_unlisted(listed: Sequence[dict[str, Any]], classes: Sequence[str]) -> list[GateLine]:
    """A line for every class in every domain. One with neither boxes nor a limit is not stored."""
    stored = {(line['domain'], line['footage'], line['name']): line for line in listed}
    unscored = Difference(None, None, None, None, None)
    lines = []
    for (domain, footage), images in {key[:2]: line['images'] for key, line in stored.items()}.items():
        for name in [None, *classes]:
            if line := stored.get((domain, footage, name)):
                lines.append(_line(line))
            else:
                since_learned = unscored if footage == OLD else None
                lines.append(GateLine(domain, footage, name, images, 0, unscored, since_learned, None))
    return lines


def _reservation(line: GateLine) -> dict[str, Any]:
    entry = dict(domain=line.domain, footage=line.footage, name=line.name, boxes=line.boxes)
    return entry | (dict(measure=line.measure, slice=line.slice) if line.slice or line.measure != AP else {})


def _line(stored: dict[str, Any]) -> GateLine:
    gaps: dict[str, Any] = {key: stored[key] and Difference(**stored[key]) for key in ('since_parent', 'since_learned')}
    return GateLine(**stored | gaps)
