import numpy as np
import pytest
from reference import pycocotools_scores, random_problem
from support import write

from mmclad.datasets.formats.coco import read_coco
from mmclad.evaluation.bootstrap import Difference, draws, resampled_accuracy, resampled_precision
from mmclad.evaluation.detections import Detections
from mmclad.evaluation.matching import ClassMatches, match
from mmclad.evaluation.summary import CropLabels


def matches_of(folder, truth, predictions):
    table = read_coco(write(folder / 'truth.json', truth))
    detections = Detections.read(write(folder / 'found.json', predictions), table)
    return match(table.frames, detections, np.full((1, len(table.classes)), 0.5))


@pytest.mark.parametrize('seed', [0, 2, 4, 6])
def test_weighted_images_score_as_copies_of_them_do_in_pycocotools(tmp_path, seed):
    truth, predictions = random_problem(seed)
    predictions = [box for box in predictions if box['score'] != 0.5]  # the order of tied copies is arbitrary
    weights = np.random.default_rng(seed).multinomial(12, [1 / 12] * 12)
    copies = [image['id'] for image, count in zip(truth['images'], weights, strict=True) for _ in range(count)]

    def copied(boxes):
        return [dict(box, image_id=new) for new, old in enumerate(copies) for box in boxes if box['image_id'] == old]

    objects = [dict(box, id=number) for number, box in enumerate(copied(truth['annotations']), 1)]
    drawn = dict(truth, images=[dict(id=new) for new in range(12)], annotations=objects)
    found = resampled_precision(matches_of(tmp_path, truth, predictions), np.stack([np.ones(12), weights]), 'coco')[1]
    assert np.nanmean(found) == pytest.approx(pycocotools_scores(drawn, copied(predictions))[0]['mAP50'])


def test_the_interval_is_paired_and_has_the_binomial_width(tmp_path):
    ids = dict(category_id=1, bbox=[0, 0, 9, 9], score=1)
    boxes = [dict(ids, image_id=image) for image in range(400)]
    truth = dict(
        images=[dict(id=image) for image in range(400)], annotations=boxes, categories=[dict(id=1, name='car')]
    )
    matches = [matches_of(tmp_path, truth, boxes[:count]) for count in (200, 240)]
    half, more = (resampled_precision(of_run, draws('day', 400, 2000), 'voc')[:, 0] for of_run in matches)

    # Without false detections AP is recall, so the gain is the share of 40 images in 400: 10 ± 1.96 * 1.5.
    gain = Difference.between(half, more)
    assert (gain.baseline, gain.other, gain.difference) == pytest.approx((50, 60, 10))
    assert (gain.low, gain.high) == pytest.approx((7.06, 12.94), abs=0.4)


def test_the_crops_of_one_frame_are_drawn_together():
    # 100 frames of 9 crops that are all right or all wrong: 50 ± 1.96 * 5, where 900 free crops would give a third.
    frames = np.arange(900) // 9
    truth = CropLabels(files=list(map(str, frames)), labels=[0] * 900, domains=[], crops=[])
    scores = resampled_accuracy(truth, [(frames % 2).tolist()], 2, 2000)[:, 0, 0]
    assert (scores[0], scores[1:].std()) == pytest.approx((50, 5), abs=0.3)


def test_the_interval_over_seeds_is_students_and_widens_with_the_images():
    gaps, baseline = np.array([[1.0], [2.0], [6.0]]), np.full((3, 1001), 20.0)
    seeds_alone = Difference.over_seeds(baseline, baseline + gaps)
    reach = 4.303 * 7**0.5 / 3**0.5  # Student's t for two degrees of freedom, from a table
    assert (seeds_alone.difference, seeds_alone.low, seeds_alone.high) == pytest.approx((3, 3 - reach, 3 + reach), 0.04)

    images = np.r_[0, np.random.default_rng(0).normal(0, 5, 1000)]
    images_alone = Difference.between(baseline[0], baseline[0] + images)
    assert Difference.over_seeds(baseline[:1], baseline[:1] + images) == images_alone
    both = Difference.over_seeds(baseline, baseline + gaps + images)
    assert both.high - both.low > max(2 * reach, images_alone.high - images_alone.low)


def test_a_thinned_curve_gives_the_interval_of_the_whole_one(monkeypatch):
    random = np.random.default_rng(0)
    is_hit = random.random(9000) < np.linspace(1, 0, 9000) ** 2
    found = ClassMatches(random.integers(500, size=9000), np.zeros(9000), is_hit[None], ~is_hit[None], np.full(500, 9))
    thinned = resampled_precision([found], draws('day', 500, 200), 'coco')
    monkeypatch.setattr('mmclad.evaluation.bootstrap._MOST_POINTS', 9000)
    whole = resampled_precision([found], draws('day', 500, 200), 'coco')
    assert (thinned[0], thinned) == (whole[0], pytest.approx(whole, abs=0.05))
