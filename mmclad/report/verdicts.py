"""The gate's verdict as tables, which the terminal, Markdown and the page share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mmclad.datasets.holdout import ENOUGH
from mmclad.errors import printable
from mmclad.evaluation.bootstrap import Difference
from mmclad.evaluation.operating_points import DEFAULT_MIN_SCORE
from mmclad.gate.sentences import headlines, review_caption, verdict_notes
from mmclad.gate.verdict import GateLine, Verdict
from mmclad.report.tables import Cell, cell_text, interval_text, table

_HEADER = ('domain', 'class', 'images', 'boxes', 'before', 'after', 'change (95%)', 'since learned (95%)', 'limit', '')
_AFTER = ('after', 'change (95%)', '')
_THRESHOLD_HEADER = ('domain', 'class', 'threshold', 'precision', *_AFTER, 'recall', *_AFTER)
_SHIPPING_HEADER = ('domain', 'class', 'threshold', 'F1', 'after', 'change (95%)', 'limit', '')
_REVIEW_HEADER = ('over all frames', '', 'change', '95% interval', '')
_MARKUP = re.compile(r'[\\`*_\[\]<>|&~#$]')


@dataclass(frozen=True)
class VerdictTable:
    """One of a verdict's tables, and the sentences above it."""

    caption: list[str]
    header: Sequence[str]
    rows: list[list[Cell]]


def verdict_text(verdict: Verdict) -> str:
    """The tables, the outcome, and every reservation."""
    blocks = [
        '\n'.join([*map(printable, part.caption), table(part.header, part.rows, text_columns=2)])
        for part in verdict_tables(verdict)
    ]
    notes = list(map(printable, verdict_notes(verdict)))
    outcome = f'The gate {verdict.outcome}{":" if notes else "."}'
    return '\n\n'.join([*blocks, '\n'.join([outcome, *(f'- {note}' for note in notes)])])


def verdict_markdown(verdict: Verdict) -> str:
    """For a pull request: the outcome first, and the further tables folded away unless something in them failed."""
    sentences = [*headlines(verdict), *verdict_notes(verdict)]
    blocks = [f'## The gate {verdict.outcome}', '\n'.join(f'- {_escaped(sentence)}' for sentence in sentences)]
    for number, part in enumerate(verdict_tables(verdict)):
        rule = ['---' if column < 2 else '---:' for column in range(len(part.header))]
        header, *rows = ([_escaped(cell_text(cell)) for cell in row] for row in (part.header, *part.rows))
        lines = '\n'.join(f'| {" | ".join(cells)} |' for cells in (header, rule, *rows))
        caption = _escaped(' '.join(part.caption))
        if number and 'FAILED' not in lines:
            blocks.append(f'<details><summary>{_escaped(part.caption[0])}</summary>')
            blocks += [_escaped(' '.join(part.caption[1:])), lines, '</details>']
        else:
            blocks += [caption, lines]
    return '\n\n'.join(filter(None, blocks)) + '\n'


def _escaped(text: str) -> str:
    """A user's names stay text. A joiner after an @ keeps it from summoning anyone."""
    return _MARKUP.sub(r'\\\g<0>', printable(text)).replace('@', '@&zwj;')


def verdict_tables(verdict: Verdict) -> list[VerdictTable]:
    """The table of AP, and then each other one that has any line."""
    places = [line.place for line in verdict.lines]
    scored = sorted([*verdict.listed_lines, *verdict.slice_lines], key=lambda line: places.index(line.place))
    loose = [line for line in verdict.tight_lines if line.drop > (line.max_drop or 0)]
    kept_caption = "Where labels are lacking: the percentage of the earlier models' confident boxes still found."
    tables = [
        VerdictTable([], _HEADER, _rows(scored, verdict.reservations['unguarded_falls'])),
        _review_table(verdict),
        VerdictTable(['Boxes that fit worse than before: AP at an IoU of 0.75.'], _HEADER, _rows(loose)),
        VerdictTable(
            [kept_caption], _HEADER, _rows([line for line in verdict.kept_lines if line.boxes or not line.name])
        ),
        VerdictTable(_threshold_caption(verdict), _THRESHOLD_HEADER, _threshold_rows(verdict)),
        VerdictTable(['As each would ship: F1 at its own thresholds.'], _SHIPPING_HEADER, _shipping_rows(verdict)),
    ]
    return [_without_since_learned(part) for part in tables if part.rows]


