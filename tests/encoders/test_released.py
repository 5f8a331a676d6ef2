import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

from fewsight import FewsightError, embed
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.hub.pretrained import load_pretrained
from fewsight.encoders.hub.released import Released
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.timm_net import plain_vit_settings
from fewsight.nn.vit import VisionTransformer
from tests.released_models import save_released

CPU = torch.device("cpu")


def noise(bands=3, side=32, count=4):
    return np.random.default_rng(0).integers(256, size=(count, side, side, bands), dtype=np.uint8)


def ours(name, pixels, size=32, bands=None):
    images = load_images(pixels)
    return Released.open(name).encoder(size, PixelScaling.fit(images), bands, CPU).embed(images)


def theirs(name, pixels):
    images = load_images(pixels)
    return load_pretrained(name, scaling=PixelScaling.fit(images), by_own_vit=False).embed(images)


@pytest.mark.parametrize("family", ["dinov2", "registers", "vit", "mae", "timm"])
def test_our_backbone_gives_the_librarys_features(family, tmp_path):
    name = save_released(tmp_path, family)
    np.testing.assert_allclose(ours(name, noise()), theirs(name, noise()), atol=1e-4)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
@pytest.mark.parametrize("family", ["dinov2", "registers", "vit", "mae"])
def test_a_frozen_model_run_by_our_vit_gives_the_librarys_features(family, pooling, tmp_path):
    name, pixels = f"{save_released(tmp_path, family)}@{pooling}", noise(side=45)
    images = load_images(pixels)
    encoder = load_pretrained(name, scaling=PixelScaling.fit(images))
    assert isinstance(encoder.backbone.model, VisionTransformer)
    np.testing.assert_allclose(encoder.embed(images), theirs(name, pixels), atol=1e-4)


@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.parametrize("family", ["dinov2", "timm"])
def test_bf16_features_are_near_in_order_and_cached_apart(family, is_fast, tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.encoders.hub.pretrained.has_fast_bf16", lambda _: is_fast)
    name, pixels = save_released(tmp_path, family), noise(count=35)
    rough, exact = (embed(pixels, name, precision=each, device="cpu") for each in ("bf16", "fp32"))
    np.testing.assert_allclose(exact.features, theirs(name, pixels), atol=1e-4)
    distances = np.linalg.norm(rough.features[:, None] - exact.features, axis=2)
    assert list(distances.argmin(axis=1)) == list(range(35))
    assert (distances.diagonal() < 0.05 * np.linalg.norm(exact.features, axis=1)).all()
    assert distances.diagonal().any() == is_fast
    assert any("runs in fp32" in notice for notice in rough.notices) != is_fast


@pytest.mark.parametrize("family", ["dinov2", "registers", "vit"])
def test_another_size_resamples_positions_as_transformers_does(family, tmp_path):
    name, batch = save_released(tmp_path, family), torch.randn(2, 3, 24, 24)
    scaling = PixelScaling.fit(load_images(noise()))
    options = {"interpolate_pos_encoding": True} if family == "vit" else {}
    expected = transformers.AutoModel.from_pretrained(name)(batch, **options).last_hidden_state[:, 0]
    torch.testing.assert_close(Released.open(name).encoder(24, scaling, None, CPU).pooled(batch), expected)


@pytest.mark.parametrize("family", ["dinov2", "timm"])
def test_widening_to_more_bands_starts_from_the_same_features(family, tmp_path):
    name, pixels = save_released(tmp_path, family), noise(bands=6)
    np.testing.assert_allclose(
        ours(name, pixels, bands=(3, 2, 1)), theirs(name, pixels[..., [3, 2, 1]]), atol=1e-4
    )
    changed = pixels.copy()
    changed[..., 5] = changed[::-1, ..., 5]
    assert not np.allclose(ours(name, pixels), ours(name, changed), atol=1e-3)
    with pytest.raises(FewsightError, match="names band 7"):
        ours(name, pixels, bands=(7, 2, 1))


def test_grey_images_are_read_as_colour(tmp_path):
    name = save_released(tmp_path, "vit")
    np.testing.assert_allclose(ours(name, noise(1)), theirs(name, noise(1)), atol=1e-4)


def test_renamed_keys_are_counted_not_left_at_random(tmp_path):
    name, file = save_released(tmp_path, "dinov2"), tmp_path / "model.safetensors"
    save_file({key.replace("mlp.", "ffn."): value for key, value in load_file(file).items()}, file)
    with pytest.raises(FewsightError, match=r"26 matched, 8 missing"):
        ours(name, noise())


def test_a_model_that_can_only_be_frozen_says_so(tmp_path):
    with pytest.raises(FewsightError, match="can only be used frozen"):
        Released.open(save_released(tmp_path, "siglip"))


def test_only_plain_timm_vits_become_ours():
    assert [plain_vit_settings(name) for name in ("resnet18", "vit_base_patch16_clip_224")] == [None, None]
    model, batch = (
        timm.create_model("vit_tiny_patch16_224", img_size=32, num_classes=0),
        torch.randn(2, 3, 32, 32),
    )
    backbone = build_backbone(BackboneConfig(size=32, **plain_vit_settings("vit_tiny_patch16_224")), 3, 0)
    backbone.load_state_dict(model.state_dict())
    torch.testing.assert_close(backbone.pooled(batch), model(batch), atol=1e-4, rtol=0)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "facebook/vit-mae-base", "timm/resnet18.a1_in1k"])
def test_real_weights_give_their_librarys_features(name):
    scaling, batch = PixelScaling.fit(load_images(noise())), torch.randn(1, 3, 224, 224)
    hidden = load_pretrained(name, scaling=scaling, by_own_vit=False).backbone(batch)
    with torch.no_grad():
        found = Released.open(name).encoder(224, scaling, None, CPU).pooled(batch)
    torch.testing.assert_close(found, hidden.head if hidden.cls is None else hidden.cls, atol=1e-4, rtol=1e-4)
