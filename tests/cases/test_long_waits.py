"""No silent waits, and no steep growth with the rows or classes."""

import threading
import time
import tracemalloc

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import fewsight
from fewsight.core import messages
from fewsight.core.budget import command_clock, off_the_clock
from fewsight.core.threads import read_ahead
from fewsight.data.io import large_arrays
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.batched.heads import LeastSquaresHead
from fewsight.stats.classification import MacroAuc
from fewsight.targets.classes import Classes


def test_a_silent_command_says_that_it_is_alive(monkeypatch):
    said = []
    has_said_two = threading.Event()

    def say(text):
        messages._Activity.spoke_at = time.monotonic()
        said.append(text)
        if len(said) == 2:
            has_said_two.set()

    monkeypatch.setattr(messages, "say", say)
    monkeypatch.setattr(messages._Activity, "spoke_at", None)
    monkeypatch.setattr(messages, "_SECONDS_TO_THE_FIRST_LINE", 0)
    monkeypatch.setattr(messages, "_SECONDS_BETWEEN_LINES", -1)
    with messages.heartbeat():
        has_said_two.wait(30)
    assert said[0] == "Starting." and said[1].startswith("Still working")


def test_a_log_gets_progress_after_two_seconds_and_then_every_ten(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with messages.progress("Work", 30) as advance:
        for _ in range(20):
            now += 1
            advance(1)
    assert capsys.readouterr().err.splitlines() == ["Work: 3/30, 27 s left", "Work: 14/30, 16 s left"]


def test_a_download_is_left_out_of_the_budget(monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with command_clock() as elapsed:
        now += 2
        with off_the_clock():
            now += 100
        now += 3
        assert elapsed() == 5


def test_reading_ahead_keeps_the_order_and_passes_errors_on():
    assert list(read_ahead(iter(range(5)))) == list(range(5))
    with pytest.raises(ZeroDivisionError):
        list(read_ahead(1 / number for number in (1, 0)))


def test_least_squares_is_scikit_learns_ridge():
    rng = np.random.default_rng(0)
    features, y = rng.normal(size=(40, 6)), np.arange(40) % 3
    head = LeastSquaresHead().fit(LabelledFeatures(features, y, np.arange(40)), Classes(list("abc")), seed=0)
    standard = StandardScaler().fit_transform(features)
    np.testing.assert_allclose(head.scores(features), Ridge(7).fit(standard, np.eye(3)[y]).predict(standard))


def test_the_auc_of_many_tied_scores_is_scikit_learns():
    rng = np.random.default_rng(0)
    scores, y, weights = rng.integers(9, size=(400, 3)), np.arange(400) % 3, rng.exponential(size=400)
    auc = MacroAuc(np.ones(3, bool))
    assert auc.of_labellings(scores[None], y[None]) == pytest.approx(roc_auc_score(np.eye(3)[y], scores))
    expected = roc_auc_score(np.eye(3)[y], scores, sample_weight=weights)
    assert auc.compute(auc.records(scores, y), weights[None]) == pytest.approx(expected)


@pytest.mark.parametrize(("gap", "verdict"), [(0.6, "signal"), (0, "no signal")])
def test_a_large_set_is_tested_once_through_least_squares(gap, verdict, tmp_path):
    rng = np.random.default_rng(0)
    y = np.arange(600) % 10
    np.savez(
        tmp_path / "a.npz", features=rng.normal(size=(600, 10)) + gap * np.eye(10)[y], labels=y.astype(str)
    )
    result = fewsight.compare(tmp_path / "a.npz", permutations=39, settings={"repeats": 1})
    assert result.verdict == verdict
    assert len({row.p for row in result.results if row.metric == "auc"}) == 1
    assert any("least-squares" in notice for notice in result.notices)


def test_a_large_part_of_the_token_maps_stays_on_disk(monkeypatch):
    monkeypatch.setattr(large_arrays, "MOST_BYTES_IN_MEMORY", 2**16)
    monkeypatch.setattr(large_arrays, "_BYTES_COPIED_AT_ONCE", 2**16)
    tokens = np.random.default_rng(0).normal(size=(500, 64, 32)).astype(np.float32)
    rows = np.arange(500) % 5 > 0
    tracemalloc.start()
    part = LabelledFeatures(tokens, np.zeros(500, int), np.arange(500)).subset(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(part.features, tokens[rows]) and peak < tokens.nbytes / 4
