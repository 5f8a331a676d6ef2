"""A verdict rests on the strongest baseline that costs no training, and says what one score hides."""

import html
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import recall_score

import fewsight
from fewsight.evaluation.recall import ClassRecall, weak_classes
from tests.pictures import photograph, striped, with_noise, write_class_folders
from tests.small_runs import RUN
from tests.stored.make import unpack

pytestmark = pytest.mark.usefixtures("blank_figures")
sweep = pytest.mark.sweep
NET = {"backbone.size": 16, "backbone.stages": [[8, 1], [32, 1]], "optim.precision": "fp32"}
SIMCLR = {"simclr.hidden": [16], "simclr.outputs": 8}
DINO = {"dino.prototypes": 16, "dino.hidden": [16], "dino.bottleneck": 8}
NO_LEARNING = {"optim.lr": 1e-12}
RUINOUS = {"optim.lr": 300.0, "optim.backbone_lr_scale": 1.0, "optim.layer_decay": 1.0}


def tinted(count, seed, lift=0):
    """Return cloudy pictures whose class shows faintly, in which band is brightest."""
    rng = np.random.default_rng(seed)
    pixels = np.stack([photograph(rng, 16) for _ in range(count)]) * 0.7 + lift
    kinds = np.arange(count) % 3
    pixels[np.arange(count), :, :, kinds] += rng.normal(4, 3, (count, 1, 1))
    return pixels.clip(0, 255).astype(np.uint8), ["abc"[kind] for kind in kinds]


def chequered(count, seed):
    """Return noise under one of two faint fixed patterns, which pixels show and pooling hides."""
    rng = np.random.default_rng(seed)
    pattern = np.random.default_rng(99).choice([-8, 8], (16, 16, 3))
    signs = np.arange(count) % 2 * 2 - 1
    pixels = with_noise(rng, 128 + signs[:, None, None, None] * pattern, 45)
    return pixels, ["plus" if sign > 0 else "minus" for sign in signs]


def scores(result, encoder):
    return {row.protocol: row.value for row in result.results if row.encoder == encoder}


def features(folder, data):
    return fewsight.embed(data, folder).features


def pretrain(out, data=None, method="simclr", settings=None, **options):
    heads = {"simclr": SIMCLR, "dino": DINO}.get(method, {})
    backbone = {} if "init" in options else NET
    if data is None:
        data = tinted(90, 0)
        options.setdefault("test", tinted(90, 1))
    settings = backbone | heads | (settings or {})
    return fewsight.pretrain(data, out, method=method, budget="12steps", settings=settings, **options)


def run(data, out, settings=None, **options):
    options = {"budget": "4steps", "from_scratch": True} | options
    return fewsight.run(data, out, settings=NET | (settings or {}), **options)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("simclr", {}),
        pytest.param("dino", {"views.local_crops": 2}, marks=sweep, id="EMA teacher and small views"),
        pytest.param("supervised", {}, marks=sweep),
        pytest.param("simclr", {"whiten": 1}, marks=sweep, id="whitened"),
    ],
)
def test_a_training_that_cannot_learn_scores_as_its_start_does(method, settings, tmp_path):
    result = pretrain(tmp_path, method=method, settings=settings | NO_LEARNING)
    assert scores(result, "start").items() <= scores(result, "trained").items()
    assert "Training helped" not in result.summary
    again = fewsight.evaluate(tinted(90, 0), tmp_path, test=tinted(90, 1))
    assert scores(again, f"{tmp_path} (untrained)") == scores(again, str(tmp_path))


@sweep
@pytest.mark.parametrize("pool", [0, 600])
def test_a_run_that_cannot_learn_gives_no_credit_to_its_classifier_either(pool, tmp_path):
    pixels, names = tinted(60 + pool, 0)
    data = (pixels, names[:60] + [None] * pool)
    result = run(data, tmp_path, NO_LEARNING | {"backbone.size": 32}, test=tinted(150, 1))
    assert [row.value for row in result.differences if row.reference == "untrained"] == [0, 0, 0]
    assert "Training helped" not in result.summary and " beats " not in result.summary


