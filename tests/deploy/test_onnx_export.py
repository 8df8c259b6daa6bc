"""``export --format onnx`` on a small detector that has learned generated scenes."""

import json
import re
import shutil
import sys
from contextlib import redirect_stdout
from io import StringIO
from types import SimpleNamespace

import numpy as np
import pytest
from footage import export_footage
from PIL import Image
from support import LABELED, REPOSITORY, edit, python, read, train_arguments

from mmclad.cli import main
from mmclad.demo.scenes import write_scenes

onnx = pytest.importorskip('onnx')
pytest.importorskip('onnxruntime')

from onnx_rules import assert_portable

from mmclad.deploy.onnx import graph

pytestmark = pytest.mark.slow  # its detector has to learn first

# Frames of 160 x 96 become 150 x 90, which the preprocessor pads.
PIPELINE = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(150, 150), keep_ratio=True),
    dict(type='PackDetInputs'),
]
MOST_BOXES = 12


def export(run, out, *flags):
    return ['export', str(run), '--format', 'onnx', '--out', str(out), *map(str, flags)]


@pytest.fixture(scope='module')
def desk(tmp_path_factory):
    """A run of the day, its update to the night, and the update's export."""
    root = tmp_path_factory.mktemp('desk')
    write_scenes(root / 'scenes', train=(100, 2, 2, 2), test=1)
    options = ['scenario.order=[city]', 'train_cfg.max_iters=150', 'evaluation.split=val', f'test_pipeline={PIPELINE}']
    options += [f'model.test_cfg.rcnn.max_per_img={MOST_BOXES}', 'model.test_cfg.rcnn.score_thr=0.2']
    assert main(train_arguments(root / 'scenes', root / 'day', '--cfg-options', *options, config='demo/best')) == 0
    night = ['--data', export_footage(root / 'footage', 'night', 30, seed=1), '--name', 'night', '--max-drop', 100]
    night += ['--val-data', export_footage(root / 'held-out', 'night', 40, seed=2)]
    short = ['--cfg-options', 'train_cfg.max_iters=40']
    assert main(list(map(str, ['update', root / 'day', *night, '--work-dir', root / 'night', *short]))) == 0
    with redirect_stdout(StringIO()) as out:
        assert main(export(root / 'night', root / 'shipped')) == 0
    shutil.copy(root / 'scenes' / LABELED / 'train' / 'generated_train_00001.jpg', root / 'frame.jpg')
    return SimpleNamespace(root=root, run=root / 'night', out=out.getvalue(), model=read(root / 'shipped/model.json'))


@pytest.fixture
def without_images(desk, tmp_path):
    run = shutil.copytree(desk.run, tmp_path / 'run')
    for folder in ('check/images', 'memory'):
        shutil.rmtree(run / folder)
    for file in (run / 'check').glob('*.json'):
        edit(file, lambda content: content.update(has_images=False))
    return run


def test_the_files_keep_the_contract(desk):
    model, stored = desk.model, onnx.load(desk.root / 'shipped/model.onnx')
    assert sorted(path.name for path in (desk.root / 'shipped').iterdir()) == [
        'mmclad-export.manifest',
        'model.json',
        'model.onnx',
    ]
    assert (model['format'], model['width'], model['height'], model['precision']) == (1, 150, 90, 'float32')
    assert list(model['thresholds']) == model['classes'] == read(desk.run / 'results.json')['classes']
    assert any(model['thresholds'].values())
    (image,) = stored.graph.input
    assert (image.name, image.type.tensor_type.elem_type) == ('image', onnx.TensorProto.UINT8)
    assert [side.dim_value for side in image.type.tensor_type.shape.dim] == [1, 90, 150, 3]
    assert [output.name for output in stored.graph.output] == ['boxes', 'scores', 'labels']
    assert [entry.domain for entry in stored.opset_import] == ['']
    assert str(REPOSITORY).encode() not in stored.SerializeToString()


