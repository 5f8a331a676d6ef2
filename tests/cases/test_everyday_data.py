"""Ordinary data near the edge of a rule are read as their owners mean them."""

import csv
import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

import fewsight
from tests.data.samples import noise, write_images
from tests.labelling import labelling
from tests.pictures import striped


def fill_in(table, label):
    with table.open(newline="") as file:
        header, *rows = csv.reader(file)
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([header, *([row[0], label, *row[2:]] for row in rows)])


@pytest.fixture
def tiles(tmp_path):
    for number in range(2):
        Image.fromarray(striped(np.random.default_rng(number), 0, 48)).save(tmp_path / f"scene{number}.png")
    return fewsight.tile(sorted(tmp_path.glob("scene*.png")), 16, tmp_path / "tiles") and tmp_path / "tiles"


@pytest.mark.sweep
def test_two_labels_in_each_subject_give_no_more_findings_than_promised(tmp_path):
    findings = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        # Eight patients with two eyes, each photographed five times. The eyes' labels are arbitrary.
        features = rng.normal(size=(16, 4)).repeat(5, axis=0) + 0.05 * rng.normal(size=(80, 4))
        labels = np.tile(["healthy", "sick"], 8).repeat(5)
        np.savez(tmp_path / "eyes.npz", features=features, labels=labels, groups=np.arange(8).repeat(10))
        result = fewsight.compare(tmp_path / "eyes.npz", probe="logistic", permutations=39)
        findings += result.verdict == "signal"
    assert findings <= 2


def test_a_real_difference_inside_each_subject_is_found(tmp_path):
    rng = np.random.default_rng(0)
    is_sick = np.tile([0] * 7 + [1] * 3, 10)
    features = rng.normal(size=(100, 4)) + 2 * is_sick[:, None]
    np.savez(tmp_path / "eyes.npz", features=features, labels=is_sick, groups=np.arange(10).repeat(10))
    assert fewsight.compare(tmp_path / "eyes.npz", probe="logistic", permutations=99).verdict == "signal"


@pytest.mark.parametrize(
    "subfolders", [["ko/mouse1", "ko/mouse3", "wt/mouse0", "wt/mouse2"], ["ko/01", "ko/02", "wt/01", "wt/02"]]
)
def test_two_animals_in_each_class_are_four_groups(tmp_path, subfolders):
    write_images(tmp_path, *(f"{folder}/{number}.png" for folder in subfolders for number in range(3)))
    assert fewsight.inspect(tmp_path).groups == 4


def test_a_group_column_that_repeats_the_class_is_a_studys_arm(tmp_path):
    files = [f"{arm}/{number}.png" for arm in ("control", "treated") for number in range(4)]
    write_images(tmp_path, *files)
    (tmp_path / "meta.csv").write_text("file,group\n" + "".join(f"{file},{file[:7]}\n" for file in files))
    assert fewsight.inspect(tmp_path).groups == 0


def test_a_dash_among_staining_scores_is_the_negative_class():
    scores = ["-", "1+", "2+", "3+"]
    assert list(fewsight.inspect(([noise(seed) for seed in range(4)], scores)).classes) == scores


def test_one_hot_rows_are_labels():
    images = np.stack([noise(seed) for seed in range(6)])
    assert fewsight.inspect((images, np.eye(3)[[0, 1, 1, 2, 2, 2]])).classes == {"0": 1, "1": 2, "2": 3}
    assert fewsight.inspect((images, np.tri(6, 3))).task == "multilabel"


def test_signed_and_unsigned_files_of_one_kind_of_picture_stop_the_command(tmp_path):
    for number in range(12):
        values = striped(np.random.default_rng(number), 0, 16).astype(np.uint16) * 256
        stored = (values.astype(np.int32) - 32760).astype(np.int16) if number % 2 else values
        tifffile.imwrite(tmp_path / f"{number}.tif", stored, photometric="rgb")
    with pytest.raises(fewsight.FewsightError, match="same type and units"):
        fewsight.inspect(tmp_path)


def test_a_round_of_labels_may_lie_in_a_subfolder_of_tiles(tiles, tmp_path):
    fewsight.curate(tiles, 4, tiles / "rounds/first.csv", encoder="pixels", to_label=True)
    fill_in(tiles / "rounds/first.csv", "field")
    assert fewsight.inspect(tiles).classes == {"field": 4}
    Image.fromarray(striped(np.random.default_rng(9), 1, 48)).save(tmp_path / "scene0.png")
    with pytest.raises(fewsight.FewsightError, match="no longer gives the tiles"):
        fewsight.tile(sorted(tmp_path.glob("scene*.png")), 16, tiles)


def test_tiles_that_were_labelled_on_the_page_are_not_cut_again(tiles, tmp_path):
    with labelling(tiles) as user:
        user.answer(lambda _: "field")
    Image.fromarray(striped(np.random.default_rng(9), 1, 48)).save(tmp_path / "scene0.png")
    with pytest.raises(fewsight.FewsightError, match=r"any labels in fewsight-labels\.csv"):
        fewsight.tile(sorted(tmp_path.glob("scene*.png")), 16, tiles)


@pytest.mark.parametrize("with_its_name", [True, False])
def test_zipped_tiles_are_read_as_their_folder_is(tiles, tmp_path, with_its_name):
    place = (tmp_path, "tiles") if with_its_name else (tiles,)
    archive = shutil.make_archive(tmp_path / "packed", "zip", *place)
    packed, unpacked = fewsight.inspect(archive), fewsight.inspect(tiles)
    assert (packed.images, packed.classes, packed.groups) == (18, {}, unpacked.groups)


def test_a_subset_does_not_bring_back_labels_that_were_withdrawn(tmp_path):
    write_images(tmp_path, *(f"{number}.png" for number in range(8)))
    fewsight.curate(tmp_path, 3, tmp_path / "round.csv", encoder="pixels", to_label=True)
    fill_in(tmp_path / "round.csv", "oak")
    fewsight.curate(tmp_path, 8, tmp_path / "subset.csv", method="random")
    fill_in(tmp_path / "round.csv", "")
    assert fewsight.inspect(tmp_path).classes == {}
