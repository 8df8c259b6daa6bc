"""From a checkpoint of the stock Runner, through the tutorial, and back to stock MMDetection."""

import copy
import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from footage import export_footage
from mmengine.runner import Runner
from PIL import Image
from reference import pycocotools_evaluation
from support import REPOSITORY, edit, python, read
from videos import write_video

from mmclad.api import load_run, train
from mmclad.cli import main
from mmclad.config.experiment import read_config
from mmclad.methods import Method
from mmclad.models.weights import read_weights
from mmclad.registry import METHODS

pytestmark = pytest.mark.slow

TUTORIAL = (REPOSITORY / 'docs' / 'tutorial.md').read_text()
IMPORT = ['import', 'detector.py', 'detector.pth', '--data', 'day', '--val-data', 'day-val']


@pytest.fixture(scope='module')
def desk(tmp_path_factory):
    """The engineer's folder, after the tutorial's commands."""
    root = tmp_path_factory.mktemp('desk')
    footage = {'day': ('city', 150), 'day-val': ('city', 40), 'labelled': ('night', 50), 'more-day': ('city', 40)}
    for seed, (name, (domain, count)) in enumerate(footage.items()):
        export_footage(root / name, domain, count, seed)
    edit(
        root / 'labelled/annotations/instances_default.json',
        lambda content: content['categories'][0].update(name='person'),
    )
    filmed = sorted((export_footage(root / 'filmed', 'night', 12, seed=9) / 'images').iterdir())
    write_video(root / 'drive.mp4', [cv2.imread(str(path)) for path in filmed], rate=1)
    shutil.copy(REPOSITORY / 'tests' / 'stock_config.py', root / 'detector.py')
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        runner = Runner.from_cfg(dict(read_config(Path('detector.py')), work_dir='stock'))
        runner.train()
        stock_scores = runner.test()
        shutil.copy('stock/epoch_1.pth', 'detector.pth')
        assert (
            main(['import', *IMPORT[1:], '--work-dir', 'teacher']) == 0
        )  # the same model stands in for a stronger one
        commands = re.findall(r'^mmclad .*', TUTORIAL.partition('\n## ')[2].replace('\\\n', ''), re.MULTILINE)
        statuses = []
        for command in commands:
            # So small a model may well fail its gate.
            is_forced = command.startswith('mmclad export') and not read('runs/night/gate.json')['passed']
            statuses.append(main(shlex.split(command, comments=True)[1:] + ['--force'] * is_forced))
            if command.startswith('mmclad select'):  # labelled frames stand in for the picks
                Path('night').rename('picks')
                Path('labelled').rename('night')
        yield SimpleNamespace(root=root, stock_scores=stock_scores, statuses=dict(zip(commands, statuses, strict=True)))


def test_the_tutorials_commands_run(desk):
    assert len(desk.statuses) >= 8
    assert all(status == 0 or (status == 3 and 'update' in command) for command, status in desk.statuses.items())
    exec(re.search(r'```python\n(.*?)```', TUTORIAL, re.DOTALL)[1])
    parent, now = read('runs/night/results.json')['matrix']
    assert now[1] > parent[1] + 5


def test_import_reproduces_mmdetections_score(desk):
    ((scores,),) = read('runs/day/results.json')['scores']
    assert scores['mAP50'] > 40
    for ours, theirs in dict(mAP='coco/bbox_mAP', mAP50='coco/bbox_mAP_50').items():
        assert scores[ours] == pytest.approx(100 * desk.stock_scores[theirs], abs=0.051)  # it rounds to three decimals


def test_a_class_order_that_differs_is_flagged(mmclad, refused, desk, tmp_path):
    swapped = (
        Path('detector.py').read_text().replace("'Pedestrian', 'Cyclist', 'Car'", "'Car', 'Cyclist', 'Pedestrian'")
    )
    (tmp_path / 'swapped.py').write_text(swapped)
    torch.save(read_weights(Path('detector.pth')).tensors, tmp_path / 'bare.pth')
    arguments = ['import', tmp_path / 'swapped.py', tmp_path / 'bare.pth', *IMPORT[3:], '--work-dir', tmp_path / 'run']
    assert 'The class order differs' in refused(*arguments)
    assert mmclad(*arguments, '--class-order', 'annotations').status == 0
    assert read(tmp_path / 'run' / 'results.json')['scores'] == read('runs/day/results.json')['scores']


