"""One HTML file for one run or several. It has no script, and loads nothing from elsewhere."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from mmclad import __version__
from mmclad.datasets.holdout import ENOUGH
from mmclad.errors import InputError
from mmclad.evaluation.error_kinds import FOUND_SCORE, LOST_SCORE
from mmclad.evaluation.summary import first_rows, mean_of_defined, to_json
from mmclad.files import write_text, writing_to
from mmclad.files.outputs import Output
from mmclad.report.comparison import FORMATS, Comparison, compare
from mmclad.report.sections import Chart, line_chart, sections, shade
from mmclad.report.tables import interval_text
from mmclad.runs.run import FinishedRun

# With more runs, each is folded away, and the close look at its domains is left to its own page.
_MOST_UNFOLDED = 3


def write_page(runs: Sequence[FinishedRun], page: Path) -> Comparison | None:
    """As ``write_report``, in a place that the user chose, where only an earlier page of ours is replaced."""
    if page.suffix.lower() not in ('.html', '.htm'):
        raise InputError(f'--out names the page to write, so it must end in .html, and is {page}.')
    runs = list({run.path.resolve(): run for run in runs}.values())
    if len(runs) == 1 and page.resolve() == runs[0].folder.report.resolve():  # the run's own
        return write_report(runs, page)
    with Output(page.parent, page.name, [page.name]).writing() as staged:
        return write_report(runs, staged / page.name)


def write_report(runs: Sequence[FinishedRun], out: Path) -> Comparison | None:
    """Write the page. Several runs are set against the first, and their table is also written beside the page."""
    comparisons = [compare(runs)] if len(runs) > 1 else []
    named = [(run.path.resolve().name, run) for run in runs]
    page = render_page(f'{len(runs)} runs' if comparisons else named[0][0], comparisons, named)
    with writing_to(out, '--out'):
        write_text(out, page)
        for suffix, text_of in FORMATS.items() if comparisons else ():
            write_text(out.with_suffix(f'.table.{suffix}'), text_of(comparisons))
    return comparisons[0] if comparisons else None


def render_page(
    title: str,
    comparisons: Sequence[Comparison],
    runs: Sequence[tuple[str, FinishedRun]],
    finals: Sequence[Comparison] = (),
) -> str:
    """The page of some comparisons, then any tables of final scores, then each named run."""
    return template('page.html').render(
        title=title,
        comparisons=[*comparisons, *finals],
        tables={suffix: text_of(comparisons) for suffix, text_of in FORMATS.items()},
        runs=[dict(sections(run, has_domains=len(runs) <= _MOST_UNFOLDED), name=name) for name, run in runs],
    )


def _progress(comparison: Comparison) -> Chart | None:
    """Each variant's mean on what it has learned so far, after each row."""
    if not (variants := [variant for variant in comparison.variants if variant.runs]):
        return None
    series = {}
    row_names = [variant.runs[0].results['rows'] for variant in variants]
    for variant in variants:
        matrix = np.array([run.results['matrix'] for run in variant.runs], float)
        first = variant.runs[0].results
        rows, columns = matrix.shape[1:]
        is_learned = np.arange(rows)[:, None] >= first_rows(columns, first.get('known') or columns)
        series[variant.name] = list(map(to_json, mean_of_defined(np.where(is_learned, matrix, np.nan)).mean(axis=0)))
    longest = max(row_names, key=len)
    is_one_order = all(names == longest for names in row_names if len(names) > 1)
    return line_chart(series, longest if is_one_order else [f'task {row + 1}' for row in range(len(longest))])


def template(name: str) -> Template:
    """One of the templates, in which all text is escaped."""
    environment = Environment(
        loader=PackageLoader('mmclad.report'),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        shade=shade,
        version=__version__,
        found=FOUND_SCORE,
        missed=LOST_SCORE,
        enough=ENOUGH,
        most_unfolded=_MOST_UNFOLDED,
    )
    environment.filters.update(
        progress=_progress,
        number=_number,
        interval=interval_text,
        duration=_duration,
        base64=lambda text: base64.b64encode(text.encode('utf-8-sig')).decode(),  # Excel needs the mark
    )
    return environment.get_template(name)


def _number(value: Any, sign: str = '') -> str:
    return '-' if value is None else f'{value:{sign}.1f}' if isinstance(value, float) else str(value)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f'{seconds:.0f} s'
    return f'{seconds / 60:.0f} min' if seconds < 7200 else f'{seconds / 3600:.1f} h'
