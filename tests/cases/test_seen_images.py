"""No encoder is scored on what it learned from, nor on copies or group mates, nor through its features."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import fewsight
from tests.pictures import photograph, shape, with_object
from tests.small_runs import SETTINGS
from tests.stored.make import unpack

NETWORK = {key: value for key, value in SETTINGS.items() if not key.startswith("simclr")}
QUICK = {"probe": "logistic", "permutations": 0}
sweep = pytest.mark.sweep
pytestmark = pytest.mark.usefixtures("blank_figures")


def write(folder, pictures, suffix=".png", patients=None):
    """Save pictures with labels that they do not show, and return their table."""
    folder.mkdir()
    lines = ["file,label" + ",patient" * bool(patients)]
    for index, picture in enumerate(pictures):
        picture.save(folder / f"{index}{suffix}")
        lines.append(f"{index}{suffix},{'ab'[index % 2]}" + (f",{patients[index]}" if patients else ""))
    (folder / "labels.csv").write_text("\n".join(lines))
    return folder / "labels.csv"


def photographs(count, seed):
    rng = np.random.default_rng(seed)
    return [Image.fromarray(photograph(rng, 48)) for _ in range(count)]


def train(root, pictures, patients=None):
    """Return an encoder that learned the label of every one of the pictures."""
    data = write(root / "learned", pictures, patients=patients)
    test = write(root / "test", photographs(2, seed=9))
    fewsight.pretrain(
        data, root / "encoder", method="supervised", budget="1steps", test=test, settings=NETWORK
    )
    return root / "encoder"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return train(tmp_path_factory.mktemp("seen"), photographs(12, seed=0), [f"P{n}" for n in range(12)])


def scored(command, data, encoder=None):
    """Return how many images the command scores, with as large a test set as it can have."""
    if command == "compare":
        return sum(fewsight.compare(data, encoder, **QUICK).classes.values())
    return fewsight.evaluate(data, encoder, settings={"probe.test_fraction": 0.8}).results[0].n


@pytest.mark.parametrize(
    ("command", "edit", "suffix"),
    [
        ("compare", lambda picture: picture.resize((36, 36)), ".jpg"),
        ("evaluate", lambda picture: picture, ".jpg"),
        pytest.param("compare", lambda picture: picture.resize((96, 64)), ".webp", marks=sweep),
        pytest.param("compare", ImageOps.mirror, ".png", marks=sweep),
        pytest.param("compare", ImageOps.flip, ".png", marks=sweep),
        pytest.param("compare", lambda picture: picture.rotate(90), ".png", marks=sweep),
        pytest.param("evaluate", ImageOps.grayscale, ".png", marks=sweep),
    ],
)
def test_edited_copies_of_its_training_images_are_not_scored(command, edit, suffix, encoder, tmp_path):
    data = write(tmp_path / "data", map(edit, photographs(12, seed=0) + photographs(8, seed=1)), suffix)
    assert scored(command, data, encoder) == 8


@pytest.mark.parametrize("command", ["compare", pytest.param("evaluate", marks=sweep)])
def test_new_images_of_its_patients_are_not_scored(command, encoder, tmp_path):
    data = write(tmp_path / "data", photographs(20, seed=1), patients=[f"p{n}" for n in range(20)])
    assert scored(command, data, encoder) == 8


@pytest.mark.parametrize("command", ["compare", "evaluate"])
def test_a_file_of_features_remembers_what_its_encoder_saw(command, encoder, tmp_path):
    data = write(tmp_path / "data", photographs(12, seed=0) + photographs(8, seed=1))
    fewsight.embed(data, encoder, tmp_path / "some.npz")
    assert scored(command, tmp_path / "some.npz") == 8
    fewsight.embed(encoder.parent / "learned", encoder, tmp_path / "all.npz")
    with pytest.raises(fewsight.FewsightError, match="encoder"):
        scored(command, tmp_path / "all.npz")


@sweep
@pytest.mark.parametrize("way", ["as an encoder", "curated", "curated features", "as the test set"])
def test_every_way_to_a_file_of_features_is_guarded(way, encoder, tmp_path):
    data = write(tmp_path / "data", photographs(12, seed=0) + photographs(8, seed=1), ".jpg")
    features = fewsight.embed(data, encoder, tmp_path / "features.npz").out
    if way == "as an encoder":
        assert scored("compare", data, ["pixels", features]) == 8
    elif way == "as the test set":
        others = fewsight.embed(
            write(tmp_path / "others", photographs(6, seed=2)), encoder, tmp_path / "o.npz"
        )
        assert fewsight.evaluate(others.out, test=features).results[0].n == 8
    else:
        source = {"data": data, "encoder": encoder} if way == "curated" else {"data": features}
        fewsight.curate(size=20, out=tmp_path / "subset.npz", method="random", **source)
        assert scored("compare", tmp_path / "subset.npz") == 8


@sweep
@pytest.mark.parametrize(("role", "method"), [("init", "simclr"), ("teacher", "distil")])
def test_only_the_labels_of_a_start_or_teacher_count_against_compare(role, method, encoder, tmp_path):
    pool = [np.asarray(picture) for picture in photographs(8, seed=1)]
    settings = {key: value for key, value in SETTINGS.items() if not key.startswith("backbone")}
    settings = NETWORK if role == "teacher" else settings
    fewsight.pretrain(
        pool, tmp_path / "next", method=method, budget="1steps", settings=settings, **{role: encoder}
    )
    data = write(tmp_path / "data", photographs(12, seed=0) + photographs(8, seed=1), ".jpg")
    assert scored("compare", data, tmp_path / "next") == 8


@sweep
def test_a_study_does_not_score_copies_either(encoder, tmp_path):
    write(tmp_path / "images", photographs(6, seed=2))
    write(tmp_path / "copies", photographs(12, seed=0) + photographs(8, seed=1), ".jpg")
    (tmp_path / "s.toml").write_text(f"data = 'images'\ntest = 'copies'\nseeds = [0]\nencoder = '{encoder}'")
    assert fewsight.study(tmp_path / "s.toml", tmp_path / "out").results[0].n == 8


@sweep
@pytest.mark.parametrize("kind", ["frames", "shapes", "one site"])
def test_look_alikes_of_its_training_images_are_scored(kind, tmp_path):
    rng = np.random.default_rng(0)
    background = photograph(rng)
    draw = {
        "frames": lambda index: with_object(rng, background),
        "shapes": lambda index: shape(rng, index % 2),
        "one site": lambda _: photograph(rng, 32),
    }[kind]
    pictures = [Image.fromarray(draw(index)) for index in range(80)]
    site = ["site"] * 40 if kind == "one site" else None
    data = write(tmp_path / "learned", pictures[:40], patients=site)
    fewsight.pretrain(data, tmp_path / "encoder", method="supervised", budget="1steps", settings=NETWORK)
    new = write(tmp_path / "new", pictures[40:], patients=site)
    others = write(tmp_path / "others", photographs(6, seed=2))
    assert fewsight.evaluate(others, tmp_path / "encoder", test=new).results[0].n >= 38


@sweep
def test_what_release_0_1_0_did_not_record_is_said(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack(Path(__file__).parents[1] / "stored" / "0.1.0.zip")
    assert any("Embed the images again" in notice for notice in fewsight.evaluate("features.npz").notices)

    # Its start is gone, so nothing tells whether that learned from the labels.
    shutil.copytree("pretrain", "continued")
    result = Path("continued/result.json")
    result.write_text(
        result.read_text().replace("fewsight pretrain images", "fewsight pretrain images --init first")
    )
    result = fewsight.compare("images", "continued", **QUICK)
    assert sum(result.classes.values()) == 6
    assert any("only the exact images" in notice for notice in result.notices)

    shutil.copytree("pretrain", "first")
    assert scored("compare", "images", "continued") == 24
