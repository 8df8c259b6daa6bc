import numpy as np
import pytest
import torch
from mmengine.registry import init_default_scope
from scipy.spatial.distance import cdist
from streams import batch_of, samples, set_up

from mmclad.classification.classifier import Classifier
from mmclad.classification.methods import Step
from mmclad.classification.methods.heads import CWR, AnalyticHead, NearestClassMean, StreamingLDA


def closed_form(features, labels, classes, ridge):
    """Weighted least squares on all the data, with the penalty as extra rows."""
    counts = np.bincount(labels, minlength=classes)
    weights = 1 / counts[labels] / np.count_nonzero(counts)
    penalty = ridge * np.cov(features.T, aweights=weights, bias=True).diagonal().mean()
    width, root = features.shape[1], np.sqrt(weights)[:, None]
    rows = np.vstack([root * np.c_[features, np.ones(len(labels))], np.sqrt(penalty) * np.eye(width, width + 1)])
    return np.linalg.lstsq(rows, np.vstack([root * np.eye(classes)[labels], np.zeros((width, classes))]))[0].T


@pytest.mark.parametrize('seed', range(4))
def test_the_analytic_head_is_the_closed_form_fit_in_any_order(seed):
    random = np.random.default_rng(seed)
    labels = random.choice(4, 200, p=[0.85, 0.1, 0.05, 0])
    features = random.normal(size=(200, 7)) + random.normal(size=(4, 7))[labels] + 3
    for order in (np.argsort(labels), random.permutation(200)):
        method = set_up(AnalyticHead(ridge=0.3), classes=4, width=7)
        for chunk in np.array_split(order, 23):
            method.observe(batch_of(samples(labels[chunk].tolist()), features=torch.tensor(features[chunk])))
        head = method.test_head()
        assert np.c_[head['weight'], head['bias']] == pytest.approx(closed_form(features, labels, 4, 0.3), abs=1e-6)


def test_the_rare_bonus_falls_with_the_root_of_the_count():
    plain, raised = set_up(AnalyticHead()), set_up(AnalyticHead(rare_bonus=0.5))
    for method in (plain, raised):
        method.observe(batch_of(samples([0] * 25 + [1] * 4), features=torch.arange(58.0).view(29, 2)))
    assert (raised.test_head()['bias'] - plain.test_head()['bias']).tolist() == pytest.approx([0.1, 0.25, 0], abs=1e-6)


@pytest.mark.parametrize('seed', range(3))
@pytest.mark.parametrize('shrinkage', [None, 1e-4, 0.5])
def test_ncm_and_lda_pick_the_nearest_mean_of_the_classes_seen(seed, shrinkage):
    random = np.random.default_rng(seed)
    labels = random.choice(4, 200, p=[0.8, 0.1, 0.1, 0])
    features = (random.normal(size=(200, 5)) + random.normal(size=(4, 5))[labels]) @ random.normal(size=(5, 5))
    method = set_up(StreamingLDA(shrinkage) if shrinkage else NearestClassMean(), classes=4, width=5)
    for chunk in np.array_split(random.permutation(200), 23):
        method.observe(batch_of(samples(labels[chunk].tolist()), features=torch.tensor(features[chunk])))
    head = {name: value.numpy() for name, value in method.test_head().items()}

    means, blend = np.array([features[labels == label].mean(0) for label in range(3)]), shrinkage or 1
    covariance = (1 - blend) * np.cov((features - means[labels]).T, bias=True) + blend * np.eye(5)
    distances = cdist(features, means, 'mahalanobis', VI=np.linalg.inv(covariance))
    assert (features @ head['weight'].T + head['bias']).argmax(1).tolist() == distances.argmin(1).tolist()


@pytest.mark.parametrize('kind', [AnalyticHead, NearestClassMean, StreamingLDA])
def test_a_solved_head_does_not_count_replayed_samples(kind):
    method = set_up(kind())
    method.observe(batch_of(samples([0]), samples([1]), features=torch.ones(2, 2)))
    assert method.state_dict()['counts'].tolist() == [1, 0, 0]


def test_cwr_worked_out_on_paper():
    method = set_up(CWR())
    head = method.run.model.head.weight.data
    method.before_step(Step(samples([0] * 4 + [1])))
    assert not head.any()
    head[:] = torch.tensor([[1.0, 3], [5, 7], [9, 9]])
    method.end_segment()
    assert method.test_head()['weight'].tolist() == [[-3, -1], [1, 3], [0, 0]]  # less the mean of 4

    method.before_step(Step(samples([0])))
    assert head.tolist() == [[-3, -1], [0, 0], [0, 0]]  # the second class has not yet appeared
    head[0] = torch.tensor([2.0, 8])
    method.end_segment()
    # p = sqrt(4 / 1), so the row is (2 * [-3, -1] + [2, 8] - 5) / 3.
    assert method.test_head()['weight'].flatten().tolist() == pytest.approx([-3, 1 / 3, 1, 3, 0, 0])


def test_bands_pool_the_middle_of_a_map():
    init_default_scope('mmdet')
    backbone = dict(
        type='ResNet', depth=18, base_channels=4, num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,)
    )
    classifier = Classifier(backbone, num_classes=2, input_size=16, bands=2, band_width=0.5)
    classifier.backbone.register_forward_hook(lambda *_: (torch.arange(16.0).view(1, 1, 4, 4) ** 2,))
    assert classifier.head.in_features == 4 * 2
    assert classifier.features(torch.zeros(1, 3, 16, 16)).tolist() == [
        [(1 + 4 + 25 + 36) / 4, (81 + 100 + 169 + 196) / 4]
    ]
