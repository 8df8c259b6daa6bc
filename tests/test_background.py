import os
import time

import pytest

from mmclad.background import in_background

LARGE = 2**30


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(os, 'sched_getaffinity', lambda _: {0, 1})


def test_large_work_is_done_in_another_process_and_small_work_in_this_one():
    with in_background(os.getpid, LARGE) as large, in_background(os.getpid, 100) as small:
        assert large() != small() == os.getpid()


def test_a_result_larger_than_the_pipe_arrives_whole():
    with in_background(lambda: bytes(range(256)) * 2**12, LARGE) as result:
        assert result() == bytes(range(256)) * 2**12


def test_an_error_is_raised_in_the_caller():
    with in_background(lambda: int('no number'), LARGE) as result, pytest.raises(ValueError, match='no number'):
        result()


def test_work_that_is_no_longer_wanted_is_stopped():
    began = time.monotonic()
    with in_background(lambda: time.sleep(60), LARGE):
        pass
    assert time.monotonic() - began < 30
