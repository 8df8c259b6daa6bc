"""The jobs on a user's own detector, on public weights and on exports, and the README's loop from Python."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from footage import export_footage
from PIL import Image
from squares import Squares, write_squares
from support import REPOSITORY, python, read
from videos import write_video

from mmclad import api
from mmclad.cli import COMMANDS

hub_models = pytest.importorskip('hub_models')
pytest.importorskip('onnxruntime')


@pytest.fixture(scope='module')
def squares(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp('squares'))


def test_a_users_detector_is_scored_and_its_boxes_are_written(squares, tmp_path):
    assert api.test(Squares(), data=squares).matrix == [[100]]
    assert api.test(Squares(blind_to='car'), data=squares).matrix == [[50]]
    written = api.predict(Squares(), squares, out=tmp_path / 'found')
    x, y, _, _ = read(squares / 'labels.json')['annotations'][0]['bbox']
    assert (written.images, read(written.path)['annotations'][0]['bbox']) == (25, [x + 2, y, 27, 32])
    picked = api.select(Squares(), squares, count=3, out=tmp_path / 'picks')
    assert (len(picked.selected), picked.boxes, picked.novelty.is_new) == (3, dict(car=3, person=3), None)


def test_a_users_detector_is_judged_without_torch(squares):
    code = f"""
import sys
from mmclad import api

class Blind:
    classes = ['car', 'person']
    def __call__(self, images):
        return [api.Boxes() for _ in images]

