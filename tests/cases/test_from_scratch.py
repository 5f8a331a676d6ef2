"""The network that ``run`` trains from scratch, from its fitted layers to every way of using it."""

import numpy as np
import pytest
import torch
from scipy import linalg
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.data.loading import load_images
from fewsight.data.transforms.views import ViewsConfig, make_views
from fewsight.encoders.network import NetworkEncoder
from fewsight.nn.backbone import BackboneConfig
from fewsight.nn.build import build_backbone
from fewsight.nn.invariance import invariant_projection
from fewsight.training import defaults
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import resolve
from tests.pictures import write_class_folders
from tests.pretend_device import pretend_device

pytestmark = pytest.mark.usefixtures("network_wins", "blank_figures")

CPU = torch.device("cpu")
SMALL = {
    "kind": "patchnet",
    "size": 20,
    "stages": [[8, 1], [8, 2], [16, 1]],
    "readout": [3, 2, 1],
    "features": 24,
}
SETTINGS = {f"backbone.{key}": value for key, value in SMALL.items()}


def test_the_projection_spans_the_leading_generalised_eigenvectors():
    rng = np.random.default_rng(0)
    images = rng.normal(size=(4000, 8)) * [3, 3, 3, 0, 0, 0, 0, 0] + 2
    mixing = rng.normal(size=(8, 8))
    first, second = ((images + rng.normal(size=images.shape)) @ mixing for _ in range(2))
    within = (first - second).T @ (first - second) / 4 / len(first)
    within += 0.1 * within.diagonal().mean() * np.eye(8)
    wanted = linalg.eigh(np.cov((first + second).T / 2), within)[1][:, -3:]
    batches = zip(*(torch.tensor(view).float().split(300) for view in (first, second)), strict=True)

    fitted = invariant_projection(batches, 3)

    assert linalg.subspace_angles(fitted["weight"].T.numpy(), wanted).max() < 0.01
    projected = functional.linear(torch.tensor(first + second).float() / 2, **fitted)
    assert projected.mean(dim=0).abs().max() < 1e-3


def test_flat_images_give_a_finite_projection():
    assert invariant_projection([(torch.ones(9, 6), torch.ones(9, 6))], 2)["weight"].isfinite().all()


@pytest.mark.parametrize("stride", [1, 2])
def test_patches_are_whitened_once_and_the_cost_is_that_counted(stride):
    network = build_backbone(
        BackboneConfig(**SMALL, stride=stride, ignores=["flip"] * (stride - 1)), 3, 0
    ).eval()
    noise = torch.randn(200, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    images = 3 * (noise + noise.roll(1, 3) / 2 + noise[:, :1])

    network.fit_input(images)
    network.fit_input(noise)

    whitened = functional.unfold(images, stride + 2).mT.flatten(0, 1) @ network.net[0][0].whitening
    assert (whitened.T.cov() - torch.eye(whitened.shape[1])).abs().max() < 0.15
    with FlopCounterMode(display=False) as counter:
        pooled, tokens = network(images)
    assert counter.get_total_flops() / 2 / len(images) == pytest.approx(network.macs(20), rel=0.01)
    assert pooled.shape == (200, 24) and tokens.shape[1] == network.token_count(20)
    assert torch.allclose(network.pooled(images.flip(3)), pooled, atol=1e-4) == (stride == 2)


def test_views_in_one_pass_are_those_made_one_by_one():
    config = ViewsConfig(local_crops=3, local_size=8, quarter_turns=True, pad=0.1)
    views = config.global_views(16, 2) + config.local_views(16)
    images = torch.rand(5, 3, 24, 24, generator=torch.Generator().manual_seed(0))

    together = make_views(views, images, [np.random.default_rng(seed) for seed in range(5)])

    for seed, (view, made) in enumerate(zip(views, together, strict=True)):
        torch.testing.assert_close(made, view(images, np.random.default_rng(seed)))


@pytest.mark.parametrize(
    ("images", "is_framed", "given", "readout", "whiten", "ignores"),
    [
        (1000, True, {}, (3, 3, 2), 0, ("flip",)),
        (1000, True, {"views.flip": 0}, (3, 3, 2), 0, ()),
        (100, True, {}, (1, 1, 1), 1, ("flip",)),
        (1000, False, {}, (1, 1, 1), 1, ("flip", "quarter_turns")),
    ],
)
def test_the_readout_follows_the_data_and_ignores_only_what_training_does(
    images, is_framed, given, readout, whiten, ignores
):
    settings = UserSettings.read("simclr", budget="9steps", overrides={"backbone.kind": "patchnet"} | given)

    recipe = resolve(settings, defaults.DataFacts(images, 64, 3, is_framed), CPU)

    assert (recipe.backbone.readout, recipe.whiten, recipe.backbone.ignores) == (readout, whiten, ignores)


def test_run_trains_it_and_every_way_of_using_it_agrees(tmp_path):
    data, out = write_class_folders(tmp_path / "data"), tmp_path / "out"
    settings = {"backbone.readout": [2, 1, 1], "backbone.features": 24}
    result = fewsight.run(data, out, from_scratch=True, budget="2steps", settings=settings)
    files = sorted(data.glob("*/*"))
    features = fewsight.embed(data, out).features

    assert "untrained" in {row.encoder for row in result.results} and features.shape == (len(files), 24)
    exported, loaded = fewsight.export(out, tmp_path / "plain"), {}
    exec(exported.snippet, loaded)
    assert exported.format == "torch"
    np.testing.assert_allclose(loaded["embed"](files), features, atol=1e-4)
    with pytest.raises(FewsightError, match=r"backbone\.kind=conv"):
        fewsight.export(out, tmp_path / "timm", format="timm")
    few, many = (fewsight.predict(out, given).predictions[0] for given in (files[0], data))
    assert (out / "graph.onnx").exists() and few.probability == pytest.approx(many.probability, abs=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"format": "onnx"}, {"with_head": True}])