def test_the_gate_stops_a_harmful_update_and_passes_a_harmless_one(mmclad, desk, tmp_path):
    harm = ['--map', 'Car=Truck', 'Truck=Car', '--cfg-options', 'methods=[]', 'optim_wrapper.optimizer.lr=0.003']
    update = ['update', 'runs/day', '--data', 'more-day', '--name', 'town', '--max-drop', '5', '--work-dir']
    harmful, harmless = mmclad(*update, tmp_path / 'bad', *harm), mmclad(*update, tmp_path / 'good')
    assert (harmful.status, harmless.status) == (3, 0)
    assert 'The gate failed: day, Car in day, Truck in day' in harmful.err
    assert [read(tmp_path / name / 'gate.json')['passed'] for name in ('bad', 'good')] == [False, True]
    assert (tmp_path / 'bad' / 'model.pth').is_file()
    assert harmful.out.startswith('The new domain, town,')
    assert mmclad(*update, tmp_path / 'bad', *harm, '--resume').status == 3
    lenient = mmclad(*update, tmp_path / 'bad', *harm, '--resume', '--max-drop', 100)
    assert (lenient.status, 'this model failed before, for: day' in lenient.out) == (0, True)
    assert [earlier['verdict'] for earlier in read(tmp_path / 'bad' / 'gate.json')['earlier']] == ['failed']
    assert {lost['name'] for lost in read(tmp_path / 'bad' / 'gallery.json')['objects']} & {'Car', 'Truck'}


@METHODS.register_module(force=True)
class HalvedScores(Method):
    """Undoes the training, and leaves the parent with all its scores halved."""

    def start_task(self, task):
        self.weights = copy.deepcopy(self.run.detector.state_dict())

    def end_task(self, task):
        self.run.detector.load_state_dict(self.weights)
        self.run.detector.register_forward_hook(self.halve)

    def halve(self, detector, inputs, samples):
        for sample in samples:
            sample.pred_instances.scores /= 2


def test_the_gate_notices_a_model_whose_scores_are_halved(mmclad, desk, tmp_path):
    options = ["methods=[{'type':'HalvedScores'}]", 'train_cfg.max_epochs=None', 'train_cfg.max_iters=1']
    update = ['update', 'runs/day', '--data', 'more-day', '--name', 'town', '--work-dir', tmp_path, '--resume']
    update += ['--cfg-options', *options, '--max-drop', '0.01', 'Car@small=0.01']
    done, gate = mmclad(*update), read(tmp_path / 'gate.json')
    assert done.status == 0
    assert all(line['since_parent']['difference'] == pytest.approx(0) for line in gate['lines'] + gate['slice_lines'])
    assert gate['thresholds']['classes'] == load_run('runs/day').thresholds()
    assert ('Car', 'recall') in [(line['name'], line['measure']) for line in gate['falls_at_thresholds']]
    assert 'recall of Car by' in done.out
    assert 'recall of Car by' in (tmp_path / 'report.html').read_text()
    guarded = mmclad(*update, '--max-recall-drop', 'car=5')
    assert guarded.status == 3
    assert 'recall of Car in day' in guarded.err
    assert mmclad(*update).status == 3  # the limit is kept


def test_a_later_update_inherits_the_limits(mmclad, desk, tmp_path):
    short = ['--cfg-options', 'train_cfg.max_epochs=None', 'train_cfg.max_iters=1', '--force']
    done = mmclad('update', 'runs/night', '--data', 'more-day', '--name', 'town', '--work-dir', tmp_path, *short)
    assert 'the limits are: --max-drop Pedestrian=5' in done.err
    assert read(tmp_path / 'gate.json')['max_drop'] == read('runs/night/gate.json')['max_drop']


