from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from support import same_weights, train_arguments

from mmclad.config.experiment import load_experiment
from mmclad.datasets.frame_dataset import FrameDataset
from mmclad.datasets.frames import Frame
from mmclad.datasets.samplers import ReplayBatchSampler, draw_by_factors, repeat_factors
from mmclad.errors import InputError


def test_an_image_is_repeated_by_its_rarest_class():
    # Class 0 is in 12 of 16 images, class 1 in 4, and class 3 in 1.
    labels = [[0, 0]] * 8 + [[0, 1]] * 3 + [[3, 0, 1]] + [[]] * 4
    on_paper = np.array([1] * 8 + [2**0.5] * 3 + [8**0.5] + [1] * 4)
    assert repeat_factors(labels, 0.5) == pytest.approx(on_paper / on_paper.mean())
    assert repeat_factors(labels, 0.05).tolist() == [1] * 16
    assert repeat_factors([[], []], 1).tolist() == [1, 1]
    assert repeat_factors([], 1).size == 0


@pytest.mark.parametrize('seed', range(10))
def test_draws_follow_the_factors(seed):
    random = np.random.default_rng(seed)
    factors = random.uniform(0.1, 4, random.integers(1, 30))
    factors /= factors.mean()
    counts = np.array([np.bincount(draw_by_factors(factors, random), minlength=len(factors)) for _ in range(400)])
    assert (counts.sum(1) == len(factors)).all()
    assert (abs(counts - factors) < 1).all()
    assert counts.mean(0) == pytest.approx(factors, abs=0.1)


def dataset_of(labels):
    frames = [
        Frame(index, f'{index}.jpg', (8, 8), {}, np.ones((1, 4)), np.array([label]), np.zeros(1, bool))
        for index, label in enumerate(labels)
    ]
    return FrameDataset(frames, ['car', 'bus'], [])


@pytest.mark.parametrize('per_batch', [None, 1])
def test_new_and_replayed_images_keep_their_shares_and_a_resumed_run_its_batches(per_batch):
    dataset = SimpleNamespace(dataset=dataset_of([1] + [0] * 9), memory=dataset_of([0] * 4 + [1]))
    sampler = SimpleNamespace(dataset=dataset, seed=0, rank=0, world_size=1)
    batches = list(ReplayBatchSampler(sampler, 3, per_batch, range(1000), repeat_below=1))
    counts = Counter(key.position for batch in batches for key in batch)
    assert sum(counts[position] for position in range(10, 15)) == 1000
    # A bus is in a ninth as many new images as a car, and in a quarter as many remembered ones.
    assert counts[0] / np.mean([counts[position] for position in range(1, 10)]) == pytest.approx(3, rel=0.05)
    assert counts[14] / np.mean([counts[position] for position in range(10, 14)]) == pytest.approx(2, rel=0.05)
    assert list(ReplayBatchSampler(sampler, 3, per_batch, range(333, 1000), repeat_below=1)) == batches[333:]


def test_a_run_trains_on_other_images_with_repeat_below(scenes, tmp_path, mmclad):
    for name, share in (('plain', 1e-6), ('repeated', 1)):
        options = ['--cfg-options', 'scenario.order=[city]', f'train_dataloader.repeat_below={share}']
        assert mmclad(*train_arguments(scenes, tmp_path / name, *options)).status == 0
    assert not same_weights(tmp_path / 'plain', tmp_path / 'repeated')


def test_a_stream_cannot_repeat_images():
    with pytest.raises(InputError, match='a stream shows each sample once'):
        load_experiment('demo_c/finetune', {'train_dataloader.repeat_below': 1})
