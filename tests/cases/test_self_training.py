"""A network from scratch that goes on with a few labels and its own pseudo-labels."""

import json
from pathlib import Path

import numpy as np
import pytest

import fewsight
from fewsight.data.image_table import ImageTable
from fewsight.workflows.run import search
from fewsight.workflows.run.voting import vote_by_agreement
from tests.cases.test_few_labels import trees

pytestmark = pytest.mark.usefixtures("network_wins", "blank_figures")

RUN = "fewsight.workflows.run"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run on 15 labels, with a pool and a budget that count as large."""
    monkeypatch.setattr(f"{RUN}.candidates.companion.SMALLEST_POOL", 200)
    monkeypatch.setattr(f"{RUN}.candidates.self_trained._SHORTEST", 0)
    monkeypatch.setattr(f"{RUN}.fitting.keeps_pool", lambda *_: True)
    monkeypatch.setattr(f"{RUN}.voting._DISSENT_TO_OUTVOTE", (0.98, 0.99))

    def call(out="out", budget="3steps", **options):
        data = {"labelled": trees(15, 0, strength=0.3), "from_scratch": True}
        return fewsight.run(trees(250, 1, strength=0.3)[0], tmp_path / out, budget=budget, **data, **options)

    return call


def test_the_rounds_vote_but_have_no_say_in_the_cross_validated_score(run, monkeypatch):
    result = run()
    row = result.candidates[-1]
    assert (result.method, row.kind, row.outcome) == ("simclr", "self-trained", "votes with the chosen")
    assert row.value is None and "in 3 rounds" in result.chosen and "leave out the network" in result.summary
    assert not ImageTable.load(Path(result.out)).of_encoder().used_labels
    assert fewsight.Predictor.load(result.out).encoder.image_table.used_labels

    monkeypatch.setattr(f"{RUN}.candidates.self_trained._SHORTEST", np.inf)
    alone = run("alone")
    assert not alone.unscored and alone.parameters == result.parameters / 2
    assert [row.value for row in alone.results] == [row.value for row in result.results] != []


@pytest.mark.sweep
def test_it_is_tested_exported_and_updated_whole(run, tmp_path):
    pixels, names = trees(60, 2, strength=0.1)
    result = run(test=(pixels, names))
    predicted = [row.label for row in fewsight.predict(result.out, pixels).predictions]
    assert result.results[0].value == pytest.approx(np.mean(np.array(predicted) == names))
    rows = [(row.encoder, row.protocol) for row in result.results]
    assert len(set(rows)) == len(rows) and ("self-supervised network", "classifier") in rows
    assert fewsight.export(result.out, tmp_path / "onnx", with_head=True).largest_difference < 1e-3
    fewsight.export(result.out, tmp_path / "torch")
    updated = run("next", test=(pixels, names), update=result.out)
    assert updated.update is not None and updated.candidates[-1].kind == "self-trained"


@pytest.mark.sweep
def test_a_run_that_stops_between_rounds_resumes_to_the_same_model(run, monkeypatch):
    whole = run("whole")
    train = search._Search._train

    def stopping(self, attempt, *arguments):
        if attempt.round == 3:
            raise KeyboardInterrupt
        return train(self, attempt, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search._Search, "_train", stopping)
        run()
    weights = [fewsight.Predictor.load(each.out).head.weight for each in (whole, run())]
    np.testing.assert_allclose(*weights, atol=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("option", [{"max_params": "5M"}, {"min_recall": "ash=0.5"}])
def test_a_limit_on_size_or_a_threshold_rules_it_out(run, option):
    assert "self-trained" not in [row.kind for row in run(**option).candidates]


@pytest.mark.sweep
def test_where_the_pool_does_not_help_the_head_the_time_goes_to_training_without_labels(run, monkeypatch):
    monkeypatch.setattr(f"{RUN}.fitting.keeps_pool", lambda *_: False)
    monkeypatch.setattr(f"{RUN}.policy.affordable_unlabelled", lambda *_: 250)
    result = run(budget="20s")
    trained = [row.outcome for row in result.candidates if row.kind == "self-supervised"]
    assert trained == ["went on", "chosen"] and not result.unscored
    decisions = json.loads(Path(result.out, "plan.json").read_text())["decisions"]
    assert "recipe/self-supervised()/round-2" in decisions


@pytest.mark.parametrize(("contradicted", "share"), [(0, 0.8), (10, 0.8), (40, 0.0)])
def test_a_network_that_contradicts_many_sure_answers_gets_no_vote(contradicted, share):
    scores = np.eye(2)[np.arange(400) % 2] * np.random.default_rng(0).uniform(1, 2, (400, 1))
    other = np.where(np.arange(400)[:, None] % 100 < contradicted, scores[:, ::-1], scores)
    assert vote_by_agreement(scores, other, may_outvote=True).share == share
