"""A timed run of release 0.1.0 is resumed, repeated and replayed by the plan that it stored."""

import json
from pathlib import Path

import pytest

import fewsight
from fewsight.training.step import Trainer
from tests.stored.make import unpack
from tests.stored.make_plans import ARCHIVE, run

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpack the sample, and shorten trainings as its release's were."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fewsight.workflows.run.policy._SHORTEST_TRAINING", 0)
    monkeypatch.setattr("fewsight.workflows.run.policy.TRIAL_SHARE", 0.001)
    monkeypatch.setattr("fewsight.workflows.run.candidates.fine_tuned._FEWEST_EXPOSURES", 0)
    monkeypatch.setattr("fewsight.training.pacing.Pacer.review", lambda _, timeline, *__: timeline)
    return unpack(ARCHIVE)


@pytest.fixture
def steps(monkeypatch):
    """The number of each training step that is taken."""
    taken = []
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, clock: taken.append(clock.step) or step(self, clock))
    return taken


def losses(folder):
    logs = sorted(Path(folder).glob("candidates/*/metrics.jsonl"))
    return [json.loads(line)["loss"] for log in logs for line in log.read_text().splitlines()]


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def assert_ends_as_the_release_did(result, expected):
    for ours, theirs in zip(result.candidates, expected["candidates"], strict=True):
        assert ours.model_dump(include={"name", "outcome", "size", "value"}).items() <= theirs.items()
    assert [row.value for row in result.results] == pytest.approx(expected["scores"])
    assert losses(result.out) == pytest.approx(losses("finished"), rel=1e-3)


@pytest.mark.sweep
def test_a_stopped_run_keeps_its_checkpoints_and_says_that_its_plan_was_migrated(expected, steps):
    result = run("stopped")
    assert steps == [2, 3, 4]
    assert any("plan was migrated" in notice for notice in result.notices)
    assert_ends_as_the_release_did(result, expected)
    plan = json.loads(Path("stopped/plan.json").read_text())
    assert (plan["version"], plan["decisions"]["folder/adapted(vit:32)"]) == (2, "3-adapted")


def test_repeating_a_finished_run_or_its_replay_changes_none_of_its_files(expected, steps):
    before = contents("finished") | contents("replayed")
    for result in (run("finished"), run("replayed", replay="finished")):
        assert [row.value for row in result.results] == expected["scores"]
    assert before.items() <= (contents("finished") | contents("replayed")).items()
    assert not steps


@pytest.mark.sweep
def test_a_finished_run_is_replayed_and_left_as_it_was(expected):
    before = contents("finished")
    result = run("again", replay="finished")
    assert_ends_as_the_release_did(result, expected)
    assert [row.seconds for row in result.candidates] == [row["seconds"] for row in expected["candidates"]]
    assert contents("finished") == before


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"version": 3}, "has version 3"),
        ({"version": 2, "seconds": 1, "entries": {}}, "is damaged"),
        ([], "is damaged"),
    ],
)
def test_a_plan_that_cannot_be_followed_is_refused_and_kept(expected, plan, message):
    Path("stopped/plan.json").write_text(json.dumps(plan))
    before = contents("stopped")
    with pytest.raises(fewsight.FewsightError, match=message):
        run("stopped")
    assert before.items() <= contents("stopped").items()
