import json

import pytest
from reference import pycocotools_scores, random_problem
from support import read, shared, write

from mmclad.evaluation import matching


@pytest.fixture
def score(mmclad, tmp_path):
    def call(truth, predictions, *flags):
        files = write(tmp_path / 'truth.json', truth), write(tmp_path / 'predictions.json', predictions)
        return json.loads(mmclad('score', *files, '--json', *flags).out)

    return call


def assert_equals_pycocotools(found, truth, predictions):
    means, by_class = pycocotools_scores(truth, predictions)
    assert set(found['per_class']) >= set(by_class) != set()
    for name, scores in found.pop('per_class').items():
        assert scores == pytest.approx(by_class.get(name, dict.fromkeys(scores)), abs=1e-9)
    assert found == pytest.approx(means, abs=1e-9)


@pytest.mark.parametrize('seed', range(30))
def test_every_metric_equals_pycocotools(score, seed, monkeypatch):
    monkeypatch.setattr(matching, '_PAIRS_AT_ONCE', 50 if seed % 3 else 2**20)
    truth, predictions = random_problem(seed)
    assert_equals_pycocotools(score(truth, predictions), truth, predictions)


def test_real_boxes_equal_pycocotools(score):
    truth = read(shared('bdd-mini') / 'annotations' / 'instance_val.json')
    for category in truth['categories']:
        category['name'] = category['name'].title().replace('Bus', 'Tram')
    predictions = [
        dict(box, bbox=[box['bbox'][0] + index % 5, *box['bbox'][1:]], score=index * 37 % 101 / 101)
        for index, box in enumerate(truth['annotations'])
    ]
    assert_equals_pycocotools(score(truth, predictions), truth, predictions)


def problem(objects, found, crowds=()):
    boxes = [dict(bbox=box) for box in objects] + [dict(bbox=box, iscrowd=1) for box in crowds]
    truth = dict(
        images=[dict(id=1)],
        annotations=[dict(box, image_id=1, category_id=1) for box in boxes],
        categories=[dict(id=1, name='car')],
    )
    return truth, [dict(image_id=1, category_id=1, bbox=box, score=1 / rank) for rank, box in enumerate(found, 1)]


A, B, C, ELSEWHERE = ([left, 0, 10, 10] for left in (0, 20, 40, 60))


def test_both_interpolations_by_hand(score):
    # Hit, miss, hit of three objects: precision 1 up to recall 1/3, then 2/3 up to recall 2/3.
    truth, predictions = problem([A, B, C], [A, ELSEWHERE, B])
    assert score(truth, predictions, '--interpolation', 'voc')['mAP50'] == pytest.approx(100 * (1 / 3 + 2 / 9))
    assert score(truth, predictions)['mAP50'] == pytest.approx(100 * (34 + 33 * 2 / 3) / 101)


def test_a_vehicle_needs_more_overlap_in_the_challenge(score):
    found = score(*problem([A], [[0, 0, 10, 6.2]]))
    assert (found['mAP50'], found['challenge'], found['mAP']) == pytest.approx((100, 0, 30))


def test_detections_on_a_crowd_count_neither_way(score):
    assert score(*problem([A], [B, C, A], crowds=[[20, 0, 30, 10]]))['mAP'] == 100


def test_no_detections_score_zero(score):
    found = score(*problem([A], []))
    assert (found['mAP50'], found['mAP'], found['challenge']) == (0, 0, 0)


@pytest.mark.parametrize(
    ('change', 'message'),
    [(dict(image_id=4), 'image_id 4'), (dict(category_id=0), 'category_id 0'), (dict(score='high'), '"score"')],
)
def test_predictions_that_do_not_belong_are_refused(refused, tmp_path, change, message):
    truth, predictions = problem([A], [A])
    files = write(tmp_path / 'truth.json', truth), write(tmp_path / 'found.json', [predictions[0] | change])
    assert message in refused('score', *files)


def test_unlabelled_truth_is_refused_and_never_scores_zero(refused, tmp_path):
    truth, predictions = problem([], [A])
    assert 'no boxes' in refused(
        'score', write(tmp_path / 'truth.json', truth), write(tmp_path / 'found.json', predictions)
    )