@sweep
def test_a_study_that_cannot_learn_scores_as_its_untrained_baselines_do(tmp_path):
    for part, (pixels, names) in {"train": tinted(60, 0), "test": tinted(90, 1)}.items():
        for row, (picture, name) in enumerate(zip(pixels, names, strict=True)):
            (tmp_path / "images" / part / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).save(tmp_path / "images" / part / name / f"{row}.png")
    (tmp_path / "study.toml").write_text(
        """
        data = "images"
        budget = "12steps"
        seeds = [0]
        baselines = ["untrained"]
        optim.lr = 1e-12
        [[experiment]]
        name = "whitening"
        method = "simclr"
        backbone = { size = 16, stages = [[8, 1], [32, 1]] }
        axes.whiten = [0, 1]
        [[experiment]]
        name = "methods"
        backbone = { size = 16, patch = 4, width = 16, depth = 1 }
        evaluate = { protocol = "knn" }
        axes.method = ["simclr", "aim"]
        """
    )
    fewsight.study(tmp_path / "study.toml", tmp_path / "out", workers=1)
    table = np.genfromtxt(tmp_path / "out" / "results.csv", delimiter=",", names=True, dtype=None)
    for experiment in ("whitening", "methods"):
        rows = table[table[table.dtype.names[0]] == experiment]
        is_trained = rows["encoder"] == "trained"
        assert sorted(rows["value"][is_trained]) == sorted(rows["value"][~is_trained])


@sweep
def test_random_has_the_statistics_of_its_images_and_a_comparison_keeps_them(class_folders, tmp_path):
    import torch

    network = fewsight.TorchEncoder("random", class_folders)
    images = torch.stack([network.preprocess(Image.open(file)) for file in class_folders.glob("*/*")])
    with torch.no_grad():
        stored = network(images)
        of_this_batch = network.train()(images)
    assert torch.allclose(stored, of_this_batch, atol=0.15 * float(of_this_batch.max()))
    fewsight.compare(class_folders, "random", probe="logistic", permutations=19, out=tmp_path)
    assert {row.label for row in fewsight.predict(tmp_path, class_folders / "ash").predictions} == {"ash"}


@pytest.fixture(scope="module")
def whitened(tmp_path_factory):
    """A whitened folder, from darker images than those that it will be trained on next."""
    return pretrain(tmp_path_factory.mktemp("start"), tinted(60, 5, lift=-30)[0], settings={"whiten": 1}).out


@pytest.mark.parametrize("settings", [{}, pytest.param({"whiten": 0}, marks=sweep)])
@pytest.mark.sweep
def test_a_start_that_is_whitened_and_from_other_images_is_scored_as_the_result_is(
    settings, whitened, tmp_path
):
    result = pretrain(tmp_path, init=whitened, settings=settings | NO_LEARNING)
    assert scores(result, "trained") == scores(result, "start")
    assert "Training helped" not in result.summary
    is_centred = np.abs(features(tmp_path, tinted(90, 0)[0]).mean(axis=0)).max() < 1e-3
    if not result.summary.startswith("The stored encoder is the start"):
        assert is_centred == (not settings)
    if not settings:
        as_given = fewsight.evaluate(tinted(90, 0), whitened, test=tinted(90, 1))
        assert scores(result, "init") == scores(as_given, whitened)


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    return pretrain(tmp_path_factory.mktemp("learned"), tinted(60, 5)[0]).out


@pytest.mark.parametrize("method", ["dino", pytest.param("supervised", marks=sweep)])
def test_a_collapse_keeps_the_start_without_labels_or_with_none_to_spare(method, learned, tmp_path):
    pixels, names = tinted(90, 0)
    data = (pixels, names) if method == "supervised" else pixels
    result = pretrain(tmp_path, data, method, RUINOUS, init=learned)
    assert result.summary.startswith("The stored encoder is the start")
    before, after = (features(folder, pixels) for folder in (learned, tmp_path))
    assert np.corrcoef(before.ravel(), after.ravel())[0, 1] > 0.95


@sweep
def test_sound_training_without_labels_keeps_the_trained_weights(learned, tmp_path):
    pixels = tinted(90, 0)[0]
    result = pretrain(tmp_path, pixels, init=learned)
    assert "is the start" not in result.summary
    assert not np.allclose(features(learned, pixels), features(tmp_path, pixels), atol=1e-3)


def test_raw_pixels_win_where_they_are_best_and_are_then_the_model(tmp_path):
    pixels, names = chequered(60, 1)
    result = run(chequered(60, 0), tmp_path, test=(pixels, names))
    assert result.results[0].value > 0.9 and result.summary.startswith("Use a baseline, raw pixels")
    assert {row.kind: row.outcome for row in result.candidates} == {
        "self-supervised": "behind a baseline",
        "untrained": "baseline",
        "pixels": "chosen",
    }
    predicted = [row.label for row in fewsight.predict(tmp_path, pixels).predictions]
    assert np.mean(np.array(predicted) == names) == result.results[0].value
    result.report.unlink()
    assert "raw pixels" in fewsight.report(tmp_path).report.read_text("utf-8")
    assert run(chequered(60, 0), tmp_path, test=(pixels, names)).summary == result.summary


