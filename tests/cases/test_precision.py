"""``--precision``: what is chosen, stored, predicted with and exported."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import fewsight
from fewsight import FewsightError
from fewsight.data.loading import load_images
from fewsight.encoders import precision
from fewsight.encoders.precision import Closeness
from fewsight.evaluation.held_out import HeldOut
from fewsight.targets.classes import Classes
from fewsight.workflows.run.arithmetic import share_changed_by_fp32
from tests.pictures import write_class_folders
from tests.released_models import save_released

sweep = pytest.mark.sweep


@pytest.fixture(scope="module", autouse=True)
def any_network_is_worth_it(blank_figures, network_wins):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(precision, "FEWEST_FLOPS", 0)
        patch.setattr(precision, "_FLOPS_TO_QUANTISE_A_WEIGHT", 0)
        patch.setattr("fewsight.encoders.network.has_fast_bf16", lambda _: False)
        yield


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    return save_released(tmp_path_factory.mktemp("vit"), "dinov2")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("data") / "stripes", per_class=16)


@pytest.fixture(scope="module")
def model(vit, data, tmp_path_factory):
    return fewsight.run(data, tmp_path_factory.mktemp("model"), encoder=vit, budget="1steps", device="cpu")


def probabilities(result):
    return np.array([[getattr(row, f"p_{name}") for name in result.classes] for row in result.predictions])


def test_embed_keeps_fp32_unless_asked_and_auto_takes_int8(vit, data):
    exact = fewsight.embed(data, vit, device="cpu")
    rough = fewsight.embed(data, vit, precision="auto", device="cpu")
    assert (exact.precision, rough.precision) == ("fp32", "int8")
    assert 0.999 < Closeness.of(rough.features, exact.features).cosine < 1


def test_auto_refuses_a_precision_that_disagrees_and_asking_for_it_is_warned_of(vit, data, monkeypatch):
    monkeypatch.setattr(precision, "_LEAST_CENTRED_COSINE", 1.1)
    assert fewsight.embed(data, vit, precision="auto", device="cpu").precision == "fp32"
    forced = fewsight.embed(data, vit, precision="int8", device="cpu")
    assert forced.precision == "int8" and any("far from" in notice for notice in forced.notices)


def test_errors_that_drown_the_differences_between_images_do_not_agree():
    rng = np.random.default_rng(0)
    exact = 10 + 0.3 * rng.normal(size=(8, 50))
    agreement = Closeness.of(exact + 0.2 * rng.normal(size=exact.shape), exact)
    assert agreement.cosine > 0.999 and not agreement.is_close


@pytest.mark.parametrize(
    ("seconds", "chosen"), [({"int8": 1, "bf16": 1}, "int8"), ({"int8": 2, "bf16": 1}, "bf16")]
)
def test_the_quicker_of_two_is_taken(seconds, chosen, vit, data, monkeypatch):
    monkeypatch.setattr("fewsight.encoders.network.has_fast_bf16", lambda _: True)
    monkeypatch.setattr(precision, "_seconds_to_embed", lambda encoder, _: seconds[encoder.precision])
    assert fewsight.embed(data, vit, precision="auto", device="cpu").precision == chosen


@sweep
def test_a_count_budget_times_nothing(vit, data, tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.encoders.network.has_fast_bf16", lambda _: True)
    monkeypatch.setattr(precision, "_seconds_to_embed", lambda *_: pytest.fail("A precision was timed."))
    assert fewsight.run(data, tmp_path, encoder=vit, budget="1steps", device="cpu").precision == "int8"


def test_a_run_predicts_in_the_precision_that_it_was_fitted_in(model, vit, data):
    assert model.precision == "int8"
    predictor = fewsight.Predictor.load(model.out, "cpu")
    features = fewsight.embed(data, vit, precision="int8", device="cpu").features
    familiar = predictor.rule.out_of_distribution.familiar
    assert all((features == row[: features.shape[1]]).all(axis=1).any() for row in familiar)
    scores = predictor.scores(predictor.read(data))
    found = fewsight.predict(model.out, data, probabilities=True, device="cpu")
    np.testing.assert_allclose(
        probabilities(found), predictor.target.probabilities(scores, predictor.rule.calibration)
    )


@pytest.mark.parametrize("lack", ["runtime", "a working runtime", "processor"])
def test_a_model_falls_back_to_fp32_and_says_so(lack, model, data, tmp_path, monkeypatch):
    exact = fewsight.predict(model.out, data, probabilities=True, precision="fp32", device="cpu")
    if lack == "runtime":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    elif lack == "a working runtime":
        (tmp_path / "onnxruntime.py").write_text("raise ImportError")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "onnxruntime")
    else:
        monkeypatch.setattr("platform.machine", lambda: "riscv64")
    found = fewsight.predict(model.out, data, probabilities=True, device="cpu")
    assert np.array_equal(probabilities(found), probabilities(exact))
    assert any("runs in fp32" in notice for notice in found.notices)


@sweep
def test_a_run_goes_on_in_fp32_where_labels_hang_on_the_arithmetic(vit, data, tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.workflows.run.screening.share_changed_by_fp32", lambda *_: 0.05)
    assert fewsight.run(data, tmp_path, encoder=vit, budget="1steps", device="cpu").precision == "fp32"


def test_a_few_images_are_predicted_alike_without_pytorch(model, data):
    image = data / "ash" / "000.png"
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
    code += "from fewsight.cli.app import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "predict", model.out, image, "--json"], capture_output=True, text=True
    )
    printed, imported_torch = done.stdout.splitlines()
    (expected,) = fewsight.Predictor.load(model.out, "cpu").predict(image).predictions
    assert json.loads(printed)["predictions"][0]["probability"] == pytest.approx(expected.probability)
    assert imported_torch == "False"


@pytest.mark.parametrize(("asked", "used"), [("auto", "int8"), pytest.param("fp32", "fp32", marks=sweep)])
def test_an_export_decides_as_predict_does(asked, used, model, data, tmp_path):
    fewsight.export(model.out, tmp_path, with_head=True, precision=asked)
    files = sorted(data.glob("*/*.png"))
    batch = np.stack([np.asarray(Image.open(file)) for file in files])
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], {"image": batch})[0]
    expected = fewsight.predict(model.out, files, probabilities=True, precision=used, device="cpu")
    np.testing.assert_allclose(found, probabilities(expected), atol=1e-4)
    assert ("computes in int8" in (tmp_path / "README.md").read_text("utf-8")) == (used == "int8")


def test_an_encoder_is_exported_in_int8_only_where_that_agrees(model, tmp_path, monkeypatch):
    assert fewsight.export(model.out, tmp_path / "a", format="onnx", precision="int8").checked_images
    with pytest.raises(FewsightError, match="Only ONNX holds"):
        fewsight.export(model.out, tmp_path / "b", precision="int8")
    monkeypatch.setattr(precision, "_LEAST_COSINE", 1.1)
    with pytest.raises(FewsightError, match="too far from fp32"):
        fewsight.export(model.out, tmp_path / "c", format="onnx", precision="int8")
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize("command", ["compare", "evaluate", "sensitivity", "curate", "diversity"])
@sweep
def test_every_command_that_embeds_takes_a_precision(command, vit, data, tmp_path, monkeypatch, capsys):
    options = {
        "compare": {"permutations": 0, "probe": "logistic", "out": tmp_path},
        "sensitivity": {"edit": "spots"},
        "curate": {"size": 6},
    }
    call = getattr(fewsight, command)
    call(data, encoder=vit, precision="auto", device="cpu", **options.get(command, {}))
    assert "embeds in int8" in capsys.readouterr().err
    if command == "compare":
        assert fewsight.Predictor.load(tmp_path, "cpu").encoder.precision == "int8"
    with pytest.raises(FewsightError, match="precision"):
        call(data, encoder=vit, precision="int4", **options.get(command, {}))


def test_the_estimate_of_changed_labels_is_near_their_count():
    rng = np.random.default_rng(0)
    exact = rng.normal(size=(4000, 3))
    rough = exact + rng.normal(0, 0.1, exact.shape)

    def encoder(features, name):
        return SimpleNamespace(precision=name, features=lambda sample: features[:200])

    quantised = encoder(rough, "int8")
    quantised.with_precision = lambda name: encoder(exact, name)
    held_out = HeldOut(rough, np.zeros(4000, int), np.arange(4000), Classes(list("abc")))
    head = SimpleNamespace(scores=lambda features: features)
    estimate = share_changed_by_fp32(quantised, head, held_out, load_images(np.zeros((1, 8, 8, 3), np.uint8)))
    assert estimate == pytest.approx((rough.argmax(1) != exact.argmax(1)).mean(), rel=0.2)


def test_features_for_an_int8_model_come_with_a_notice(model, vit, data, tmp_path):
    fewsight.embed(data, vit, tmp_path / "a.npz", device="cpu")
    assert any("--precision int8" in each for each in fewsight.predict(model.out, tmp_path / "a.npz").notices)
