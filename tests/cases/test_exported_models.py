"""An export gives fewsight's results on the user's own files, of any depth and from any kind of folder."""

import runpy
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

import fewsight
from fewsight import FewsightError
from tests.deep_files import KINDS, with_gap, write_files, write_tiff
from tests.pictures import write_class_folders
from tests.released_models import save_released
from tests.small_runs import STUDY
from tests.tiny import CONV, settings_for

pytestmark = pytest.mark.usefixtures("blank_figures", "network_wins")
sweep = pytest.mark.sweep


def trained(data, out):
    return fewsight.pretrain(
        data, out, method="simclr", budget="1steps", settings=settings_for("simclr", CONV)
    ).out


def compared(data, encoder, out, probe="logistic", **options):
    return fewsight.compare(data, encoder, probe=probe, permutations=0, out=out, **options).out


def loaded(exported, name):
    return runpy.run_path(str(exported.out / "load.py"))[name]


def assert_predicts_alike(exported, model, files):
    ours = fewsight.predict(model, files).predictions
    theirs = loaded(exported, "predict")(files)
    assert [(row["label"], row["unfamiliar"]) for row in theirs] == [
        (row.label, bool(row.unfamiliar)) for row in ours
    ]
    assert [max(row["probabilities"]) for row in theirs] == pytest.approx(
        [row.probability for row in ours], abs=2e-3
    )


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind == "signed" else sweep) for kind in KINDS]
)
def test_load_py_gives_the_features_of_embed_for_the_training_files(kind, tmp_path):
    files = write_files(tmp_path / "data", kind)
    model = trained(tmp_path / "data", tmp_path / "model")
    exported = fewsight.export(model, tmp_path / "out")
    embed = loaded(exported, "embed")
    expected = fewsight.embed(files, model).features
    if KINDS[kind][0] == 1:
        np.testing.assert_allclose(embed([Image.open(file) for file in files]), expected, atol=1e-4)
    if kind != "scale and offset":
        np.testing.assert_allclose(embed([tifffile.imread(file) for file in files]), expected, atol=1e-4)
    np.testing.assert_allclose(embed(files), expected, atol=1e-4)
    assert exported.checked_images >= 10


@sweep
def test_the_graph_takes_the_raw_pixels_of_the_training_files(tmp_path):
    files = write_files(tmp_path / "data", "signed with -9999")
    model = compared(tmp_path / "data", trained(tmp_path / "data", tmp_path / "net"), tmp_path / "model")
    exported = fewsight.export(model, tmp_path / "out", with_head=True)
    assert exported.checked_images == 12
    assert_predicts_alike(exported, model, files)


@sweep
def test_the_graph_follows_the_preprocessing_of_a_model_that_runs_in_its_own_library(tmp_path):
    files = write_files(tmp_path / "data", "signed with -9999")
    encoder = save_released(tmp_path / "released", "siglip", crops=True)
    model = compared(tmp_path / "data", encoder, tmp_path / "model", fit="crop", bands="3,2,1")
    assert_predicts_alike(fewsight.export(model, tmp_path / "out", with_head=True), model, files)


@sweep
def test_a_run_is_exported_whole_in_the_form_of_its_own_files_and_not_its_encoders(class_folders, tmp_path):
    files = write_files(tmp_path / "data", "declared no-data")
    for file in files:
        write_tiff(file, tifffile.imread(file).clip(0, 2295) * 28)
    encoder = trained(class_folders, tmp_path / "net")
    model = fewsight.run(tmp_path / "data", tmp_path / "model", encoder=encoder, budget="1steps").out
    assert_predicts_alike(fewsight.export(model, tmp_path / "out", with_head=True), model, files)


