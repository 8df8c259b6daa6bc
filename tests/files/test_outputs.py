"""Commands replace only what mmclad wrote, leave nothing stale, and survive a full disk."""

import errno
import logging
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from footage import digests, export_footage
from PIL import Image
from support import QUICK, read, same_weights, train_arguments, write

from mmclad.engine.process import logging_to
from mmclad.errors import DiskFull, InputError, reporting_full_disk
from mmclad.files import atomic_writer
from mmclad.files.outputs import Output


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def publish(folder, files):
    with Output(folder, 'job', ['index', 'pictures']).writing() as staged:
        put(staged, files)


def contents(folder):
    files = (path for path in folder.rglob('*') if path.is_file() and path.suffix != '.manifest')
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


@contextmanager
def room_for(size):
    """No file can grow beyond so many bytes, which fails writes as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_rerun_replaces_its_own_files_and_no_others(tmp_path):
    put(tmp_path, {'notes': 'mine'})
    publish(tmp_path, {'index': '1', 'pictures/a/old': '1'})
    publish(tmp_path, {'index': '2', 'pictures/new': '2'})
    assert contents(tmp_path) == {'notes': 'mine', 'index': '2', 'pictures/new': '2'}
    assert not (tmp_path / 'pictures/a').exists()


@pytest.mark.parametrize('name', ['index', 'pictures/old', 'pictures/added', 'unannounced', 'job.manifest'])
def test_a_file_that_the_user_made_or_edited_stops_the_rerun(tmp_path, name):
    publish(tmp_path, {'index': '1', 'pictures/old': '1'})
    put(tmp_path, {name: 'mine'})
    before = digests(tmp_path)
    with pytest.raises(InputError, match=name):
        publish(tmp_path, {'index': '2', 'unannounced': '2'})
    assert digests(tmp_path) == before


def test_a_link_is_not_written_through_and_a_manifest_names_nothing_outside(tmp_path):
    publish(tmp_path / 'out', {'index': '1'})
    (tmp_path / 'out/index').rename(tmp_path / 'kept')
    (tmp_path / 'out/index').symlink_to(tmp_path / 'kept')
    with pytest.raises(InputError, match='already has index'):
        publish(tmp_path / 'out', {'index': '2'})
    manifest = tmp_path / 'out/job.manifest'
    manifest.write_text(manifest.read_text().replace('"index"', '"../kept"'))
    with pytest.raises(InputError, match='not written by mmclad'):
        publish(tmp_path / 'out', {})
    assert (tmp_path / 'kept').read_text() == '1'


def test_a_rerun_mends_a_stop_between_two_files(tmp_path, monkeypatch):
    def move_one(source, target):
        Path(source).rename(target)
        raise KeyboardInterrupt

    publish(tmp_path, {'index': '1', 'pictures/old': '1'})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, 'move', move_one)
        publish(tmp_path, {'index': '2', 'pictures/half': '2'})
    assert contents(tmp_path) == {'pictures/half': '2'}
    publish(tmp_path, {'index': '3'})
    assert contents(tmp_path) == {'index': '3'}


@pytest.mark.parametrize(
    'files',
    [
        {'run.json': '{"format": 1, "id": "wandb"}', 'config.py': 'a', 'report.html': 'b', 'memory/images/c.jpg': 'c'},
        {'run.json': 'no JSON'},
        {'.lock': 'mine'},
        {'logs/train.log': 'mine'},
    ],
)
def test_a_work_folder_with_another_tools_files_is_left_alone(refused, scenes, tmp_path, files):
    put(tmp_path, files)
    assert 'is no mmclad run' in refused(*train_arguments(scenes, tmp_path, '--resume'))
    assert contents(tmp_path) == files


def test_a_fresh_start_clears_an_earlier_one_but_for_the_users_files(mmclad, scenes, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / 'run', ignore=shutil.ignore_patterns('*.pth', 're*'))
    mine = {'check/notes.json': 'mine', 'config.py': (run / 'config.py').read_text() + 'seed = 7\n'}
    put(run, mine)
    flags = ['--no-images', '--limit', 2, '--cfg-options', 'scenario.order=[city]']
    assert list(run.rglob('*.jpg')) and (run / 'predictions/truth-3.json').exists()
    assert mmclad(*train_arguments(scenes, run, *flags)).status == 0
    assert not list(run.rglob('*.jpg')) and not (run / 'predictions/truth-3.json').exists()
    assert {name: (run / name).read_text() for name in mine} == mine


def test_report_and_draw_keep_to_the_rule(mmclad, refused, scenes, finished_run, tmp_path):
    other = shutil.copytree(finished_run, tmp_path / 'other')
    for name, change in (('results.json', 'run'), ('config.json', 'config')):
        content = read(other / name)
        content[change]['seed'] = 1
        write(other / name, content)
    page = tmp_path / 'out/page.html'
    assert mmclad('report', finished_run, other, '--out', page).status == 0
    assert page.with_suffix('.table.csv').exists()
    assert mmclad('report', finished_run, '--out', page).status == 0
    assert set(contents(page.parent)) == {'page.html'}
    page.write_text(page.read_text() + 'My remarks')
    assert 'already has page.html' in refused('report', finished_run, '--out', page)

    draw = ['inspect', QUICK, '--data-root', scenes, '--draw', tmp_path / 'drawn']
    assert mmclad(*draw).status == mmclad(*draw, '--cfg-options', 'scenario.order=[rain]').status == 0
    assert {path.name.partition('-')[0] for path in (tmp_path / 'drawn').glob('*.jpg')} == {'rain'}


@pytest.mark.parametrize(
    ('command', 'name'),
    [
        (['sweep', 'demo_c/finetune'], 'table.csv'),
        (['sweep', 'demo_c/finetune'], 'report.html'),
        (['sweep', 'demo_c/finetune'], 'demo_c_finetune/seed0/run.json'),
        (['demo'], 'report.html'),
        (['demo'], 'best/config.py'),
    ],
)
def test_sweep_and_demo_refuse_before_they_train(refused, tmp_path, command, name):
    put(tmp_path, {name: 'mine'})
    assert Path(name).name in refused(*command, '--work-dir', tmp_path)
    assert contents(tmp_path) == {name: 'mine'}


NOISE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    'save',
    [
        lambda file: torch.save(torch.zeros(9999), file),
        lambda file: np.save(file, NOISE),
        lambda file: Image.fromarray(NOISE).save(file, 'JPEG'),
    ],
    ids=['torch', 'numpy', 'pillow'],
)
def test_each_librarys_short_write_is_a_full_disk_and_leaves_no_file(tmp_path, save):
    path = tmp_path / 'saved'
    with pytest.raises(DiskFull, match='saved'), room_for(1000), reporting_full_disk(), atomic_writer(path) as file:
        save(file)
    assert not list(tmp_path.iterdir())


def test_a_log_on_a_full_disk_prints_no_traceback(tmp_path, capsys):
    with pytest.raises(OSError) as raised, room_for(10), logging_to(tmp_path / 'log'):
        logging.getLogger('mmclad').debug('More than ten bytes')
    assert (raised.value.errno, capsys.readouterr().err) == (errno.EFBIG, '')


def test_training_goes_on_exactly_once_there_is_room(mmclad, scenes, finished_run, tmp_path):
    with room_for(100_000):
        done = mmclad(*train_arguments(scenes, tmp_path))
    assert (done.status, done.err.count('error: Cannot write to'), 'Traceback' in done.err) == (1, 1, False), done
    assert not list(tmp_path.rglob('*.partial'))
    assert mmclad(*train_arguments(scenes, tmp_path)).status == 0
    assert same_weights(tmp_path, finished_run)


@pytest.mark.parametrize('command', [['select', '--count', 4], ['predict']])
def test_a_full_disk_keeps_the_earlier_output_and_a_rerun_works(mmclad, finished_run, tmp_path, command):
    footage = export_footage(tmp_path / 'footage', 'night', 4, seed=1)
    arguments = [command[0], finished_run, footage, '--min-score', 0, '--out', tmp_path / 'out', *command[1:]]
    for _ in range(2):
        before = digests(tmp_path)
        with room_for(1000):
            done = mmclad(*arguments)
        assert (done.status, 'Make room' in done.err, 'Traceback' in done.err) == (1, True, False), done
        assert digests(tmp_path) == before
        assert mmclad(*arguments).status == 0
