"""A few steps of every method with the GPU's fast paths. Those that combine share a run."""

import pytest
from streams import stream_arguments
from support import finish, start_mmclad, train_arguments, weights, with_gpus

from mmclad.registry import METHODS
from mmclad.speedups import switches

TUNING = f'tuning={dict(cpu=False, batched=True)}'  # `batched` holds on a CPU too
DAY_AND_NIGHT = [
    dict(name='day', where=dict(period='Daytime')),
    dict(name='night', where=dict(period='Night'), unlabelled=dict(footage=['SSLAD-2D/labeled/train'], max_frames=4)),
]
OLD_AND_NEW = [
    dict(name='old', classes=['Pedestrian', 'Cyclist', 'Car']),
    dict(name='new', classes=['Truck', 'Tram', 'Tricycle']),
]
NEW_DOMAIN = [
    dict(type='Replay', capacity=4, per_batch=1, select=dict(type='Herding')),
    dict(type='DomainPretraining', steps=1),
    dict(type='Restyle', share=1),
    dict(type='MeanTeacher', burn_in=0, thresholds=(0.1, 0.2)),  # an untrained detector's scores are about 1/7
    dict(type='Masking'),
    dict(
        type='Distillation',
        losses=[dict(type='FeatureLoss'), dict(type='RPNLoss'), dict(type='RoILoss')],
        on='all',
        guarded=True,
    ),
    dict(type='EWC', images=1),
    dict(type='WeightAveraging'),
    dict(type='WeightMerging'),
    dict(type='HeadExpansion', threshold=0),
    dict(type='Temperature'),
]
NEW_CLASSES = [dict(type='PseudoLabels', min_score=0.001), dict(type='NewRows', images=2), dict(type='ParentLoss')]
DETECTION = dict(
    new_domain=(NEW_DOMAIN, DAY_AND_NIGHT),
    new_classes=(NEW_CLASSES, OLD_AND_NEW),
    adapters=([dict(type='Adapters')], [dict(name='first'), dict(name='second')]),
)
STREAMS = dict(
    c1=[dict(type='ClassReservoirs'), dict(type='Mirror'), dict(type='CWR')],
    c2=[dict(type='WeightedAdmission', chances={}), dict(type='LabelSmoothing'), dict(type='LwF')],
    c3=[
        dict(type='UncertaintyMemory', views=2),
        dict(type='BalancedFocal'),
        dict(type='Contrastive'),
        dict(type='SupervisedContrastive'),
        dict(type='LogitDistillation'),
    ],
    analytic=[dict(type='Oversampling'), dict(type='AnalyticHead')],
    lda=[dict(type='ExperienceReplay'), dict(type='ERACE'), dict(type='DERPP'), dict(type='StreamingLDA')],
    frozen=[dict(type='NearestClassMean')],
)
TRIALS = [*DETECTION, *STREAMS]


@pytest.fixture
def command(scenes, drives, tmp_path):
    def arguments(name):
        if name in STREAMS:
            options = [f'methods={STREAMS[name]}', "scenario.order=['day 1','night 1']", 'limit=12']
            return stream_arguments(drives, tmp_path, TUNING, *options, f'model.frozen={name == "frozen"}')
        methods, tasks = DETECTION[name]
        options = [f'methods={methods}', f'scenario.tasks={tasks}', 'train_cfg.max_iters=[1,2]', 'limit=8']
        options += ['model.backbone.base_channels=8', 'optim_wrapper.accumulative_counts=1']
        return train_arguments(scenes, tmp_path, '--cfg-options', TUNING, *options)

    return arguments


def test_no_method_is_left_out():
    ours = {name for name, kind in METHODS.module_dict.items() if kind.__module__.startswith('mmclad.')}
    mixes = [*STREAMS.values(), *(methods for methods, _ in DETECTION.values())]
    tried = {method['type'] for methods in mixes for method in methods}
    assert ours - tried == {'FeatureCache', 'Branches'}  # which need public weights, and are tried with those


@pytest.mark.slow
@pytest.mark.parametrize('flags', [[], ['--amp']], ids=['float32', 'amp'])
@pytest.mark.parametrize('name', TRIALS)
def test_it_trains_to_finite_weights(mmclad, command, tmp_path, monkeypatch, name, flags):
    monkeypatch.setattr(switches, 'cpu_has_bfloat16', lambda: True)  # or AMP would be float32 on an older CPU
    done = mmclad(*command(name), *flags)
    assert done.status == 0, done.err
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


@pytest.mark.slow
@pytest.mark.parametrize('flags', [[], ['--amp']], ids=['float32', 'amp'])
@pytest.mark.parametrize('name', TRIALS)
def test_it_trains_to_finite_weights_on_a_gpu(command, tmp_path, name, flags):
    done = finish(start_mmclad([*command(name), *flags], **with_gpus(1)))
    assert done.returncode == 0, done.stderr
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())
