"""Comparisons as CSV, Markdown and LaTeX. In each, users' names stay text."""

import base64
import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any

from mmclad.errors import printable
from mmclad.files import read_bytes
from mmclad.report.comparison import Comparison, Entry
from mmclad.report.tables import interval_text, table
from mmclad.report.variants import Variant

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
