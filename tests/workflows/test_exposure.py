import json

import numpy as np
import pytest
from PIL import Image

import fewsight
from fewsight.data.loading import load_images
from fewsight.stats.classification import Accuracy
from fewsight.stats.intervals import Interval, deviation_of_mean, mean_over_sets
from fewsight.training.step import Trainer
from fewsight.workflows.run.training_data import thinned
from tests.tiny import make_images, settings_for

pytestmark = pytest.mark.usefixtures("blank_figures")

WSD = settings_for("dino") | {"optim.schedule": "wsd", "optim.decay": "25%", "optim.warmup": "15%"}


def test_a_branch_shares_the_stable_phase_and_equals_a_run_of_its_own(tmp_path, monkeypatch):
    images, steps, step = (
        load_images(np.random.default_rng(0).integers(255, size=(12, 16, 16, 3), dtype="u1")),
        [],
        Trainer.step,
    )
    monkeypatch.setattr(Trainer, "step", lambda self, clock: steps.append(clock.step) or step(self, clock))
    settings = WSD | {"optim.weight_decay_end": 0.4, "probe.diversity": "pixels"}
    result = fewsight.pretrain(images, tmp_path / "a", budget="20steps", branch="72images", settings=settings)
    assert steps == [*range(20), 9, 10, 11]
    (branch,) = result.branches
    assert (result.unique, result.exposures, result.repetitions, branch.repetitions) == (12, 120, 10, 6)
    assert result.vendi == pytest.approx(fewsight.diversity(images, "pixels").vendi)
    folder = tmp_path / "a/branches/72images"
    alone = fewsight.pretrain(images, tmp_path / "b", recipe=folder / "recipe.toml")
    assert (folder / "encoder.safetensors").read_bytes() == (tmp_path / "b/encoder.safetensors").read_bytes()
    rates = [json.loads(line)["lr"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert len(rates) == alone.steps == 12 and rates[3] == rates[8] > rates[9] > 100 * rates[11]


@pytest.mark.parametrize(
    ("branch", "settings", "words"),
    [
        ("10steps", {"optim.schedule": "cosine"}, "stable phase"),
        ("30steps", {}, "shorter"),
        ("3steps", {}, "optim.warmup"),
    ],
)
def test_impossible_branches_are_refused_at_once(branch, settings, words, tmp_path):
    with pytest.raises(fewsight.FewsightError, match=words):
        fewsight.pretrain(
            make_images(), tmp_path / "a", budget="20steps", branch=branch, settings=WSD | settings
        )
    assert not (tmp_path / "a").exists()


def test_k_is_chosen_once_on_validation_data_and_kept(class_folders):
    settings = {"probe.k_choices": [30, 3], "probe.temperature": 100, "probe.bootstrap": 200}
    lopsided = load_images(class_folders).subset(range(6, 30))
    rows = fewsight.evaluate(lopsided, ["pixels", "gaussian"], protocol="knn", settings=settings).results
    assert [row.note for row in rows] == ["k = 3"] * 2 and rows[1].deviation > 0


def test_the_bootstrap_and_the_mean_over_sets():
    correct = (np.arange(400) < 300).astype(float)
    for groups in (400, 100):
        deviation = Accuracy().deviation([correct], np.arange(400) * groups // 400, 4000, 0)
        assert deviation == pytest.approx((0.75 * 0.25 / groups) ** 0.5, rel=0.05)
    assert deviation_of_mean([3, 4]) == 2.5
    assert mean_over_sets([Interval(10, 7, 16), Interval(20, 16, 28)]) == (15, 12.5, 20)


def test_run_thins_a_pool_of_copies_but_never_a_label():
    rng = np.random.default_rng(0)
    originals = [
        Image.fromarray(rng.integers(255, size=(6, 6, 3), dtype="u1")).resize((48, 48)) for _ in range(20)
    ]
    copies = [picture.resize((37, 37)) for picture in originals[:6]] + originals[6:9]
    pool = load_images((originals + copies, [None] * 20 + ["a"] + [None] * 8))
    kept, near, left_out = thinned(pool)
    assert (near, left_out, len(kept), kept.classes) == (6, 9, 20, ["a"])
    assert thinned(pool.subset(range(21)))[1:] == (1, 0)
