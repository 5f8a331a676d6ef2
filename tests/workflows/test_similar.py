import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fewsight
from fewsight import FewsightError
from tests.pictures import write_class_folders


@pytest.fixture(scope="module")
def queries(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("queries") / "new", per_class=2, seed=1)


def brute_force(queries, gallery, top):
    """Each query's nearest rows and their cosines, one pair at a time."""
    found = []
    for query in np.asarray(queries, float):
        cosines = [query @ row / (np.linalg.norm(query) * np.linalg.norm(row)) for row in gallery]
        found += sorted(enumerate(cosines), key=lambda pair: -pair[1])[:top]
    return zip(*found, strict=True)


def test_the_matches_are_those_of_a_brute_force_search_on_the_features_of_embed(class_folders, queries):
    gallery = fewsight.embed(class_folders, "classical")
    rows, cosines = brute_force(fewsight.embed(queries, "classical").features, gallery.features, 4)
    matches = fewsight.similar(queries, class_folders, "classical", top=4).to_frame()
    assert list(matches.match) == [gallery.paths[row] for row in rows]
    assert list(matches.similarity) == pytest.approx(cosines, abs=1e-5)
    assert list(matches["rank"]) == [1, 2, 3, 4] * 6
    assert list(matches.match_label) == [gallery.labels[row] for row in rows]


def test_the_search_is_the_same_in_chunks_and_the_first_of_equals_leads(monkeypatch):
    monkeypatch.setattr("fewsight.workflows.similar.gallery._COSINES_AT_ONCE", 700)
    rng = np.random.default_rng(0)
    features, queries = rng.normal(size=(300, 6)), rng.normal(size=(7, 6))
    matches = fewsight.similar(queries, features, top=9).to_frame()
    assert list(matches.match.astype(int)) == list(next(brute_force(queries, features, 9)))
    tied = np.array([[0.0, 0], [0, 1], [2, 0], [1, 0], [4, 0]])
    matches = fewsight.similar(np.array([[1.0, 0]]), tied, top=9).to_frame()
    assert list(matches.match) == ["2", "3", "4", "0", "1"] and list(matches.identical)[:2] == [False, True]


def test_a_loaded_gallery_takes_one_image_in_any_form_and_leaves_the_cache_alone(
    class_folders, tmp_path, monkeypatch
):
    gallery = fewsight.Gallery.load(class_folders, "pixels")
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))
    file = class_folders / "beech/003.png"
    for query in (file, file.read_bytes(), Image.open(file), np.array(Image.open(file))):
        (match,) = gallery.similar(query, top=1).matches
        assert (match.match, match.identical) == ("beech/003.png", True)
    assert not (tmp_path / "cache").exists()


def test_a_file_of_features_is_searched_only_by_its_own_encoder(class_folders, queries, tmp_path):
    features = fewsight.embed(class_folders, "classical", tmp_path / "gallery.npz").out
    expected = fewsight.similar(queries, class_folders, "classical").matches
    assert fewsight.similar(queries, features, "classical", out=tmp_path / "found.csv").matches == expected
    for encoder, cause in (
        (None, r"--encoder \(classical\)"),
        ("pixels", "come from 'classical'"),
    ):
        with pytest.raises(FewsightError, match=cause):
            fewsight.similar(queries, features, encoder)


def test_the_table_and_the_page_keep_names_as_text_and_are_no_labels(class_folders, queries, tmp_path, cli):
    gallery = Path(shutil.copytree(class_folders, tmp_path / "gallery"))
    (gallery / "ash").rename(gallery / "=<b>ash")
    arguments = ("similar", queries, gallery, "--encoder", "pixels", "--out", gallery / "similar.csv")
    assert cli(*arguments).code == 0
    header, *rows = csv.reader((gallery / "similar.csv").read_text("utf-8-sig").splitlines())
    assert header == ["query", "rank", "match", "similarity", "match_label", "identical"] and len(rows) == 30
    assert "'=<b>ash" in {row[4] for row in rows}
    page = (gallery / "similar.html").read_text("utf-8")
    assert page.count("data:image/jpeg") == 36 and "<b>ash" not in page
    assert fewsight.inspect(gallery).classes == {"=<b>ash": 12, "beech": 12, "cedar": 12}
    assert "0." in cli(*arguments[:-2]).out


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top": 0}, "top"), ({"out": "matches"}, "similar.csv"), ({"query": "no.png"}, "exist")],
)
def test_bad_options_are_refused_before_the_gallery_is_read(options, message, queries):
    with pytest.raises(FewsightError, match=message):
        fewsight.similar(**{"query": queries, "gallery": "not there"} | options)
