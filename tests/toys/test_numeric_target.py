"""A new task is one file: a number for each image, with a ridge head and an error where lower is better."""

import csv
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fewsight
from fewsight.heads.base import AffineHead
from fewsight.heads.registry import HEADS
from fewsight.stats.metric import Metric
from fewsight.targets.base import Target
from fewsight.targets.registry import TARGETS

SMALL_NETWORK = {"backbone.size": 16, "backbone.stages": [[8, 1], [16, 1]], "optim.batch_size": 8}


class MeanAbsoluteError(Metric):
    name = "mean_absolute_error"
    bounds = (0, np.inf)
    higher_is_better = False
    baseline_is = "always answering the median"

    def records(self, scores, y):
        return np.abs(scores[:, 0] - y)

    def compute(self, records, weights):
        return weights @ records / weights.sum(axis=1)

    def baseline(self, y):
        return np.abs(y - np.median(y)).mean()


class Number(Target):
    kind = "number"
    metrics = (MeanAbsoluteError(),)
    head = "ridge"

    @classmethod
    def recognises(cls, labels):
        return all(label is None or isinstance(label, float) for label in labels)

    def encode(self, labels):
        return np.array([np.nan if label is None else label for label in labels])

    def losses(self, scores, y):
        return (scores[:, 0] - y) ** 2

    def calibrate(self, scores, y):
        return {"reach": float(np.quantile(np.abs(scores[:, 0] - y), 0.95))}

    def decide(self, scores, calibration):
        value = scores[:, 0]
        reach = calibration["reach"]
        return {"value": value.tolist(), "low": (value - reach).tolist(), "high": (value + reach).tolist()}


@dataclass(frozen=True, eq=False, kw_only=True)
class RidgeHead(AffineHead):
    kind = "ridge"

    def fit(self, train, target, seed, validation=None, unlabelled=None):
        scaler, ridge = make_pipeline(StandardScaler(), Ridge()).fit(train.features, train.y)
        weight = ridge.coef_[None] / scaler.scale_
        return replace(self, weight=weight, bias=ridge.intercept_ - weight @ scaler.mean_)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(TARGETS, Number.kind, Number)
    monkeypatch.setitem(HEADS, RidgeHead.kind, RidgeHead)


def weighed(count, seed):
    """Return noisy images, and weights of 200 to 800 grams that show in how red each one is."""
    rng = np.random.default_rng(seed)
    grams = rng.uniform(200, 800, count)
    pixels = rng.uniform(0, 80, (count, 16, 16, 3))
    pixels[..., 0] += (grams + rng.normal(0, 20, count))[:, None, None] / 5
    return pixels.astype(np.uint8), grams


def test_it_goes_through_run_predict_and_report(tmp_path):
    pixels, grams = weighed(60, seed=1)
    out = tmp_path / "scales"
    result = fewsight.run(
        weighed(120, seed=0),
        out,
        test=(pixels, grams),
        budget="2steps",
        from_scratch=True,
        settings=SMALL_NETWORK,
    )
    score = result.results[0]
    assert (score.metric, score.higher_is_better, score.shown_as) == ("mean_absolute_error", False, "number")
    assert 1 < score.low < score.value < score.high < score.baseline / 2
    assert score.baseline == pytest.approx(np.abs(grams - np.median(grams)).mean())

    predictions = fewsight.predict(out, pixels, out=tmp_path / "new.csv").predictions
    assert np.abs([row.value for row in predictions] - grams).mean() == pytest.approx(score.value)
    assert np.mean([row.low < truth < row.high for row, truth in zip(predictions, grams, strict=True)]) > 0.8
    with (tmp_path / "new.csv").open(encoding="utf-8-sig") as table:
        assert next(csv.reader(table)) == ["path", "value", "low", "high", "unfamiliar"]

    result.report.unlink()
    page = fewsight.report(out).report.read_text("utf-8")
    words = re.sub(r"(?s)<(style|pre)>.*?</\1>|<[^>]*>", " ", page)
    assert f"Its mean absolute error, where lower is better, is {score.value:.1f} on 60 test images" in words
    assert f"scores {score.baseline:.0f})" in words
    assert words.count("mean absolute error (lower is better)") >= 2
    assert not re.findall(r"(?i)accuracy|\bclass\b|classes|\bpoints\)|[\d.]+(?<!95)%", words)

    # With this many labels a folder's encoder is validated, and has to hold its own against a challenger.
    network = fewsight.pretrain(pixels, tmp_path / "network", budget="2steps", settings=SMALL_NETWORK).out
    again = fewsight.run(weighed(600, seed=2), tmp_path / "again", encoder=network, budget="2steps")
    assert [row.kind for row in again.candidates] == ["frozen", "adapted", "untrained", "pixels"]
    assert all(1 < row.value < row.baseline / 2 for row in again.candidates)
    assert "in mean absolute error" in again.reason
    assert again.results[0].beats_baseline


def test_pretrain_judges_it_by_its_own_metric(tmp_path):
    result = fewsight.pretrain(
        weighed(60, seed=0), tmp_path, method="simclr", budget="2steps", settings=SMALL_NETWORK
    )
    assert {(row.protocol, row.metric) for row in result.results} >= {(Number.head, "mean_absolute_error")}
    assert "mean absolute error (lower is better)" in result.summary
    assert "points" not in result.summary and "class" not in result.summary
    assert "commonest class" not in result.report.read_text("utf-8")
