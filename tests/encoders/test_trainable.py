"""Pretrained weights in backbones of ours, against their libraries' own code."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from fewsight import FewsightError, embed
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.loading import load_encoder, load_trainable
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.timm_net import plain_vit_settings
from fewsight.nn.vit import VisionTransformer
from tests.released_models import save_released


def noise(bands=3, side=32, count=4):
    return np.random.default_rng(0).integers(256, size=(count, side, side, bands), dtype=np.uint8)


def trainable(name, pixels, **options):
    return load_trainable(name, scaling=PixelScaling.fit(load_images(pixels)), device="cpu", **options)


def ours(name, pixels, **options):
    return trainable(name, pixels, **options).embed(load_images(pixels))


@torch.no_grad()
def theirs(name, pixels, pooling="cls"):
    pictures = [Image.fromarray(image.squeeze()).convert("RGB") for image in pixels]
    if "architecture" in (Path(name) / "config.json").read_text("utf-8").replace("architectures", ""):
        model = timm.create_model(f"local-dir:{name}", pretrained=True, num_classes=0).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model(torch.stack([transform(picture) for picture in pictures])).numpy()
    model = transformers.AutoModel.from_pretrained(name)
    model.config.mask_ratio = 0.0
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(pictures, return_tensors="pt")
    states = model(**inputs).last_hidden_state
    patches = states[:, 1 + getattr(model.config, "num_register_tokens", 0) :]
    return (states[:, 0] if pooling == "cls" else patches.mean(dim=1)).numpy()


@pytest.mark.parametrize("family", ["dinov2", "registers", "vit", "mae", "timm"])
def test_our_backbone_gives_the_librarys_features(family, tmp_path):
    name = save_released(tmp_path, family)
    np.testing.assert_allclose(ours(name, noise()), theirs(name, noise()), atol=1e-4)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
@pytest.mark.parametrize("family", ["dinov2", "registers", "vit", "mae"])
def test_our_vit_with_the_models_own_crop_gives_the_librarys_features(family, pooling, tmp_path):
    name = save_released(tmp_path, family, crops=True)
    pixels = noise(side=70)[:, :45]
    encoder = trainable(f"{name}@{pooling}", pixels, fit="crop")
    assert isinstance(encoder.backbone, VisionTransformer)
    np.testing.assert_allclose(encoder.embed(load_images(pixels)), theirs(name, pixels, pooling), atol=1e-4)


@pytest.mark.parametrize("shape", [(45, 70), (67, 33), (41, 40), (20, 23)])
@pytest.mark.parametrize("family", ["dinov2", "timm"])
def test_a_stored_crop_is_the_librarys_for_any_shape(family, shape, tmp_path):
    name = save_released(tmp_path, family, crops=True)
    pixels = noise(side=70)[:, : shape[0], : shape[1]]
    np.testing.assert_allclose(ours(name, pixels, fit="crop"), theirs(name, pixels), atol=1e-4)


@pytest.mark.parametrize("layout", ["bin", "state dict", "shards"])
@pytest.mark.parametrize("family", ["dinov2", "vit"])
def test_weights_in_any_layout_can_be_trained(family, layout, tmp_path):
    name = save_released(tmp_path, family)
    expected = theirs(name, noise())
    model = transformers.AutoModel.from_pretrained(name)
    weights = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    model.load_state_dict({key: value.clone() for key, value in model.state_dict().items()}, assign=True)
    (tmp_path / "model.safetensors").unlink()
    if layout == "shards":
        model.save_pretrained(tmp_path, max_shard_size="50KB")
    else:
        torch.save(weights if layout == "bin" else model.state_dict(), tmp_path / "pytorch_model.bin")
    assert not (tmp_path / "model.safetensors").exists()
    np.testing.assert_allclose(ours(name, noise()), expected, atol=1e-4)


@pytest.mark.parametrize("is_fast", [True, False])
@pytest.mark.parametrize("family", ["dinov2", "timm"])
def test_bf16_features_are_near_in_order_and_cached_apart(family, is_fast, tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.encoders.network.has_fast_bf16", lambda _: is_fast)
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
    options = {"interpolate_pos_encoding": True} if family == "vit" else {}
    expected = transformers.AutoModel.from_pretrained(name)(batch, **options).last_hidden_state[:, 0]
    torch.testing.assert_close(trainable(name, noise(), size=24).module()(batch), expected)


@pytest.mark.parametrize("fit", ["stretch", "crop"])
@pytest.mark.parametrize("family", ["dinov2", "timm", "siglip"])
def test_any_model_takes_any_number_of_bands(family, fit, tmp_path):
    name = save_released(tmp_path, family, crops=fit == "crop")
    pixels = noise(bands=6, side=40)

    def features(pixels, bands=None):
        images = load_images(pixels)
        encoder = load_encoder(name, scaling=PixelScaling.fit(images), device="cpu", bands=bands, fit=fit)
        return encoder.embed(images)

    np.testing.assert_allclose(features(pixels, (3, 2, 1)), features(pixels[..., [3, 2, 1]]), atol=1e-4)
    if fit == "crop":
        np.testing.assert_allclose(features(pixels, (4,)), features(pixels[..., [4]]), atol=1e-4)
    changed = pixels.copy()
    changed[..., 5] = changed[::-1, ..., 5]
    assert not np.allclose(features(pixels), features(changed), atol=1e-3)
    with pytest.raises(FewsightError, match="names band 7"):
        features(pixels, (7, 2, 1))


def test_grey_images_are_read_as_colour(tmp_path):
    name = save_released(tmp_path, "vit")
    np.testing.assert_allclose(ours(name, noise(1)), theirs(name, noise(1)), atol=1e-4)


def test_renamed_keys_are_counted_not_left_at_random(tmp_path):
    name, file = save_released(tmp_path, "dinov2"), tmp_path / "model.safetensors"
    save_file({key.replace("mlp.", "ffn."): value for key, value in load_file(file).items()}, file)
    with pytest.raises(FewsightError, match=r"tensors matched and 8 are missing"):
        ours(name, noise())


def test_a_model_that_can_only_be_frozen_says_so(tmp_path):
    with pytest.raises(FewsightError, match="can only be used frozen"):
        trainable(save_released(tmp_path, "siglip"), noise())


def test_only_plain_timm_vits_become_ours():
    assert [plain_vit_settings(name) for name in ("resnet18", "vit_base_patch16_clip_224")] == [None, None]
    model, batch = (
        timm.create_model("vit_tiny_patch16_224", img_size=32, num_classes=0),
        torch.randn(2, 3, 32, 32),
    )
    backbone = build_backbone(BackboneConfig(size=32, **plain_vit_settings("vit_tiny_patch16_224")), 3, 0)
    backbone.load_state_dict(model.state_dict())
    torch.testing.assert_close(backbone.pooled(batch), model(batch), atol=1e-4, rtol=0)


@pytest.mark.sweep
@pytest.mark.parametrize(("size", "is_smoothed"), [(32, True), (56, False), (96, False)])
def test_dinov2s_fine_grid_of_positions_is_smoothed_for_a_coarse_one(size, is_smoothed, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 296}
    model = transformers.Dinov2Model(transformers.Dinov2Config(patch_size=8, **sizes))
    save_released(tmp_path, "dinov2")
    model.save_pretrained(tmp_path)
    fine = model.embeddings.position_embeddings[:, 1:].mT.unflatten(2, (37, 37))
    expected = torch.nn.functional.interpolate(fine, size // 8, mode="bicubic", antialias=is_smoothed)
    found = trainable(str(tmp_path), noise(), size=size).backbone.pos_embed[:, 1:]
    torch.testing.assert_close(found, expected.flatten(2).mT)