def test_the_check_gives_the_runs_scores_and_both_latencies(desk):
    check, results = desk.model['check'], read(desk.run / 'results.json')
    assert check['confident_boxes'] >= 50
    assert check['percent_within_a_pixel'] == 100
    assert min(results['matrix'][-1]) > 5
    assert [both['onnxruntime'] for both in check['mAP50'].values()] == pytest.approx(results['matrix'][-1], abs=0.2)
    assert re.search(r'Checked on \d+ check images.*[\d.]+ ms in torch, [\d.]+ ms in onnxruntime', desk.out, re.DOTALL)


def test_the_lineage_and_the_verdict_are_named(desk):
    assert [{key: entry[key] for key in ('id', 'name', 'domains')} for entry in desk.model['lineage']] == [
        dict(id=read(desk.root / name / 'run.json')['id'], name=name, domains=domains)
        for name, domains in dict(night=['city', 'night'], day=['city']).items()
    ]
    assert desk.model['gate']['verdict'] == read(desk.run / 'gate.json')['verdict'] == desk.model['verdict']
    assert desk.model['forced'] is False and 'Lineage: night' in desk.out


def test_the_lines_in_the_docs_find_what_predict_finds(desk, mmclad, monkeypatch):
    monkeypatch.chdir(desk.root)
    assert mmclad('predict', 'night', 'frame.jpg', '--out', 'predicted').status == 0
    classes, thresholds = desk.model['classes'], desk.model['thresholds']
    expected = [
        (name, box['bbox'])
        for box in read('predicted/predictions.json')['annotations']
        if box['score']
        >= (thresholds[name := classes[box['category_id'] - 1]] or desk.model['fallback_threshold']) - 1e-4
    ]
    printed, lines = [], re.search(r'```python\n(.*?)```', (REPOSITORY / 'docs/shipping.md').read_text(), re.DOTALL)[1]
    exec(lines, dict(print=lambda *values: printed.append(values)))
    assert len(printed) == len(expected) > 0
    for (name, _, corners), (expected_name, (x, y, width, height)) in zip(printed, expected, strict=True):
        assert (name, list(corners)) == (expected_name, pytest.approx([x, y, x + width, y + height], abs=0.05))


def test_an_empty_and_a_crowded_frame_need_only_onnxruntime_and_numpy(desk, mmclad, tmp_path):
    scenes = [np.asarray(Image.open(path)) for path in sorted((desk.root / 'scenes').rglob('*.jpg'))[:12]]
    crowded = np.vstack([scene[start : start + 30, :150] for scene, start in zip(scenes, (35, 45, 55), strict=False)])
    frames = dict(crowded=crowded, empty=np.full((90, 150, 3), 148, np.uint8))
    for name, pixels in frames.items():
        Image.fromarray(pixels).save(tmp_path / f'{name}.png')
    np.savez(tmp_path / 'frames.npz', **frames)
    found = json.loads(
        python(f"""
import json, sys
sys.modules.update(dict.fromkeys(['torch', 'mmclad', 'mmdet', 'onnx', 'cv2', 'PIL']))
import numpy, onnxruntime
session = onnxruntime.InferenceSession({str(desk.root / 'shipped/model.onnx')!r})
frames = numpy.load({str(tmp_path / 'frames.npz')!r})
outputs = {{name: session.run(None, dict(image=frames[name][None])) for name in frames}}
print(json.dumps({{name: [[part.shape, part.tolist()] for part in parts] for name, parts in outputs.items()}}))
""")
    )
    assert [shape for shape, _ in found['empty']] == [[0, 4], [0], [0]]
    assert mmclad('predict', desk.run, *sorted(tmp_path.glob('*.png')), '--out', tmp_path / 'out').status == 0
    expected = read(tmp_path / 'out/predictions.json')['annotations']
    (_, boxes), (_, scores), (_, labels) = found['crowded']
    assert len(expected) == MOST_BOXES
    assert labels == [box['category_id'] - 1 for box in expected]
    assert scores == pytest.approx([box['score'] for box in expected], abs=1e-4)
    np.testing.assert_allclose(np.array(boxes)[:, :2], [box['bbox'][:2] for box in expected], atol=0.05)


