"""Several runs in one table, with paired differences, as CSV, Markdown and LaTeX too. Users' names stay text."""

import base64
import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from mmclad.config.schema import METRIC_NAMES
from mmclad.errors import InputError, listing, printable
from mmclad.evaluation.bootstrap import RESAMPLES, Difference, draws, resampled_precision
from mmclad.evaluation.detections import Predicted
from mmclad.evaluation.matching import match
from mmclad.evaluation.precision import iou_thresholds
from mmclad.evaluation.summary import CLASS_FIGURES, STABILITY_FIGURES, mean_of_defined
from mmclad.files import read_bytes
from mmclad.report.runs import Resampled, Variant, check_comparable, group, resampled
from mmclad.report.shared_images import shared_classes, shared_images
from mmclad.report.tables import caption, interval_text, shown_figures, table
from mmclad.results import Differences
from mmclad.runs.run import FinishedRun

# The differences in each part of the scores, by the figure's name.
Gaps = dict[str, dict[str, Difference]]
_FIGURES = dict(
    detection=('average', 'anytime', 'worst_drop', 'forgetting'), classification=('amca', 'average', 'worst_drop')
)
_FOOTER = b'<footer>Written by mmclad '
_WIDEST_CELL = 60  # on the terminal
_LATEX = {
    '\\': r'\textbackslash{}',
    '~': r'\textasciitilde{}',
    '^': r'\textasciicircum{}',
    '<': r'\textless{}',
    '>': r'\textgreater{}',
    '|': r'\textbar{}',
    '[': '{[}',  # after a row's end, this and * would be read as its options
    '*': '{*}',
    '±': r'$\pm$',
} | {char: f'\\{char}' for char in '&%$#_{}'}


@dataclass(frozen=True)
class Entry:
    """One figure of one variant."""

    mean: float | None
    deviation: float | None  # the sample standard deviation over seeds
    gap: Difference | None  # from the baseline

    @classmethod
    def of(cls, values: Sequence[Any], gap: Difference | None = None) -> 'Entry':
        """The entry for a figure's value with each seed."""
        if not values or None in values:
            return cls(None, None, gap)
        return cls(float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None, gap)


@dataclass(frozen=True)
class Comparison:
    """A table with a row for each variant and a column for each figure."""

    caption: str
    figures: list[str]
    variants: Sequence[Variant]  # the baseline first
    entries: list[list[Entry]]
    drawn: str | None = None  # what the intervals resample, if there are any

    @property
    def counted(self) -> str:
        """The name of the column that counts a variant's runs."""
        return 'runs' if any(variant.has_orders for variant in self.variants) else 'seeds'

    @property
    def notes(self) -> list[str]:
        """The names of the columns of text."""
        return list(dict.fromkeys(name for variant in self.variants for name, text in variant.notes.items() if text))


def compare(runs: Sequence[FinishedRun]) -> Comparison:
    """Group runs into variants, and set each against the first run's, with intervals over images."""
    for run in runs[1:]:
        check_comparable(runs[0], run)
    variants = group(runs)
    gaps: list[dict[str, Difference]] = [{}]
    if len(variants) > 1:
        baseline, *others = (
            Resampled.mean([resampled(run, RESAMPLES) for run in variant.runs]) for variant in variants
        )
        gaps += [baseline.differences(other)['summary'] for other in others]
    return _summary_table(caption(runs[0].results), runs[0].results['track'], variants, gaps, 'images')


def differences(baseline: FinishedRun, other: FinishedRun, metric: str | None, resamples: int) -> Differences:
    """How far one run is from another. Detectors are both scored again, by ``metric`` or as the baseline was."""
    if metric and not baseline.is_detection:
        raise InputError('--metric is for detection runs.')
    if metric and metric not in METRIC_NAMES:
        raise InputError(f'--metric must be one of {listing(METRIC_NAMES)}, and is "{metric}".')
    are_detectors = baseline.is_detection and other.is_detection
    if are_detectors:
        baseline.results['metric'] = metric or baseline.results.metric
        other.results |= {key: baseline.results[key] for key in ('metric', 'interpolation', 'class_iou')}
    counts = {}
    if are_detectors and (baseline.is_update or other.is_update):
        shared = shared_images(baseline, other)
        gaps = _final_differences(baseline, other, shared, resamples)
        counts['images'] = {name: len(sides[0].frames) for name, sides in shared.items()}
    else:
        gaps = _history_differences(baseline, other, resamples)
    # An update is scored on its check sets, whatever its parent was scored on.
    scored = other.results if other.is_update and not baseline.is_update else baseline.results
    parts = {part: {name: asdict(gap) for name, gap in by_name.items()} for part, by_name in gaps.items()}
    found = Differences(metric=scored.metric, split=scored.split, resamples=resamples, **parts, **counts)
    found.scored = scored
    return found


