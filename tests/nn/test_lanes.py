import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fewsight.nn.ops.lanes import in_lanes


@pytest.fixture(params=[1, 2, 3, 4])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [0, 1, 2, 9])
def test_results_keep_their_order(threads, count):
    assert list(in_lanes(lambda number: number**2, range(count))) == [number**2 for number in range(count)]


def test_a_lane_has_half_the_threads_and_no_other_thread_loses_any(threads):
    seen = set(in_lanes(lambda _: torch.get_num_threads(), range(6)))
    assert seen == {threads // 2 if sys.platform == "linux" and threads % 2 == 0 else threads}
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == threads


def test_a_failure_stops_the_reading_and_leaves_no_thread(threads):
    running, numbers = set(threading.enumerate()), iter(range(100))
    with pytest.raises(ZeroDivisionError):
        list(in_lanes(lambda number: 1 / number, numbers))
    assert next(numbers) <= 3
    assert set(threading.enumerate()) <= running
