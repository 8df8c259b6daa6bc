"""Several runs in one table, with paired differences, as CSV, Markdown and LaTeX too. Users' names stay text."""

import base64
import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from mmclad.config.schema import METRIC_NAMES
from mmclad.datasets.frames import Frame
from mmclad.errors import InputError, listing, printable
from mmclad.evaluation.bootstrap import RESAMPLES, Difference, draws, resampled_precision
from mmclad.evaluation.detections import Predicted
from mmclad.evaluation.matching import match
from mmclad.evaluation.precision import iou_thresholds
from mmclad.evaluation.summary import STABILITY_FIGURES, mean_of_defined
from mmclad.files import read_bytes
from mmclad.report.runs import Resampled, Variant, check_comparable, group, resampled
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
    gaps = None
    if baseline.is_detection and other.is_detection:
        baseline.results['metric'] = metric or baseline.results.metric
        other.results |= {key: baseline.results[key] for key in ('metric', 'interpolation', 'class_iou')}
        # Updates of one parent have one history, so their summaries compare too.
        if baseline.record.parent != other.record.parent:
            gaps = _final_differences(baseline, other, resamples)
    # An update is scored on its check sets, whatever its parent was scored on.
    scored = other.results if gaps and not baseline.is_update else baseline.results
    if not gaps:
        check_comparable(baseline, other)
        gaps = resampled(baseline, resamples).differences(resampled(other, resamples))
    parts = {part: {name: asdict(gap) for name, gap in by_name.items()} for part, by_name in gaps.items()}
    found = Differences(metric=scored.metric, split=scored.split, resamples=resamples, **parts)
    found.scored = scored
    return found


def _final_differences(baseline: FinishedRun, other: FinishedRun, resamples: int) -> Gaps | None:
    """Set the final models of an update and another run against each other, on the labelled images that both saw.

    Their summaries cover different histories, so only the average, the domains and the classes are given. None if they
    share no such domain.
    """
    classes = max(baseline.results['classes'], other.results['classes'], key=len)
    spec = baseline.evaluation
    thresholds = iou_thresholds(spec.metric, classes, spec)
    by_domain = {}
    for name, sides in _shared_domains(baseline, other):
        weights = draws(name, len(sides[0].frames), resamples)
        matches = (match(side.frames, side.found, thresholds) for side in sides)
        by_domain[name] = np.stack([resampled_precision(found, weights, spec.interpolation) for found in matches])
    if not by_domain:
        return None
    scores = np.stack(list(by_domain.values()), axis=2)  # by run, draw, domain and class
    domains = mean_of_defined(scores)
    per_class = mean_of_defined(scores.swapaxes(2, 3))
    return dict(
        summary=dict(average=Difference.between(*mean_of_defined(domains))),
        per_domain={name: Difference.between(*domains[..., at]) for at, name in enumerate(by_domain)},
        per_class={name: Difference.between(*per_class[..., at]) for at, name in enumerate(classes)},
    )


def _shared_domains(baseline: FinishedRun, other: FinishedRun) -> Iterator[tuple[str, list[Predicted]]]:
    """What each run's final model found on each domain, with the images in one order."""
    runs = (baseline, other)
    records = [run.record for run in runs]
    update = next((runs[at] for at in (0, 1) if records[at].parent == records[1 - at].id), None)
    shorter, longer = sorted((run.results['classes'] for run in runs), key=len)
    if longer[: len(shorter)] != shorter:
        return
    for name in (update or baseline).results['columns']:
        if update:  # its first row is its parent, on the same images
            sides = [_predicted(update, name, is_final=run is update) for run in runs]
        elif name in other.results['columns']:
            sides = [_in_order_of_boxes(_predicted(run, name, is_final=True)) for run in runs]
            if list(map(_boxes_of, sides[0].frames)) != list(map(_boxes_of, sides[1].frames)):
                raise InputError(
                    f'Cannot compare {baseline.path} with {other.path}: "{name}" was scored on other '
                    'images or boxes. Score both on the same labels with mmclad test --data.'
                )
        else:
            continue
        if any(len(frame.boxes) for frame in sides[0].frames):
            yield name, sides


def _predicted(run: FinishedRun, domain: str, is_final: bool) -> Predicted:
    row = len(run.results['rows']) - 1 if is_final else 0
    return run.predicted(row, run.results['columns'].index(domain))


def _boxes_of(frame: Frame) -> str:
    """An update stores its images under other names and ids, so they are known by their boxes."""
    return repr((frame.size, frame.boxes.tolist(), frame.labels.tolist(), frame.crowd.tolist()))


def _in_order_of_boxes(predicted: Predicted) -> Predicted:
    order = np.argsort(list(map(_boxes_of, predicted.frames)), kind='stable')
    found = replace(predicted.found, images=np.argsort(order)[predicted.found.images])
    return Predicted([predicted.frames[at] for at in order], found.only(np.argsort(found.images, kind='stable')))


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
    """On the seeds that both have. There are none if they were scored on different labels."""
    by_seed = {run.results['run']['seed']: run for run in baseline.runs}
    pairs = [(by_seed[seed], run) for run in other.runs if (seed := run.results['run']['seed']) in by_seed]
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
    shown = shown_figures(variants[0].runs[0].results, dict.fromkeys(_FIGURES[track]))
    figures = [*shown, *(name for name in STABILITY_FIGURES if name in measured)]
    entries = [
        [Entry.of([summary.get(name) for summary in by_seed], by_name.get(name)) for name in figures]
        for by_seed, by_name in zip(summaries, gaps, strict=True)
    ]
    return Comparison(title, figures, variants, entries, drawn)


def as_csv(comparisons: Sequence[Comparison]) -> str:
    """The comparisons under one header, with each number in a separate column. ``scores`` has a row's caption."""
    rows = [row for comparison in comparisons for row in _csv_rows(comparison)]
    header = list(dict.fromkeys(['variant', 'seeds', *(name for row in rows for name in row)]))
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
        yield dict(variant=variant.name, seeds=len(variant.runs)) | numbers | dict(scores=comparison.caption) | notes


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
    header = ['variant', 'seeds', *comparison.figures, *comparison.notes]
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
