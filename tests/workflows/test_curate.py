import csv
import mmap
import shutil

import numpy as np
import pytest
from PIL import Image

import fewsight
from fewsight.data.loading import load_data, load_images
from fewsight.workflows.curate import curator
from tests.tiny import make_images


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    """Twenty modes, of which one holds 63%."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("pool") / "skewed.npz"
    modes = np.repeat(np.arange(20), [3240, *[100] * 19])
    features = 3 * rng.normal(size=(20, 32))[modes] + rng.normal(size=(len(modes), 32))
    np.savez(path, features=features.astype(np.float32), labels=modes)
    return path


def test_a_dominant_mode_is_thinned_and_one_hierarchy_serves_every_size(skewed, tmp_path, cli, monkeypatch):
    result = cli(
        "curate", skewed, "--size", 200, "--size", "0.5k", "--out", tmp_path / "a.csv", "--json"
    ).json
    for subset in result["subsets"]:
        assert subset["classes"]["0"] < 0.25 * subset["size"] and len(subset["classes"]) == 20
        assert all(subset[key]["value"] > subset[key]["random_high"] for key in ("vendi", "class_entropy"))
        assert len((tmp_path / f"a-{subset['size']}.csv").read_text().splitlines()) == subset["size"] + 1
    monkeypatch.delattr(curator, "build_hierarchy")
    assert fewsight.curate(skewed, 500).paths == result["paths"]


def test_large_features_are_mapped_and_damage_is_still_noticed(skewed, tmp_path, monkeypatch):
    whole = load_data(skewed)
    monkeypatch.setattr("fewsight.data.io.npz_features._SMALLEST_MAPPED", 0)
    mapped = load_data(skewed)
    assert isinstance(mapped.features.base, mmap.mmap) and np.array_equal(mapped.features, whole.features)
    content = bytearray(skewed.read_bytes())
    content[5000] ^= 1
    (tmp_path / "bad.npz").write_bytes(content)
    with pytest.raises(fewsight.FewsightError, match="CRC"):
        load_data(tmp_path / "bad.npz")


@pytest.mark.parametrize("source", ["folder", "archive", "memory", "features"])
@pytest.mark.first_case
def test_the_table_is_data_wherever_the_pool_came_from(source, class_folders, tmp_path):
    pool = {
        "folder": lambda: class_folders,
        "archive": lambda: shutil.make_archive(tmp_path / "pool", "zip", class_folders),
        "memory": lambda: make_images(36, bands=5),
        "features": lambda: fewsight.embed(class_folders, "pixels", tmp_path / "pool.npz").out,
    }[source]()
    result = fewsight.curate(pool, 9, tmp_path / "deep" / "subset.csv", encoder="pixels")
    original, subset = load_data(pool), load_images(result.subsets[0].out)
    labels = dict(zip(original.content_hashes.tolist(), original.labels, strict=True))
    assert len(subset) == 9 and [labels[digest] for digest in subset.content_hashes.tolist()] == subset.labels
    assert "Vendi" in result.report.read_text("utf-8")


def test_copies_are_groups_not_pairs_and_are_drawn_last(tmp_path):
    rng = np.random.default_rng(0)
    distinct = rng.normal(size=(30, 40))
    features = np.concatenate([distinct, distinct[:5] + 1e-3, np.zeros((5000, 40)), distinct[[0] * 1000]])
    np.savez(tmp_path / "pool.npz", features=features)
    result = fewsight.curate(tmp_path / "pool.npz", [31, 100])
    assert (result.duplicates, result.near_duplicates) == (5999, 5)
    assert len(set(result.paths)) == 100 and any("holds 69" in notice for notice in result.notices)
    assert (
        len(
            np.unique(
                features[[int(path) for path in fewsight.curate(tmp_path / "pool.npz", 31).paths]].round(1),
                axis=0,
            )
        )
        == 31
    )


def test_what_to_label_is_a_table_to_fill_in_that_is_never_overwritten(class_folders, tmp_path, cli):
    files = sorted(class_folders.glob("*/*.png"))
    lines = [f"{file},{'ash' * (index < 4)}" for index, file in enumerate(files)]
    (tmp_path / "pool.csv").write_text("\n".join(["path,label", *lines]))
    command = (
        "curate",
        tmp_path / "pool.csv",
        "--size",
        4,
        "--to-label",
        "--encoder",
        "pixels",
        "--out",
        tmp_path / "next.csv",
    )
    assert cli(*command).code == 0
    with (tmp_path / "next.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["label"] for row in rows] == [""] * 4 and not {row["path"] for row in rows} & set(
        map(str, files[:4])
    )
    (tmp_path / "next.csv").write_text((tmp_path / "next.csv").read_text().replace(".png,,", ".png,oak,", 1))
    assert "has changed since" in cli(*command).err and load_images(tmp_path / "next.csv").classes == ["oak"]


def test_held_out_splits_take_no_part(class_folders, tmp_path):
    shutil.copytree(class_folders, tmp_path / "set" / "train")
    (tmp_path / "set/test/ash").mkdir(parents=True)
    Image.new("RGB", (9, 9)).save(tmp_path / "set/test/ash/t.png")
    result = fewsight.curate(tmp_path / "set", 36, method="stratified")
    assert result.pool == 36 and result.subsets[0].classes == {"ash": 12, "beech": 12, "cedar": 12}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--size", 37), "only 36 images"),
        (("--size", 0), "positive number"),
        (("--size", 2.5), "whole number"),
        (("--size", 5, "--method", "ballanced"), "Did you mean 'balanced'"),
        (("--size", 5, "--set", "levels=[3, 9]"), "must fall"),
        (("--size", 5, "--to-label", "--encoder", "pixels"), "only 0 distinct images have no label"),
    ],
)
def test_what_cannot_be_done_is_refused(options, words, class_folders, tmp_path, cli):
    outcome = cli("curate", class_folders, "--out", tmp_path / "a.csv", *options)
    assert outcome.code == 2 and words in outcome.err and not list(tmp_path.iterdir())


def test_an_empty_pool_is_refused(tmp_path, cli):
    assert "no readable images" in cli("curate", tmp_path, "--size", 1, "--out", tmp_path / "a.csv").err


def test_the_papers_recipe_runs_on_a_small_pool_with_a_notice(class_folders):
    result = fewsight.curate(class_folders, 5, encoder="pixels", recipe="beyond-data-size")
    assert result.levels == [36] * 4 and any("too few distinct" in notice for notice in result.notices)


def test_diversity_names_zero_rows_and_compares_at_equal_sizes(tmp_path, cli):
    np.savez(tmp_path / "a.npz", features=np.vstack([np.eye(5), np.zeros(5)]))
    found = cli("diversity", tmp_path / "a.npz", "--order", "inf", "--json").json
    assert found["vendi"] == pytest.approx(5) and [skip["path"] for skip in found["skipped"]] == ["5"]
    for count in (200, 2000):
        np.savez(tmp_path / f"{count}.npz", features=np.random.default_rng(count).normal(size=(count, 128)))
    few, many, equal = (
        fewsight.diversity(tmp_path / f"{count}.npz", sample=sample)
        for count, sample in ((200, None), (2000, None), (2000, 200))
    )
    assert many.vendi > 1.2 * few.vendi and equal.vendi == pytest.approx(few.vendi, rel=0.02)
    assert equal.low < equal.vendi < equal.high and len(equal.samples) == 10
    assert "only 200" in cli("diversity", tmp_path / "200.npz", "--sample", 201).err
