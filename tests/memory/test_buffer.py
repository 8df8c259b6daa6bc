import random
from collections import Counter

import pytest

from mmclad.memory.policies import Memory


def filled(capacity, sizes, per_task=None):
    memory = Memory(capacity, per_task)
    for task, size in enumerate(sizes):
        memory.add(str(task), size, lambda count, task=task: [(task, rank) for rank in range(count)])
    return memory


@pytest.mark.parametrize(
    ('sizes', 'shares'),
    [
        ([900], [250]),
        ([900, 900], [125, 125]),
        ([900, 900, 900], [83, 83, 84]),
        ([900, 20, 900], [115, 20, 115]),
        ([20, 900], [20, 230]),
        ([5, 7], [5, 7]),
    ],
)
def test_shares_worked_out_on_paper(sizes, shares):
    assert [len(items) for items in filled(250, sizes).tasks.values()] == shares


def test_a_limit_for_each_task():
    assert [len(items) for items in filled(250, [900] * 2, per_task=83).tasks.values()] == [83, 83]


@pytest.mark.parametrize('seed', range(50))
def test_it_is_as_full_as_it_may_be_and_keeps_each_tasks_best(seed):
    draw = random.Random(seed)
    capacity, sizes = draw.randint(1, 30), [draw.randint(1, 25) for _ in range(draw.randint(1, 8))]
    memory = filled(capacity, sizes)
    assert len(memory.items()) == min(capacity, sum(sizes))
    most = max(map(len, memory.tasks.values()))
    for task, items in enumerate(memory.tasks.values()):
        assert items == [(task, rank) for rank in range(len(items))]
        assert len(items) == sizes[task] or len(items) >= most - 1


def test_twelve_months_of_night_share_one_place_evenly():
    memory = Memory(240)
    memory.add('day', 1000, lambda count: [('day', index) for index in range(count)])
    for month in range(12):
        memory.add('night', 1000, lambda count, month=month: [(month, index) for index in range(count)])
    held = Counter(source for source, _ in memory.items())
    assert held.pop('day') == 120
    assert [held[month] for month in range(12)] == pytest.approx([10] * 12, abs=2)
