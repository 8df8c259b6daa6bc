import sys
import zipfile

import pytest
from support import REPOSITORY, finish, read, start


@pytest.mark.slow
def test_a_wheel_trains_from_its_packaged_configs(scenes, tmp_path):
    builders = pytest.importorskip('hatchling.builders.wheel')
    (wheel,) = builders.WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=['standard'])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / 'site')
        assert all(
            name.endswith(('.py', '.html', '.css', '.typed', '.yaml', '.csv')) or 'dist-info' in name
            for name in archive.namelist()
        )

    train = ['train', 'demo/finetune', '--data-root', str(scenes), '--limit', '2']
    code = f'from mmclad import cli, compat; print(compat.mmengine_patches.PACKAGED_CONFIGS); exit(cli.main({train}))'
    done = finish(start([sys.executable, '-c', code], cwd=tmp_path, PYTHONPATH=tmp_path / 'site'))
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[0] == str(tmp_path / 'site' / 'mmclad' / 'configs')
    assert read(tmp_path / 'work_dirs' / 'demo_finetune' / 'results.json')['run']['steps'] == [1, 1, 1, 1]
