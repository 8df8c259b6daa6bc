"""With ``--no-images`` nothing of the images stays, anywhere."""

import shutil

import pytest
from footage import export_footage


def test_nothing_stays_of_a_zip_in_a_run_or_in_an_update_that_inherits_the_switch(mmclad, tmp_path, monkeypatch):
    hub_models = pytest.importorskip('hub_models')
    model = hub_models.save_model('detr', tmp_path / 'detr')
    for seed, name in enumerate(('city', 'night')):
        shutil.make_archive(tmp_path / name, 'zip', export_footage(tmp_path / name, name, 10, seed))
    (written := tmp_path / 'written').mkdir()
    monkeypatch.setenv('XDG_CACHE_HOME', str(written))
    monkeypatch.setattr('tempfile.tempdir', str(written))
    short = ['--limit', 4, '--cfg-options', 'model.frozen=encoder', "methods=[dict(type='FeatureCache')]"]
    done = mmclad('train', model, '--data', tmp_path / 'city.zip', '--work-dir', written / 'a', '--no-images', *short)
    assert done.status == 0, done.err
    data = ['--data', tmp_path / 'night.zip', '--name', 'night', '--check-data', tmp_path / 'city.zip']
    done = mmclad('update', written / 'a', *data, '--work-dir', written / 'b', '--limit', 4, '--max-drop', 100)
    assert done.status in (0, 3), done.err
    assert 'FeatureCache' in (written / 'b/config.json').read_text()
    files = [path.relative_to(written) for path in written.rglob('*') if path.is_file()]
    assert not [file for file in files if file.suffix in ('.jpg', '.safetensors') or file.parts[0] == 'mmclad']
    assert 'image/jpeg' not in (written / 'b/report.html').read_text()