@pytest.mark.parametrize("with_head", [False, pytest.param(True, marks=sweep)])
def test_a_studys_encoder_is_exported(with_head, cli, tmp_path):
    files = sorted(write_class_folders(tmp_path / "images", per_class=6).glob("*/*.png"))
    study = STUDY.replace('"simclr"', '"supervised"').partition("simclr = ")[0] + "optim.batch_size = 6"
    (tmp_path / "study.toml").write_text(study)
    fewsight.study(tmp_path / "study.toml", tmp_path / "study", device="cpu")
    (folder,) = (tmp_path / "study").glob("cells/*/encoders/*")
    outcome = cli("export", folder, "--out", tmp_path / "out", *["--with-head"] * with_head)
    assert outcome.code == 0, outcome.err
    namespace = runpy.run_path(str(tmp_path / "out/load.py"))
    if with_head:
        labels = [row.label for row in fewsight.predict(folder, files).predictions]
        assert [row["label"] for row in namespace["predict"](files)] == labels
        assert "always false" in (tmp_path / "out/README.md").read_text("utf-8")
    else:
        np.testing.assert_allclose(
            namespace["embed"](files), fewsight.embed(files, folder).features, atol=1e-4
        )
    assert str(folder) in cli("export", tmp_path / "study", "--out", tmp_path / "other").err


@sweep
def test_images_that_have_moved_are_missed_and_can_be_named(tmp_path):
    files = write_files(tmp_path / "data", "declared no-data")
    model = trained(tmp_path / "data", tmp_path / "model")
    pixels = [tifffile.imread(file) for file in files]
    expected = fewsight.embed(files, model).features
    shutil.move(tmp_path / "data", tmp_path / "moved")
    blind = fewsight.export(model, tmp_path / "blind")
    assert blind.checked_images == 0 and "no longer there" in blind.notices[0]
    assert "made-up images alone" in (blind.out / "README.md").read_text("utf-8")
    np.testing.assert_allclose(loaded(blind, "embed")(pixels), expected, atol=1e-4)
    assert fewsight.export(model, tmp_path / "named", data=tmp_path / "moved").checked_images == 12
    assert (
        fewsight.export(model, tmp_path / "arrays", data=[each[8:] for each in pixels]).checked_images == 12
    )


@sweep
@pytest.mark.parametrize("masked", [1, 16])
def test_the_check_finds_files_that_load_py_reads_otherwise(masked, tmp_path):
    files = write_files(tmp_path / "data", "signed")
    model = trained(tmp_path / "data", tmp_path / "model")
    for file in files[:masked]:
        values = tifffile.imread(file)
        write_tiff(file, values[..., None], mask=with_gap(np.full(values.shape, 255, np.uint8), 0))
    if masked == 1:
        exported = fewsight.export(model, tmp_path / "out", data=tmp_path / "data")
        assert exported.checked_images == 11 and files[0].name in exported.notices[-1]
    else:
        with pytest.raises(FewsightError, match="Do not use the export"):
            fewsight.export(model, tmp_path / "out", data=tmp_path / "data")


@sweep
def test_the_check_stops_a_graph_that_resizes_otherwise(class_folders, tmp_path, monkeypatch):
    from fewsight.predictor.export.resizing_graph import Resampling

    model = compared(class_folders, trained(class_folders, tmp_path / "net"), tmp_path / "model")
    monkeypatch.setattr(Resampling, "_stretch", lambda self: self.length.like(1))
    with pytest.raises(FewsightError, match="do not use it"):
        fewsight.export(model, tmp_path / "out", with_head=True)


@pytest.mark.parametrize(
    ("encoder", "probe", "words"),
    [
        ("pixels", "logistic", "'pixels', which is not a network"),
        pytest.param("classical", "logistic", "'classical', which is not a network", marks=sweep),
        pytest.param("random", "forest", "forest head", marks=sweep),
    ],
)
def test_a_model_without_a_graph_is_refused_before_anything_is_written(
    encoder, probe, words, class_folders, cli, tmp_path
):
    model = compared(class_folders, encoder, tmp_path / "model", probe)
    refused = cli("export", model, "--with-head", "--out", tmp_path / "out")
    assert refused.code == 2 and words in refused.err and not (tmp_path / "out").exists()


@pytest.mark.real_data
def test_large_turned_and_profiled_photographs_get_the_answers_of_predict(real_data, class_folders, tmp_path):
    files = sorted((real_data / "formats/exif-orientation").glob("*_[136].jpg"))
    files += [real_data / "formats/jpeg/icc_profile_big.jpg"]
    model = compared(class_folders, trained(class_folders, tmp_path / "net"), tmp_path / "model")
    exported = fewsight.export(model, tmp_path / "out", with_head=True, data=files)
    assert exported.checked_images == len(files) > 3
    assert_predicts_alike(exported, model, files)
