"""`mmclad train MODEL --data PATH`, from tiny random models."""

import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from footage import export_footage
from forked import without_supervisor
from hub_models import save_model, their_detections
from mmdet.registry import TRANSFORMS
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.registry import init_default_scope
from PIL import Image
from safetensors.torch import load_file
from support import QUICK, edit, read, same_weights, small_config, small_detector, train_arguments, weights

from mmclad import api
from mmclad.cli import main
from mmclad.config.experiment import load_experiment
from mmclad.datasets.frames import Frame
from mmclad.datasets.loading import build_pipeline
from mmclad.deploy.fine_tuning import Machine, recipe
from mmclad.deploy.public_models import PublicModel, open_public_model
from mmclad.deploy.shortfall import shortfall
from mmclad.errors import InputError
from mmclad.models.weights import locate
from mmclad.runs.folder import RunFolder
from mmclad.runs.run import FinishedRun

SHORT = ['--cfg-options', 'train_cfg.max_epochs=2']
KNOWN = ['--map', 'Cyclist=', 'Tricycle=', 'Tram=']  # so that DETR's first parts stay frozen, and are cached
PROBED = [*SHORT, "custom_hooks=[{'type': 'Probe'}]", 'custom_imports.imports=[probes]']


class Hub(BaseHTTPRequestHandler):
    """Serves a folder as the repository owner/tiny, and refuses others as the Hub does."""

    def do_HEAD(self):
        file = self.server.folder / Path(self.path).name
        self.server.requests.append(self.path)
        is_there = self.path.startswith('/owner/tiny/') and file.is_file()
        content = file.read_bytes() if is_there else b''
        code = dict(tiny='EntryNotFound', gated='GatedRepo').get(self.path.split('/')[2], 'RepoNotFound')
        self.send_response(200 if is_there else 404 if code == 'EntryNotFound' else 401)
        self.send_header('Content-Length', len(content))
        self.send_header('X-Repo-Commit', 'a' * 40)
        self.send_header(*(('ETag', hashlib.sha256(content).hexdigest()) if is_there else ('X-Error-Code', code)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(detr, tmp_path, monkeypatch):
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'torch'))
    with ThreadingHTTPServer(('127.0.0.1', 0), Hub) as server:
        server.folder, server.url = shutil.copytree(detr, tmp_path / 'served'), f'http://127.0.0.1:{server.server_port}'
        server.requests = []
        template = server.url + '/{repo_id}/resolve/{revision}/{filename}'
        settings = dict(ENDPOINT=server.url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_CACHE=str(tmp_path / 'hf'))
        for name, value in dict(settings, HF_HUB_OFFLINE=False, HF_HUB_DISABLE_XET=True).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope='module')
def detr(tmp_path_factory):
    return save_model('detr', tmp_path_factory.mktemp('detr'))


@pytest.fixture(scope='module')
def day(tmp_path_factory):
    return export_footage(tmp_path_factory.mktemp('day'), 'city', 10, seed=1)


@pytest.fixture(scope='module')
def night(tmp_path_factory):
    return export_footage(tmp_path_factory.mktemp('night'), 'night', 8, seed=2)


def training(model, data, run, *flags):
    return list(map(str, ['train', model, '--data', data, '--name', 'day', '--work-dir', run, *flags]))


@pytest.fixture(scope='module')
def run(detr, day, tmp_path_factory):
    """A run whose model folder is gone. It does not know trucks."""
    place = tmp_path_factory.mktemp('run')
    model = shutil.copytree(detr, place / 'model')
    assert main(training(model, day, place / 'run', *KNOWN, 'Truck=', *SHORT)) == 0
    shutil.rmtree(model)
    return place / 'run'


