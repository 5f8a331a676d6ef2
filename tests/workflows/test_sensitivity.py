import numpy as np
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fewsight
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.baselines import PixelEncoder
from fewsight.workflows.sensitivity.report import draw
from tests.pictures import striped

DISC = np.hypot(*np.ogrid[-16:16, -16:16])[..., None] < 8


def stones(carrier):
    """Discs on plain backdrops, where the class shows in the ``carrier`` alone."""
    rng, labels = np.random.default_rng(0), np.arange(20) % 2
    images = []
    for label in labels:
        shades = {"object": rng.normal(90, 6, 3), "backdrop": rng.normal(200, 6, 3)}
        shades[carrier] += 30 * label
        pixels = np.where(DISC, shades["object"], shades["backdrop"]) + rng.normal(0, 2, (32, 32, 3))
        images.append(pixels.clip(0, 255).astype(np.uint8))
    return images, labels


def write_edits(folder, names):
    """Images that look like the second class."""
    rng = np.random.default_rng(1)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(striped(rng, 1)).save(folder / name)
    return folder


def test_margins_equal_those_of_a_probe_that_never_saw_the_original(class_folders, cli, tmp_path):
    edited = write_edits(tmp_path / "edited", [f"ash/{index:03}.tif" for index in range(5)])
    arguments = (
        "sensitivity",
        class_folders,
        "--edited",
        edited,
        "--encoder",
        "pixels",
        "--out",
        tmp_path / "out",
    )
    result = cli(*arguments, "--json").json
    originals = load_images(class_folders)
    encoder = PixelEncoder(PixelScaling.fit(originals))
    labels = originals.y()
    features, changed = encoder.embed(originals).astype(float), encoder.embed(load_images(edited))
    drops = []
    for row, pair in enumerate(result["margins"]):
        probe = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9, max_iter=5000))
        probe.fit(np.delete(features, row, axis=0), np.delete(labels, row))
        logits = probe.decision_function([features[row], changed[row]])
        margins = logits[:, 0] - logits[:, 1:].max(1)
        np.testing.assert_allclose([pair["original"], pair["edited"]], margins, atol=0.01)
        drops.append(margins[0] - margins[1])
    rows = {row["metric"]: row for row in result["results"]}
    assert rows["margin_drop"]["value"] == pytest.approx(np.mean(drops), abs=0.01)
    assert (rows["reclassification_rate"]["value"], rows["reclassification_rate"]["n"]) == (1, 5)
    assert rows["reclassification_rate"]["low"] < 0.6
    page = (tmp_path / "out" / "report.html").read_text()
    assert page.count("data:image/jpeg") == 12
    assert draw(tmp_path / "out").read_text() == page


@pytest.mark.parametrize("carrier", ["object", "backdrop"])
def test_the_swap_shows_when_the_backdrop_carries_the_label(carrier):
    result = fewsight.sensitivity(stones(carrier), encoder="pixels", edit="background")
    assert ("backdrop carries" in result.summary) == (carrier == "backdrop")
    assert (result.results[-1].value > 0.5) == (carrier == "backdrop")
    assert result.results[-1].baseline < 0.2


def test_spots_pull_a_pale_class_towards_a_dark_one():
    result = fewsight.sensitivity(stones("object"), encoder=["pixels", "classical"], edit="spots", label="1")
    assert {pair.label for pair in result.margins} == {"1"}
    assert result.differences[0].low > 0


def test_without_a_backdrop_the_swap_is_left_out_aloud(class_folders, cli):
    outcome = cli("sensitivity", class_folders, "--encoder", "pixels", "--set", "most_edits=4")
    assert outcome.code == 0
    assert "No background swap" in outcome.err
    assert "4 of 36" in outcome.err
    assert cli("sensitivity", class_folders, "--encoder", "pixels", "--edit", "background").code == 2


def test_one_edit_gives_a_value_but_no_interval(class_folders, tmp_path):
    result = fewsight.sensitivity(class_folders, write_edits(tmp_path, ["ash/000.png"]), "pixels")
    assert result.results[0].value > 0
    assert result.results[0].low is None
    assert "too few" in result.summary


@pytest.mark.parametrize(
    ("names", "message"),
    [(["ash/000.png", "ash/stray.png"], "unpaired edit"), (["000.png"], "could be paired with")],
)
def test_unpaired_edits_are_named(names, message, class_folders, cli, tmp_path):
    outcome = cli(
        "sensitivity", class_folders, "--edited", write_edits(tmp_path, names), "--encoder", "pixels"
    )
    assert outcome.code == 2
    assert message in outcome.err
    assert names[-1] in outcome.err
