"""The gate's verdict on an update, and its file ``gate.json``."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from mmclad.datasets.coverage import ENOUGH, box_counts
from mmclad.evaluation.bootstrap import Difference
from mmclad.files import check_format, read_json, write_json
from mmclad.gate.limits import AP, Guard, Limits, target_text
from mmclad.runs.folder import RunFolder
from mmclad.runs.stored_predictions import read_truth

GATE_FORMAT = 3  # format 2 had no slices or thresholds, and format 1 no reservations either
# A class without a limit is named if it falls by more than this many points, even where a domain may fall further.
NOTABLE_DROP = 5.0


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
    failed: bool = False
    too_small: bool = False
    measure: str = AP
    slice: str | None = None
    threshold: float | None = None  # at which a class's precision or recall was measured

    @property
    def gaps(self) -> list[Difference]:
        """The comparisons that could be made."""
        return [gap for gap in (self.since_parent, self.since_learned) if gap and gap.difference is not None]

    @property
    def drop(self) -> float:
        """How many points the score fell in the worse comparison, or 0."""
        return max([0.0, *(-(gap.difference or 0) for gap in self.gaps)])

    @property
    def place(self) -> str:
        """The domain, marked if this is the footage that the update brought."""
        return self.domain + (' (new)' if self.footage == 'new' else '')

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
    """What the gate found. It has a line for every class in every domain, also for those without boxes."""

    metric: str
    limits: Limits
    lines: Sequence[GateLine]
    rechecked_on: dict[str, str] = field(default_factory=dict)  # check data that was supplied after training
    slice_lines: Sequence[GateLine] = ()
    threshold_lines: Sequence[GateLine] = ()  # in pairs: precision, and then recall
    thresholds: ChosenThresholds | None = None  # the parent's

    @property
    def failed_lines(self) -> list[GateLine]:
        """The lines of any measure that fell by more than their limit."""
        return [line for line in (*self.lines, *self.slice_lines, *self.threshold_lines) if line.failed]

    @property
    def passed(self) -> bool:
        """Whether nothing that was measured fell by more than its limit."""
        return not self.failed_lines

    @property
    def listed_lines(self) -> list[GateLine]:
        """The lines that have a score or a limit."""
        return [line for line in self.lines if line.boxes or line.max_drop is not None]

    @property
    def reservations(self) -> dict[str, list[GateLine]]:
        """What ``passed`` does not vouch for, by kind."""
        guarded = [line for line in (*self.slice_lines, *self.threshold_lines) if line.max_drop is not None]
        lines, notable = [*self.lines, *guarded], min(self.limits.domain, NOTABLE_DROP)
        measured = [line for line in lines if line.boxes]
        return dict(
            unguarded_falls=[line for line in measured if line.name and line.max_drop is None and line.drop > notable],
            falls_at_thresholds=list(filter(_is_notable_at_threshold, self.threshold_lines)),
            not_measured=[line for line in lines if not line.boxes],
            too_few_boxes=[line for line in measured if line.target and line.boxes < ENOUGH],
            uncertain=[line for line in measured if line.too_small],
        )

    @property
    def gain_measured(self) -> bool:
        """Whether any of the new footage was scored."""
        return any(line.footage == 'new' for line in self.lines)

    @property
    def outcome(self) -> str:
        """The verdict in words. A bare "passed" means that there is no reservation."""
        if not self.passed:
            return 'failed'
        return 'passed' if self.gain_measured and not any(self.reservations.values()) else 'passed with reservations'


def _is_notable_at_threshold(line: GateLine) -> bool:
    """The thresholds were fitted to the parent on these very images, so only a fall that is sure counts."""
    is_sure = line.boxes >= ENOUGH and (line.since_parent.high or 0) < 0
    return bool(line.name) and line.footage == 'old' and line.max_drop is None and line.drop > NOTABLE_DROP and is_sure


def write_verdict(folder: RunFolder, verdict: Verdict) -> None:
    """Write ``gate.json``. The report is removed first, so that a crash cannot leave it with an earlier verdict."""
    reservations = {kind: list(map(_reservation, lines)) for kind, lines in verdict.reservations.items()}
    content = dict(
        format=GATE_FORMAT,
        passed=verdict.passed,
        verdict=verdict.outcome,
        gain_measured=verdict.gain_measured,
        **reservations,
        metric=verdict.metric,
        max_drop=asdict(verdict.limits),
        rechecked_on=verdict.rechecked_on,
        lines=list(map(asdict, verdict.listed_lines)),
        slice_lines=list(map(asdict, verdict.slice_lines)),
        threshold_lines=list(map(asdict, verdict.threshold_lines)),
        thresholds=verdict.thresholds and asdict(verdict.thresholds),
    )
    folder.report.unlink(missing_ok=True)
    write_json(folder.gate, content, indent=1)


def read_verdict(folder: RunFolder) -> Verdict | None:
    """The stored verdict of any format, or None if the gate has not judged the run."""
    if not folder.gate.is_file():
        return None
    content, results = read_json(folder.gate), folder.read_results()
    check_format(content, GATE_FORMAT, folder.gate)
    stored = {(line['domain'], line['footage'], line['name']): line for line in content['lines']}
    if content['format'] == 1:
        _count_boxes(stored, folder, results)
    unscored, lines = Difference(None, None, None, None, None), []
    for (domain, footage), images in {key[:2]: line['images'] for key, line in stored.items()}.items():
        for name in [None, *results['classes']]:
            if line := stored.get((domain, footage, name)):
                lines.append(_line(line))
            else:  # a class with neither boxes nor a limit is not listed
                since_learned = unscored if footage == 'old' else None
                lines.append(GateLine(domain, footage, name, images, 0, unscored, since_learned, None))
    limits, thresholds = content['max_drop'], content.get('thresholds')
    return Verdict(
        content['metric'],
        Limits(limits['domain'], limits['classes'], [Guard(**guard) for guard in limits.get('guards', ())]),
        lines,
        content.get('rechecked_on', {}),
        list(map(_line, content.get('slice_lines', ()))),
        list(map(_line, content.get('threshold_lines', ()))),
        thresholds and ChosenThresholds(**thresholds),
    )


def _reservation(line: GateLine) -> dict[str, Any]:
    entry = dict(domain=line.domain, footage=line.footage, name=line.name, boxes=line.boxes)
    return entry | (dict(measure=line.measure, slice=line.slice) if line.slice or line.measure != AP else {})


def _line(stored: dict[str, Any]) -> GateLine:
    gaps: dict[str, Any] = {key: stored[key] and Difference(**stored[key]) for key in ('since_parent', 'since_learned')}
    return GateLine(**stored | gaps)


def _count_boxes(stored: dict[Any, dict[str, Any]], folder: RunFolder, results: dict[str, Any]) -> None:
    """Format 1 did not count boxes, but the run has the labels. A domain's old footage comes before its new."""
    classes = results['classes']
    counts = {
        domain: box_counts(read_truth(folder, column).frames, len(classes))
        for column, domain in enumerate(results['columns'])
    }
    for (domain, footage, name), line in stored.items():
        rows = counts[domain][: line['images']] if footage == 'old' else counts[domain][-line['images'] :]
        line['boxes'] = int((rows if name is None else rows[:, classes.index(name)]).sum())
