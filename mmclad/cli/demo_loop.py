"""``mmclad demo --loop``: the commands of docs/updating.md, on generated scenes."""

import shlex
from contextlib import suppress
from pathlib import Path

from mmclad.cli import run_command
from mmclad.demo.scenes import NIGHT_LABELS, label_picks, write_drive, write_scenes
from mmclad.files import read_json
from mmclad.files.outputs import Output
from mmclad.gate.clearance import GateFailed

_FRAMES = 200
_PICKS = 20


def show_loop(folder: Path) -> None:
    """Train on day, pick frames of a night video, and learn night from those and the unlabelled rest."""
    day = folder / 'day'
    night = folder / 'night'
    held_out = folder / 'night-val' / NIGHT_LABELS
    video = folder / 'drive.avi'
    picks = folder / 'to-label'
    labels = folder / 'labelled.json'
    if not held_out.is_file():
        with Output(folder, 'mmclad-demo', flag='--work-dir').writing() as staged:
            write_scenes(staged / 'day-scenes', train=(400, 0, 0, 0))
            write_drive(staged / video.name, staged / 'drive-scenes', _FRAMES)
            write_scenes(staged / 'night-val', train=(0, 0, 60, 0), test=0, seed=2)

    only_day = '--cfg-options', 'scenario.order=[city]'
    _show('train', 'demo/best', '--data-root', folder / 'day-scenes', *only_day, '--work-dir', day, '--resume')
    if not (picks / 'annotations.json').is_file():
        _show('select', day, video, '--count', _PICKS, '--out', picks)
    print(f"\nYou would now label those frames. Here the generator's boxes stand in, as {labels}.")
    with Output(folder, labels.name, flag='--work-dir').writing() as staged:
        label_picks(read_json(picks / 'annotations.json')['images'], folder / 'drive-scenes', staged / labels.name)
    data = '--unlabelled', video, '--data', labels, '--images', folder, '--val-data', held_out
    with suppress(GateFailed):  # its verdict is printed, and is part of the show
        _show('update', day, *data, '--name', 'night', '--work-dir', night, '--resume')
    _show('test', night, '--by', 'size')


def _show(*arguments: object) -> None:
    words = list(map(str, arguments))
    print(f'\n$ mmclad {shlex.join(words)}', flush=True)
    run_command(words)
