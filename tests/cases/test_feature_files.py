"""Features are used only with the encoder that made them, and embedding survives a lack of memory."""

import numpy as np
import pytest
import torch

import fewsight
from fewsight import FewsightError
from tests.pictures import write_class_folders
from tests.tiny import CONV

pytestmark = pytest.mark.usefixtures("blank_figures")

QUICK = {"probe": "logistic", "permutations": 0, "settings": {"folds": 2, "repeats": 1}}


@pytest.fixture(scope="module")
def networks(tmp_path_factory, class_folders):
    """Two encoders of one width."""
    home = tmp_path_factory.mktemp("networks")
    settings = CONV | {"optim.batch_size": 4}
    for seed in (0, 1):
        out = home / str(seed)
        fewsight.pretrain(class_folders, out, method="simclr", budget="1step", seed=seed, settings=settings)
    return home / "0", home / "1"


@pytest.mark.parametrize("source", ["images", pytest.param("features", marks=pytest.mark.sweep)])
def test_features_of_another_encoder_are_refused(tmp_path, networks, source):
    right, wrong = networks
    train, new = (write_class_folders(tmp_path / str(seed), per_class=4, seed=seed) for seed in (1, 2))
    if source == "images":
        fewsight.compare(train, right, out=tmp_path / "model", **QUICK)
    else:
        features = fewsight.embed(train, right, tmp_path / "train.npz").out
        fewsight.compare(features, out=tmp_path / "model", **QUICK)
    with pytest.raises(FewsightError, match="not what the model"):
        fewsight.predict(tmp_path / "model", fewsight.embed(new, wrong, tmp_path / "wrong.npz").out)

    embedded = fewsight.embed(new, right, tmp_path / "right.npz")
    checked = fewsight.predict(tmp_path / "model", embedded.out)
    np.savez(tmp_path / "own.npz", features=embedded.features, paths=embedded.paths)
    unchecked = fewsight.predict(tmp_path / "model", tmp_path / "own.npz")
    assert checked.predictions == unchecked.predictions
    assert ["not recorded" in " ".join(each.notices) for each in (checked, unchecked)] == [False, True]


def test_an_encoder_without_weights_is_known_by_its_features(tmp_path, class_folders):
    fewsight.compare(class_folders, "pixels", out=tmp_path / "model", **QUICK)
    new = write_class_folders(tmp_path / "new", per_class=2, seed=1)
    assert fewsight.predict(tmp_path / "model", fewsight.embed(new, "pixels", tmp_path / "a.npz").out)
    # Both have 768 features.
    with pytest.raises(FewsightError, match="the encoder 'gaussian'"):
        fewsight.predict(tmp_path / "model", fewsight.embed(new, "gaussian", tmp_path / "b.npz").out)
    fewsight.curate(new, size=3, encoder="gaussian", method="random", out=tmp_path / "c.npz")
    with pytest.raises(FewsightError, match="the encoder 'gaussian'"):
        fewsight.predict(tmp_path / "model", tmp_path / "c.npz")


def test_a_batch_that_does_not_fit_is_halved(class_folders, networks, monkeypatch, tmp_path, cli):
    from fewsight.nn.conv import ConvNet

    expected = fewsight.embed(class_folders, networks[0]).features
    pooled, room = ConvNet.pooled, 5

    def limited(network, images):
        if len(images) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return pooled(network, images)

    monkeypatch.setattr(ConvNet, "pooled", limited)
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "empty"))
    try:
        found = fewsight.embed(class_folders, networks[0]).features
    except torch.OutOfMemoryError:
        pytest.fail("The batch was not made smaller.")
    np.testing.assert_allclose(found, expected, atol=1e-5)
    room = 0
    outcome = cli("embed", class_folders, "--encoder", networks[1], "--out", tmp_path / "a.npz")
    assert outcome.code == 2 and "ran out of memory" in outcome.err


def test_a_fingerprint_ignores_a_new_setting_at_its_default_and_follows_the_version(networks, monkeypatch):
    from typing import Annotated

    from fewsight.core.config import ADDED_LATER
    from fewsight.encoders.network import NetworkEncoder

    encoder = NetworkEncoder.load(networks[0], torch.device("cpu"))
    before = encoder.fingerprint()
    config = encoder.backbone.config

    def fingerprint():
        # An encoder works its fingerprint out once.
        return encoder.with_backbone(encoder.backbone).fingerprint()

    class Later(type(config)):
        fit: Annotated[str, ADDED_LATER] = "stretch"

    encoder.backbone.config = Later(**config.model_dump())
    assert fingerprint() == before
    encoder.backbone.config = Later(**config.model_dump(), fit="pad")
    assert fingerprint() != before
    encoder.backbone.config = config
    monkeypatch.setattr(type(encoder.backbone), "version", 2)
    assert fingerprint() != before


@pytest.mark.sweep
def test_a_released_model_halves_its_batch_too(class_folders, monkeypatch, tmp_path):
    import timm

    from fewsight.encoders.hub.timm import FrozenTimmNet

    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True
    )
    expected = fewsight.embed(class_folders, tmp_path / "model").features
    forward = FrozenTimmNet.forward

    def limited(network, pixel_values):
        if len(pixel_values) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(network, pixel_values)

    monkeypatch.setattr(FrozenTimmNet, "forward", limited)
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "empty"))
    np.testing.assert_allclose(
        fewsight.embed(class_folders, tmp_path / "model").features, expected, atol=1e-4
    )
