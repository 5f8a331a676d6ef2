"""Tables and features with more rows than memory holds, tried with the limits lowered."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.data import limits
from fewsight.data.io import large_arrays
from fewsight.data.io.text_column import TextColumn, repeated_rows, taken
from fewsight.data.loading import load_data
from tests.data.samples import load
from tests.pictures import photograph, write_class_folders
from tests.shards import CLASSES, encoded, jpegs, write_files, write_tars

COLUMNS = {
    "path": [f"{row:05}.jpg" for row in range(12)],
    "label": [CLASSES[row % 3] if row else None for row in range(12)],
    "patient": [row // 2 for row in range(12)],
    "split": ["train"] * 8 + ["test"] * 4,
}


@pytest.fixture
def on_disk(monkeypatch):
    monkeypatch.setattr(large_arrays, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(large_arrays, "_BYTES_COPIED_AT_ONCE", 2000)
    monkeypatch.setattr(large_arrays, "_MOST_BYTES_MAPPED", 5000)
    monkeypatch.setattr("fewsight.data.io.npz_features._SMALLEST_MAPPED", 0)
    monkeypatch.setattr("fewsight.data.stored_features._LONGEST_LIST_OF_PATHS", 0)


@given(st.lists(st.lists(st.text("aé/", max_size=2), max_size=4), min_size=1, max_size=4), st.data())
def test_a_text_column_is_the_list_of_its_texts(chunks, data):
    prefixes = [f"{number % 2}" for number in range(len(chunks))]
    column = TextColumn([pa.array(chunk, pa.string()) for chunk in chunks], prefixes)
    texts = [prefix + text for prefix, chunk in zip(prefixes, chunks, strict=True) for text in chunk]
    for _ in range(2):
        assert list(column) == texts and column[1::2] == texts[1::2]
        assert [column[row] for row in range(-len(texts), len(texts))] == 2 * texts
        assert repeated_rows(column) == [row for row, text in enumerate(texts) if text in texts[:row]]
        rows = data.draw(st.lists(st.integers(0, len(texts) - 1), max_size=6)) if texts else []
        column, texts = taken(column, np.array(rows, int)), [texts[row] for row in rows]


@pytest.mark.parametrize("name", ["table.parquet", "table.csv"])
def test_a_long_table_gives_what_a_short_one_gives(name, tmp_path, monkeypatch):
    folder = write_files(tmp_path / "images", jpegs(12))
    parquet.write_table(pa.table(COLUMNS), folder / "table.parquet")
    rows = (
        ";".join("" if cell is None else str(cell) for cell in row)
        for row in zip(*COLUMNS.values(), strict=True)
    )
    (folder / "table.csv").write_text("\r".join([";".join(COLUMNS), *rows, "  "]), "utf-8-sig")
    short, _ = load(folder / "table.csv")
    assert load(folder / name)[0].fingerprint() == short.fingerprint()
    monkeypatch.setattr(limits, "TABLE_ROWS", 5)
    long, _ = load(folder / name)
    assert isinstance(long.paths, TextColumn) and long.paths == short.paths
    assert long.fingerprint() == short.fingerprint() and long.labels == COLUMNS["label"]


def test_faults_of_a_long_table_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_ROWS", 2)
    table = write_files(tmp_path / "images", jpegs(3)) / "long.csv"
    table.write_text("path,label\n00000.jpg,a\n,b\nlost.jpg,b\n00001.jpg,b\n")
    images, _ = load(table)
    assert images.labels == ["a", "b"] and {skip.path for skip in images.skipped} == {
        "lost.jpg",
        "row 2 of long.csv",
    }
    for text, fault in (
        ("path,label\n00000.jpg,a\n00001.jpg,b\n00000.jpg,b\n", "twice: 00000.jpg"),
        ("A title\npath,label\n00000.jpg,a\n", "starts with its header"),
        ("path,label\n00000.jpg,a\n00001.jpg,b,c\n", "Expected 2 columns"),
    ):
        table.write_text(text)
        with pytest.raises(FewsightError, match=fault):
            load(table)


def test_more_tiles_than_a_short_table_holds_are_read(tmp_path, monkeypatch):
    (tmp_path / "scene.png").write_bytes(encoded(photograph(np.random.default_rng(0)), "PNG"))
    tiles = fewsight.tile(tmp_path / "scene.png", 16, tmp_path / "tiles").out
    short, _ = load(tiles)
    monkeypatch.setattr(limits, "TABLE_ROWS", 5)
    assert load(tiles)[0].fingerprint() == short.fingerprint() and any(short.groups)


def test_parquet_in_a_folder_gives_the_labels_unless_another_table_does(tmp_path):
    folder = write_files(tmp_path / "images", jpegs(12))
    parquet.write_table(pa.table(COLUMNS), folder / "metadata.parquet")
    assert load(folder)[0].labels[0] == "ash"
    (folder / "labels.csv").unlink()
    fewsight.embed(folder, "pixels", folder / "features.parquet")
    fewsight.curate(folder, 4, folder / "subset.parquet", method="random")
    assert load(folder)[0].labels == COLUMNS["label"]


def test_columns_without_a_role_are_named_where_they_are_too_large_to_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_ROWS", 5)
    monkeypatch.setattr("fewsight.data.tables.long_tables._MOST_CELLS_WITHOUT_A_ROLE", 5)
    table = write_files(tmp_path / "images", jpegs(12)) / "table.parquet"
    parquet.write_table(pa.table(COLUMNS | {"bark": ["rough", "smooth"] * 6}), table)
    assert "names them: bark" in load(table)[1]
    assert fewsight.inspect(table, column="bark").classes == {"rough": 6, "smooth": 6}


@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
def test_features_in_parquet_and_on_disk_give_what_those_in_memory_give(tmp_path, request):
    images = write_class_folders(tmp_path / "images")
    made = [fewsight.embed(images, "classical", tmp_path / name).out for name in ("a.npz", "a.parquet")]

    def outcomes(file):
        features = load_data(file)
        return (
            features.fingerprint(),
            list(features.paths),
            (
                features.root,
                features.encoder,
                features.signatures().tolist(),
                features.file_properties().tolist(),
            ),
            fewsight.curate(file, 12).paths,
            [row.value for row in fewsight.evaluate(file, protocol=["knn", "linear", "linear-sgd"]).results],
            [row.value for row in fewsight.compare(file, permutations=0).results],
        )

    expected = outcomes(made[0])
    assert outcomes(made[1]) == expected
    request.getfixturevalue("on_disk")
    assert outcomes(made[0]) == outcomes(made[1]) == expected
    assert parquet.read_table(made[1], columns=["path"])["path"].to_pylist() == expected[1]


def test_a_users_own_parts_of_features_are_one_table(tmp_path, on_disk):
    vectors = np.random.default_rng(0).normal(size=(12, 5))
    for part in range(2):
        columns = {"embedding": vectors.tolist(), "Class": COLUMNS["label"], "patient": COLUMNS["patient"]}
        parquet.write_table(pa.table(columns).slice(6 * part, 6), tmp_path / f"part-{part}.parquet")
    (tmp_path / "_SUCCESS").touch()
    features = load_data(tmp_path)
    assert (features.features == vectors.astype(np.float32)).all() and features.labels == COLUMNS["label"]
    assert features.groups == [*map(str, COLUMNS["patient"])]
    for cell, fault in ((None, "row 1 .* has 0 values"), ([np.nan] * 2, "NaN or infinite values in 1 row")):
        parquet.write_table(pa.table({"features": [[1.0, 2], cell, [3.0, 4]]}), tmp_path / "z.parquet")
        with pytest.raises(FewsightError, match=fault):
            load_data(tmp_path / "z.parquet")
    with pytest.raises(FewsightError, match=r"z\.parquet has other columns"):
        load_data(tmp_path)


def test_rows_of_a_mapped_array_are_those_of_the_array(on_disk):
    values = np.random.default_rng(0).normal(size=(4000, 7)).astype(np.float32)
    mapped = large_arrays.stacked(iter(np.array_split(values, 9)), 4000)
    mapped[5] = values[5] = 0
    rows = np.random.default_rng(1).integers(4000, size=3000)
    assert (large_arrays.rows_of(mapped, rows) == values[rows]).all()
    assert (np.concatenate(list(large_arrays.row_pieces(mapped))) == values).all()


def test_more_predictions_than_a_result_holds_go_to_the_file_alone(class_folders, tmp_path, monkeypatch, cli):
    fewsight.compare(class_folders, "pixels", probe="logistic", permutations=0, out=tmp_path / "model")
    shards = write_tars(tmp_path / "shards", jpegs(12), labelled=False)
    expected = fewsight.predict(tmp_path / "model", shards).predictions
    monkeypatch.setattr(limits, "TABLE_ROWS", 5)
    outcome = cli("predict", tmp_path / "model", shards, "--out", tmp_path / "labels.parquet")
    assert outcome.code == 0 and "too many to return" in outcome.err
    assert parquet.read_table(tmp_path / "labels.parquet").to_pylist() == [dict(row) for row in expected]


def test_among_very_many_images_resaved_copies_are_found_and_the_limit_is_stated(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "IMAGES_SEARCHED_BY_KEYPOINTS", 10)
    rng = np.random.default_rng(0)
    pictures = [photograph(rng, 96) for _ in range(30)]
    contents = [encoded(each, "PNG") for each in pictures] + [encoded(each) for each in pictures[:5]]
    result = fewsight.inspect(write_tars(tmp_path, contents, 1, labelled=False))
    pairs = {tuple(sorted(int(path[-9:-4]) for path in paths)) for paths in result.near_duplicates}
    assert pairs == {(row, 30 + row) for row in range(5)}
    assert any("moved, cropped, turned or mirrored is missed" in notice for notice in result.notices)


def test_the_names_of_files_of_features_give_their_splits(tmp_path):
    rng = np.random.default_rng(0)
    for name, count in {"train-00000-of-00001": 30, "test-00000-of-00001": 10}.items():
        columns = {"embedding": rng.normal(size=(count, 8)).tolist(), "label": ["ash", "oak"] * (count // 2)}
        parquet.write_table(pa.table(columns), tmp_path / f"{name}.parquet")
    assert fewsight.inspect(tmp_path).splits == {"train": 30, "test": 10}
    assert fewsight.curate(tmp_path, 5, method="random").pool == 30