def _history_differences(baseline: FinishedRun, other: FinishedRun, resamples: int) -> Gaps:
    """Set two runs against each other that learned the same domains, and were scored on the same labels."""
    check_comparable(baseline, other)
    return resampled(baseline, resamples).differences(resampled(other, resamples))


def _final_differences(
    baseline: FinishedRun, other: FinishedRun, shared: Mapping[str, Sequence[Predicted]], resamples: int
) -> Gaps:
    """Set the final models of two versions against each other, on the images that they share in each domain."""
    if not shared:
        raise InputError(
            f'Cannot compare {baseline.path} with {other.path}: in no domain were both scored on an image with the '
            f'same labels. Judge them on labels of yours: mmclad gate {baseline.path} {other.path} --data NAME=PATH.'
        )
    classes = shared_classes(baseline, other)
    spec = baseline.evaluation
    thresholds = iou_thresholds(spec.metric, classes, spec)
    by_domain = {}
    for name, sides in shared.items():
        weights = draws(name, len(sides[0].frames), resamples)
        matches = (match(side.frames, side.found, thresholds, spec.interpolation) for side in sides)
        by_domain[name] = np.stack([resampled_precision(found, weights, spec.interpolation) for found in matches])
    scores = np.stack(list(by_domain.values()), axis=2)  # by run, draw, domain and class
    domains = mean_of_defined(scores)
    per_class = mean_of_defined(scores.swapaxes(2, 3))
    summary = {}
    # Updates of one parent have one history, so their other figures compare too if their labels are the same.
    if baseline.record.parent == other.record.parent:
        with suppress(InputError):
            summary = _history_differences(baseline, other, resamples)['summary']
    summary['average'] = Difference.between(*mean_of_defined(domains))
    return dict(
        summary=summary,
        per_domain={name: Difference.between(*domains[..., at]) for at, name in enumerate(by_domain)},
        per_class={name: Difference.between(*per_class[..., at]) for at, name in enumerate(classes)},
    )


def over_seeds(title: str, track: str, variants: Sequence[Variant], has_gaps: bool = True) -> Comparison:
    """Set variants against the first seed by seed, with intervals over seeds and images. A variant may have no run."""
    summaries = cache(lambda run: resampled(run, RESAMPLES).summary)
    gaps = [{}, *(_paired_gaps(variants[0], other, summaries) if has_gaps else {} for other in variants[1:])]
    return _summary_table(title, track, variants, gaps, 'seeds and images' if has_gaps else None)


def final_scores(title: str, variants: Sequence[Variant]) -> Comparison:
    """Each domain's or class's score after the last task, and for a detector their mean by each metric."""
    first = next(run for variant in variants for run in variant.runs)
    columns = first.results['columns']
    metrics = METRIC_NAMES if first.is_detection else ()

    def row(results: dict[str, Any]) -> list[float | None]:
        last = dict(zip(results['columns'], results['matrix'][-1], strict=True))
        return [*map(last.get, columns), *(np.mean([cell[key] for cell in results['scores'][-1]]) for key in metrics)]

    figures = [*columns, *metrics]
    by_run = [[row(run.results) for run in variant.runs] for variant in variants]
    entries = [[Entry.of([values[column] for values in rows]) for column in range(len(figures))] for rows in by_run]
    return Comparison(title, figures, variants, entries)


def _paired_gaps(
    baseline: Variant, other: Variant, summaries: Callable[[FinishedRun], dict[str, np.ndarray]]
) -> dict[str, Difference]:
    """On the seeds and orders that both have. There are none if they were scored on different labels."""
    theirs = baseline.by_repeat()
    pairs = [(theirs[repeat], run) for repeat, run in other.by_repeat().items() if repeat in theirs]
    try:
        for pair in pairs:
            check_comparable(*pair)
    except InputError:
        return {}
    baselines, others = ([summaries(pair[side]) for pair in pairs] for side in (0, 1))
    return {
        name: Difference.over_seeds(*(np.stack([run[name] for run in runs]) for runs in (baselines, others)))
        for name in (others[0] if pairs else ())
    }


def _summary_table(
    title: str, track: str, variants: Sequence[Variant], gaps: Sequence[dict[str, Difference]], drawn: str | None
) -> Comparison:
    summaries = [[run.results['summary'] for run in variant.runs] for variant in variants]
    measured = {name for by_seed in summaries for summary in by_seed for name in summary}
    shown = dict.fromkeys(_FIGURES[track])
    if finished := [run for variant in variants for run in variant.runs]:
        shown = shown_figures(finished[0].results, shown)
    figures = [*shown, *(name for name in (*CLASS_FIGURES, *STABILITY_FIGURES) if name in measured)]
    entries = [
        [Entry.of([summary.get(name) for summary in by_seed], by_name.get(name)) for name in figures]
        for by_seed, by_name in zip(summaries, gaps, strict=True)
    ]
    return Comparison(title, figures, variants, entries, drawn)


