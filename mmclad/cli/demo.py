"""``mmclad demo``: two methods on generated scenes, or with ``--loop`` the commands of the tutorial."""

import shlex
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mmclad.cli import run_command
from mmclad.cli.training import run_train
from mmclad.demo.scenes import NIGHT_LABELS, label_picks, write_drive, write_scenes, write_stream_scenes
from mmclad.errors import GateFailed
from mmclad.files import portable_path, read_json
from mmclad.files.outputs import Output
from mmclad.report.comparison import FORMATS, is_on_page
from mmclad.report.page import write_report
from mmclad.report.tables import table
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun


@dataclass(frozen=True)
class _Track:
    """What the demo of one track draws, trains and prints."""

    write: Callable[[Path], None]
    prefix: str  # of its folders
    configs: str
    subject: str
    runs: dict[str, str]
    figures: tuple[str, ...]


_FRAMES = 200
_PICKS = 20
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


def declare_demo(parser: ArgumentParser) -> None:
    """The arguments of ``demo``."""
    parser.add_argument(
        '--work-dir', default='work_dirs/demo', help='where the scenes and the runs go (default: %(default)s)'
    )
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument('--track', choices=('detection', 'classification'), default='detection')
    shown.add_argument(
        '--loop', action='store_true', help='show select, and an update from a video that a teacher labels'
    )


def run_demo(work_dir: str, track: str, loop: bool) -> None:
    """Train with and without a continual method on generated scenes. A demo that was stopped goes on."""
    if loop:
        _show_loop(portable_path(work_dir) / 'loop')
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
        keywords: dict[str, Any] = dict(data_root=scenes, work_dir=run_folder.path, resume=True, launcher='none')
        if track == 'classification':
            keywords['cfg_options'] = {'stream.cache_dir': folder / 'crops'}
        elif run_folder is not runs[0]:
            keywords['first_task_from'] = runs[0].path
        run_train(config=f'{demo.configs}/{name}', **keywords)
        print()
        results = run_folder.read_results()
        rows.append([title, *(results['summary'][figure] for figure in demo.figures)])
    with report.writing() as staged:
        write_report([FinishedRun(run.path) for run in runs], staged / page.name)
    print(table([f'{results["metric"]} on generated scenes', *demo.figures], rows))
    print(f'The report is in {page}')


def _show_loop(folder: Path) -> None:
    """Train on day, pick frames of a night video, and learn night from those and a teacher's labels for the rest."""
    day = folder / 'day'
    teacher = folder / 'teacher'
    night = folder / 'night'
    held_out = folder / 'night-val' / NIGHT_LABELS
    video = folder / 'drive.avi'
    picks = folder / 'to-label'
    labels = folder / 'labelled.json'
    if not held_out.is_file():
        with Output(folder, 'mmclad-demo', flag='--work-dir').writing() as staged:
            write_scenes(staged / 'day-scenes', train=(400, 0, 400, 0))
            write_drive(staged / video.name, staged / 'drive-scenes', _FRAMES)
            write_scenes(staged / 'night-val', train=(0, 0, 60, 0), test=0, seed=2)

    scenes = '--data-root', folder / 'day-scenes', '--resume'
    both = 'scenario.order=[city,night]', 'joint=True'
    _show('train', 'demo/best', *scenes, '--work-dir', day, '--cfg-options', 'scenario.order=[city]')
    print('\nYour teacher would be a large public model. Here one that has learned other night scenes stands in.')
    _show('train', 'demo/finetune', *scenes, '--work-dir', teacher, '--cfg-options', *both)
    if not (picks / 'annotations.json').is_file():
        _show('select', day, video, '--count', _PICKS, '--out', picks)
    print(f"\nYou would now label those frames. Here the generator's boxes stand in, as {labels}.")
    with Output(folder, labels.name, flag='--work-dir').writing() as staged:
        label_picks(read_json(picks / 'annotations.json')['images'], folder / 'drive-scenes', staged / labels.name)
    data = '--unlabelled', video, '--teacher', teacher, '--data', labels, '--images', folder, '--val-data', held_out
    with suppress(GateFailed):  # its verdict is printed, and is part of the show
        _show('update', day, *data, '--name', 'night', '--work-dir', night, '--resume')
    _show('test', night, '--by', 'size')


def _show(*arguments: object) -> None:
    words = list(map(str, arguments))
    print(f'\n$ mmclad {shlex.join(words)}', flush=True)
    run_command(words)