def test_a_domain_without_labels_is_remembered_until_it_gets_some_and_its_loss_fails(mmclad, desk, tmp_path):
    def update(parent, name, *flags, options=()):
        short = ['--cfg-options', 'train_cfg.max_epochs=None', 'train_cfg.max_iters=1', *options]
        return mmclad('update', parent, '--name', name.split('-')[0], '--work-dir', tmp_path / name, *flags, *short)

    assert update('runs/day', 'town', '--unlabelled', 'more-day/images').status == 0
    remembered = read(tmp_path / 'town' / 'memory' / 'memory.json')['tasks']['town']
    truth = read('more-day/annotations/instances_default.json')
    trained_on = {image['id'] for image in truth['images'] if image['file_name'] in {r['source'] for r in remembered}}
    objects = sum(box['image_id'] in trained_on for box in truth['annotations'])
    assert ({record['origin'] for record in remembered}, len(remembered)) == ({'model'}, 32)
    assert sum(record['crowd'].count(False) for record in remembered) == pytest.approx(objects, rel=0.15)

    ruin = ['methods=[]', 'optim_wrapper.optimizer.lr=3']
    night = ['--data', 'night', '--map', 'person=Pedestrian']
    lost = update(tmp_path / 'town', 'night', *night, options=ruin)
    assert (lost.status, 'kept boxes in town' in lost.out) == (3, True)
    assert update(tmp_path / 'town', 'town-labelled', *night).status in (0, 3)
    labelled = read(tmp_path / 'town-labelled' / 'memory' / 'memory.json')['tasks']['town']
    assert labelled and not any('origin' in record for record in labelled)


def test_the_models_own_predictions_never_check_it(mmclad, refused, desk, tmp_path):
    found = shutil.copytree('more-day', tmp_path / 'found')
    run, labels = load_run('runs/day'), found / 'annotations' / 'instances_default.json'
    images = sorted((found / 'images').iterdir())
    boxes = [
        dict(
            image_id=at,
            category_id=run.classes.index(box.name) + 1,
            bbox=np.round([box.x, box.y, box.width, box.height], 2).tolist(),
        )
        for at, boxes in enumerate(run.predict(images), 1)
        for box in boxes
    ]
    edit(labels, lambda coco: coco.update(annotations=boxes))
    short = ['--cfg-options', 'train_cfg.max_epochs=None', 'train_cfg.max_iters=1']
    update = ['update', 'runs/day', '--name', 'town', '--work-dir', tmp_path / 'new', '--max-drop', 100, *short]
    update += ['--map', 'person=Pedestrian']
    for flags in (
        ['--data', found],
        ['--data', 'night', '--val-data', found],
        ['--data', 'night', '--check-data', found],
    ):
        assert 'are the predictions of' in refused(*update, *flags)
    assert 'are the predictions of' in refused('test', 'runs/day', '--data', found)
    assert 'are the predictions of' in refused('gate', 'runs/night', 'runs/day', '--data', found)
    assert 'own predictions' in refused(*IMPORT[:5], '--val-data', found, '--work-dir', tmp_path / 'imported')
    done = mmclad(*update, '--data', found, '--reviewed')
    assert (done.status, read(tmp_path / 'new' / 'gate.json')['new_domain']) == (0, 'not measured')
    assert not any(image['boxes'] for image in read(tmp_path / 'new' / 'check' / 'domain-1.json')['images'])


def test_predict_keeps_the_boxes_from_each_classs_threshold(mmclad, refused, desk, tmp_path):
    run, arguments = load_run('runs/day'), ['predict', 'runs/day', 'day-val', '--out', tmp_path, '--no-pictures']
    assert mmclad(*arguments, '--thresholds', 'recall=0.5').status == 0
    labels, found = read('day-val/annotations/instances_default.json'), read(tmp_path / 'predictions.json')
    evaluation = pycocotools_evaluation(labels, found['annotations'])
    recalls = dict(zip(run.classes, evaluation.eval['recall'][0, :, 0, -1], strict=True))
    thresholds = run.thresholds('recall=0.5')
    assert 0.5 <= recalls['Car'] < 0.8
    images = sorted(Path('day-val/images').iterdir())
    assert sum(map(len, run.predict(images, thresholds=thresholds))) == len(found['annotations'])
    assert 'as in precision=0.9' in refused(*arguments, '--thresholds', 'precision=90')