def test_it_is_exported_to_onnx(tmp_path, options):
    data = write_class_folders(tmp_path / "data")
    fewsight.run(data, tmp_path / "out", from_scratch=True, budget="2steps", settings=SETTINGS)

    assert fewsight.export(tmp_path / "out", tmp_path / "onnx", **options).checked_images == 12


@pytest.mark.sweep
@pytest.mark.parametrize("method", ["simclr", "dino+sgc", "byol", "supervised"])
def test_training_goes_on_from_it_and_keeps_its_whitened_patches(tmp_path, method):
    data, other = (write_class_folders(tmp_path / f"data{seed}", seed=seed) for seed in (0, 1))
    fewsight.pretrain(data, tmp_path / "first", method="simclr", budget="2steps", settings=SETTINGS)

    fewsight.pretrain(other, tmp_path / "second", method=method, init=tmp_path / "first", budget="2steps")

    first, second = (NetworkEncoder.load(tmp_path / name, CPU) for name in ("first", "second"))
    assert second.width == 24
    assert torch.equal(first.backbone.net[0][0].whitening, second.backbone.net[0][0].whitening)


@pytest.mark.sweep
def test_a_training_that_changes_no_weight_gives_its_untrained_twin(tmp_path):
    data = write_class_folders(tmp_path / "data")
    images = load_images(sorted(data.glob("*/*")))
    still = SETTINGS | {"optim.lr": 1e-12}
    fewsight.pretrain(images, tmp_path / "out", method="simclr", budget="2steps", settings=still)
    trained = NetworkEncoder.load(tmp_path / "out", CPU)

    twin = trained.untrained(images, 0, "untrained")

    np.testing.assert_allclose(trained.embed(images), twin.embed(images), atol=1e-2)


@pytest.mark.sweep
def test_it_keeps_to_a_limit_of_parameters(tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "FEWEST_IMAGES_TO_PROJECT", 2)
    monkeypatch.setattr(defaults, "_are_framed", lambda _: True)
    data = write_class_folders(tmp_path / "data")

    result = fewsight.run(data, tmp_path / "out", from_scratch=True, budget="2steps", max_params="100k")

    assert 30_000 < result.parameters <= 100_000


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_it_runs_on_a_pretend_device(tmp_path, kind):
    data = write_class_folders(tmp_path / "data")

    with pretend_device(kind):
        result = fewsight.run(data, tmp_path / "out", from_scratch=True, budget="2steps", settings=SETTINGS)

    assert result.winner == "self-supervised network"
