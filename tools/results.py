#!/usr/bin/env python
"""Keeps each measured run as a row of results/*.csv, and makes the docs' tables from those rows.

docs/extending.md describes the comment that stands above each such table.
"""

import csv
import json
import re
import shlex
import statistics
import subprocess
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROVENANCE = ('command', 'commit', 'seed', 'processor')

_TABLE = re.compile(
    r'^(?P<head><!-- (?P<file>results/\S+\.csv)(?: where (?P<where>.+?))?(?: by (?P<by>[\w ]+))?:\s(?P<line>.+) -->\n'
    r'\|.*\n\| ---.*\n)(?:\|.*\n)*',
    re.MULTILINE,
)
_CELL = re.compile(r'\{(\w+)(?::(\w+))?\}')

Row = dict[str, str]


def read_rows(path: Path) -> list[Row]:
    """The runs in one file."""
    with path.open(newline='', encoding='utf-8-sig') as file:
        return list(csv.DictReader(file))


def append_row(path: Path, row: Row) -> None:
    """Add a run. A new column is left empty in the older rows."""
    rows = [*(read_rows(path) if path.exists() else ()), row]
    columns = sorted({name: None for each in rows for name in each}, key=PROVENANCE.__contains__)
    with path.open('w', newline='', encoding='utf-8') as file:
        writer = csv.DictWriter(file, columns, lineterminator='\n')
        writer.writeheader()
        writer.writerows(rows)


def measured_row(run: Path) -> Row:
    """A run folder's figures, with the commit that is checked out and this machine's processor."""
    results = json.loads((run / 'results.json').read_text())
    row = {name: f'{value:.2f}' for name, value in results['summary'].items() if value is not None}
    commit = subprocess.check_output(['git', 'rev-parse', '--short', 'HEAD'], cwd=ROOT, text=True).strip()
    processor = re.findall(r'model name\s*: (.*)', Path('/proc/cpuinfo').read_text())[0]
    minutes = f'{results["run"]["seconds"] / 60:.1f}'
    facts = dict(minutes=minutes, commit=commit, seed=str(results['run']['seed']), processor=processor)
    return dict(split=results['split']) | row | facts


def pages(root: Path = ROOT) -> list[Path]:
    """The files that may hold tables."""
    return [root / 'README.md', *sorted(root.glob('docs/*.md'))]


def remade(page: str, root: Path = ROOT) -> str:
    """A page's text, with the body of each marked table made from the rows."""
    if len(_TABLE.findall(page)) != len(re.findall('^<!-- results/', page, re.MULTILINE)):
        raise ValueError('A comment that starts with "results/" is malformed, or has no table header right below it.')
    return _TABLE.sub(lambda table: table['head'] + _body(table, read_rows(root / table['file'])), page)


def _body(table: re.Match[str], rows: list[Row]) -> str:
    for condition in shlex.split(table['where'] or ''):
        name, _, values = condition.partition('=')
        rows = [row for row in rows if row[name] in values.split(',')]
    if not rows:
        raise ValueError(f'No row of {table["file"]} has {table["where"]}.')
    groups: dict[object, list[Row]] = {}
    for number, row in enumerate(rows):
        groups.setdefault(tuple(row[name] for name in table['by'].split()) if table['by'] else number, []).append(row)
    return ''.join(_line(table['line'], group) for group in groups.values())


def _line(template: str, rows: Sequence[Row]) -> str:
    cells = _CELL.sub(lambda cell: _cell([row[cell[1]] for row in rows if row[cell[1]]], cell[2]), template)
    return re.sub(' +', ' ', f'| {cells} |\n')


def _cell(values: list[str], form: str | None) -> str:
    if not form or not values:
        return ', '.join(dict.fromkeys(values)).replace('|', r'\|')
    if form == 'count':
        return str(len(values))
    numbers = list(map(float, values))
    mean = f'{statistics.mean(numbers):.1f}'
    if len(numbers) == 1:
        return mean
    each = ', '.join(f'{number:.1f}' for number in numbers)
    spread = f'{mean} ± {statistics.stdev(numbers):.1f}'
    return dict(mean=mean, each=f'{mean} ({each})', sd=spread, max=f'{max(numbers):.1f}')[form]


def main() -> None:
    """Add a row if asked to, then remake every table."""
    parser = ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument('file', nargs='?', type=Path, help='the CSV file that gets a row')
    parser.add_argument('cells', nargs='*', metavar='COLUMN=VALUE', help="the row's cells, beside those of --run")
    parser.add_argument('--run', type=Path, help='a run folder that this checkout made on this machine')
    arguments = parser.parse_args()
    if arguments.file:
        given = dict(cell.partition('=')[::2] for cell in arguments.cells)
        row = given | (measured_row(arguments.run) if arguments.run else {}) | given
        if missing := [name for name in PROVENANCE if not row.get(name)]:
            parser.error(f'the row needs {", ".join(missing)}')
        append_row(arguments.file, row)
    for page in pages():
        page.write_text(remade(page.read_text(encoding='utf-8')), encoding='utf-8')


if __name__ == '__main__':
    main()