def test_a_hub_model_is_fetched_and_the_choices_are_printed(hub, day, tmp_path, mmclad):
    (graph := tmp_path / 'graph.yaml').write_text('classes: {bus: {synonyms: [Omnibus9]}}')
    flags = ['--map', 'Tram=omnibus9', 'Cyclist=zeppelin', '--class-graph', graph, '--limit', 2, *SHORT]
    still = 'optim_wrapper.optimizer.lr=0'
    done = mmclad(*training('hf://owner/tiny', day, tmp_path / 'run', *flags, still))
    assert done.status == 0, done.err
    for words in ('Pedestrian (from person)', 'omnibus9 (from bus)', 'zeppelin', 'Input size: ', 'batch size 2'):
        assert words in done.err
    assert 'next to nothing' not in done.out  # a trial is not meant to learn

    classes, ours = read(tmp_path / 'run/results.json')['classes'], weights(tmp_path / 'run')
    theirs = load_file(hub.folder / 'model.safetensors')['class_labels_classifier.weight']
    rows = [*map(classes.index, ('Pedestrian', 'Car', 'omnibus9')), -1]
    assert ours['network.class_labels_classifier.weight'][rows].equal(theirs[[0, 2, 3, 5]])


@pytest.mark.parametrize(
    ('model', 'words'),
    [
        ('hf://owner/unknown', 'has no model hf://owner/unknown'),
        ('hf://owner/gated', 'is gated'),
        ('owner/tiny', 'Did you mean hf://owner/tiny'),
        ('hf://tiny', 'give hf://owner/name'),
        ('mmdet://faster-rcnn_r50_fpn_1x_cooc', 'Did you mean "faster-rcnn_r50_fpn_1x_coco"'),
        (QUICK, 'A config names its data itself'),
    ],
)
def test_a_wrong_name_is_refused(hub, day, tmp_path, refused, model, words):
    assert words in refused(*training(model, day, tmp_path / 'run'))
    assert not (tmp_path / 'run').exists()


@pytest.mark.parametrize(
    ('config', 'words'),
    [
        (dict(model_type='vit'), 'no detector'),
        (dict(model_type='detr', architectures=['DetrForSegmentation']), 'no detector'),
        (dict(model_type='custom', auto_map=dict(AutoConfig='code.Config')), 'no detector'),
        ([], 'config.json'),
    ],
)
def test_a_model_that_is_no_detector_is_refused(tmp_path, day, refused, config, words):
    (tmp_path / 'config.json').write_text(json.dumps(config))
    assert words in refused(*training(tmp_path, day, tmp_path / 'run'))


def test_without_a_processor_the_input_is_the_usual_one_of_its_family(hub):
    (hub.folder / 'preprocessor_config.json').unlink()
    model = open_public_model('hf://owner/tiny')
    assert (model.size, model.config['data_preprocessor']['mean']) == ((1333, 800), [123.675, 116.28, 103.53])


def test_a_revision_is_fetched_and_the_run_records_its_commit(hub, day, tmp_path, mmclad):
    done = mmclad(*training('hf://owner/tiny@v1.0', day, tmp_path / 'run', '--limit', 2))
    assert done.status == 0, done.err
    assert {path.split('/')[4] for path in hub.requests if '/resolve/' in path} == {'v1.0', 'a' * 40}
    assert read(tmp_path / 'run/results.json')['run']['weights'] == [f'hf://owner/tiny@{"a" * 40}']


def test_a_cached_model_without_a_processor_opens_offline(hub, monkeypatch):
    (hub.folder / 'preprocessor_config.json').unlink()
    online = open_public_model('hf://owner/tiny')
    weights_file = locate(online.weights)
    monkeypatch.setattr(huggingface_hub.constants, 'HF_HUB_OFFLINE', True)
    assert open_public_model('hf://owner/tiny') == online
    assert locate(online.weights) == weights_file


def test_a_mirror_that_gives_a_bare_404_for_a_missing_file_will_do(hub, monkeypatch):
    send = Hub.send_header
    monkeypatch.setattr(Hub, 'send_header', lambda self, name, text: name == 'X-Error-Code' or send(self, name, text))
    assert open_public_model('hf://owner/tiny').size == (96, 64)


