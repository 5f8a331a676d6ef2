import numpy as np
import pytest
import torch

from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.methods.registry import method_names
from fewsight.training.defaults import DataFacts, choose_tier
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import resolve

CPU = torch.device("cpu")


def is_framed(data):
    images = load_images(data)
    return DataFacts.of(images, PixelScaling.fit(images)).is_framed


def test_subjects_on_a_backdrop_are_told_from_tiles():
    tiles = np.random.default_rng(0).integers(256, size=(200, 16, 16, 3), dtype=np.uint8)
    assert not is_framed(tiles)
    assert is_framed(np.pad(tiles, ((0, 0), (6, 6), (6, 6), (0, 0))))


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "expected"), [("eurosat/test", False), ("eurosat-ms", False), ("gems300", True)]
)
def test_real_photographs_are_told_from_real_tiles(real_data, name, expected):
    assert is_framed(real_data / name) == expected


def test_more_compute_buys_a_larger_network():
    def gflop(device, budget):
        return choose_tier(10_000, torch.device(device), UserSettings.read(budget=budget).budget).gflop

    assert gflop("cpu", "1m") < gflop("cuda", "10m") < gflop("cuda", "2h")


@pytest.mark.parametrize("budget", ["1m", "5h", "2d", "300d"])
@pytest.mark.parametrize("side", [8, 50, 500])
@pytest.mark.first_case
def test_defaults_suit_every_method_at_every_size(budget, side):
    for method in {name for name in method_names() if "+" not in name or name == "dino+sgc"}:
        recipe = resolve(UserSettings.read(method, budget=budget), DataFacts(37, side, 3, side == 50), CPU)
        assert recipe.optim.batch_size == 37 and recipe.backbone.size <= max(64, side)


def test_a_vit_setting_chooses_a_vit_and_the_rest_fits_around_it():
    backbone = resolve(
        UserSettings.read(overrides=["backbone.patch=7"]), DataFacts(500, 64, 3, True), CPU
    ).backbone
    assert (backbone.kind, backbone.size) == ("vit", 28)
