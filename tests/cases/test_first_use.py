"""What a new user tries first."""

import io

import numpy as np
import pytest
from PIL import Image

import fewsight
from fewsight import FewsightError

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(scope="module")
def model(class_folders, tmp_path_factory):
    out = tmp_path_factory.mktemp("model")
    return fewsight.compare(class_folders, "pixels", probe="logistic", permutations=0, out=out).out


def test_a_predictor_takes_open_files_and_arrays_with_opacity(model, class_folders):
    file = class_folders / "beech" / "000.png"
    predictor = fewsight.Predictor.load(model)
    (expected,) = predictor.predict(file).predictions
    with_opacity = np.asarray(Image.open(file).convert("RGBA"))
    with file.open("rb") as opened:
        opened.read(9)
        for image in (opened, io.BytesIO(file.read_bytes()), with_opacity, with_opacity[None]):
            (row,) = predictor.predict(image).predictions
            assert (row.label, row.probability) == (expected.label, expected.probability)


@pytest.mark.parametrize("command", [fewsight.run, fewsight.compare])
def test_the_folder_of_an_encoder_is_refused_as_the_output(command, model, class_folders):
    with pytest.raises(FewsightError, match="holds the encoder that this command starts from"):
        command(class_folders, encoder=model, out=model)


@pytest.mark.parametrize("command", ["compare", "evaluate"])
def test_a_weak_class_is_named_in_every_verdict(command, tmp_path):
    y = np.repeat([0, 1, 2], [100, 100, 40])
    features = np.random.default_rng(0).normal(size=(240, 4)) + 6 * (y == 1)[:, None]
    np.savez(tmp_path / "a.npz", features=features, labels=np.array(["ash", "beech", "cedar"])[y])
    options = {"probe": "logistic", "permutations": 39, "settings": {"folds": 5, "repeats": 1}}
    result = getattr(fewsight, command)(tmp_path / "a.npz", **(options if command == "compare" else {}))
    assert "is weak on “cedar”" in result.summary