def test_the_hubs_own_timeout_counts(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, 'HF_HUB_ETAG_TIMEOUT', 0.1)
    monkeypatch.setattr(Hub, 'do_HEAD', lambda handler: time.sleep(1))
    with pytest.raises(InputError, match='timed out'):
        locate('hf://owner/tiny')


@pytest.mark.parametrize(
    ('name', 'content'),
    [
        ('preprocessor_config.json', dict(size=48, max_size=80)),
        ('processor_config.json', dict(image_processor=dict(size=dict(shortest_edge=48, longest_edge=80)))),
    ],
)
def test_the_size_is_the_one_that_transformers_reads(hub, name, content):
    (hub.folder / name).write_text(json.dumps(content))
    theirs = transformers.DetrImageProcessor.from_pretrained(hub.folder).size
    assert open_public_model(str(hub.folder)).size == (theirs['longest_edge'], theirs['shortest_edge']) == (80, 48)


@pytest.fixture(scope='module')
def yolos(tmp_path_factory):
    return save_model('yolos', tmp_path_factory.mktemp('yolos'))


@pytest.mark.parametrize('shape', [(72, 128), (128, 72), (37, 124), (100, 100), (50, 75), (90, 120), (200, 61)])
def test_yolos_gets_the_size_that_its_processor_gives(yolos, shape):
    model = open_public_model(str(yolos))
    frame = Frame(1, Path(), shape[::-1], {}, np.zeros((0, 4)), np.zeros(0), np.zeros(0))
    resize = recipe(model, [frame], Machine(has_gpu=False, has_bfloat16=False), size=(133, 80)).test_pipeline[1]
    image = np.zeros((*shape, 3), np.uint8)
    ours = TRANSFORMS.build(resize)(dict(img=image))
    theirs = transformers.YolosImageProcessor(size=dict(shortest_edge=80, longest_edge=133))(image)['pixel_values'][0]
    assert ours['img'].shape[:2] == theirs.shape[1:]
    assert np.multiply(ours['scale_factor'], shape[::-1]) == pytest.approx(theirs.shape[:0:-1])


def test_without_a_network_the_message_says_so(hub, day, tmp_path, refused, monkeypatch):
    monkeypatch.setattr(Hub, 'do_HEAD', lambda handler: None)  # the connection closes without an answer
    assert 'could not be fetched' in refused(*training('hf://owner/tiny', day, tmp_path / 'run'))


def test_a_model_and_the_data_flags_need_data(detr, refused):
    assert 'with --data' in refused('train', 'hf://owner/tiny')
    assert 'with --data' in refused('train', detr)
    assert 'need a MODEL and --data' in refused('train', QUICK, '--map', 'a=b')


def test_it_resumes_exactly_without_its_model_or_its_cache(detr, day, night, run, tmp_path, mmclad, refused):
    model = shutil.copytree(detr, tmp_path / 'model')
    train = training(model, day, tmp_path / 'run', *KNOWN, 'Truck=', '--resume', *PROBED)
    assert mmclad(*train, PROBE_AT='step 0 2', PROBE_DO='SIGTERM').status == 143
    shutil.rmtree(model)
    assert 'config changed' in refused(*train, '--data', night)
    assert mmclad(*train, XDG_CACHE_HOME=tmp_path / 'empty').status == 0
    assert same_weights(tmp_path / 'run', run)


@pytest.mark.slow
def test_two_ranks_train_rt_detr_to_the_same_weights(day, tmp_path):
    model = save_model('rt_detr', tmp_path / 'model')
    first, second = without_supervisor(training(model, day, tmp_path / 'run', *PROBED), PROBE_DIR=tmp_path)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert same_weights(tmp_path / 'after-0-rank0.pth', tmp_path / 'after-0-rank1.pth')
    assert not same_weights(tmp_path / 'before-0-rank0.pth', tmp_path / 'after-0-rank0.pth')
    assert 'Schedule: ' in first.stderr


