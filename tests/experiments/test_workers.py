"""Worker processes end when they should, and say so when they should not have."""

import multiprocessing
import os
import time
from contextlib import closing

import pytest

from mrope.experiments.workers import run_in_workers


def test_stopping_does_not_wait_for_the_workers():
    others, started = set(multiprocessing.active_children()), time.monotonic()
    with closing(run_in_workers(time.sleep, [0, 100, 100, 100], 2)) as outcomes:
        next(outcomes)
    assert time.monotonic() - started < 50
    assert set(multiprocessing.active_children()) <= others


def test_a_worker_that_dies_is_reported():
    with pytest.raises(ChildProcessError, match="fewer --workers"):
        list(run_in_workers(os._exit, [1, 1], 2))
