"""``mmclad report``."""

from argparse import ArgumentParser

from mmclad.errors import InputError
from mmclad.files import portable_path
from mmclad.files.outputs import Output
from mmclad.report.comparison import as_text
from mmclad.report.page import write_report
from mmclad.runs.folder import RunFolder


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument('folders', nargs='+', metavar='RUN', help='run folders')
    parser.add_argument('--out', default='report.html', metavar='FILE', help='default: %(default)s')
    parser.add_argument(
        '--baseline', metavar='RUN', help='the run whose config the others are set against (default: the first)'
    )


def run(folders: list[str], out: str, baseline: str | None) -> None:
    """Write one HTML page for one run, or for several side by side."""
    page = portable_path(out)
    if page.suffix.lower() not in ('.html', '.htm'):
        raise InputError(f'--out names the page to write, so it must end in .html, and is {page}.')
    named = map(RunFolder, [baseline, *folders] if baseline else folders)
    runs = list({folder.path.resolve(): folder for folder in named}.values())
    if len(runs) == 1 and page.resolve() == runs[0].report.resolve():  # the run's own
        write_report(runs, page)
    else:
        with Output(page.parent, page.name, [page.name]).writing() as staged:
            comparison = write_report(runs, staged / page.name)
        if comparison:
            print(as_text(comparison))
    print(f'The report is in {page}')