@pytest.mark.parametrize(
    ('fault', 'message'),
    [
        (lambda boxes, scores, labels: (boxes + 1.1, scores, labels), 'only 0.0% of'),
        (lambda boxes, scores, labels: (boxes[:2], scores[:2], labels[:2]), 'mAP50 on city is'),
    ],
    ids=['shifted', 'cut short'],
)
def test_a_graph_that_differs_fails_and_leaves_no_file(desk, mmclad, monkeypatch, tmp_path, fault, message):
    find_boxes = graph.find_boxes
    monkeypatch.setattr(graph, 'find_boxes', lambda *arguments: fault(*find_boxes(*arguments)))
    done = mmclad(*export(desk.run, tmp_path / 'out'))
    assert (done.status, message in done.err) == (1, True), done.err
    assert not list(tmp_path.iterdir())


def test_a_run_without_images_is_checked_on_generated_ones(without_images, mmclad, tmp_path):
    pad = dict(type='Pad', size=(170, 150), pad_val=dict(img=20))
    edit(without_images / 'config.json', lambda stored: stored['config']['test_pipeline'].insert(2, pad))
    done = mmclad(*export(without_images, tmp_path / 'out', '--frame-size', '200X160'))
    assert 'Checked on 16 generated scenes: 100.0%' in done.out, done
    model = read(tmp_path / 'out/model.json')
    assert (model['width'], model['height']) == (150, 120)
    edit(
        without_images / 'config.json', lambda stored: stored['config']['model']['test_cfg']['rcnn'].update(score_thr=1)
    )
    done = mmclad(*export(without_images, tmp_path / 'blind'))
    assert (done.status, 'graph cannot be checked' in done.err, (tmp_path / 'blind').exists()) == (2, True, False)


def test_a_run_without_images_is_checked_on_supplied_ones(desk, without_images, mmclad, refused, tmp_path):
    command = export(without_images, tmp_path / 'out')
    labelled = ['--check-data', f'Night={desk.root / "held-out"}']
    assert 'needs labelled images' in refused(*command, '--int8')
    assert 'has none of city' in refused(*command, *labelled, '--int8')
    assert 'no replay memory' in refused(*command, *labelled, f'city={desk.root / "held-out"}', '--int8')
    done = mmclad(*command, *labelled, '--check-images', desk.root / 'frame.jpg')
    assert 'Checked on 41 supplied images: 100.0%' in done.out, done
    assert 'mAP50 on night' in done.out
    assert 'no check images of city' in done.err


def test_int8_is_calibrated_on_the_memory_and_judged_on_each_domain(desk, mmclad, tmp_path):
    done = mmclad(*export(desk.run, tmp_path, '--int8', '--max-drop', 10, 'Car@small=100'))
    assert done.status == 0, done
    assert re.search(r'ms in int8.*city +all.*Car@small.*night +all.*The gate passed', done.out, re.DOTALL)
    model, stored = read(tmp_path / 'model.json'), onnx.load(tmp_path / 'model.onnx')
    assert model['int8']['calibrated_on'] == dict(source='memory', count=len(list(desk.run.glob('memory/images/*'))))
    assert (model['precision'], model['int8']['gate']['passed']) == ('int8', True)
    assert [entry.domain for entry in stored.opset_import] == ['']
    assert_portable(stored)
    # Without VNNI, two products of a weight and an input of up to 255 are summed in 16 bits.
    arrays = map(onnx.numpy_helper.to_array, stored.graph.initializer)
    assert 0 < 2 * 255 * max(abs(array.astype(int)).max() for array in arrays if array.dtype == 'int8') < 2**15
    assert stored.ByteSize() < 0.5 * (desk.root / 'shipped/model.onnx').stat().st_size


def test_int8_that_loses_a_domain_fails_and_leaves_no_file(desk, mmclad, tmp_path):
    Image.new('RGB', (160, 96), (124, 116, 104)).save(grey := tmp_path / 'grey.png')  # too narrow a range of values
    done = mmclad(*export(desk.run, tmp_path / 'out', '--int8', grey))
    assert done.status == 3, done
    assert 'These fell by more than their limit: city' in done.err
    assert not (tmp_path / 'out').exists()