@pytest.mark.slow
def test_an_update_replays_merges_distils_and_adds_a_class(run, night, tmp_path, mmclad):
    methods = [
        *RunFolder(run).read_experiment().config.to_dict()['methods'],
        dict(type='NewRows'),
        dict(type='ParentLoss'),
        dict(type='Distillation', losses=[dict(type='FeatureLoss'), dict(type='RoILoss')], on='all', guarded=True),
    ]
    update = ['--data', night, '--name', 'night', '--work-dir', tmp_path, '--add-classes', 'Truck']
    done = mmclad('update', run, *update, '--cfg-options', f'methods={methods}')
    assert done.status in (0, 3), done.err
    assert read(tmp_path / 'results.json')['classes'] == [*read(run / 'results.json')['classes'], 'Truck']
    assert (tmp_path / 'gate.json').is_file()
    assert (tmp_path / 'report.html').is_file()
    assert json.loads(mmclad('test', tmp_path, '--json').out)['scores'] == read(tmp_path / 'results.json')['scores'][1:]


def test_it_selects_frames(run, night, tmp_path, mmclad):
    done = mmclad('select', run, night, '--count', 3, '--out', tmp_path, '--json', '--min-score', 0)
    assert len(json.loads(done.out)['selected']) == 3 and read(tmp_path / 'annotations.json')['annotations']


def test_adapters_go_between_the_encoder_and_the_decoder(detr, day, night, tmp_path, mmclad):
    methods = [dict(type='FeatureCache'), dict(type='Adapters', adapters=[dict(type='RepCali')])]
    assert mmclad(*training(detr, day, tmp_path / 'day', *KNOWN, *SHORT, f'methods={methods}')).status == 0
    done = mmclad('update', tmp_path / 'day', '--data', night, '--name', 'night', '--work-dir', tmp_path / 'night')
    assert done.status in (0, 3), done.err
    before, after = weights(tmp_path / 'day'), weights(tmp_path / 'night')
    assert all(tensor.equal(after[key]) for key, tensor in before.items() if key.startswith('network.'))
    assert after['adapters.0.0.gain'].any()


@pytest.mark.parametrize('kind', ['detr', 'd_fine', 'yolos'])
def test_transformers_finds_the_same_with_the_exported_folder(day, tmp_path, mmclad, kind):
    model = save_model(kind, tmp_path / 'model')
    exact = ['model.frozen_dtype=float32', 'test_pipeline.1.scale=(96,64)']
    assert mmclad(*training(model, day, tmp_path / 'run', '--limit', 4, *SHORT, *exact)).status == 0
    assert mmclad('export', tmp_path / 'run', '--out', tmp_path / 'out').status == 0
    image = np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8)
    Image.fromarray(image).save(tmp_path / 'image.png')
    (ours,) = api.load_run(tmp_path / 'run').predict(tmp_path / 'image.png', min_score=0)
    boxes, scores, names = their_detections(tmp_path / 'out', image)
    assert [box.name for box in ours] == names
    np.testing.assert_allclose([box.score for box in ours], scores, atol=1e-4)
    np.testing.assert_allclose(
        [(box.x, box.y, box.x + box.width, box.y + box.height) for box in ours], boxes, atol=0.02
    )
    assert open_public_model(str(tmp_path / 'out')).classes == read(tmp_path / 'run/results.json')['classes']


def test_a_model_of_the_zoo_keeps_its_rows(hub, day, tmp_path, mmclad):
    theirs, model = small_detector('faster-rcnn_r50').state_dict(), Config(small_config('faster-rcnn_r50')).to_dict()
    torch.save(dict(state_dict=theirs), hub.folder / 'zoo.pth')
    options = [f'model={model}', f'load_from={hub.url}/owner/tiny/zoo.pth', 'optim_wrapper.optimizer.lr=0']
    options += ['train_pipeline.2.scale=(96,64)', 'test_pipeline.1.scale=(96,64)']
    done = mmclad(
        *training('mmdet://faster-rcnn_r50_fpn_1x_coco', day, tmp_path / 'run', '--limit', 1, *SHORT, *options)
    )
    assert done.status == 0, done.err
    rows, key = read(tmp_path / 'run/results.json')['classes'], 'roi_head.bbox_head.fc_cls.weight'
    assert weights(tmp_path / 'run')[key][[*map(rows.index, ('Pedestrian', 'Car')), -1]].equal(theirs[key][[0, 2, 80]])


