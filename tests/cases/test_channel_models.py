"""Models of channels that are not colours: features for each channel, and all that follows a run."""

import runpy

import numpy as np
import pytest
import torch

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.core.feature_blocks import FeatureBlock
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.preprocessing import EIGHT_BIT_COLOUR
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.ridge import weighted_ridge
from tests.released_models import save_released
from tests.small_runs import RUN
from tests.specimens import field, write_fields, write_stack, write_table

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_released(tmp_path_factory.mktemp("released") / "vit", "dinov2"))


def test_each_channel_gets_the_features_of_its_own_grey_picture(tmp_path, model):
    write_fields(tmp_path, channels=5, side=32)
    images = load_images(tmp_path)
    scaling = PixelScaling.fit(images)
    encoder = load_encoder(f"{model}@channels", scaling=scaling, device="cpu")
    plain = load_encoder(model, scaling=EIGHT_BIT_COLOUR, device="cpu")
    unit = scaling.to_unit(images.resized(range(len(images)), plain.preprocessing.size))
    with torch.no_grad():
        pictures = torch.tensor(unit).permute(3, 0, 1, 2)[:, :, None].expand(-1, -1, 3, -1, -1)
        expected = [plain.module("multilayer")(plain.preprocessing.standardise(each)) for each in pictures]
        traced = encoder.module("multilayer")(
            encoder.preprocessing.standardise(pictures[:, :, 0].transpose(0, 1))
        )
    joined = np.hstack(
        [each[:, : plain.width] for each in expected] + [each[:, plain.width :] for each in expected]
    )
    np.testing.assert_allclose(encoder.features(images, "multilayer"), joined, atol=1e-4)
    np.testing.assert_allclose(encoder.features(images), joined[:, : encoder.width], atol=1e-4)
    np.testing.assert_allclose(traced, joined, atol=1e-4)


@pytest.mark.parametrize("signal", [0, 3])
def test_a_head_finds_the_one_channel_that_matters(signal):
    rng = np.random.default_rng(signal)
    y = np.tile([0, 1], 550)
    features = rng.normal(size=(len(y), 5, 60)).astype(np.float32)
    features[:, signal] += 0.35 * y[:, None]

    def accuracy(columns, blocks):
        fitted = weighted_ridge(LabelledFeatures(columns[:100], y[:100], np.arange(100)), 2, blocks)
        return (fitted(columns[100:]).argmax(axis=1) == y[100:]).mean()

    joined = features.reshape(len(y), -1)
    by_channel = accuracy(joined, [FeatureBlock(60, channel=channel) for channel in range(5)])
    assert by_channel >= accuracy(features[:, signal], []) - 0.01 and by_channel > accuracy(joined, []) + 0.03


def write_plate(folder, seed):
    write_fields(folder, "A{well:02}_s{site}_w{channel}.tif", wells=5, seed=seed, channels=4)
    write_table(
        folder / "map.csv", "well,label", [(f"A{well}", "ko" if well < 6 else "wt") for well in range(1, 11)]
    )


@pytest.mark.first_case
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_plates_go_from_run_to_update_export_and_predictor(tmp_path, model, precision):
    for seed in (1, 2):
        write_plate(tmp_path / f"data/plate {seed}", seed)
    first = fewsight.run(
        tmp_path / "data", tmp_path / "first", encoder=model, budget="2steps", precision=precision
    )
    assert "@channels" in first.candidates[0].name and first.group_scores[0].n == 20
    assert "On a new plate" in first.summary and first.batch_scores[0].n == 40

    write_plate(tmp_path / "data/plate 3", 3)
    second = fewsight.run(tmp_path / "data", tmp_path / "second", update=first.out)
    assert (second.update.changes.added, second.update.changes.regrouped) == (20, 0)

    write_plate(tmp_path / "new", 4)
    predictor = fewsight.Predictor.load(second.out)
    by_well = predictor.predict(tmp_path / "new", per_group=True)
    assert [row.group for row in by_well.predictions] == [f"A{well:02}" for well in range(1, 11)]
    assert by_well.group_scores[0].n == 10

    exported = fewsight.export(second.out, tmp_path / "onnx", with_head=True)
    files = sorted(tmp_path.glob("new/A01_s1_*"))
    (theirs,) = runpy.run_path(str(exported.out / "load.py"))["predict"](tuple(files))
    (ours,) = predictor.predict(files).predictions
    assert exported.checked_images > 5 and theirs["label"] == ours.label
    assert max(theirs["probabilities"]) == pytest.approx(ours.probability, abs=0.02)
    with pytest.raises(FewsightError, match="only be used frozen"):
        fewsight.pretrain(tmp_path / "data", tmp_path / "trained", init=f"{model}@channels")


def test_compare_tries_each_channel_and_stores_it(tmp_path, model):
    write_fields(tmp_path / "data", channels=5)
    result = fewsight.compare(tmp_path / "data", model, permutations=0)
    assert [each.name for each in result.encoders] == [model, f"{model}@channels"]
    fewsight.compare(tmp_path / "data", f"{model}@channels", permutations=0, out=tmp_path / "out")
    fewsight.embed(tmp_path / "data", f"{model}@channels", tmp_path / "features.npz")
    of_images, of_features = (
        fewsight.predict(tmp_path / "out", tmp_path / name) for name in ("data", "features.npz")
    )
    assert of_images.predictions == of_features.predictions


@pytest.mark.sweep
def test_a_projection_is_stored_and_exported(tmp_path, network_wins):
    rng = np.random.default_rng(0)
    for number in range(16):
        volume = np.stack([field(rng, number % 2, channels=2) for _ in range(3)])
        write_stack(tmp_path / f"data/{'ab'[number % 2]}/{number}.ome.tif", volume, axes="ZCYX")
    result = fewsight.run(tmp_path / "data", tmp_path / "out", z="mean", **RUN)
    assert "--z mean" in result.command
    assert any("to its mean" in notice for notice in fewsight.predict(result.out, tmp_path / "data").notices)
    assert fewsight.export(result.out, tmp_path / "onnx", with_head=True).checked_images == 12
