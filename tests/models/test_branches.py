"""A branch's training: its zooms, its cache and its pyramid."""

import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from support import small_config

from mmclad.methods.feature_cache import FeatureStore
from mmclad.models.branched_detector import NarrowPyramid
from mmclad.registry import MODELS


@pytest.fixture
def detector():
    init_default_scope('mmdet')
    torch.manual_seed(0)
    branches = dict(num_classes=3, groups=[dict(first_label=2)])
    config = small_config('retinanet_r50')
    built = MODELS.build(dict(config, type='BranchedDetector', detector=config.type, branches=branches))
    built.let_learn([range(2, 3)])
    return built.train()


def image_and_labels():
    sample = DetDataSample(metainfo=dict(img_shape=(160, 320), pad_shape=(160, 320)))
    sample.gt_instances = InstanceData(bboxes=torch.tensor([[40.0, 20, 140, 120]]), labels=torch.tensor([2]))
    sample.ignored_instances = InstanceData(bboxes=torch.tensor([[200.0, 0, 300, 60]]), labels=torch.tensor([2]))
    return torch.randn(1, 3, 160, 320, generator=torch.Generator().manual_seed(0)), [sample]


def test_maps_boxes_and_ignored_regions_are_zoomed_alike(detector):
    seen = set()

    def note(maps, samples):
        (sample,) = samples
        corners = torch.cat([sample.gt_instances.bboxes[0], sample.ignored_instances.bboxes[0]]).round()
        seen.add((tuple(maps[0].shape[2:]), sample.pad_shape, tuple(corners.tolist())))
        return {}

    detector.branch_list[0].head.loss = note
    image, samples = image_and_labels()
    for _ in range(15):
        detector.loss(image, samples)
    assert seen == {
        ((10, 20), (160, 320), (40, 20, 140, 120, 200, 0, 300, 60)),
        ((7, 14), (112, 224), (28, 14, 98, 84, 140, 0, 210, 42)),
        ((5, 10), (80, 160), (20, 10, 70, 60, 100, 0, 150, 30)),
    }


def test_the_loss_reaches_the_branch_alone(detector):
    sum(detector.loss(*image_and_labels()).values()).backward()
    reached = {name for name, weight in detector.named_parameters() if weight.grad is not None}
    assert reached == {name for name, _ in detector.named_parameters() if name.startswith('branches.')}
    assert all(weight.grad.any() for weight in detector.branch_list[0].neck.parameters())


def test_the_cache_keeps_each_zoom_apart_and_changes_no_loss(detector, tmp_path):
    def losses():
        torch.manual_seed(0)
        return [sum(detector.loss(*image_and_labels()).values()).item() for _ in range(10)]

    plain = losses()
    detector.use_cache(FeatureStore(tmp_path, gigabytes=1))
    assert losses() == plain
    assert len(list(tmp_path.rglob('*.safetensors'))) == 6  # three zooms of two maps


def test_the_finest_level_hears_of_the_coarsest():
    torch.manual_seed(0)
    pyramid = NarrowPyramid([4, 8], width=16, levels=4)
    levels = pyramid([torch.randn(1, 4, 17, 20), torch.randn(1, 8, 9, 10)])
    assert [tuple(level.shape[2:]) for level in levels] == [(17, 20), (9, 10), (5, 5), (3, 3)]
    levels[0][0, 0, 0, 0].backward()
    assert pyramid.coarser[-1].conv.weight.grad.any()