def test_the_zoo_names_the_weights_and_the_size():
    model = open_public_model('mmdet://rtmdet/rtmdet_tiny_8xb32-300e_coco.py')
    assert model.weights.endswith('rtmdet_tiny_8xb32-300e_coco_20220902_112414-78e30dcc.pth')
    assert (model.size, model.keeps_ratio, model.classes[:3]) == ((640, 640), True, ['person', 'bicycle', 'car'])


@pytest.mark.parametrize(
    ('side', 'has_gpu', 'scale'),
    [(18, False, (1024, 576)), (18, True, (1138, 640)), (4, True, (1333, 750)), (200, False, (800, 450))],
)
def test_small_objects_get_a_larger_input(side, has_gpu, scale):
    model = PublicModel(dict(type='HubDetector', architecture=dict(model_type='detr')), '', [], (1333, 800), True)
    frame = Frame(1, Path(), (640, 360), {}, np.array([[0, 0, side, side]]), np.zeros(1), np.zeros(1))
    chosen = recipe(model, [frame] * 1000, Machine(has_gpu, has_bfloat16=False, processes=3))
    assert chosen['test_pipeline'][1]['scale'] == scale
    assert chosen['train_dataloader']['batch_size'] == (9 if has_gpu else 6)
    assert chosen['model'].get('frozen') == (None if has_gpu else 'encoder')


@pytest.mark.parametrize('name', ['finetune', 'best', 'repcali'])
def test_the_packaged_configs_train_with_a_small_detr_in_place_of_theirs(detr, scenes, tmp_path, mmclad, name):
    options = {
        'scenario': load_experiment(QUICK).config.scenario.to_dict() | dict(order=['city', 'night']),
        'train_pipeline.2.scale': (96, 64),
        'test_pipeline.1.scale': (96, 64),
        'model.architecture': read(detr / 'config.json'),
        'load_from': str(detr),
        'limit': 2,
    }
    run = api.train(f'bdd_mini_detr/{name}', data_root=scenes, work_dir=tmp_path, options=options)
    assert not same_weights(*(run.path / f'models/after-{row}.pth' for row in range(2)))


@pytest.mark.parametrize('has_gpu', [False, True])
@pytest.mark.parametrize('images', [100, 222, 5000])
def test_a_class_that_the_weights_lack_has_all_of_detr_learn_for_many_steps(has_gpu, images):
    model = PublicModel(dict(type='HubDetector', architecture=dict(model_type='detr')), '', [], (1333, 800), True)
    frame = Frame(1, Path(), (640, 360), {}, np.array([[0, 0, 50, 50]]), np.zeros(1), np.zeros(1))
    chosen = recipe(model, [frame] * images, Machine(has_gpu, has_bfloat16=False), has_new_classes=True)
    assert (chosen.model.get('frozen'), chosen.methods) == (None, [])
    assert chosen.train_cfg.max_epochs * images / chosen.train_dataloader.batch_size >= 1200
    assert 'dropout' not in model.config['architecture']


def test_known_classes_keep_the_frozen_encoder_and_one_new_class_frees_it(detr, day, tmp_path, mmclad):
    for name, mapping in dict(known=KNOWN, mixed=[*KNOWN, 'Truck=zeppelin']).items():
        done = mmclad(*training(detr, day, tmp_path / name, *mapping, '--cfg-options', 'train_cfg.max_epochs=1'))
        assert done.status == 0, done.err
        assert ('Frozen: ' in done.err) == (name == 'known')
    start = load_file(detr / 'model.safetensors')['model.input_projection.weight']
    assert weights(tmp_path / 'known')['network.model.input_projection.weight'].equal(start)
    assert not weights(tmp_path / 'mixed')['network.model.input_projection.weight'].equal(start)


