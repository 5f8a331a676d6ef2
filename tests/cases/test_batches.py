"""Plates, days and sites: how they are found, the score on a new one, and labels that they give away."""

import numpy as np
import pytest
from scipy import stats

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.data.loading import load_data, load_images
from fewsight.data.structure import Structure
from fewsight.evaluation.column_baseline import association_p
from tests.pictures import photograph
from tests.specimens import plates, save, write_photos, write_table


def test_the_level_that_recurs_is_the_class_and_its_parent_the_batch(tmp_path):
    sites = ("hill", "lake", "wood")
    write_photos(
        tmp_path,
        [f"{site}/{kind}/IMG_{at}.JPG" for site in sites for kind in ("elk", "fox") for at in range(3)],
    )
    found = fewsight.inspect(tmp_path)
    assert (found.classes, found.batches) == ({"elk": 9, "fox": 9}, dict.fromkeys(sites, 6))
    assert found.levels == {"batch": "3 batches of 6 images, by the folder"}


def test_the_batch_is_found_by_its_title_or_named():
    features, columns = plates(np.random.default_rng(0), [0.5] * 4)
    columns["Imaging date"] = [f"2024-05-0{1 + row // 24} 10:{row:02}" for row in range(48)]
    columns["operator"] = ["Ada", "Bo", "Cy"] * 16

    def batches(name=None):
        return set(load_data((features, columns), Structure.of(batch=name)).batches)

    assert (batches(), batches("Operator"), batches("none")) == (
        {"P0", "P1", "P2", "P3"},
        {"Ada", "Bo", "Cy"},
        {None},
    )
    del columns["plate"]
    assert batches() == {"2024-05-01", "2024-05-02"}
    with pytest.raises(FewsightError, match="Did you mean 'operator'"):
        batches("oprator")


def write_two_plates(root):
    """Write a plate of each class. They differ only in gain."""
    rng = np.random.default_rng(0)
    rows = [
        (f"{row}.png", ("ko", "wt")[row % 2], f"P{row % 2}", f"2024-05-0{1 + row % 2}") for row in range(40)
    ]
    for row, (name, *_) in enumerate(rows):
        save(root / name, photograph(rng, 24) // 4 + np.uint8(120 * (row % 2)))
    return write_table(root / "labels.csv", "path,label,plate,date", rows)


def test_a_plate_for_each_class_is_no_finding(tmp_path):
    table = write_two_plates(tmp_path / "data")
    fewsight.embed(table, "pixels", tmp_path / "features.npz")
    for data, encoder in ((table, "pixels"), (tmp_path / "features.npz", None)):
        result = fewsight.compare(data, encoder, permutations=99, out=tmp_path / str(encoder))
        assert result.verdict == "confounded" and "confounded with the column 'plate'" in result.summary
    assert any(
        "'plate' alone predicted" in each for each in fewsight.predict(tmp_path / "pixels", table).notices
    )
    assert "confounded with the column 'plate'" in fewsight.evaluate(table, "pixels").summary
    assert b"2024-05" not in (tmp_path / "features.npz").read_bytes()


def test_any_unused_column_can_be_the_confound_unless_it_restates_the_label():
    features, columns = plates(np.random.default_rng(0), [0, 1], per_plate=20)
    cells = columns.pop("plate")
    ages = [20 + row for row in range(40)]
    for title, column, verdict in (
        ("stain", cells, "confounded"),
        ("age", ages, "confounded"),
        ("class_id", cells, "signal"),
        ("is_ko", cells, "signal"),
    ):
        result = fewsight.compare((features, columns | {title: column}), permutations=99)
        assert result.verdict == verdict and (f"'{title}'" in result.summary) == (verdict == "confounded")


def test_a_new_site_is_scored_beside_the_known_ones():
    # Each site shows the classes in a way of its own, which says nothing about any other site.
    rng = np.random.default_rng(0)
    site, y = np.repeat(np.arange(6), 20), np.tile([0, 1], 60)
    features = rng.normal(size=(120, 40)) + rng.normal(size=(6, 2, 40))[site, y]
    result = fewsight.compare((features, {"label": y, "site": site}), probe="logistic", permutations=99)
    known = next(row for row in result.chosen.results if row.metric == "accuracy")
    (new,) = result.batch_scores
    assert known.low > 0.8 and new.value < 0.7 and new.low < 0.5 < new.high
    assert f"On a new site, by holding out whole ones, it scores {new.value:.1%}" in result.summary


def test_batches_of_one_class_stay_whole_and_more_of_them_are_asked_for():
    data = plates(np.random.default_rng(1), [0, 1] * 3)
    assert len(set(load_data(data).group_ids())) == 6
    result = fewsight.compare(data, permutations=199)
    assert result.verdict == "too few" and "Add more plates: there are 6" in result.summary
    features, columns = data
    by_slide = fewsight.compare(
        (features, {"label": columns["label"], "slide": columns["plate"]}), permutations=199
    )
    assert "Add more slides" in by_slide.summary and "smallest class" not in by_slide.summary


def test_folders_of_classes_under_other_names_are_no_batches(tmp_path):
    rows = [
        (f"{folder}/{at}.png", label)
        for folder, label in (("chien", "dog"), ("chat", "cat"))
        for at in range(6)
    ]
    write_photos(tmp_path, [path for path, _ in rows])
    assert load_images(write_table(tmp_path / "labels.csv", "path,label", rows)).batch_title is None


def test_the_association_of_a_column_is_pearsons_test_on_groups():
    rng = np.random.default_rng(0)
    cells, labels = rng.choice(["a", "b", "c"], 60).astype(object), rng.integers(2, size=60)
    expected = stats.chi2_contingency(stats.contingency.crosstab(cells, labels).count).pvalue
    assert association_p(cells, labels, np.arange(60)) == pytest.approx(expected)
    assert association_p(*(each.repeat(5) for each in (cells, labels, np.arange(60)))) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("name", "batches"),
    [
        ("{kind}/Plate{plate}_A0{number}_s1_w1.tif", {"Plate0": 4, "Plate1": 4}),
        ("{kind}/BR007{plate}_A0{number}_s1_w1.tif", {"BR0070": 4, "BR0071": 4}),
        ("{kind}/part{number}_lot-{plate}.png", {"lot-0": 4, "lot-1": 4}),
        ("{kind}/{kind}_A0{number}_s1_w1.tif", {}),
        ("{kind}/pilot{plate}_{number}.png", {}),
    ],
)
def test_a_batch_is_found_in_the_names_unless_they_spell_the_label(tmp_path, name, batches):
    names = [name.format(kind=("ko", "wt")[plate], plate=plate, number=at) for plate, at in np.ndindex(2, 4)]

    assert fewsight.inspect(write_photos(tmp_path, names)).batches == batches
