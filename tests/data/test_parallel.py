import threading

import pytest

from fewsight.data.io import parallel


@pytest.fixture(autouse=True)
def rows_count_as_slow(monkeypatch):
    monkeypatch.setattr(parallel, "_SECONDS_TO_WARM_UP", -1)


@pytest.mark.parametrize("threaded", [True, False])
@pytest.mark.parametrize("count", [1, 7, 500])
def test_results_keep_their_order(count, threaded):
    results = list(
        parallel.map_rows("", lambda row: (row, threading.get_ident()), range(count, 0, -1), threaded)
    )
    rows, threads = zip(*results, strict=True)
    assert rows == tuple(range(count, 0, -1))
    assert (threading.get_ident() not in threads) == threaded


def test_an_error_reaches_the_caller_and_stops_the_rest():
    seen = []
    with pytest.raises(ZeroDivisionError):
        list(parallel.map_rows("", lambda row: seen.append(row) or 1 / (row - 3), range(10_000)))
    assert len(seen) < 1000
