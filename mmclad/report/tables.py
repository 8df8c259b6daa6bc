"""Plain-text tables for the terminal."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from rich.cells import cell_len

from mmclad.config.names import METRIC_NAMES, normalize_name
from mmclad.datasets.holdout import ENOUGH
from mmclad.errors import listing, printable
from mmclad.evaluation.bootstrap import Difference
from mmclad.evaluation.summary import CLASS_FIGURES, FIGURES, STABILITY_FIGURES
from mmclad.results import Cell, Differences

# Figures of the benchmark and its papers, which would only puzzle someone who brings their own data.
_BENCHMARK_FIGURES = ('challenge', 'anytime', 'bwt', 'fwt')
_SODA10M_CLASSES = {'pedestrian', 'cyclist', 'car', 'truck', 'tram', 'tricycle'}
# The packaged scenarios that follow CLAD-D's protocol on other images.
_STAND_INS = ('BDD100K', 'BDD100K sample')


def entered_challenge(results: Mapping[str, Any]) -> bool:
    """Whether these are the results of a config's run on SODA10M's classes, or by the challenge's metric."""
    has_its_classes = set(map(normalize_name, results['classes'])) == _SODA10M_CLASSES
    is_its_task = results['track'] == 'classification' or has_its_classes or results['metric'] == 'challenge'
    return is_its_task and _is_of_a_config(results)


def shown_figures(results: Mapping[str, Any], figures: Mapping[str, Any]) -> dict[str, Any]:
    """Those of some figures that mean something for the run with these results."""
    if entered_challenge(results):
        return dict(figures)
    is_stand_in = results['origin'] in _STAND_INS and _is_of_a_config(results)
    hidden = ('challenge',) if is_stand_in else _BENCHMARK_FIGURES
    return {name: value for name, value in figures.items() if name not in hidden or name == results['metric']}


def _is_of_a_config(results: Mapping[str, Any]) -> bool:
    run = results['run']
    return not ('data' in results or run['parent'] or run['imported'] or run['public_model'])


def table(header: Sequence[str], rows: Sequence[Sequence[Cell]], text_columns: int = 1) -> str:
    """Align cells in columns: the first ``text_columns`` to the left, and the others to the right."""
    lines = [list(map(cell_text, row)) for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def pad(column: int, text: str) -> str:
        gap = ' ' * (widths[column] - cell_len(text))
        return text + gap if column < text_columns else gap + text

    return '\n'.join('  '.join(pad(*cell) for cell in enumerate(line)).rstrip() for line in lines)


def cell_text(cell: Cell) -> str:
    """A cell as a table shows it."""
    if isinstance(cell, float):
        return f'{cell:.1f}'
    return '-' if cell is None else printable(str(cell))


def interval_text(gap: Difference) -> str:
    """The 95% interval of a difference, as in "-1.0 to +2.5"."""
    return '-' if gap.low is None else f'{gap.low:+.1f} to {gap.high:+.1f}'


def caption(results: Mapping[str, Any]) -> str:
    """What the scores are, and on what."""
    unit = 'images' if results['track'] == 'detection' else 'samples'
    run = results['run'] or {}
    notes = [
        results['origin'],
        results.get('trained_on') and 'images that it trained on',
        dict(voc='all-point AP', voc07="VOC07's 11-point AP").get(results.get('interpolation', '')),
        run.get('limit') and f'a trial on {run["limit"]} {unit} a split',
    ]
    remarks = '; '.join(note for note in notes if note)
    scored_on = results.get('data') or ('the check sets' if run['parent'] else results['split'])
    return f'{results["metric"]} on {scored_on}' + (f' ({remarks})' if remarks else '')


def results_text(results: Mapping[str, Any]) -> str:
    """A run's score matrix and its summary."""
    rows = [[name, *row] for name, row in zip(results['rows'], results['matrix'], strict=True)]
    rows += [[f'({name})', *row] for name, row in results.get('extra_rows', {}).items()]
    summary = results['summary']
    final = results['scores'][-1]
    if results['track'] == 'detection':
        figures = (*FIGURES, *STABILITY_FIGURES)
        title = 'final average by each metric'
        means: dict[str, Any] = {metric: _mean([cell and cell[metric] for cell in final]) for metric in METRIC_NAMES}
        others = shown_figures(results, means)
        if CLASS_FIGURES[0] in summary:  # a mean over tasks would weigh one new class as much as 19 old ones
            figures = ('forgetting', *STABILITY_FIGURES)
            title = 'final mean over the classes'
            others = {name.removesuffix('_classes'): summary[name] for name in CLASS_FIGURES}
    else:
        figures = ('amca', 'average', 'worst_drop')
        title = 'final mean class accuracy by domain'
        others = {name: scores['mean_class_accuracy'] for name, scores in final['per_domain'].items()}
    ending = [
        _named(shown_figures(results, {name: summary.get(name) for name in figures})),
        f'{title}: {_named(others)}',
    ]
    ending += [rules_text(results)] if entered_challenge(results) else []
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


def scores_text(scores: Mapping[str, Any], metrics: Sequence[str] = METRIC_NAMES) -> str:
    """A table of the metrics for each class."""
    named = [*scores['per_class'].items(), ('mean', scores)]
    return table(['class', *metrics], [[name, *(row[metric] for metric in metrics)] for name, row in named])


def differences_text(differences: Differences) -> str:
    """A table of each figure in a baseline and in another run."""
    final = [*differences.get('per_domain', {}).items(), *differences['per_class'].items()]
    summary = shown_figures(differences.scored, differences['summary'])
    rows: list[list[Cell]] = []
    for name, stored in (*summary.items(), *((f'{name} (final)', gap) for name, gap in final)):
        gap = Difference(**stored)
        change = None if gap.difference is None else f'{gap.difference:+.1f}'
        rows.append([name, gap.baseline, gap.other, change, interval_text(gap)])
    header = ['', 'baseline', 'run', 'difference', '95% interval']
    lines = [printable(caption(differences.scored)), table(header, rows)]
    if images := differences.get('images'):
        counts = ', '.join(f'{count} of {name}' for name, count in images.items())
        lines.append(printable(f'The images that both were scored on, with the same labels: {counts}.'))
    return '\n'.join(lines)


def taught_table(summary: Mapping[str, Any]) -> tuple[list[str], list[list[Cell]]]:
    """The header and rows that say who labelled each class, and how well."""
    header = ['class', 'labelled by', 'threshold', 'precision', 'recall', 'boxes', 'doubtful']
    rows = []
    for name, figures in summary['per_class'].items():
        names = ' + '.join(PurePosixPath(model).name for model in figures['labelled_by']) or 'a person'
        rows.append([name, names, f'{figures["threshold"]:.2f}', *(figures[key] for key in header[3:])])
    return header, rows


def taught_notes(summary: Mapping[str, Any]) -> list[str]:
    """What that table's figures rest on."""
    unmeasured = [name for name, figures in summary['per_class'].items() if figures['precision'] is None]
    advice = 'Give labelled images to try the teachers on, with --check-data.'
    if len(unmeasured) == len(summary['per_class']):
        return [f'The thresholds are unmeasured, since there are no labelled images to go by. {advice}']
    notes = [
        'A score is the chance that its box is right. That, precision and recall were measured on labelled images, so '
        'expect less on footage that is unlike those.'
    ]
    if unmeasured:
        notes.append(f'The thresholds of {listing(unmeasured)} are unmeasured, as those images have too few. {advice}')
    return notes
