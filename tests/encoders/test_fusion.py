"""The earlier layers of a network, and several networks as one encoder."""

import numpy as np
import pytest
import torch

from fewsight.core.errors import FewsightError
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.fusion import FusedEncoder
from fewsight.encoders.loading import load_trainable
from fewsight.encoders.network import NetworkEncoder, untrained_encoder
from fewsight.encoders.preprocessing import EIGHT_BIT_COLOUR
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.training.finetuning import without_last_stage
from tests.released_models import save_released
from tests.tiny import make_images

VIT = {"size": 16, "patch": 4, "width": 16, "depth": 6, "heads": 2, "registers": 1}
CONV = {"kind": "conv", "size": 24, "stages": ((8, 1), (16, 1), (24, 1))}
TIMM = {"kind": "timm", "name": "test_resnet", "size": 32}


def by_hooks(backbone, images):
    """Return the earlier layers' means, read off an ordinary forward pass."""
    if backbone.config.kind == "vit":
        modules = [backbone.blocks[1], backbone.blocks[3]]
    else:
        modules = [backbone.net.blocks[0] if backbone.config.kind == "conv" else backbone.net.layer3]
    seen = []
    for module in modules:
        module.register_forward_hook(lambda _, __, output: seen.append(output))
    backbone(images)
    return [
        each.mean(dim=(2, 3)) if each.ndim == 4 else backbone.norm(each)[:, 2:].mean(dim=1) for each in seen
    ]


@pytest.mark.parametrize("settings", [VIT, VIT | {"pool": "mean"}, CONV, TIMM])
@torch.no_grad()
def test_multilayer_is_the_pooled_feature_and_the_means_of_earlier_layers(settings):
    backbone = build_backbone(BackboneConfig(**settings), 3, seed=0).eval()
    images = torch.randn(2, 3, settings["size"], settings["size"], generator=torch.Generator().manual_seed(0))
    pooled, *inner = backbone.multilayer(images).split([backbone.width, *backbone.inner_widths], dim=1)
    torch.testing.assert_close(pooled, backbone.pooled(images))
    torch.testing.assert_close(inner, by_hooks(backbone, images))


@pytest.fixture
def parts():
    scaling = PixelScaling.fit(make_images())
    return [
        untrained_encoder(name, BackboneConfig(**settings), scaling, 0, torch.device("cpu"))
        for name, settings in (("vit", VIT), ("conv", CONV))
    ]


def test_a_resnet_without_its_last_stage_gives_the_stage_before_in_every_form(tmp_path):
    whole = load_trainable(save_released(tmp_path / "model", "timm"), scaling=EIGHT_BIT_COLOUR, device="cpu")
    images = make_images(4)
    expected = whole.features(images, "multilayer")[:, whole.width :]
    short = without_last_stage(whole)
    assert short.parameter_count < whole.parameter_count and short.flops < whole.flops
    short.save(tmp_path / "short")
    for encoder in (short, NetworkEncoder.load(tmp_path / "short", "cpu")):
        np.testing.assert_allclose(encoder.features(images, "multilayer"), expected, atol=1e-5)
    with pytest.raises(FewsightError, match="without its last stage"):
        short.backbone.timm_model()


def test_a_fusion_joins_its_parts_and_says_which_columns_are_whose(parts):
    images = make_images()
    fusion = FusedEncoder(parts, for_texture=[False, True])
    expected = np.hstack([part.embed(images, "multilayer") for part in parts])
    np.testing.assert_array_equal(fusion.embed(images), expected)
    np.testing.assert_array_equal(fusion.features(images), expected)
    assert [(block.width, block.is_semantic) for block in fusion.blocks] == [
        (16, True), (16, False), (16, False), (24, False), (16, False),
    ]  # fmt: skip
    np.testing.assert_allclose(fusion.pooled_part(1).features(images), parts[1].embed(images), atol=1e-6)
    assert fusion.view == "each image whole, stretched to 16×16 px and to 24×24 px"


def test_only_the_parts_that_gain_from_int8_take_it(parts):
    images = make_images()
    rough = FusedEncoder(parts).with_precision("int8")
    assert [rough.precision, *(part.precision for part in rough.parts)] == ["int8", "int8", "fp32"]
    exact = rough.with_precision("fp32").embed(images)
    assert 0 < np.abs(rough.embed(images) - exact).max() < 0.1 * np.abs(exact).max()