def test_the_default_format_has_the_same_thresholds(desk, mmclad, tmp_path):
    assert mmclad('export', desk.run, '--out', tmp_path / 'f1').status == 0
    assert read(tmp_path / 'f1/thresholds.json')['thresholds'] == desk.model['thresholds']
    assert mmclad('export', desk.run, '--out', tmp_path / 'sure', '--thresholds', 'precision=0.99').status == 0
    assert read(tmp_path / 'sure/thresholds.json')['thresholds'] != desk.model['thresholds']


@pytest.mark.parametrize('file_format', ['pytorch', 'onnx'])
@pytest.mark.parametrize('verdict', ['failed', 'not judged'])
def test_a_run_that_has_not_passed_is_shipped_only_by_force(desk, mmclad, tmp_path, file_format, verdict):
    run = shutil.copytree(desk.run, tmp_path / 'run')
    if verdict == 'failed':
        edit(run / 'gate.json', lambda content: content['lines'][0].update(failed=True))
    else:
        (run / 'gate.json').unlink()
    command = ['export', run, '--format', file_format, '--out', tmp_path / 'out']
    done = mmclad(*command)
    assert (done.status, '--force' in done.err, (tmp_path / 'out').exists()) == (3, True, False)
    if (file_format, verdict) != ('onnx', 'not judged'):  # one trace is enough
        done = mmclad(*command, '--force')
        stored = read(tmp_path / 'out' / dict(pytorch='export.json', onnx='model.json')[file_format])
        assert (done.status, stored['verdict'], stored['forced']) == (0, verdict, True)
        assert stored['thresholds'] == desk.model['thresholds']
        assert verdict in done.out and '--force' in done.out


def test_a_folder_holds_the_files_of_one_run_and_keeps_the_users(desk, mmclad, refused, tmp_path):
    out = shutil.copytree(desk.root / 'shipped', tmp_path / 'out')
    assert mmclad('export', desk.run, '--out', out).status == 0
    assert (out / 'model.onnx').exists() and (out / 'model.pth').exists()
    assert mmclad('export', desk.root / 'day', '--out', out).status == 0
    assert not list(out.glob('model.[oj]*'))
    assert [entry['name'] for entry in read(out / 'export.json')['lineage']] == ['day']
    edit(out / 'thresholds.json', lambda content: content['thresholds'].update(Car=0.123))
    for command in (['export', desk.run, '--out', out], export(desk.run, out)):
        assert 'already has thresholds.json' in refused(*command)
    assert read(out / 'thresholds.json')['thresholds']['Car'] == 0.123


def test_onnxruntime_writes_no_device_id(tmp_path):
    code = 'import os; os.environ.pop("ORT_DISABLE_TELEMETRY", 0); import mmclad.deploy.onnx.model, onnxruntime'
    python(code, HOME=tmp_path, XDG_CACHE_HOME=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {'YAPF'}  # MMEngine's formatter keeps its grammar there


def test_mistakes_are_refused(desk, without_images, refused, monkeypatch, tmp_path):
    out = tmp_path / 'out'
    assert 'Cannot write to' in refused(*export(desk.run, desk.root / 'frame.jpg' / 'out'))
    assert 'within the run' in refused(*export(desk.run, desk.run / 'out'))
    assert '--int8 needs --format onnx' in refused('export', desk.run, '--out', out, '--int8')
    assert 'needs --int8' in refused(*export(desk.run, out, '--max-drop', 1))
    assert 'Did you mean "night"' in refused(*export(desk.run, out, '--check-data', 'nigt=x'))
    normalise = dict(type='Normalize', mean=[9, 9, 9], std=[2, 2, 2])
    edit(without_images / 'config.json', lambda stored: stored['config']['test_pipeline'].insert(2, normalise))
    assert 'only resizes and pads' in refused(*export(without_images, out))
    monkeypatch.setitem(sys.modules, 'onnxruntime', None)
    assert "pip install '.[onnx]'" in refused(*export(desk.run, out))
    assert not out.exists()
