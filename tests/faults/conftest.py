import signal
from typing import Any, NamedTuple

import pytest

from tests.faults.commands import Trial, write_inputs
from tests.faults.disk import disk


class Whole(NamedTuple):
    outcome: Any
    changes: int


@pytest.fixture(autouse=True)
def brisk(monkeypatch, blank_figures):
    """Rendering and waiting for the disk are most of a tiny command's time, and no fault lies in them."""
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("fewsight.core.files._PAUSES_FOR_A_BUSY_FILE", (0, 0))
    # A suite that was started in the background has Ctrl-C switched off.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("faults"))
    return folder


@pytest.fixture
def attempt(cli, monkeypatch):
    def call(trial):
        monkeypatch.setenv("FEWSIGHT_CACHE", str(trial.place / "cache"))
        return cli(*trial.words)

    return call


@pytest.fixture(scope="session")
def wholes():
    return {}


@pytest.fixture
def whole(home, wholes, attempt):
    """What a command gives when nothing goes wrong. Each is run once."""

    def of(name):
        if name == "predict":
            of("run")
        if name == "export":
            # Raw pixels, which cannot be exported, win so short a run.
            of("pretrain")
        if name not in wholes:
            (place := home / "whole" / name).mkdir(parents=True, exist_ok=True)
            with disk(place) as tally:
                printed = attempt(trial := Trial(name, home, place)).json
            wholes[name] = Whole(trial.outcome(printed), tally.changes)
        return wholes[name]

    return of


@pytest.fixture
def trial(name, home, whole, tmp_path):
    whole(name)
    return Trial(name, home, tmp_path)


@pytest.fixture
def assert_carries_on(attempt, whole):
    """The same command ends as if nothing had happened, with no file more or less. Gives what it said."""

    def check(trial):
        again = attempt(trial)
        (scores, files), (due_scores, due_files) = trial.outcome(again.json), whole(trial.name).outcome
        assert scores == due_scores and files.keys() ^ due_files.keys() == set()
        assert [name for name in files if files[name] != due_files[name]] == []
        return again.err

    return check