def _without_since_learned(part: VerdictTable) -> VerdictTable:
    """Only an update has a model that had just learned the footage."""
    column = _HEADER.index('since learned (95%)')
    if part.header != _HEADER or any(row[column] for row in part.rows):
        return part
    header, *rows = ([*row[:column], *row[column + 1 :]] for row in (part.header, *part.rows))
    return VerdictTable(part.caption, list(map(str, header)), rows)


def _review_table(verdict: Verdict) -> VerdictTable:
    if not (review := verdict.review):
        return VerdictTable([], (), [])
    rows: list[list[Cell]] = []
    for subject, change in {'objects found': review.found, 'false alarms': review.false_alarms}.items():
        interval = f'{change.low:+.0f} to {change.high:+.0f}'
        mark = 'FAILED' if subject in review.failures else ''
        rows.append([subject, '', f'{change.difference:+.0f}', interval, mark])
    return VerdictTable(review_caption(review), _REVIEW_HEADER, rows)


def _rows(lines: Sequence[GateLine], fallen: Sequence[GateLine] = ()) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    for at, line in enumerate(lines):
        is_first = at == 0 or lines[at - 1].place != line.place
        counts = [line.images if is_first or line.slice else '', line.boxes]
        changes = [*_before_and_after(line), _change(line.since_learned)]
        limit = line.max_drop if line.min_gain is None else f'gain {line.min_gain:g}'
        mark = 'fell' if line in fallen else _mark(line)
        rows.append([line.place if is_first else '', _class_cell(line), *counts, *changes, limit, mark])
    return rows


def _threshold_caption(verdict: Verdict) -> list[str]:
    if not (chosen := verdict.thresholds):
        return []
    sentences = [f"Precision and recall at the old model's thresholds ({chosen.rule}).", *chosen.notes]
    if any(line.name and not chosen.classes.get(line.name) for line in verdict.threshold_lines):
        sentences.append(f'A class without a threshold is cut at {DEFAULT_MIN_SCORE}.')
    return sentences


def _threshold_rows(verdict: Verdict) -> list[list[Cell]]:
    """A class's precision and recall stand in one row."""
    fallen = verdict.reservations['falls_at_thresholds']
    lines = verdict.threshold_lines

    def cells(line: GateLine) -> list[Cell]:
        limit = '' if line.max_drop is None else f' (limit {line.max_drop:g})'
        return [*_before_and_after(line), 'fell' if line in fallen else _mark(line) + limit]

    return [
        [*_with_threshold(precision), *cells(precision), *cells(recall)]
        for precision, recall in zip(lines[::2], lines[1::2], strict=True)
    ]


def _shipping_rows(verdict: Verdict) -> list[list[Cell]]:
    return [
        [*_with_threshold(line), *_before_and_after(line), line.max_drop, _mark(line)]
        for line in verdict.shipping_lines
    ]


def _with_threshold(line: GateLine) -> list[Cell]:
    threshold = '' if line.threshold is None else f'{line.threshold:.3f}'
    return ['' if line.target else line.place, _class_cell(line), threshold]


def _before_and_after(line: GateLine) -> list[Cell]:
    return [line.since_parent.baseline, line.since_parent.other, _change(line.since_parent)]


def _class_cell(line: GateLine) -> str:
    return line.target if line.name else f'all{line.target}'


def _change(gap: Difference | None) -> str | None:
    return None if gap is None or gap.difference is None else f'{gap.difference:+.1f} ({interval_text(gap)})'


def _mark(line: GateLine) -> str:
    if not line.boxes:
        return 'not measured'
    if line.max_drop is None:
        return ''
    return ('FAILED' if line.failed else 'ok') + ('?' if line.too_small or line.boxes < ENOUGH else '')
