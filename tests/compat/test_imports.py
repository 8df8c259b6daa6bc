import pytest
from mmengine.config import Config
from support import python


def test_importing_mmclad_and_its_scoring_loads_no_heavy_library():
    heavy = {'torch', 'cv2', 'pydantic'}
    assert (
        python(f'import sys, mmclad.cli.scores, mmclad.evaluation.prediction_files; print({heavy} & set(sys.modules))')
        == 'set()'
    )


@pytest.mark.parametrize('modules', ['mmengine, mmclad', 'mmclad, mmengine'])
def test_mmengine_is_patched_whichever_is_imported_first(modules):
    code = f'import {modules}; print(mmengine.utils.is_installed.__module__)'
    assert python(code) == 'mmclad.compat.mmengine_patches'


def test_a_compiled_extension_wins_over_the_stand_in(tmp_path):
    (tmp_path / 'mmcv').mkdir()
    (tmp_path / 'mmcv' / '__init__.py').touch()
    (tmp_path / 'mmcv' / '_ext.py').write_text('nms = "compiled"')
    code = 'import mmclad, mmcv._ext; print(mmcv._ext.nms, mmclad.compat.extension.uses_stand_in())'
    assert python(code, PYTHONPATH=tmp_path) == 'compiled False'


def test_mmdet_bases_load_without_pkg_resources_or_find_loader(tmp_path):
    (tmp_path / 'config.py').write_text("_base_ = 'mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'")
    code = f"""
import pkgutil, sys
sys.modules['pkg_resources'] = None
vars(pkgutil).pop('find_loader', None)
import mmclad, mmengine
print(mmengine.Config.fromfile({str(tmp_path / 'config.py')!r}).model.type, bool(pkgutil.find_loader('json')))
"""
    assert python(code) == 'FasterRCNN True'


def test_a_config_as_windows_saves_it(tmp_path):
    (tmp_path / 'bases').mkdir()
    (tmp_path / 'bases' / 'base.py').write_text("_base_ = 'mmclad::clad_d/joint.py'", 'utf-8-sig')
    (tmp_path / 'config.py').write_text("_base_ = r'bases\\base.py'\nname = '夜'\n", 'utf-8-sig', newline='\r\n')
    config = Config.fromfile(tmp_path / 'config.py', lazy_import=False)
    assert (config.joint, config.name) == (True, '夜')