def as_csv(comparisons: Sequence[Comparison]) -> str:
    """The comparisons under one header, with each number in a separate column. ``scores`` has a row's caption."""
    rows = [row for comparison in comparisons for row in _csv_rows(comparison)]
    header = list(dict.fromkeys(name for row in rows for name in row)) or ['variant', 'seeds']
    text = io.StringIO()
    writer = csv.writer(text, lineterminator='\n')
    writer.writerow(map(_no_formula, header))
    for row in rows:
        writer.writerow(_no_formula(cell) if isinstance(cell, str) else cell for cell in map(row.get, header))
    return text.getvalue()


def as_markdown(comparisons: Sequence[Comparison]) -> str:
    """Each comparison as a Markdown table under its caption."""
    return '\n'.join(map(_markdown_table, comparisons))


def as_latex(comparisons: Sequence[Comparison]) -> str:
    """Each comparison as a LaTeX ``tabular``."""
    return '\n'.join(map(_latex_table, comparisons))


def as_text(comparison: Comparison, has_caption: bool = False) -> str:
    """A comparison as a table for the terminal."""
    header, *rows = _cells(comparison, str)
    rows = [[*row[:1], *(shorten(cell, _WIDEST_CELL, placeholder=' ...') for cell in row[1:])] for row in rows]
    return f'{printable(comparison.caption)}\n' * has_caption + table(header, rows)


FORMATS = dict(csv=as_csv, md=as_markdown, tex=as_latex)


def _csv_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    parts = ('', ' sd', ' difference', ' low', ' high') if comparison.drawn else ('', ' sd')
    for variant, entries in zip(comparison.variants, comparison.entries, strict=True):
        numbers = {
            figure + part: number
            for figure, entry in zip(comparison.figures, entries, strict=True)
            for part, number in zip(parts, _numbers(entry), strict=False)
        }
        notes = {name: variant.notes.get(name) for name in comparison.notes}
        counts = {comparison.counted: len(variant.runs)}
        yield dict(variant=variant.name) | counts | numbers | dict(scores=comparison.caption) | notes


def _markdown_table(comparison: Comparison) -> str:
    def escape(text: str) -> str:
        return re.sub(r'([\\`*_\[\]<>|&~$#!])', r'\\\1', text)

    header, *rows = _cells(comparison, escape)
    lines = [header, [dict(l='---', r='---:')[side] for side in _alignments(comparison)], *rows]
    return f'{escape(printable(comparison.caption))}\n\n' + ''.join(f'| {" | ".join(line)} |\n' for line in lines)


def _latex_table(comparison: Comparison) -> str:
    header, *rows = (
        ' & '.join(line) + r' \\' for line in _cells(comparison, lambda text: text.translate(str.maketrans(_LATEX)))
    )
    begin = rf'\begin{{tabular}}{{{_alignments(comparison)}}}'
    return '\n'.join([f'% {printable(comparison.caption)}', begin, header, r'\hline', *rows, r'\end{tabular}']) + '\n'


def _alignments(comparison: Comparison) -> str:
    return 'l' + 'r' * (len(comparison.figures) + 1) + 'l' * len(comparison.notes)


def _numbers(entry: Entry) -> list[float | None]:
    gap = entry.gap
    return [entry.mean, entry.deviation, *((gap.difference, gap.low, gap.high) if gap else [None] * 3)]


def _no_formula(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(('=', '+', '-', '@')) else text


def _cells(comparison: Comparison, escape: Callable[[str], str]) -> list[list[str]]:
    def notes(variant: Variant) -> list[str]:
        return [variant.notes.get(name, '') for name in comparison.notes]

    rows = [
        [variant.name, str(len(variant.runs)), *map(_entry_text, entries), *notes(variant)]
        for variant, entries in zip(comparison.variants, comparison.entries, strict=True)
    ]
    header = ['variant', comparison.counted, *comparison.figures, *comparison.notes]
    return [[escape(printable(cell)) for cell in row] for row in (header, *rows)]


def _entry_text(entry: Entry) -> str:
    if entry.mean is None:
        return '-'
    text = f'{entry.mean:.1f}' + ('' if entry.deviation is None else f' ± {entry.deviation:.1f}')
    gap = entry.gap
    return f'{text} ({gap.difference:+.1f}; {interval_text(gap)})' if gap and gap.difference is not None else text


def is_on_page(file: Path, page: Path) -> bool:
    """Whether a file is that page of mmclad's, or a table as the page offers it. For output without a manifest."""
    if not page.is_file() or _FOOTER not in (text := read_bytes(page)):
        return False
    return file == page or b',%b"' % base64.b64encode(codecs.BOM_UTF8 + read_bytes(file)) in text
