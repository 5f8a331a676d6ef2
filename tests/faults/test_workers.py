import os
import sys

import pytest

from fewsight.core.errors import FewsightError
from fewsight.workflows.study.execute.local import run_in_workers

_WORKER = """
import errno, os, pathlib, sys
from fewsight.workflows.study.execute.local import serve
def work(key):
    if key == "full":
        raise OSError(errno.ENOSPC, "No space left on device")
    if key == "killed":
        os._exit(9)
    pathlib.Path(sys.argv[1], key).write_text(str(getattr(os, "getpgrp", os.getpid)()))
serve(work)
"""


def run(keys, folder, ended):
    command, paths = [sys.executable, "-c", _WORKER, str(folder)], {"PYTHONPATH": os.pathsep.join(sys.path)}
    run_in_workers(keys, [command], paths, ended.__setitem__)


def test_a_dead_worker_costs_its_cell_and_a_full_disk_stops_the_study(tmp_path, capfd):
    ended = {}
    with pytest.raises(FewsightError, match=r"No space left.*repeat the command"):
        run(["killed", "a", "full"], tmp_path, ended)
    assert ended == {"killed": "its process ended with status 9", "a": ""}
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.skipif(not hasattr(os, "getpgrp"), reason="Needs process groups")
def test_the_terminals_ctrl_c_does_not_reach_a_worker_beside_the_studys_own_stop(tmp_path):
    run(["a"], tmp_path, {})
    assert int((tmp_path / "a").read_text()) != os.getpgrp()