data = {str(squares)!r}
print(api.test(Blind(), data=data).matrix, api.gate(Blind(), Blind(), data=data).passed, 'torch' in sys.modules)
"""
    assert python(code) == '[[0.0]] True False'


@pytest.mark.parametrize(
    ('answer', 'cause'),
    [
        (lambda images: [], 'gave 0 results for 8 images'),
        (lambda images: [{}] * len(images), 'must give a list of Boxes'),
        (lambda images: [api.Boxes([0, 0, 1, 1], [0.5], [2])] * len(images), 'no index of its 2 classes'),
        (lambda images: [api.Boxes([0, 0, 1, 1], [90], [0])] * len(images), 'scores from 0 to 1'),
        (lambda images: [api.Boxes([9, 9, 5, 5], [0.5], [0])] * len(images), 'ends before it starts'),
    ],
)
def test_a_wrong_answer_is_named(squares, answer, cause):
    detector = type('Wrong', (Squares,), dict(__call__=staticmethod(answer)))()
    with pytest.raises(api.InputError, match=cause):
        api.test(detector, data=squares)


def test_each_command_that_does_a_job_is_a_function():
    assert {name.rstrip('_') for name in api.__all__} >= COMMANDS.keys() - {'demo', 'doctor'}


class Cars:
    """Stands in for a teacher from the Hub."""

    classes = ('car',)

    def __call__(self, images):
        return [api.Boxes([[20, 50, 54, 68]], [0.9], [0]) for _ in images]


@pytest.fixture(scope='module')
def desk(tmp_path_factory):
    """The folder in which the README's Python has run, with a tiny DETR in place of the Hub's."""
    root = tmp_path_factory.mktemp('readme')
    hub_models.save_model('detr', root / 'detr')
    export_footage(root / 'day', 'city', 10, seed=1)
    export_footage(root / 'labelled', 'night', 10, seed=2)
    filmed = sorted((export_footage(root / 'filmed', 'night', 4, seed=3) / 'images').iterdir())
    write_video(root / 'drive.mp4', [cv2.imread(str(path)) for path in filmed], rate=1)

    def select_and_label(*arguments, out, **keywords):
        api.select(*arguments, out='picks', **keywords)
        shutil.copytree('labelled', out)

    briefly = SimpleNamespace(
        train=lambda _, **keywords: api.train('detr', cfg_options={'train_cfg.max_epochs': 1}, **keywords),
        select=select_and_label,
        update=lambda *arguments, teacher, **keywords: api.update(*arguments, max_drop=100, teacher=Cars(), **keywords),
        export=api.export,
    )
    code = re.search(r'```python\nfrom mmclad import api\n(.*?)```', (REPOSITORY / 'README.md').read_text(), re.DOTALL)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        exec(code[1], names := dict(api=briefly))
        yield SimpleNamespace(**names)


def test_the_readmes_loop_runs_from_python(desk):
    assert (desk.day.gate, desk.night.gate.passed, desk.night.columns) == (None, True, ['day', 'night'])
    assert [entry['name'] for entry in desk.night.lineage] == ['night', 'day']
    assert read('shipped/model.json')['lineage'] == desk.night.lineage
    assert len(read('picks/annotations.json')['images']) == 4


def test_a_finished_run_is_little_more_than_its_model(desk):
    for run in (desk.day, desk.night):
        tensors = sum(path.stat().st_size for path in run.path.rglob('*.pth'))
        assert tensors < 2.2 * (run.path / 'model.pth').stat().st_size


def test_an_update_prints_its_plan_and_no_word_of_the_challenge(desk, mmclad, tmp_path):
    update = ['update', 'runs/day', '--data', 'night', '--name', 'night', '--work-dir', tmp_path, '--max-drop', 100]
    done = mmclad(*update)
    assert re.search(r'Input size: .*Methods: .*Schedule: \d+ steps', done.err, re.DOTALL)
    page = ['--out', tmp_path.parent / 'both.html']
    others = [['test', tmp_path], ['compare', 'runs/day', tmp_path], ['report', 'runs/night', tmp_path, *page]]
    texts = [done.out, *(mmclad(*command).out for command in others), (tmp_path / 'report.html').read_text()]
    assert all(texts) and not re.findall(r'\b(?:challenge|anytime|bwt|CLAD-D)\b', ' '.join(texts))
    log = (tmp_path / 'logs' / 'train.log').read_text()
    assert log.count('WARNING') < log.count('\n') / 4


def test_a_run_predicts_files_arrays_and_video_alike(desk):
    path = 'day/images/frame_000000.jpg'
    pixels = np.array(Image.open(path))
    of_file, of_array = desk.day.predict([path, pixels], min_score=0)
    assert [box.score for box in of_array] == pytest.approx([box.score for box in of_file], abs=1e-4)
    assert desk.day([pixels])[0].surest_first().scores.tolist() == pytest.approx([box.score for box in of_array])
    assert [len(desk.day.predict('drive.mp4', every=every)) for every in (None, 2)] == [4, 2]
    with pytest.raises(api.InputError, match='in uint8, and this is float64'):
        desk.day.predict(pixels / 255)


def test_public_weights_find_what_transformers_finds(desk):
    pixels = np.array(Image.open('day/images/frame_000000.jpg').resize((96, 64)))
    detector = api.load_model('detr')
    ours = detector([pixels])[0].surest_first()
    corners, scores, names = hub_models.their_detections('detr', pixels)
    assert ours.scores[0] == pytest.approx(scores[0].item(), abs=1e-4)
    assert ours.xyxy[0] == pytest.approx(corners[0].numpy(), abs=0.01)
    assert detector.classes[ours.labels[0]] == names[0]


@pytest.mark.parametrize('model', ['detr', 'shipped', 'shipped/model.onnx', 'pytorch'])
def test_every_kind_of_model_works_wherever_one_only_predicts(desk, mmclad, tmp_path, model):
    if model == 'pytorch':
        model = api.export(desk.night, out=tmp_path / 'pytorch').paths[0].parent
    assert mmclad('predict', model, 'filmed', '--out', tmp_path / 'found').status == 0
    assert mmclad('select', model, 'drive.mp4', '--count', 2, '--out', tmp_path / 'picks').status == 0
    ((score,),) = json.loads(mmclad('test', model, '--data', 'filmed', '--json').out)['matrix']
    assert read(tmp_path / 'found' / 'predictions.json')['annotations']
    assert model == 'detr' or score == pytest.approx(api.test(desk.night, data='filmed').matrix[0][0], abs=0.2)
    done = mmclad('gate', model, model, '--data', 'night=filmed', '--json')
    assert (done.status, json.loads(done.out)['lines'][0]['since_parent']['difference']) == (0, 0)


def test_the_gate_judges_an_update_again_even_where_its_parent_has_moved(desk, mmclad, refused, tmp_path):
    run = shutil.copytree('runs/night', tmp_path / 'night')
    (run / 'gate.json').unlink()
    assert mmclad('gate', run).status == 0
    assert read(run / 'gate.json') == desk.night.gate
    later = export_footage(tmp_path / 'later', 'night', 4, seed=4)
    assert mmclad('gate', run, '--data', later, '--max-drop', 99).status == 0
    assert read(run / 'gate.json')['rechecked_on'] == dict(night=str(later))
    assert read(run / 'gate.json')['max_drop']['domain'] == 99

    moved = Path('runs/day').rename(tmp_path / 'renamed')
    try:
        assert 'mmclad gate PARENT' in refused('gate', run)
        assert mmclad('gate', moved, run).status == 0
        assert 'is no update' in refused('gate', moved)
        assert '--data NAME=PATH' in refused('gate', run, moved)
    finally:
        moved.rename('runs/day')