@sweep
def test_the_untrained_network_wins_over_a_ruined_one_and_is_then_the_model(tmp_path):
    rng = np.random.default_rng(0)
    pixels = np.stack([striped(rng, row % 3, 16, bands=1) for row in range(120)])
    names = ["abc"[row % 3] for row in range(120)]
    settings = {"optim.lr": 300.0, "optim.name": "sgd", "optim.clip": 0}
    result = run((pixels[:60], names[:60]), tmp_path, settings, test=(pixels[60:], names[60:]))
    assert result.method == "untrained"
    predicted = [row.label for row in fewsight.predict(tmp_path, pixels[60:]).predictions]
    assert np.mean(np.array(predicted) == names[60:]) == result.results[0].value > 0.9


@pytest.mark.parametrize("command", ["pretrain", pytest.param("run", marks=sweep)])
def test_the_verdict_quotes_the_margin_over_the_strongest_baseline(command, tmp_path):
    pixels, names = chequered(40, 0)
    # With this tint every candidate is perfect, so the trained one leads. The test images lack it.
    pixels[..., 0] = pixels[..., 0] // 2 + 100 * (np.arange(40) % 2)[:, None, None]
    test = chequered(100, 1)
    test[0][..., 0] = test[0][..., 0] // 2 + 50
    if command == "run":
        result = run((pixels, names), tmp_path, test=test)
        score = scores(result, "chosen")["classifier"]
        strongest = max(scores(result, "pixels").values())
    else:
        result = pretrain(tmp_path, (pixels, names), test=test)
        score = scores(result, "trained")["knn"]
        strongest = scores(result, "pixels")["knn"]
    assert strongest > max({**scores(result, "start"), **scores(result, "untrained")}.values()) + 0.2
    (margin,) = re.findall(r"([+-][\d.]+) points", result.summary)
    assert float(margin) == pytest.approx(100 * (score - strongest), abs=0.06)
    assert "Training did not help" in result.summary


@pytest.mark.sweep
def test_each_class_has_its_recall_and_a_weak_one_is_named(tmp_path):
    rng = np.random.default_rng(0)
    # Most of the rare class looks just like the commonest.
    looks = {"benign": [0] * 24, "normal": [1] * 16, "malignant": [2] * 4 + [0] * 6}
    for part in ("train", "test"):
        for name, kinds in looks.items():
            (tmp_path / "data" / part / name).mkdir(parents=True)
            for row, kind in enumerate(kinds):
                Image.fromarray(striped(rng, kind, 16)).save(tmp_path / "data" / part / name / f"{row}.png")
    result = run(tmp_path / "data", tmp_path / "out")
    assert "malignant" in result.summary and "normal" not in result.summary
    predictions = fewsight.predict(result.out, tmp_path / "data" / "test").predictions
    truth = [Path(row.path).parent.name for row in predictions]
    expected = recall_score(truth, [row.label for row in predictions], average=None)
    assert [row.recall for row in result.recalls] == pytest.approx(expected)
    assert [(row.label, row.n) for row in result.recalls] == [
        ("benign", 24),
        ("malignant", 10),
        ("normal", 16),
    ]
    assert '<td class="short">malignant</td>' in result.report.read_text("utf-8")


def drawn(kind, count, seed):
    """Return pictures of two classes that one kind of view turns into each other, or hides."""
    rng = np.random.default_rng(seed)
    is_first = np.arange(count) % 2 == 0
    ramp = np.tile(np.linspace(-25, 25, 4), (16, 4))[..., None]
    corner = np.pad(np.ones((2, 2, 1)), ((0, 14), (0, 14), (0, 0)))
    first = {
        "flip": ramp,
        "quarter_turns": ramp.transpose(1, 0, 2),
        "global_area": 25 * corner * np.array([1, -1, 0]),
        "brightness": np.full((16, 16, 3), 3),
        "nothing": np.array([25, -25, 0]) + np.zeros((16, 16, 1)),
    }[kind]
    pixels = 128 + np.where(is_first[:, None, None, None], first, -first) + np.zeros(3)
    return with_noise(rng, pixels, 12), ["left" if each else "right" for each in is_first]


def views_in(folder):
    (plan,) = Path(folder).glob("candidates/*/plan.json")
    return json.loads(plan.read_text())["recipe"]["views"]


@pytest.mark.parametrize(
    ("kind", "without"),
    [
        ("flip", 0),
        pytest.param("quarter_turns", False, marks=sweep),
        pytest.param("global_area", [1, 1], marks=sweep),
        pytest.param("brightness", 0, marks=sweep),
    ],
)
def test_a_kind_of_view_that_destroys_the_label_is_dropped(kind, without, tmp_path):
    count = 420 if kind == "quarter_turns" else 80
    result = run(drawn(kind, count, 0), tmp_path, test=drawn(kind, 20, 1))
    assert views_in(tmp_path)[kind] == without
    assert any("the views leave them out" in notice for notice in result.notices)


