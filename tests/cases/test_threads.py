"""Calls from several threads give what they give from one, and leave the process as they found it."""

import json
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
import torch

import fewsight
from tests.pictures import write_class_folders
from tests.tiny import VIT, settings_for

pytestmark = pytest.mark.usefixtures("network_wins", "blank_figures")

SEEDS = range(4)
PLUGIN = """
import time
from torch import nn
from fewsight.extend import Network, register

time.sleep(0.2)

@register
class Dropping(Network):
    name = "dropping"

    def __init__(self, config, bands):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(bands, 8, 4, 4), nn.Dropout(0.5), nn.Conv2d(8, 8, 1))

    def forward(self, images):
        return self.body(images)
"""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("few") / "images", per_class=5, side=16)


@pytest.fixture
def in_four_threads(tmp_path, monkeypatch):
    """Return ``work(seed)`` for each seed, from threads that start together, with an empty cache."""

    def call(work):
        monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache of the threads"))
        barrier = threading.Barrier(len(SEEDS))

        def together(seed):
            barrier.wait()
            return work(seed)

        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-4)
        try:
            with ThreadPoolExecutor(len(SEEDS)) as pool:
                return list(pool.map(together, SEEDS))
        finally:
            sys.setswitchinterval(interval)

    return call


def process_state():
    return {
        "generator": torch.get_rng_state().numpy().tobytes(),
        "threads": torch.get_num_threads(),
        "libraries' threads": [library["num_threads"] for library in threadpoolctl.threadpool_info()],
        "Ctrl-C": signal.getsignal(signal.SIGINT),
        "streams": (sys.stdout, sys.stderr),
    }


def test_embed(images, in_four_threads):
    def features(seed):
        # Two of the threads also meet in the cache.
        return fewsight.embed(images, "random", seed=seed % 3).features

    alone = [features(seed) for seed in SEEDS]
    state, filters = process_state(), list(warnings.filters)
    np.testing.assert_array_equal(in_four_threads(features), alone)
    assert process_state() == state
    assert warnings.filters == filters


def test_the_callers_own_draws_in_another_thread_neither_change_ours_nor_are_undone(
    images, tmp_path, monkeypatch
):
    expected = fewsight.embed(images, "random").features
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path))
    reset = torch.nn.Conv2d.reset_parameters
    drawn = []

    def while_another_thread_draws(layer):
        with ThreadPoolExecutor(1) as pool:
            drawn.append(pool.submit(torch.rand, 1).result())
        reset(layer)

    monkeypatch.setattr(torch.nn.Conv2d, "reset_parameters", while_another_thread_draws)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        features = fewsight.embed(images, "random").features
    np.testing.assert_array_equal(features, expected)
    assert torch.equal(torch.cat(drawn), torch.rand(len(drawn), generator=torch.Generator().manual_seed(5)))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["drop path", "timm", "plugin with dropout", "pretrained"])
def test_run_and_predict(kind, images, in_four_threads, tmp_path, monkeypatch):
    from fewsight.core import plugins

    monkeypatch.setattr(plugins, "_state", plugins._PluginState())
    plugin = tmp_path / "dropping.py"
    plugin.write_text(PLUGIN, encoding="utf-8")
    backbones = {
        "drop path": VIT | {"backbone.drop_path": 0.5},
        "timm": {"backbone.name": "test_resnet", "backbone.size": 64},
        "plugin with dropout": {"backbone.kind": "dropping", "backbone.size": 16, "plugins": str(plugin)},
    }
    if kind == "pretrained":
        from tests.released_models import save_released

        options = {"encoder": save_released(tmp_path / "dinov2", "dinov2")}
    else:
        options = {"settings": settings_for("simclr", backbones[kind]) | {"method": "simclr"}}

    def outcome(seed, name):
        out = tmp_path / f"{name}{seed}"
        result = fewsight.run(images, out, budget="3steps", seed=seed, **options)
        fewsight.predict(out, images, out=tmp_path / f"{name}{seed}.csv")
        scores = [(row.encoder, row.protocol, row.value) for row in result.results]
        return (
            scores,
            (out / "encoder.safetensors").read_bytes(),
            (tmp_path / f"{name}{seed}.csv").read_bytes(),
        )

    together = in_four_threads(lambda seed: outcome(seed, "together"))
    state = process_state()
    assert together == [outcome(seed, "alone") for seed in SEEDS]
    assert process_state() == state


@pytest.mark.sweep
def test_compare_puts_back_the_limit_on_blas_threads(images, in_four_threads):
    def scores(seed):
        result = fewsight.compare(images, "pixels", probe="logistic", permutations=99, seed=seed)
        return [row.value for row in result.results]

    alone = [scores(seed) for seed in SEEDS]
    with threadpoolctl.threadpool_limits(2, "blas"):
        state = process_state()
        assert in_four_threads(scores) == alone
        assert process_state() == state


@pytest.mark.sweep
def test_threads_may_be_the_first_to_use_fewsight(images, tmp_path):
    """Libraries are imported at first use, so here several threads import them at once."""
    script = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
import fewsight

images, out, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
calls = [
    lambda: fewsight.embed(images, "random"),
    lambda: fewsight.run(images, out + "/a", budget="2steps", settings=settings),
    lambda: fewsight.run(images, out + "/b", budget="2steps", settings=settings),
    lambda: fewsight.compare(images, "classical", permutations=0, out=out + "/c"),
]
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda call: call(), calls))
"""
    settings = json.dumps(settings_for("simclr") | {"method": "simclr"})
    command = [sys.executable, "-c", script, images, tmp_path, settings]
    finished = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600)
    assert finished.returncode == 0, finished.stderr
