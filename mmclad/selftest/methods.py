"""A few steps of each method. Those that combine share a run, since starting one takes longer than its steps."""

from collections.abc import Iterator

from mmclad.config.experiment import Experiment
from mmclad.errors import MmcladError, listing
from mmclad.selftest.short_runs import WITH_FOOTAGE, ShortRuns, train

_NEW_DOMAIN = [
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
_NEW_CLASSES = [dict(type='PseudoLabels', min_score=0.001), dict(type='NewRows', images=2), dict(type='ParentLoss')]
_STREAMS = [
    [dict(type='ClassReservoirs'), dict(type='Mirror'), dict(type='CWR')],
    [dict(type='WeightedAdmission', chances={}), dict(type='LabelSmoothing'), dict(type='LwF')],
    [
        dict(type='UncertaintyMemory', views=2),
        dict(type='BalancedFocal'),
        dict(type='Contrastive'),
        dict(type='SupervisedContrastive'),
        dict(type='LogitDistillation'),
    ],
    [dict(type='Oversampling')],
    [dict(type='ExperienceReplay'), dict(type='ERACE'), dict(type='DERPP')],
]


def check_methods(runs: ShortRuns, amp: bool) -> str:
    """Each method trains to finite weights, with the fast paths on."""
    names = set()
    failures = []
    for experiment in trials(runs, amp):
        tried = [method['type'] for method in experiment.config.methods]
        names.update(tried)
        try:
            train(experiment)
        except Exception as error:  # the other methods are still worth trying
            failures.append(f'With {listing(tried)}: {type(error).__name__}: {error}')
    if failures:
        raise MmcladError('\n'.join(failures))
    return f'{len(names)} methods train'


def trials(runs: ShortRuns, amp: bool) -> Iterator[Experiment]:
    """Between them they have every method but ``FeatureCache``, which needs a detector from the Hub."""
    old = ['Pedestrian', 'Cyclist', 'Car']
    new = ['Truck', 'Tram', 'Tricycle']
    tasks = [dict(name='old', classes=old), dict(name='new', classes=new)]
    yield runs.detection({'amp': amp, 'methods': _NEW_DOMAIN, **WITH_FOOTAGE})
    yield runs.detection({'amp': amp, 'methods': _NEW_CLASSES, 'scenario.tasks': tasks})
    yield runs.detection({'amp': amp, 'methods': [dict(type='Adapters')]})
    for methods in _STREAMS:
        yield runs.stream({'amp': amp, 'methods': methods, 'stream.lift': ['parameters']})
    for head in ('AnalyticHead', 'NearestClassMean', 'StreamingLDA'):
        yield runs.stream({'amp': amp, 'methods': [dict(type=head)], 'model.frozen': True})
