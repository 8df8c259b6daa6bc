"""Scratch folders and unpacked archives never outlive their process."""

import multiprocessing
import os
import signal
import sys
import time
import zipfile

import pytest
from support import finish, start

from mmclad.files.scratch import Scratch, command_scope, unpacked

HOLDER = """
import sys, time
from pathlib import Path
from mmclad.files.scratch import unpacked
from mmclad.files.scratch import Scratch
root = Path(sys.argv[1])
held = [Scratch(), Scratch(root / 'out')]
for scratch in held:
    (scratch.path / 'frame.jpg').write_text('pixels')
unpacked(root / 'export.zip')
from mmclad.files.scratch import _open
print(*(scratch._watcher.pid for scratch in _open if scratch._finalizer.alive), flush=True)
time.sleep(200)
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    for name in ('tmp', 'out', 'cache'):
        (tmp_path / name).mkdir()
    monkeypatch.setenv('TMPDIR', str(tmp_path / 'tmp'))
    monkeypatch.setattr('tempfile.tempdir', None)
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'cache'))
    with zipfile.ZipFile(tmp_path / 'export.zip', 'w') as archive:
        archive.writestr('images/frame.jpg', 'pixels')
    return tmp_path


def holder(root):
    process = start([sys.executable, '-c', HOLDER, root])
    watchers = list(map(int, process.stdout.readline().split()))
    assert len(frames(root)) == 3
    return process, watchers


def frames(root):
    return list(root.rglob('frame.jpg'))


def leftovers(root):
    return [name for place in ('tmp', 'out', 'cache/mmclad/archives') for name in os.listdir(root / place)]  # noqa: PTH208


@pytest.mark.slow
@pytest.mark.parametrize('number', [signal.SIGHUP, signal.SIGKILL])
def test_frames_go_with_a_process_whose_whole_group_is_killed(root, number):
    process, _ = holder(root)
    os.killpg(process.pid, number)
    finish(process)
    deadline = time.monotonic() + 30
    while leftovers(root) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not leftovers(root)


@pytest.mark.slow
def test_any_command_removes_what_the_dead_left_and_nothing_of_the_living(root, refused):
    process, watchers = holder(root)
    with command_scope():
        assert (unpacked(root / 'export.zip') / 'images/frame.jpg').is_file()
    assert len(frames(root)) == 3
    for pid in (*watchers, process.pid):  # as when Slurm ends a job
        os.kill(pid, signal.SIGKILL)
    finish(process)
    assert len(frames(root)) == 3
    refused('compare', root, root)
    assert not leftovers(root)


def test_an_archive_is_unpacked_for_the_length_of_a_command(root):
    with command_scope():
        with command_scope():
            folder = unpacked(root / 'export.zip')
        assert frames(root) == [folder / 'images/frame.jpg']
    assert not leftovers(root)


def test_a_forked_worker_leaves_the_folder_to_its_parent(root):
    scratch = Scratch()
    worker = multiprocessing.get_context('fork').Process(target=scratch.remove)
    worker.start()
    worker.join()
    assert scratch.path.is_dir()
    del scratch
    assert not list((root / 'tmp').iterdir())