def test_a_run_is_scored_on_other_labels_and_by_slice(mmclad, refused, desk, tmp_path):
    data = shutil.copytree('night', tmp_path / 'night')
    labels = data / 'annotations' / 'instances_default.json'
    edit(labels, lambda content: [image.update(Lens=['wide', 'tele'][image['id'] > 3]) for image in content['images']])
    arguments = ['test', 'runs/day', '--data', data, '--map', 'person=Pedestrian', '--by']
    results = json.loads(mmclad(*arguments, 'size', 'lens', '--json').out)
    assert mmclad('predict', 'runs/day', data, '--out', tmp_path, '--no-pictures').status == 0
    truth, found = read(labels), read(tmp_path / 'predictions.json')['annotations']
    whole, wide = pycocotools_evaluation(truth, found), pycocotools_evaluation(truth, found, [1, 2, 3])
    assert results['matrix'] == [[pytest.approx(100 * whole.stats[1])]]
    assert results['slices']['size']['small']['mAP'] == pytest.approx(100 * whole.stats[3])
    assert results['slices']['lens']['wide']['mAP50'] == pytest.approx(100 * wide.stats[1])
    assert re.search(r'\nwide +3 .* too small to judge\n', mmclad(*arguments, 'LENS').out)
    assert re.search('attribute "lense". The keys are: size, .*lens', refused(*arguments, 'lense'))
    assert 'need --data' in refused('test', 'runs/day', '--drop-empty')


def test_the_export_gives_the_same_boxes_in_stock_mmdetection(desk):
    image = 'night/images/frame_000003.jpg'
    assert 'mmclad' not in Path('shipped/config.py').read_text()
    # Only the ops stand-in is loaded, in place of compiled mmcv.
    code = f"""
import json, sys, mmclad
from mmdet.apis import inference_detector, init_detector
detector = init_detector('shipped/config.py', 'shipped/model.pth', device='cpu')
found = inference_detector(detector, '{image}').pred_instances
assert 'mmclad.components' not in sys.modules
print(json.dumps([found.bboxes.tolist(), found.scores.tolist()]))
"""
    corners, scores = json.loads(python(code).splitlines()[-1])
    (boxes,) = load_run('runs/night').predict(image, min_score=0)
    assert boxes
    assert [box.score for box in boxes] == pytest.approx(scores, abs=1e-4)
    ours = [[box.x, box.y, box.x + box.width, box.y + box.height] for box in boxes]
    assert np.array(ours) == pytest.approx(np.array(corners), abs=0.01)


def test_predict_writes_coco_json_and_pictures(mmclad, desk, tmp_path):
    from pycocotools.coco import COCO

    for name, mode in {'a/0.png': 'RGBA', 'b/0.png': 'L', 'b/0.JPG': 'RGB'}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.open('day/images/frame_000000.jpg').convert(mode).save(tmp_path / name)
    for _ in range(2):  # the second call must not take the first one's pictures for images
        assert mmclad('predict', 'runs/day', tmp_path, '--out', tmp_path / 'out').status == 0
    found = COCO(tmp_path / 'out' / 'predictions.json')
    assert [image['file_name'] for image in found.imgs.values()] == ['a/0.png', 'b/0.JPG', 'b/0.png']
    (boxes,) = load_run('runs/day').predict(['day/images/frame_000000.jpg'], min_score=0)
    assert found.imgToAnns[1][0]['bbox'] == pytest.approx(
        [boxes[0].x, boxes[0].y, boxes[0].width, boxes[0].height], abs=0.5
    )
    assert len([path for path in (tmp_path / 'out' / 'pictures').rglob('*') if path.is_file()]) == 3


def test_training_from_python(scenes, tmp_path):
    run = train('demo/finetune', data_root=scenes, work_dir=tmp_path, options={'limit': 2, 'scenario.order': 'night'})
    assert (run.results['rows'], run.classes[0]) == (['night'], 'Pedestrian')
    assert load_run(tmp_path).results == run.results
