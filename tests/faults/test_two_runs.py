from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.commands import WITH_OUTPUT
from tests.faults.disk import disk


@pytest.mark.parametrize("name", WITH_OUTPUT)
@pytest.mark.first_case
def test_a_second_run_in_mid_write_harms_neither(trial, attempt, whole):
    seconds = []

    def start_another(kind, path, is_first):
        if kind == "other" and path.endswith(".partial") and ".probe." not in path and not seconds:
            seconds.append(None)
            # Locks know their thread, and another process would not share this one's.
            with ThreadPoolExecutor(1) as pool:
                seconds[0] = pool.submit(attempt, trial).result()

    with disk(trial.out, start_another):
        first = attempt(trial)
    (second,) = seconds
    assert second.code == 2 and "Another fewsight is writing" in second.err
    assert trial.outcome(first.json) == whole(trial.name).outcome
