"""Large JPEGs are decoded at a reduced size, alike in every command."""

import runpy

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import fewsight
from fewsight.data.io import listing
from fewsight.data.loading import load_images
from tests.pictures import photograph
from tests.released_models import save_released


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photographs")
    rng = np.random.default_rng(0)
    for index, name in enumerate("aabb"):
        (root / name).mkdir(exist_ok=True)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if index else 1
        Image.fromarray(photograph(rng, 128)).resize((1501, 1351)).save(
            root / name / f"{index}.jpg", exif=exif
        )
    return root


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))


def upright(file, reduced=False):
    image = Image.open(file)
    if reduced:
        image.draft("RGB", (672, 672))
    return ImageOps.exif_transpose(image)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_small_input_is_made_from_pillows_draft_and_a_large_one_from_the_whole(
    has_room, folder, monkeypatch
):
    monkeypatch.setattr("fewsight.data.io.first_reading._MOST_KEPT_BYTES", 2**32 * has_room)
    images = load_images(folder)
    file = folder / images.paths[1]
    assert images.sizes[1].tolist() == [1501, 1351]
    assert np.array_equal(images.read(1), upright(file))
    for side, is_reduced in ((64, True), (400, False)):
        expected = upright(file, is_reduced).resize((side, side), Image.Resampling.BICUBIC)
        assert np.array_equal(images.subset([1]).store(side).take([0])[0], expected)


def test_embed_and_predict_decode_nothing_whole_and_see_the_same_pixels(
    folder, tmp_path, monkeypatch, blank_figures
):
    model = fewsight.compare(folder, "pixels", probe="logistic", permutations=0, out=tmp_path / "model").out
    predictor = fewsight.Predictor.load(model)
    images = load_images(folder)
    features = predictor.features(images)
    answers = predictor.answer(images).columns["probability"]
    monkeypatch.setattr(listing, "read_file", lambda path: pytest.fail(f"{path} was decoded whole."))
    assert np.array_equal(fewsight.embed(folder, "pixels").features, features)
    files = [folder / path for path in images.paths]
    mixed = [files[0], *(file.read_bytes() for file in files[1:])]
    for result in (fewsight.predict(model, folder), predictor.predict(folder), predictor.predict(mixed)):
        assert [row.probability for row in result.predictions] == answers


@pytest.mark.sweep
def test_an_export_reads_them_as_fewsight_does(folder, tmp_path, blank_figures):
    vit = save_released(tmp_path / "vit", "dinov2")
    model = fewsight.compare(folder, vit, probe="logistic", permutations=0, out=tmp_path / "model").out
    assert fewsight.export(model, tmp_path / "export", format="timm").checked_images == 4
    embed = runpy.run_path(tmp_path / "export" / "load.py")["embed"]
    files = sorted(folder.glob("*/*.jpg"))
    np.testing.assert_allclose(embed(files), fewsight.embed(folder, vit).features, atol=1e-4)
