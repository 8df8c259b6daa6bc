"""Plain-text tables for the terminal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len

from mmclad.config.names import METRIC_NAMES
from mmclad.datasets.holdout import ENOUGH
from mmclad.errors import printable
from mmclad.evaluation.bootstrap import Difference
from mmclad.evaluation.summary import FIGURES, STABILITY_FIGURES

Cell = str | int | float | None


# MERGED: How each kind of run is shown. Nothing else in this package asks which kind a run is.


@dataclass(frozen=True)
class RunKind:
    """What differs between the reports of a training run, an import and an update."""

    scored_on: str
    has_rules: bool = False  # whether the challenge's rules apply to it
    has_gate: bool = False

    @classmethod
    def of(cls, results: Mapping[str, Any]) -> 'RunKind':
        """The kind of the run that has these results."""
        if 'data' in results:  # from `mmclad test --data`
            return cls(results['data'])
        if results['run']['parent']:
            return cls('the check sets', has_gate=True)
        return cls(results['split'], has_rules=not results['run']['imported'])


def table(header: Sequence[str], rows: Sequence[Sequence[Cell]], text_columns: int = 1) -> str:
    """Align cells in columns: the first ``text_columns`` to the left, and the others to the right."""
    lines = [list(map(_text, row)) for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def pad(column: int, text: str) -> str:
        gap = ' ' * (widths[column] - cell_len(text))
        return text + gap if column < text_columns else gap + text

    return '\n'.join('  '.join(pad(*cell) for cell in enumerate(line)).rstrip() for line in lines)


def _text(cell: Cell) -> str:
    if isinstance(cell, float):
        return f'{cell:.1f}'
    return '-' if cell is None else printable(str(cell))


def interval_text(gap: Difference) -> str:
    """The 95% interval of a difference, as in "-1.0 to +2.5"."""
    return '-' if gap.low is None else f'{gap.low:+.1f} to {gap.high:+.1f}'


def caption(results: Mapping[str, Any]) -> str:
    """What the scores are, and on what."""
    unit = 'images' if results['track'] == 'detection' else 'samples'
    notes = [
        results['origin'],
        results.get('trained_on') and 'images that it trained on',
        results.get('interpolation') == 'voc' and 'all-point AP',
        results['run']['limit'] and f'a trial on {results["run"]["limit"]} {unit} a split',
    ]
    remarks = '; '.join(note for note in notes if note)
    return f'{results["metric"]} on {RunKind.of(results).scored_on}' + (f' ({remarks})' if remarks else '')


def results_text(results: Mapping[str, Any]) -> str:
    """A run's score matrix and its summary."""
    rows = [[name, *row] for name, row in zip(results['rows'], results['matrix'], strict=True)]
    rows += [[f'({name})', *row] for name, row in results.get('extra_rows', {}).items()]
    summary = results['summary']
    final = results['scores'][-1]
    if results['track'] == 'detection':
        figures = (*FIGURES, *STABILITY_FIGURES)
        title = 'final average by each metric'
        others: dict[str, float | None] = {
            metric: _mean([cell and cell[metric] for cell in final]) for metric in METRIC_NAMES
        }
    else:
        figures = ('amca', 'average', 'worst_drop')
        title = 'final mean class accuracy by domain'
        others = {name: scores['mean_class_accuracy'] for name, scores in final['per_domain'].items()}
    ending = [_named({name: summary.get(name) for name in figures}), f'{title}: {_named(others)}']
    ending += [rules_text(results)] if RunKind.of(results).has_rules else []
    matrix = table(['after', *results['columns']], rows)
    return '\n'.join([printable(caption(results)), matrix, '', *map(printable, ending)])


def _mean(scores: Sequence[float | None]) -> float | None:
    """A domain without labels has no score."""
    defined = [score for score in scores if score is not None]
    return sum(defined) / len(defined) if defined else None


def _named(figures: Mapping[str, float | None]) -> str:
    return '  '.join(f'{name} {value:.1f}' for name, value in figures.items() if value is not None)


def rules_text(results: Mapping[str, Any]) -> str:
    """One line that says whether a run kept the challenge's rules."""
    rules = results['rules']
    benchmark = 'CLAD-D' if results['track'] == 'detection' else 'CLAD-C'
    if rules['broken']:
        verdict = f'not kept: {"; ".join(rules["broken"])}'
    elif rules['kept'] is None:
        verdict = 'unknown: the config does not declare its pretraining'
    else:
        verdict = f'kept: memory {rules["memory"]}, pretraining {rules["pretraining"]}'
    if rules.get('lifted'):
        verdict += f'; lifted: {", ".join(rules["lifted"])}'
    if 'uses_boundaries' in rules:
        verdict += f'; segment boundaries {"used" if rules["uses_boundaries"] else "not used"}'
    return f'{benchmark} rules {verdict}'


def slices_text(results: Mapping[str, Any]) -> str:
    """A table for each key of ``test --by``, with each slice's mean and its classes."""
    metric = results['metric']
    classes = results['classes']

    def cell(scores: Mapping[str, Any]) -> str | None:
        return None if scores[metric] is None else f'{scores[metric]:.1f}{"?" if scores["too_small"] else " "}'

    def row(value: str, scores: Mapping[str, Any]) -> list[Cell]:
        figures = [cell(scores), *(cell(scores['per_class'][name]) for name in classes)]
        return [value, scores['images'], scores['boxes'], *figures, 'too small to judge' * scores['too_small']]

    tables = [
        table([key, 'images', 'boxes', metric, *classes, ''], [row(*entry) for entry in slices.items()])
        for key, slices in results['slices'].items()
    ]
    return '\n\n'.join([*tables, f'A score with ? rests on under {ENOUGH} boxes.'])


def scores_text(scores: Mapping[str, Any]) -> str:
    """A table of every metric for each class."""
    named = [*scores['per_class'].items(), ('mean', scores)]
    return table(['class', *METRIC_NAMES], [[name, *(row[metric] for metric in METRIC_NAMES)] for name, row in named])
