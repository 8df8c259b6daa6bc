import json
import shutil

import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.model import BaseModel
from mmengine.registry import init_default_scope
from support import (
    QUICK,
    REPOSITORY,
    finish,
    read,
    same_weights,
    start,
    start_mmclad,
    train_arguments,
    weights,
    with_gpus,
)

from mmclad.config.experiment import load_experiment
from mmclad.engine.runner import keep_boxes_in_float32
from mmclad.models.building import ModelBuilder
from mmclad.speedups import switches


def test_boxes_keep_their_precision_under_bfloat16():
    init_default_scope('mmdet')
    detector, rois = ModelBuilder.of(load_experiment(QUICK)).initial(), []
    keep_boxes_in_float32(detector)
    detector.roi_head.bbox_roi_extractor.roi_layers[0].register_forward_pre_hook(
        lambda _, inputs: rois.append(inputs[1])
    )
    sample = DetDataSample(metainfo=dict(img_shape=(16, 1200), scale_factor=(1, 1)))
    with torch.autocast('cpu', torch.bfloat16), torch.no_grad():
        detector.predict(torch.rand(1, 3, 16, 1200), [sample])
    assert rois[0].dtype == torch.float32
    assert not torch.equal(rois[0], rois[0].bfloat16().float())


def test_amp_changes_the_arithmetic_and_resumes_bit_equal(mmclad, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(switches, 'cpu_has_bfloat16', lambda: True)
    flags = ['--limit', 4, '--cfg-options', 'scenario.order=[city]', 'train_dataloader.batch_size=2']
    assert mmclad(*train_arguments(scenes, tmp_path / 'plain', *flags)).status == 0
    assert mmclad(*train_arguments(scenes, tmp_path / 'amp', '--amp', *flags)).status == 0
    resumed = train_arguments(scenes, tmp_path / 'resumed', '--amp', '--resume', *flags)
    assert mmclad(*resumed, PROBE_AT='step 0 0', PROBE_DO='SIGTERM').status == 143
    shutil.copytree(tmp_path / 'resumed', tmp_path / 'moved')
    assert mmclad(*resumed).status == 0
    assert same_weights(tmp_path / 'amp', tmp_path / 'resumed')
    assert not same_weights(tmp_path / 'amp', tmp_path / 'plain')

    # On a CPU without the instructions, the run goes on in float32, and a new one is a plain one.
    monkeypatch.setattr(switches, 'cpu_has_bfloat16', lambda: False)
    for name in ('moved', 'older'):
        done = mmclad(*train_arguments(scenes, tmp_path / name, '--amp', '--resume', *flags))
        assert (done.status, 'no bfloat16' in done.err) == (0, True)
    assert read(tmp_path / 'moved' / 'results.json')['run']['resumed_from'] == [[0, 1]]
    assert not same_weights(tmp_path / 'moved', tmp_path / 'amp')
    assert same_weights(tmp_path / 'older', tmp_path / 'plain')


@MODELS.register_module()
class MeanBrightness(BaseModel):
    """Its gradient is the batch's mean pixel value, so a step can be worked out from the images."""

    def __init__(self, **unused):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, inputs, data_samples, mode):
        if mode == 'loss':
            return dict(loss=self.weight * torch.stack(inputs).float().mean())
        nothing = dict(bboxes=torch.zeros(0, 4), scores=torch.zeros(0), labels=torch.zeros(0, dtype=int))
        return [dict(img_path=sample.img_path, pred_instances=nothing) for sample in data_samples]


@pytest.mark.parametrize('passes', [1, 2, 4])
def test_accumulation_gives_the_gradient_of_the_whole_batch(mmclad, scenes, tmp_path, passes):
    from torchvision.io import decode_image

    options = ['model.type=MeanBrightness', 'scenario.order=[city]', 'param_scheduler=[]']
    options.append(f'optim_wrapper={dict(optimizer=dict(type="SGD", lr=1), accumulative_counts=passes)}')
    assert mmclad(*train_arguments(scenes, tmp_path, '--limit', 8, '--cfg-options', *options)).status == 0
    images = [decode_image(path) for path in sorted(scenes.rglob('generated_train_*.jpg'))[:8]]
    assert weights(tmp_path)['weight'].item() == pytest.approx(-2 * torch.stack(images).float().mean().item(), rel=1e-4)
    assert read(tmp_path / 'results.json')['matrix'] == [[0]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ('gpus', 'flags'), [(1, []), (1, ['--amp']), (2, ['--amp']), (1, ['--amp', '--cfg-options', 'tuning.gpu=False'])]
)
def test_on_gpus(scenes, tmp_path, gpus, flags):
    visible = with_gpus(gpus)
    _, config, *train = train_arguments(scenes, tmp_path, '--resume', *flags)
    command = [REPOSITORY / 'tools' / 'dist_train.sh', config, gpus, *train]
    finish(start(command, PROBE_AT='step 1 0', PROBE_DO='SIGTERM', **visible))
    done = finish(start(command, **visible))
    assert done.returncode == 0, done.stderr
    results = read(tmp_path / 'results.json')
    assert (results['run']['device'], results['run']['resumed_from']) == ('cuda', [[1, 1]])
    again = json.loads(finish(start_mmclad(['test', tmp_path, '--json', '--allow-import', 'probes'], **visible)).stdout)
    assert again['matrix'][0] == pytest.approx(results['matrix'][-1], abs=0.1)
