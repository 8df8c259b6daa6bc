"""The gate's verdict in words, which the terminal and the page share."""

from collections.abc import Callable, Sequence

from mmclad.datasets.coverage import ENOUGH
from mmclad.errors import printable
from mmclad.evaluation.bootstrap import Difference
from mmclad.evaluation.operating_points import DEFAULT_MIN_SCORE
from mmclad.gate.verdict import GateLine, Verdict
from mmclad.report.tables import Cell, interval_text, table

HEADER = ('domain', 'class', 'images', 'boxes', 'before', 'after', 'change (95%)', 'since learned (95%)', 'limit', '')
_AFTER = ('after', 'change (95%)', '')
THRESHOLD_HEADER = ('domain', 'class', 'threshold', 'precision', *_AFTER, 'recall', *_AFTER)

# For each kind of reservation: its sentence, and how a class is named in it.
_WORDING: dict[str, tuple[str, Callable[[GateLine], str]]] = dict(
    unguarded_falls=(
        'These fell, but have no limit: {}. To guard a class, give --max-drop CLASS=POINTS.',
        lambda line: f'{line.name} by {line.drop:.1f}',
    ),
    falls_at_thresholds=(
        "At the parent's thresholds these fell, but have no limit: {}. Choose new thresholds, or guard them with "
        '--max-precision-drop or --max-recall-drop.',
        lambda line: f'{line.label} by {line.drop:.1f}',
    ),
    not_measured=(
        'Not measured, since no check image has a box of them: {}. Supply images with --check-data or --val-data.',
        lambda line: line.label or 'any class',
    ),
    too_few_boxes=(
        f'Too few boxes to judge (under {ENOUGH}): {{}}.',
        lambda line: f'{line.label} ({line.boxes})',
    ),
    uncertain=(
        'The check set is too small to tell for {}: other images could give another verdict. Hold out more footage.',
        lambda line: line.label or 'the mean',
    ),
)


def verdict_text(verdict: Verdict) -> str:
    """The table of scores, the outcome, and every reservation."""
    notes = list(map(printable, verdict_notes(verdict)))
    outcome = f'The gate {verdict.outcome}{":" if notes else "."}'
    tables = [table(HEADER, verdict_rows(verdict), text_columns=2)]
    if caption := threshold_caption(verdict):
        tables += ['', *map(printable, caption), table(THRESHOLD_HEADER, threshold_rows(verdict), text_columns=2), '']
    return '\n'.join([*tables, outcome, *(f'- {note}' for note in notes)])


def verdict_notes(verdict: Verdict) -> list[str]:
    """A sentence for each kind of reservation, which names every domain and class that it concerns."""
    notes = []
    if failed := [line.subject for line in verdict.failed_lines]:
        notes.append(f'These fell by more than their limit: {", ".join(failed)}.')
    for kind, lines in verdict.reservations.items():
        sentence, label = _WORDING[kind]
        notes += [sentence.format(_by_place(lines, label))] if lines else []
    if not verdict.gain_measured:
        notes.append('The gain on the new footage was not measured. To see it, give labelled frames with --val-data.')
    return notes


def verdict_rows(verdict: Verdict) -> list[list[Cell]]:
    """The cells under ``HEADER``: each domain's mean, and then its classes and guarded slices."""
    fallen, places = verdict.reservations['unguarded_falls'], [line.place for line in verdict.lines]
    return [
        [
            '' if line.target else line.place,
            _class_cell(line),
            '' if line.name and not line.slice else line.images,
            line.boxes,
            line.since_parent.baseline,
            line.since_parent.other,
            _change(line.since_parent),
            _change(line.since_learned),
            line.max_drop,
            'fell' if line in fallen else _mark(line),
        ]
        for line in sorted([*verdict.listed_lines, *verdict.slice_lines], key=lambda line: places.index(line.place))
    ]


def threshold_caption(verdict: Verdict) -> list[str]:
    """The sentences above the table of precision and recall, if the verdict has one."""
    if not (chosen := verdict.thresholds):
        return []
    sentences = [f"Precision and recall at the parent's thresholds ({chosen.rule}).", *chosen.notes]
    if any(line.name and not chosen.classes.get(line.name) for line in verdict.threshold_lines):
        sentences.append(f'A class without a threshold is cut at {DEFAULT_MIN_SCORE}.')
    return sentences


def threshold_rows(verdict: Verdict) -> list[list[Cell]]:
    """The cells under ``THRESHOLD_HEADER``, with a class's precision and recall in one row."""
    fallen, lines = verdict.reservations['falls_at_thresholds'], verdict.threshold_lines

    def cells(line: GateLine) -> list[Cell]:
        gap, limit = line.since_parent, '' if line.max_drop is None else f' (limit {line.max_drop:g})'
        return [gap.baseline, gap.other, _change(gap), 'fell' if line in fallen else _mark(line) + limit]

    return [
        [
            '' if precision.target else precision.place,
            _class_cell(precision),
            '' if precision.threshold is None else f'{precision.threshold:.3f}',
            *cells(precision),
            *cells(recall),
        ]
        for precision, recall in zip(lines[::2], lines[1::2], strict=True)
    ]


def _class_cell(line: GateLine) -> str:
    return line.target if line.name else f'all{line.target}'


def _by_place(lines: Sequence[GateLine], label: Callable[[GateLine], str]) -> str:
    places: dict[str, list[str]] = {}
    for line in lines:
        places.setdefault(line.place, []).append(label(line))
    return '; '.join(f'{", ".join(labels)} in {place}' for place, labels in places.items())


def _change(gap: Difference | None) -> str | None:
    return None if gap is None or gap.difference is None else f'{gap.difference:+.1f} ({interval_text(gap)})'


def _mark(line: GateLine) -> str:
    if not line.boxes:
        return 'not measured'
    if line.max_drop is None:
        return ''
    return ('FAILED' if line.failed else 'ok') + ('?' if line.too_small or line.boxes < ENOUGH else '')