def test_adding_a_class_to_a_run_with_a_frozen_encoder_frees_it(detr, day, night, tmp_path, mmclad):
    short = ['--cfg-options', 'train_cfg.max_epochs=1']
    assert mmclad(*training(detr, day, tmp_path / 'day', *KNOWN, *short)).status == 0
    update = ['--data', night, '--name', 'night', '--work-dir', tmp_path / 'night', '--add-classes', 'Cyclist']
    done = mmclad('update', tmp_path / 'day', *update, *short)
    assert done.status in (0, 3), done.err
    key = 'network.model.input_projection.weight'
    assert not weights(tmp_path / 'night')[key].equal(weights(tmp_path / 'day')[key])


def test_a_run_that_learned_next_to_nothing_says_so_first_and_why(detr, day, tmp_path, mmclad, monkeypatch):
    options = ['--size', '48x32', '--cfg-options', 'train_cfg.max_epochs=1', 'model.frozen=encoder']
    done = mmclad(*training(detr, day, tmp_path / 'run', '--map', 'Car=zeppelin', *options))
    assert done.out.startswith('This run learned next to nothing of "day": its mAP50 is 0.')
    (steps,) = read(tmp_path / 'run/results.json')['run']['steps']
    for cause in ('model.frozen=backbone', f'It took {steps} steps', 'few training boxes of', 'larger --size'):
        assert cause in done.out
    assert 'random weights' not in done.out

    run = FinishedRun(tmp_path / 'run')
    rising = [json.dumps(dict(loss=loss)) for loss in (0.7, 1.1, 1.3, 1.2)]
    (tmp_path / 'run/logs/vis_data/scalars.json').write_text('\n'.join(rising))
    assert 'The loss did not fall: it went from 0.7 to 1.2.' in shortfall(run)

    run.results['scores'][0][0]['mAP50'] = 40  # its classes have too few held-out boxes to be judged alone
    assert shortfall(run) is None
    monkeypatch.setattr('mmclad.deploy.shortfall.ENOUGH', 1)
    assert 'zeppelin (AP50 0.' in shortfall(run)
    assert 'learning rate' not in shortfall(run)


@pytest.mark.parametrize('source', ['model', 'config'])
def test_size_is_that_of_training_and_of_testing(detr, day, scenes, tmp_path, mmclad, refused, source):
    run = tmp_path / 'run'
    train = training(detr, day, run)
    if source == 'config':
        assert '--size needs a train_pipeline' in refused(*train_arguments(scenes, run, '--size', '80x48'))
        clad = load_experiment('clad_d/finetune').config.to_dict()
        pipelines = [f'{key}={clad[key]}' for key in ('train_pipeline', 'test_pipeline')]
        train = train_arguments(scenes, run, '--cfg-options', 'scenario.order=[city]', *pipelines)
    train += ['--limit', '2', '--resume']
    assert mmclad(*train, '--size', '80x48').status == 0
    config = RunFolder(run).read_experiment().config
    init_default_scope('mmdet')
    for steps in (config.train_pipeline, config.test_pipeline):
        loaded = dict(img_path=str(next(day.rglob('*.jpg'))), instances=[])
        assert Compose(build_pipeline(steps, is_training=False, is_fast=False))(loaded)['inputs'].shape[1:] == (48, 80)
    assert 'config changed' in refused(*train, '--size', '160x96')


def test_a_size_for_training_alone_is_refused(detr, day, tmp_path, refused):
    assert '--size WxH' in refused(*training(detr, day, tmp_path, '--cfg-options', 'train_pipeline.2.scale=(96,64)'))


def test_labels_without_a_box_are_refused(detr, day, tmp_path, refused):
    data = shutil.copytree(day, tmp_path / 'data')
    edit(data / 'annotations/instances_default.json', lambda content: content['annotations'].clear())
    assert 'no box' in refused(*training(detr, data, tmp_path / 'run'))
