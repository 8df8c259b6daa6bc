from support import ALL_METHODS, checkpoints, read, same_weights, train_arguments

from mmclad.evaluation.summary import Point, stability, stability_summary

EVERY_THIRD = ['--cfg-options', 'continuous_evaluation.every=3', 'continuous_evaluation.images=1']


def test_the_lowest_point_and_the_area_count_from_when_a_domain_was_learned():
    rows = [
        (0, 5, False, [1, 0, None, 0]),  # low, but not yet learned
        (0, 10, True, [40, 0, None, 0]),
        (1, 2, False, [10, 20, None, 0]),
        (1, 10, False, [30, 50, None, 0]),
        (1, 10, True, [36, 44, None, 0]),  # a merge
        (2, 5, True, [36, 44, None, 0]),
        (3, 5, True, [32, 40, None, 9]),
    ]
    points, steps = [Point(*row) for row in rows], [10, 10, 5, 5]
    city = (2 * 25 + 8 * 20 + 5 * 36 + 5 * 34) / 20
    assert stability(points, steps, 1) == dict(lowest=[10, 40, None, None], area=[city, 43, None, None])
    assert stability_summary(points, steps, 1) == dict(lowest=25, area=(city + 43) / 2)
    assert stability_summary([Point(0, 9, True, [5, 6])], [9], 2) == dict(lowest=None, area=None)  # joint training


def test_scoring_during_training_changes_neither_the_weights_nor_the_resume(mmclad, scenes, finished_run, tmp_path):
    train = train_arguments(scenes, tmp_path, '--resume', *EVERY_THIRD)
    assert mmclad(*train, PROBE_AT='step 1 2', PROBE_DO='SIGTERM').status == 143
    before = read(tmp_path / 'continuous.json')['points']
    max((tmp_path / 'checkpoints').iterdir()).unlink()  # as if it was killed between a point and its checkpoint
    assert checkpoints(tmp_path) == [(1, 2)]
    done = mmclad(*train)

    assert same_weights(tmp_path, finished_run)
    results, points = read(tmp_path / 'results.json'), read(tmp_path / 'continuous.json')['points']
    assert results['scores'] == read(finished_run / 'results.json')['scores']
    assert points[:4] == before
    later = [(task, 3, is_end) for task in (1, 2, 3) for is_end in (False, True)]
    places = [(point['task'], point['step'], point['is_end']) for point in points]
    assert places == [(0, 3, False), (0, 6, False), (0, 7, True), *later]
    assert f'lowest {results["summary"]["lowest"]:.1f}  area {results["summary"]["area"]:.1f}' in done.out
    assert 'During training' in (tmp_path / 'report.html').read_text()
    assert 'During training' not in (finished_run / 'report.html').read_text()


def test_methods_learn_the_same_with_it(mmclad, scenes, tmp_path):
    short = ['--limit', '5', '--cfg-options', 'scenario.order=[city,night]']
    for run, options in dict(plain=[], scored=['continuous_evaluation.every=1']).items():
        assert mmclad(*train_arguments(scenes, tmp_path / run, *short, *options, config=ALL_METHODS)).status == 0
    assert same_weights(tmp_path / 'plain', tmp_path / 'scored')
    ends = [point['scores'] for point in read(tmp_path / 'scored' / 'continuous.json')['points'] if point['is_end']]
    assert ends == read(tmp_path / 'plain' / 'results.json')['matrix']  # the few images are all there are


def test_a_stream_has_its_own_key(refused):
    assert 'stream.test_every' in refused('inspect', 'demo_c/finetune', *EVERY_THIRD)
