import gc
import os
import re
import shutil
from types import SimpleNamespace

# Before torch loads. Runs that are compared bit for bit need the same thread count, and a CPU.
os.environ['OMP_NUM_THREADS'] = '1'
os.environ['MMCLAD_TEST_GPUS'] = os.environ.get('MMCLAD_TEST_GPUS', os.environ.get('CUDA_VISIBLE_DEVICES', '0,1'))
os.environ['CUDA_VISIBLE_DEVICES'] = ''

import pytest
from support import ALL_METHODS, train_arguments

from mmclad import components  # noqa: F401
from mmclad.cli import main
from mmclad.demo.scenes import write_scenes, write_stream_scenes


@pytest.fixture(scope='module', autouse=True)
def quick_collections():
    """The trainer collects garbage after each task, which would walk through every library that is loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope='session')
def scenes(tmp_path_factory):
    """Generated scenes, not to be changed: 12, 7, 7 and 7 to train on, and 5 of each domain to test on."""
    root = tmp_path_factory.mktemp('scenes')
    write_scenes(root, train=(14, 8, 8, 8), test=5)
    return root


@pytest.fixture(scope='session', autouse=True)
def private_cache(tmp_path_factory):
    """Crops must not pile up in the developer's cache."""
    os.environ['XDG_CACHE_HOME'] = str(tmp_path_factory.mktemp('cache'))


@pytest.fixture(scope='session')
def drives(tmp_path_factory):
    """Generated scenes in CLAD-C's six segments, not to be changed. A segment has about 25 samples."""
    root = tmp_path_factory.mktemp('drives')
    write_stream_scenes(root, per_segment=7, test=4)
    return root


@pytest.fixture
def own_scenes(scenes, tmp_path):
    return shutil.copytree(scenes, tmp_path / 'scenes')


@pytest.fixture(scope='session')
def finished_run(scenes, tmp_path_factory):
    """An undisturbed run of the quick config, not to be changed. Its probe wrote to the folder above it."""
    run = tmp_path_factory.mktemp('finished') / 'run'
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('PROBE_DIR', str(run.parent))
        assert main(train_arguments(scenes, run)) == 0
    return run


@pytest.fixture(scope='session')
def city_run(scenes, tmp_path_factory):
    """A run of one domain with all methods, to be updated and not to be changed."""
    run = tmp_path_factory.mktemp('parent')
    options = ['scenario.order=[city]', 'train_cfg.max_iters=[2,4]']
    assert main(train_arguments(scenes, run, '--cfg-options', *options, config=ALL_METHODS)) == 0
    return run


@pytest.fixture(name='mmclad')
def run_command(capsys, monkeypatch):
    """Runs a command in this process, with the given environment variables."""

    def call(*arguments, **variables):
        capsys.readouterr()
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, str(value))
            status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call


@pytest.fixture
def refused(mmclad):
    """Runs a command that must exit 2, and gives its message."""

    def call(*arguments, **variables):
        done = mmclad(*arguments, **variables)
        assert done.status == 2, done
        assert len(re.findall(r'^error: ', done.err.replace('\r', '\n'), re.MULTILINE)) == 1
        assert 'Traceback' not in done.err
        return done.err

    return call
