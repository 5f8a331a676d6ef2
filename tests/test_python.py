import copy
import json
import pickle
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import fewsight
from fewsight import FewsightError
from tests.pictures import striped, write_class_folders
from tests.released_models import save_released
from tests.tiny import settings_for

ROOT = Path(__file__).parent.parent
NETWORKS = ["run", "random", "dinov2", "siglip@mean", "timm"]


@pytest.fixture(scope="module")
def paths(class_folders):
    """Out of order and with a repeat, because rows have to follow them."""
    found = sorted(class_folders.glob("*/00[0-3].png"))
    return [*found[::-1], found[3]]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory, class_folders):
    home = tmp_path_factory.mktemp("encoders")
    settings = settings_for("simclr") | {"whiten": 0.5}
    fewsight.pretrain(class_folders, home / "run", method="simclr", budget="2steps", settings=settings)
    for family in ("dinov2", "siglip", "timm"):
        save_released(home / family, family)
    return lambda name: str(home / name) if (home / name.partition("@")[0]).exists() else name


@pytest.mark.parametrize("name", NETWORKS)
def test_the_module_gives_the_features_of_embed_with_their_gradient(name, encoders, paths):
    module = pickle.loads(
        pickle.dumps(fewsight.TorchEncoder(encoders(name), paths if name == "random" else None))
    )
    batch = module.preprocess(paths).requires_grad_()
    features = module(batch)
    np.testing.assert_allclose(features.detach(), fewsight.embed(paths, encoders(name)).features, atol=2e-4)
    assert features.shape[1] == module.width and batch.shape[1:] == (3, module.size, module.size)
    features.square().sum().backward()
    assert batch.grad.abs().sum() > 0 and sum(each.grad is not None for each in module.parameters()) > 4
    assert copy.deepcopy(module).double()(batch.double()).dtype == torch.float64

    picture = Image.open(paths[0]).resize((module.size,) * 2)
    stated = (np.asarray(picture) / 255 - module.mean) / module.std
    np.testing.assert_allclose(module.preprocess(picture).permute(1, 2, 0), stated, atol=1e-4)


def test_a_released_model_needs_the_range_of_deep_images(encoders):
    rng = np.random.default_rng(0)
    scenes = np.stack([striped(rng, kind, 16, bands=5) for kind in range(4)]).astype(np.uint16) * 9
    with pytest.raises(FewsightError, match="training images too"):
        fewsight.TorchEncoder(encoders("timm"), bands="3,2,1")
    with pytest.raises(FewsightError, match="training images too"):
        fewsight.TorchEncoder(encoders("timm")).preprocess(scenes[..., :3])
    expected = fewsight.embed(scenes, encoders("timm"), bands="3,2,1").features
    module = fewsight.TorchEncoder(encoders("timm"), scenes, bands="3,2,1")
    np.testing.assert_allclose(module(module.preprocess(scenes[:1])).detach(), expected[:1], atol=1e-4)
    fitted = fewsight.SklearnEncoder(encoders("timm"), bands="3,2,1").fit(scenes)
    np.testing.assert_allclose(fitted.transform(scenes[:1]), expected[:1], atol=1e-4)


def test_the_module_refuses_what_it_cannot_be(encoders):
    for name, message in (("gaussian", "not a network"), ("random", "sized to the images")):
        with pytest.raises(FewsightError, match=message):
            fewsight.TorchEncoder(name)
    with pytest.raises(FewsightError, match="preprocess"):
        fewsight.TorchEncoder(encoders("run"))(torch.zeros(2, 16, 16, 3))


@pytest.mark.parametrize("name", [*NETWORKS, "pixels", "gaussian", "classical"])
def test_the_transformer_gives_the_features_of_embed(name, encoders, paths):
    fitted = pickle.loads(pickle.dumps(clone(fewsight.SklearnEncoder(encoders(name))).fit(paths)))
    expected, pictures = fewsight.embed(paths, encoders(name)).features, [*map(Image.open, paths)]
    column = np.array(paths, dtype=str)[:, None]
    for images in (paths, column, pictures, np.stack(pictures)):
        np.testing.assert_allclose(fitted.transform(images), expected, atol=1e-5)
    assert len(fitted.get_feature_names_out()) == expected.shape[1]


def test_the_transformer_cross_validates_and_never_drops_a_row(paths, tmp_path):
    model = make_pipeline(fewsight.SklearnEncoder("pixels"), LogisticRegression())
    assert cross_val_score(model, paths, [path.parent.name for path in paths], cv=2).min() > 0.7
    with pytest.raises(NotFittedError):
        model[0].transform(paths)
    (tmp_path / "cut.png").write_bytes(paths[0].read_bytes()[:40])
    with pytest.raises(FewsightError, match=r"cut\.png"):
        model[0].fit(paths).transform([*paths, tmp_path / "cut.png"])


def test_the_page_on_python_works_as_printed(encoders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_class_folders(tmp_path / "photos", per_class=5)
    write_class_folders(tmp_path / "new-photos", per_class=1, seed=1)
    tiny = str(save_released(tmp_path / "tiny", "dinov2"))
    page, names = (ROOT / "docs/python.md").read_text("utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        code = code.replace('budget="10m"', 'budget="2steps", from_scratch=True')
        exec(code.replace('budget="2m"', f'{tiny!r}, budget="2steps"'), names)
    assert names["scores"].shape == (5,) and names["logits"].shape == (15, 3)


class Tags(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_results_are_shown_briefly_and_as_text(class_folders, tmp_path):
    label = "<img src=x> $a$ &amp;"
    images = np.random.default_rng(0).integers(255, size=(400, 8, 8, 3), dtype=np.uint8)
    labelled = images, [label, "plain"] * 200
    skipped = [{"path": f"{label}{n}", "reason": label} for n in range(400)]
    predicted = fewsight.PredictResult(
        predictions=[], classes=[label], skipped=skipped, out=None, maps=[], notices=[label]
    )
    scored = fewsight.evaluate(shutil.copytree(class_folders, tmp_path / "a&amp;b"), "pixels", protocol="knn")
    for result, text in (
        (fewsight.inspect(labelled), label),
        (fewsight.embed(labelled, "pixels"), "float32 [400, 768]"),
        (predicted, label),
        (scored, "a&amp;b"),
    ):
        html = Tags(result._repr_html_())
        assert text in html.text and "img" not in html.tags and len(html.text) < 4000
        assert len(repr(result)) < 700 and str(result) == repr(result)


@pytest.mark.sweep
def test_importing_changes_no_global_state():
    done = subprocess.run(
        [sys.executable, "-m", "tests.global_state"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert json.loads(done.stdout) == {
        "loaded by import": [],
        "changed by import": [],
        "changed by names": [],
    }
