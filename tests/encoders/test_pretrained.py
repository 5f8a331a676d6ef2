"""Each family against its own library's documented usage, on tiny models with random weights."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers as tf
from huggingface_hub import errors
from PIL import Image
from safetensors.torch import load_file, save_file

from fewsight import FewsightError
from fewsight.core.messages import collect_notices
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.hub import source
from fewsight.encoders.loading import load_encoder

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
VIT = TINY | {"image_size": 32, "patch_size": 8}
ODD = {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.1, 0.3, 0.2]}
SQUARE = {"size": {"height": 32, "width": 32}} | ODD
CROPPED = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}} | ODD
DECODER = {f"decoder_{key}": value for key, value in TINY.items()}
TEXT = TINY | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}


def pooled(model, inputs):
    return model(**inputs).pooler_output.flatten(1)


def image_features(model, inputs):
    return model.get_image_features(**inputs).pooler_output


def unmasked_cls(model, inputs):
    model.config.mask_ratio = 0.0
    return model.vit(**inputs).last_hidden_state[:, 0]


# Name: the model as released, its processor, the documented way to features, and its number of patches.
FAMILIES = {
    "vit": lambda: (
        tf.ViTForImageClassification(tf.ViTConfig(**VIT, hidden_dropout_prob=0.5)),
        tf.ViTImageProcessor(**SQUARE),
        lambda model, inputs: model.vit(**inputs).last_hidden_state[:, 0],
        16,
    ),
    "mae": lambda: (
        tf.ViTMAEForPreTraining(tf.ViTMAEConfig(**VIT, **DECODER)),
        tf.ViTImageProcessor(**SQUARE),
        unmasked_cls,
        16,
    ),
    "siglip": lambda: (
        tf.SiglipModel(tf.SiglipConfig(vision_config=VIT, text_config=TEXT)),
        tf.SiglipImageProcessor(**SQUARE),
        image_features,
        16,
    ),
    "siglip2": lambda: (
        tf.Siglip2Model(tf.Siglip2Config(vision_config=TINY | {"num_patches": 16}, text_config=TEXT)),
        tf.Siglip2ImageProcessor(max_num_patches=16),
        image_features,
        16,
    ),
    "clip": lambda: (
        tf.CLIPModel(tf.CLIPConfig(vision_config=VIT, text_config=TEXT)),
        tf.CLIPImageProcessor(**CROPPED),
        lambda model, inputs: pooled(model.vision_model, inputs),
        16,
    ),
    "dinov2": lambda: (tf.Dinov2Model(tf.Dinov2Config(**VIT)), tf.BitImageProcessor(**CROPPED), pooled, 16),
    "registers": lambda: (
        tf.Dinov2WithRegistersModel(tf.Dinov2WithRegistersConfig(**VIT, num_register_tokens=3)),
        tf.BitImageProcessor(**CROPPED),
        pooled,
        16,
    ),
    "dinov3": lambda: (
        tf.DINOv3ViTModel(tf.DINOv3ViTConfig(**VIT, num_register_tokens=4)),
        tf.DINOv3ViTImageProcessor(**SQUARE),
        pooled,
        16,
    ),
    "dinov3-convnext": lambda: (
        tf.DINOv3ConvNextModel(tf.DINOv3ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4)),
        tf.DINOv3ViTImageProcessor(size={"height": 64, "width": 64}),
        pooled,
        4,
    ),
    "resnet": lambda: (
        tf.ResNetForImageClassification(
            tf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        ),
        tf.ConvNextImageProcessor(size={"shortest_edge": 32}),
        lambda model, inputs: pooled(model.resnet, inputs),
        16,
    ),
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    for index, shape in enumerate([(40, 64), (64, 40), (33, 47)]):
        Image.fromarray(rng.integers(256, size=(*shape, 3), dtype=np.uint8)).save(folder / f"{index}.png")
    return load_images(folder), [Image.open(path) for path in sorted(folder.iterdir())]


def load(spec, images, fit="crop"):
    return load_encoder(spec, scaling=PixelScaling.fit(images[0]), device="cpu", fit=fit)


def saved(folder, family):
    torch.manual_seed(0)
    model, processor, *rest = FAMILIES[family]()
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor, *rest


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_features_equal_the_documented_usage(family, images, tmp_path):
    model, processor, documented, patches = saved(tmp_path, family)
    with torch.no_grad():
        expected = documented(model, processor(images=images[1], return_tensors="pt"))
    encoder = load(tmp_path, images)
    features, tokens = encoder.embed(images[0]), encoder.embed(images[0], "tokens")
    np.testing.assert_allclose(features, expected, atol=1e-4)
    assert tokens.shape[:2] == (3, patches)
    again = load(tmp_path, images)
    assert np.array_equal(again.embed(images[0]), features)
    assert np.array_equal(again.embed(images[0], "tokens"), tokens)
    assert again.fingerprint() == encoder.fingerprint()

    whole = load(tmp_path, images, "stretch")
    stretched = [picture.resize(whole.preprocessing.size, Image.Resampling.BICUBIC) for picture in images[1]]
    unresized = {} if family == "siglip2" else {"do_resize": False, "do_center_crop": False}
    with torch.no_grad():
        expected = documented(model, processor(images=stretched, return_tensors="pt", **unresized))
    np.testing.assert_allclose(whole.embed(images[0]), expected, atol=1e-4)
    assert whole.embed(images[0], "patches").shape[:3] == (3, patches**0.5, patches**0.5)
    assert whole.fingerprint() != encoder.fingerprint()


@pytest.mark.parametrize(("architecture", "patches"), [("test_resnet", 25), ("test_vit", 100)])
def test_timm_features_equal_the_documented_usage(architecture, patches, images, tmp_path):
    model = timm.create_model(architecture).eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        batch = torch.stack([transform(picture) for picture in images[1]])
        expected = model.forward_head(model.forward_features(batch), pre_logits=True)
    encoder = load(tmp_path, images)
    np.testing.assert_allclose(encoder.embed(images[0]), expected, atol=1e-4)
    assert np.array_equal(encoder.embed(images[0]), encoder.embed(images[0]))
    assert encoder.embed(images[0], "tokens").shape[1] == patches


def test_a_suffix_chooses_the_pooling_and_registers_stay_out_of_it(images, tmp_path):
    model, processor, *_ = saved(tmp_path, "registers")
    with torch.no_grad():
        expected = model(**processor(images=images[1], return_tensors="pt")).last_hidden_state[:, 4:].mean(1)
    encoder = load(f"{tmp_path}@mean", images)
    np.testing.assert_allclose(encoder.embed(images[0]), expected, atol=1e-5)
    assert encoder.fingerprint() != load(tmp_path, images).fingerprint()


def rewrite_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights, next(key for key in sorted(weights) if key.endswith(("norm.weight", "bn1.weight"))))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize(
    "damage",
    [
        lambda weights, key: weights.update(renamed=weights.pop(key)),
        lambda weights, key: weights.update({key: torch.ones(5)}),
    ],
    ids=["renamed", "misshapen"],
)
def test_no_weight_is_left_at_random(damage, images, tmp_path):
    saved(tmp_path / "hf", "vit")
    rewrite_weights(tmp_path / "hf", damage)
    with pytest.raises(FewsightError, match=r"\d+ tensors matched and 1 are missing"):
        load(tmp_path / "hf", images)
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "timm", safe_serialization=True)
    rewrite_weights(tmp_path / "timm", damage)
    with pytest.raises(FewsightError, match=r"bn1\.weight"):
        load(tmp_path / "timm", images)


def test_the_fingerprint_follows_the_weights(images, tmp_path):
    saved(tmp_path, "vit")
    before = load(tmp_path, images).fingerprint()
    rewrite_weights(tmp_path, lambda weights, key: weights.update({key: weights[key] * 2}))
    assert load(tmp_path, images).fingerprint() != before


def test_a_folder_without_a_processor_says_what_it_assumes(images, tmp_path):
    saved(tmp_path, "dinov3")
    (tmp_path / "preprocessor_config.json").unlink()
    with collect_notices() as notices:
        assert load(tmp_path, images).embed(images[0]).shape == (3, 32)
    assert "0.485" in notices[0]


def test_code_in_a_model_folder_is_not_run(images, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(FewsightError, match="no remote code"):
        load(tmp_path, images)
    assert not (tmp_path / "ran").exists()


def test_cut_off_weights_and_wrong_names_are_explained(images, tmp_path):
    saved(tmp_path / "cut", "vit")
    (tmp_path / "cut" / "model.safetensors").write_bytes(b"\1" * 20)
    for spec, message in [
        (tmp_path / "cut", "cannot be loaded"),
        (tmp_path, "no readable config.json"),
        (tmp_path / "absent", "does not exist"),
        ("pixls", "Did you mean 'pixels'"),
        ("resnet18.nonsense", "Unknown encoder"),
    ]:
        with pytest.raises(FewsightError, match=message):
            load(spec, images)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "gated"),
        (errors.RepositoryNotFoundError, "Check the spelling"),
        (errors.LocalEntryNotFoundError, "offline"),
    ],
)
def test_the_hubs_refusals_are_explained(kind, message, images, monkeypatch):
    def refuse(*_):
        raise kind.__new__(kind)

    monkeypatch.setattr(source, "hf_hub_download", refuse)
    with pytest.raises(FewsightError, match=message):
        load("someone/model", images)


RELEASED = {
    "google/vit-base-patch16-224": ({}, lambda model, x: model(**x).last_hidden_state[:, 0]),
    "google/siglip2-base-patch16-224": ({}, image_features),
    "facebook/vit-mae-base": ({"mask_ratio": 0.0}, lambda model, x: model(**x).last_hidden_state[:, 0]),
    "facebook/dinov2-small": ({}, pooled),
    "facebook/dinov2-base": ({}, pooled),
    "microsoft/resnet-50": ({}, pooled),
}


@pytest.mark.pretrained
@pytest.mark.parametrize("name", [*RELEASED, "timm/resnet18.a1_in1k", "resnet18"])
def test_released_weights_give_the_documented_features(name, images):
    with torch.no_grad():
        if name in RELEASED:
            options, documented = RELEASED[name]
            inputs = tf.AutoImageProcessor.from_pretrained(name)(images=images[1], return_tensors="pt")
            expected = documented(tf.AutoModel.from_pretrained(name, **options), inputs)
        else:
            model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
            transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
            expected = model(torch.stack([transform(picture) for picture in images[1]]))
    features = load(name, images).embed(images[0])
    print(name, np.abs(features - expected.numpy()).max())
    np.testing.assert_allclose(features, expected, atol=1e-4, rtol=0)
    assert np.array_equal(load(name, images).embed(images[0]), features)
