"""Makes an archive of tiny runs with whichever mmclad is installed. Run it once for each released format.

python tests/released/make_runs.py tests/released/format-N.tar.xz
"""

import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from mmclad.cli import main
from mmclad.demo.scenes import write_scenes, write_stream_scenes

CONFIGS = Path(__file__).resolve().with_name('configs')
LABELS = ['--data-root', 'scenes/SSLAD-2D/labeled']
DAY = [*LABELS, '--data', 'annotations/instance_train.json', '--images', 'train']
NIGHT = [*LABELS, '--data', 'annotations/instance_val.json', '--images', 'val', '--name', 'later']
STOPPED = 143


def train(config, run, data='scenes'):
    return ['train', str(CONFIGS / f'{config}.py'), '--data-root', data, '--work-dir', run]


def run(arguments, stop_after=None):
    os.environ['STOP_AFTER'] = str(stop_after or -1)
    status = main(arguments)
    assert status == (STOPPED if stop_after else 0), (arguments, status)


def make_runs():
    write_scenes(Path('scenes'), train=(6, 0, 6, 0), test=2)
    write_stream_scenes(Path('drives'), per_segment=2, test=1)
    run(train('detector', 'finished'))
    run(train('adapters', 'adapters'))
    run(train('extended', 'extended'))
    run(train('extended', 'stopped'), stop_after=4)
    run(train('stream', 'stream', 'drives'))
    run(train('stream', 'stopped-stream', 'drives'), stop_after=3)
    run(['import', str(CONFIGS / 'stock.py'), 'extended/model.pth', *DAY, '--work-dir', 'imported'])
    run(['update', 'imported', *NIGHT, '--work-dir', 'updated', '--max-drop', '100', '--limit', '4'])
    for results in Path().glob('*/results.json'):
        shutil.rmtree(results.with_name('checkpoints'), ignore_errors=True)
        results.with_name('report.html').unlink()
    for logs in Path().glob('*/logs'):
        shutil.rmtree(logs)


if __name__ == '__main__':
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make_runs()
        with tarfile.open(archive, 'w:xz') as file:
            file.add('.')
