import json
import sys

import pytest
from support import REPOSITORY, finish, start

from benchmarks.commands import score_file
from benchmarks.race import Lap, summary, with_speedup


def test_both_scorers_are_timed_and_give_the_same_figures(tmp_path):
    figures = score_file(tmp_path, images=30, laps=1)
    assert figures['largest_gap'] < 1e-9
    assert json.loads((tmp_path / 'ours.out').read_text())['mAP50'] > 10  # two scorers that both give 0 also agree


def test_the_speedup_is_over_the_quickest_rival():
    laps = dict(stock=[9, 8, 30], stock_amp=[6, 5, 7], ours=[2, 1, 9])
    assert (
        with_speedup({name: summary([Lap(each, 0, 0) for each in seconds]) for name, seconds in laps.items()})[
            'speedup'
        ]
        == 3
    )


@pytest.mark.slow
def test_without_a_gpu_its_row_is_not_measured():
    done = finish(start([sys.executable, REPOSITORY / 'tools' / 'benchmark.py', '--only', 'gpu_step', '--json']))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == dict(gpu_step=dict(measured=False, reason='there is no GPU'))
