"""``mmclad demo``."""

from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mmclad.cli import train
from mmclad.cli.demo_loop import show_loop
from mmclad.demo.scenes import write_scenes, write_stream_scenes
from mmclad.files import portable_path
from mmclad.files.outputs import Output
from mmclad.report.comparison import FORMATS, is_on_page
from mmclad.report.page import write_report
from mmclad.report.tables import table
from mmclad.runs.folder import RunFolder


@dataclass(frozen=True)
class _Track:
    """What the demo of one track draws, trains and prints."""

    write: Callable[[Path], None]
    prefix: str  # of its folders
    configs: str
    subject: str
    runs: dict[str, str]
    figures: tuple[str, ...]


_LAST_WRITTEN = 'SSLAD-2D/labeled/annotations/instance_test.json'
_TRACKS = dict(
    detection=_Track(
        write_scenes,
        '',
        'demo',
        'Four CLAD-D domains',
        dict(finetune='fine-tuning', best='replay and weight merging'),
        ('average', 'anytime', 'worst_drop'),
    ),
    classification=_Track(
        write_stream_scenes,
        'classification-',
        'demo_c',
        'Six CLAD-C segments',
        dict(finetune='fine-tuning', oversampling='oversampling replay'),
        ('amca', 'average', 'worst_drop'),
    ),
)


def add_arguments(parser: ArgumentParser) -> None:
    """Declare the arguments of ``run``."""
    parser.add_argument(
        '--work-dir', default='work_dirs/demo', help='where the scenes and the runs go (default: %(default)s)'
    )
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument('--track', choices=('detection', 'classification'), default='detection')
    shown.add_argument('--loop', action='store_true', help='show select and an update from an unlabelled video')


def run(work_dir: str, track: str, loop: bool) -> None:
    """Train with and without a continual method on generated scenes. A demo that was stopped goes on."""
    if loop:
        show_loop(portable_path(work_dir) / 'loop')
        return
    folder = portable_path(work_dir)
    demo = _TRACKS[track]
    scenes = folder / f'{demo.prefix}scenes'
    runs = [RunFolder(folder / f'{demo.prefix}{name}') for name in demo.runs]
    page = folder / f'{demo.prefix}report.html'
    names = [page.name, *(page.with_suffix(f'.table.{suffix}').name for suffix in FORMATS)]
    report = Output(folder, page.name, names, '--work-dir', partial(is_on_page, page=page))
    for run_folder in runs:
        run_folder.check_is_ours()
    if not (scenes / _LAST_WRITTEN).is_file():
        with Output(scenes, 'mmclad-demo', flag='--work-dir').writing() as staged:
            demo.write(staged)

    rows = []
    for (name, title), run_folder in zip(demo.runs.items(), runs, strict=True):
        print(f'{demo.subject} of generated scenes, by {title}.', flush=True)
        if track == 'detection':
            flags = dict(first_task_from=None if run_folder is runs[0] else str(runs[0].path))
        else:
            flags = {'stream.cache_dir': str(folder / 'crops')}
        train.run(f'{demo.configs}/{name}', [], str(scenes), True, 'none', work_dir=str(run_folder.path), **flags)
        print()
        results = run_folder.read_results()
        rows.append([title, *(results['summary'][figure] for figure in demo.figures)])
    with report.writing() as staged:
        write_report(runs, staged / page.name)
    print(table([f'{results["metric"]} on generated scenes', *demo.figures], rows))
    print(f'The report is in {page}')