@sweep
def test_flips_are_dropped_where_the_labels_are_too_few_for_a_significant_loss(tmp_path, monkeypatch):
    monkeypatch.setattr("fewsight.training.view_checks._LEVEL", 0)
    run(drawn("flip", 24, 0), tmp_path, test=drawn("flip", 20, 1))
    assert views_in(tmp_path)["flip"] == 0


@sweep
def test_harmless_views_stay_and_so_do_those_that_were_asked_for(tmp_path):
    result = run(drawn("nothing", 80, 0), tmp_path / "harmless", test=drawn("nothing", 20, 1))
    assert not any("views" in notice for notice in result.notices)
    run(drawn("flip", 80, 0), tmp_path / "asked", {"views.flip": 0.3})
    assert views_in(tmp_path / "asked")["flip"] == 0.3


@sweep
def test_supervised_pretraining_drops_such_views_too(tmp_path):
    pretrain(tmp_path, drawn("flip", 80, 0), "supervised")
    assert json.loads((tmp_path / "plan.json").read_text())["recipe"]["views"]["flip"] == 0


@pytest.mark.sweep
def test_a_whitened_winner_flags_about_one_ordinary_image_in_a_hundred(tmp_path):
    def pictures(count, seed):
        rng = np.random.default_rng(seed)
        return np.stack([striped(rng, row % 3, 16) for row in range(count)]), list("abc" * (count // 3))

    wide = {"backbone.stages": [[8, 1], [128, 1]]}
    result = run(pictures(300, 0), tmp_path, wide, test=pictures(9, 1))
    assert result.method == "simclr"
    flags = [row.unfamiliar for row in fewsight.predict(tmp_path, pictures(300, 2)[0]).predictions]
    assert np.mean(flags) < 0.03
    assert all(row.unfamiliar for row in fewsight.predict(tmp_path, chequered(10, 0)[0]).predictions)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["simclr"], ["simclr", "mae"]),
        pytest.param(["simclr", "mae"], ["simclr"], marks=sweep, id="taken away"),
    ],
)
def test_a_finished_study_keeps_its_cells_whichever_methods_join_it(first, second, tmp_path):
    write_class_folders(tmp_path / "images", per_class=5, side=16)
    shared = (
        'data = "images"\nbudget = "1steps"\nseeds = [0]\nbackbone.size = 16\nevaluate.protocol = "knn"\n'
    )

    def study(methods, **options):
        (tmp_path / "study.toml").write_text(f"{shared}axes.method = {json.dumps(methods)}")
        return fewsight.study(tmp_path / "study.toml", tmp_path / "out", **options)

    study(first, workers=1)
    grown = study(second, dry_run=True)
    assert [cell.status for cell in grown.cells] == ["done", "new"][: len(second)]
    assert any("keep their backbone" in notice for notice in grown.notices) == ("mae" in second)


@pytest.fixture
def old_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FEWSIGHT_DATA", raising=False)
    return unpack(Path(__file__).parents[1] / "stored" / "0.1.0.zip")


@pytest.mark.parametrize("folder", ["run", pytest.param("pretrain", marks=sweep)])
def test_an_old_report_says_so_and_its_command_scores_it_again(folder, old_folders, cli):
    page = html.unescape(fewsight.report(folder).report.read_text("utf-8"))
    assert page.count("predates") == 1
    command = (
        re.findall(r"`fewsight (evaluate .*?)`", page)[0].replace("DATA", "images").replace("DIR", folder)
    )
    again = cli(*shlex.split(command), "--json").json
    assert {row["reference"] for row in again["differences"]} >= {f"{folder} (untrained)", "pixels"}
    stored = json.loads(Path(folder, "result.json").read_text())
    assert again["results"][0]["n"] == stored["results"][0]["n"]
    repeated = getattr(fewsight, folder)("images", folder, **old_folders[folder])
    assert any("predates" in notice for notice in repeated.notices)


@sweep
def test_an_old_study_is_given_the_present_baseline_without_training_again(old_folders):
    for folder in ("compare", "study"):
        assert "predates" in fewsight.report(folder, images=False).report.read_text("utf-8")
    result = fewsight.study("study.toml", "study", device="cpu", settings={"baselines": ["untrained"]})
    assert result.ran == 1 and "predates" not in result.report.read_text("utf-8")


def test_a_class_is_not_called_weak_for_one_miss_in_two():
    strong = ClassRecall(label="oak", n=8, recall=0.875, low=0.53, high=0.98)
    assert not weak_classes([strong, ClassRecall(label="ash", n=2, recall=0.5, low=0.095, high=0.905)])
    assert weak_classes([strong, ClassRecall(label="ash", n=4, recall=0, low=0, high=0.49)])


@pytest.mark.sweep
def test_a_model_that_has_learned_nothing_is_not_recommended(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
    result = fewsight.run((noise, ["a", "b"] * 20), tmp_path, **RUN)
    assert result.summary.startswith("No model is shown to have learned")
