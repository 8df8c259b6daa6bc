"""What several test files share."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from torch.utils._pytree import tree_leaves

from mmclad.cli.flags import drops
from mmclad.compat.mmengine_patches import PACKAGED_CONFIGS
from mmclad.config.schema import as_list
from mmclad.gate.limits import AP, FLAGS, PRECISION, RECALL, set_limits

REPOSITORY = Path(__file__).parents[1]
SHARED_DATA = REPOSITORY.parent / 'shared' / 'data'
QUICK = str(Path(__file__).with_name('quick_config.py'))
ALL_METHODS = str(Path(__file__).with_name('methods_config.py'))
TASKS = ['city', 'highway', 'night', 'rain']
LABELED = Path('SSLAD-2D', 'labeled')
KEEP_EMPTY = ['scenario.drop_empty=False', 'scenario.keep_empty=True']
PATIENCE = 240  # seconds after which a process counts as hung


def shared(name):
    if not (SHARED_DATA / name).is_dir():
        pytest.skip(f'needs the reference data in ../shared/data/{name}')
    return SHARED_DATA / name


def read(path):
    return json.loads(Path(path).read_text())


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def annotations(root, split):
    return root / LABELED / 'annotations' / f'instance_{split}.json'


def edit(path, change):
    content = read(path)
    change(content)
    write(path, content)


def train_arguments(scenes, run, *flags, config=QUICK):
    return ['train', str(config), '--data-root', str(scenes), '--work-dir', str(run), *map(str, flags)]


def environment(**variables):
    path = os.pathsep.join([str(REPOSITORY / 'tests'), os.environ.get('PYTHONPATH', '')]).rstrip(os.pathsep)
    return {
        **os.environ,
        'PYTHONPATH': path,
        'PYTHON': sys.executable,
        **{key: str(value) for key, value in variables.items()},
    }


def start(command, cwd=None, **variables):
    """A process in a group of its own, so that a test can signal it together with its workers."""
    return subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def start_mmclad(arguments, cwd=None, **variables):
    return start([sys.executable, '-m', 'mmclad', *arguments], cwd, **variables)


def finish(process):
    try:
        out, err = process.communicate(timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, 9)
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def dist_train(arguments, **variables):
    _, config, *flags = arguments
    return finish(start([REPOSITORY / 'tools' / 'dist_train.sh', config, 2, *flags], **variables))


def python(code, **variables):
    done = finish(start([sys.executable, '-c', code], **variables))
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def with_gpus(count):
    """The variables under which a new process sees the GPUs, which this one does not."""
    visible = dict(CUDA_VISIBLE_DEVICES=os.environ['MMCLAD_TEST_GPUS'])
    if (
        not shutil.which('nvidia-smi')
        or int(python('import torch; print(torch.cuda.device_count())', **visible)) < count
    ):
        pytest.skip(f'needs {count} GPU(s)')
    return visible


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def weights(path):
    path = Path(path)
    return torch.load(path / 'model.pth' if path.is_dir() else path, weights_only=True)['state_dict']


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def checkpoints(run):
    """The (task, step) of each checkpoint, oldest first."""
    names = sorted(path.name.split('-') for path in (run / 'checkpoints').glob('*.pth'))
    return [(int(task.removeprefix('task')), int(step.removeprefix('step'))) for task, step, _ in names]


def limits_of(texts, classes, precision=(), recall=(), inherited=None):
    """The gate's limits, from the words of its three flags."""
    words = {AP: texts, PRECISION: precision, RECALL: recall}
    return set_limits({measure: drops(words[measure], FLAGS[measure]) for measure in words}, classes, inherited)


def shrunk(model):
    """A stock R-CNN's config, made narrow and quick. Its backbone stays."""
    model['neck']['out_channels'] = model['roi_head']['bbox_roi_extractor']['out_channels'] = 8
    model['rpn_head'].update(in_channels=8, feat_channels=8)
    for head in as_list(model['roi_head']['bbox_head']):
        head.update(in_channels=8, fc_out_channels=16)
    model['train_cfg']['rpn_proposal'].update(nms_pre=20, max_per_img=20)
    model['test_cfg']['rpn'].update(nms_pre=20, max_per_img=20)
    return model


def packaged_model(name):
    return Config.fromfile(PACKAGED_CONFIGS / '_base_' / 'models' / f'{name}.py').model


def small_config(name, **backbone):
    """A packaged model with a narrow ResNet-18, narrow heads and no weights to fetch."""
    model = packaged_model(name)
    model.backbone.update(depth=18, base_channels=8, init_cfg=None, **backbone)
    model.neck.in_channels = [8, 16, 32, 64][-len(model.neck.in_channels) :]
    if model.type == 'DETR':
        model.encoder.num_layers = model.decoder.num_layers = 1
        model.num_queries = model.test_cfg.max_per_img = 10
        for part in (model.encoder, model.decoder):
            part.layer_cfg.ffn_cfg.feedforward_channels = 16
    elif model.type == 'RetinaNet':
        model.neck.out_channels, model.test_cfg.score_thr, model.test_cfg.nms_pre = 8, 0, 20
        model.bbox_head.update(in_channels=8, feat_channels=8, stacked_convs=1)
    else:
        shrunk(model).test_cfg.rcnn.score_thr = 0
    return model


def small_detector(name, **backbone):
    from mmdet.registry import MODELS
    from mmengine.registry import init_default_scope

    init_default_scope('mmdet')
    torch.manual_seed(0)
    return MODELS.build(small_config(name, **backbone))


def toy_batch(replayed):
    """Preprocessed noise with one box an image, as a whole step."""
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    step = dict(
        img_shape=(64, 64),
        pad_shape=(64, 64),
        batch_input_shape=(64, 64),
        scale_factor=(1, 1),
        step_size=len(replayed),
        step_replayed=sum(replayed),
    )
    box = dict(bboxes=torch.tensor([[8.0, 8, 40, 40]]), labels=torch.tensor([0]))
    samples = [DetDataSample(metainfo=dict(step, replayed=flag), gt_instances=InstanceData(**box)) for flag in replayed]
    return torch.randn(len(replayed), 3, 64, 64, generator=torch.Generator().manual_seed(0)), samples


def assert_near(ours, plain, tolerance=1e-4):
    """Each tensor is within `tolerance` times the largest magnitude of its plain counterpart."""
    for tensor, other in zip(tree_leaves(ours), tree_leaves(plain), strict=True):
        torch.testing.assert_close(tensor, other, rtol=0, atol=tolerance * other.abs().max().item())
