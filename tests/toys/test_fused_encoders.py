"""A new way to win is one file: the features of two encoders of different input sizes, side by side."""

import shutil

import numpy as np
import pytest
import torch

import fewsight
from fewsight.core.run_folder import claim
from fewsight.data.image_table import ImageTable
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.base import ENCODERS, Encoder
from fewsight.encoders.loading import load_stored
from fewsight.encoders.network import untrained_encoder
from fewsight.nn.backbone import BackboneConfig
from fewsight.workflows.run.candidates.base import Candidate
from fewsight.workflows.run.candidates.registry import CANDIDATES
from fewsight.workflows.run.fitting import FittedEncoder
from fewsight.workflows.run.models import SizedModel


class Fusion(Encoder):
    kind = "fusion"
    is_cached = False  # Its parts are.

    def __init__(self, parts):
        self.members = parts
        self.name = " + ".join(part.name for part in parts)
        self.width = sum(part.width for part in parts)
        self.parameter_count = sum(part.parameter_count for part in parts)
        self.flops = sum(part.flops for part in parts)
        self.image_table = ImageTable.joined(*(part.image_table for part in parts))
        self.pretrained_sources = tuple(source for part in parts for source in part.pretrained_sources)

    def fingerprint(self):
        return " ".join(part.fingerprint() for part in self.members)

    def batches(self, images, layers=("pooled",)):
        yield {"pooled": np.hstack([part.features(images) for part in self.members])}

    def save(self, folder):
        super().save(folder)
        for index, part in enumerate(self.members):
            part.save(folder / f"part-{index}")

    @classmethod
    def load(cls, folder, device):
        return cls([load_stored(part, device) for part in sorted(folder.glob("part-*"))])


class Paired(Candidate):
    kind = "paired"

    @classmethod
    def propose(cls, situation):
        sources = tuple(SizedModel(model, model.size) for model in situation.models[:2])
        return [cls(sources)] if len(sources) == 2 else []

    def fit(self, context, turn):
        return FittedEncoder(Fusion([context.loader.load(source) for source in self.sources]))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(ENCODERS, Fusion.kind, Fusion)
    # A copy, as a key that is deleted and restored would come last, and the order ranks the candidates.
    kinds = {name: kind for name, kind in CANDIDATES.items() if name != "fused"} | {Paired.kind: Paired}
    monkeypatch.setattr("fewsight.workflows.run.candidates.registry.CANDIDATES", kinds)


def cloths(count, seed):
    """Return images of four classes: two equally bright hues, each with fine lines across or down."""
    rng = np.random.default_rng(seed)
    is_red = np.arange(count) % 2 == 0
    is_across = np.arange(count) % 4 < 2
    hues = np.where(is_red[:, None], (30, -15.3, 0), (-30, 15.3, 0))
    lines = np.tile([-30, 30], (32, 16))
    weaves = np.where(is_across[:, None, None], lines.T, lines)
    pixels = rng.normal(128, 15, (count, 32, 32, 3)) + hues[:, None, None] + weaves[..., None]
    names = [
        f"{'red' if red else 'green'} {'across' if across else 'down'}"
        for red, across in zip(is_red, is_across, strict=True)
    ]
    return pixels.clip(0, 255).astype(np.uint8), names


def stored_network(folder, size, bands):
    """Store a small network with random weights, as if fewsight had trained it."""
    scaling = PixelScaling.fit(load_images(cloths(8, seed=9)[0][..., :bands]))
    config = BackboneConfig(kind="conv", size=size, stages=((8, 1), (16, 1)))
    with claim(folder, "pretrain", {}):
        untrained_encoder("part", config, scaling, 0, torch.device("cpu")).save(folder)
    return folder


@pytest.mark.sweep
def test_it_goes_through_run_predict_and_report(tmp_path):
    # One is too coarse to see the lines, and the other sees no colour.
    parts = [stored_network(tmp_path / "coarse", 8, bands=3), stored_network(tmp_path / "grey", 32, bands=1)]
    pixels, names = cloths(60, seed=1)
    out = tmp_path / "out"
    result = fewsight.run(cloths(60, seed=0), out, test=(pixels, names), encoder=parts, budget="2steps")
    coarse, grey, fused, *_ = result.candidates
    assert (coarse.size, grey.size, fused.kind, fused.outcome) == (8, 32, "paired", "chosen")
    assert fused.low > max(coarse.high, grey.high)
    score = result.results[0]
    alone = fewsight.evaluate(cloths(60, seed=0), parts, test=(pixels, names), protocol="linear").results
    assert {str(part) for part in parts} <= {row.encoder for row in alone}
    assert score.low > max(row.high for row in alone if row.encoder in map(str, parts)) > score.baseline

    for part in parts:
        shutil.rmtree(part)
    predictions = fewsight.predict(out, pixels).predictions
    assert np.mean([row.label == name for row, name in zip(predictions, names, strict=True)]) == score.value
    again = fewsight.run(cloths(20, seed=2), tmp_path / "again", encoder=out, budget="2steps")
    assert (again.winner, again.width) == (str(out), 32)

    result.report.unlink()
    page = fewsight.report(out).report.read_text("utf-8")
    assert "Use paired " in page
    assert f"Its classifier scores {score.value:.1%} on 60 test images" in page
