import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.errors import FewsightError
from fewsight.core.run_folder import claim
from fewsight.data.layouts.folder_names import read_folder_names
from fewsight.data.loading import load_images
from tests.data.samples import by_path, load, pixels_of, reasons, write_images

# Each folder with the label and split of an image in it ("-" for none); then words from the notice.
LAYOUTS = {
    "flat": (". - -", ""),
    "classes": ("cat cat -, dog dog -", ""),
    "one class": ("cat cat -", ""),
    "numbers": ("0 0 -, 007 007 -, 7 7 -", ""),
    "container": ("images - -", ""),
    "wrapped": ("pets/v2/cat cat -, pets/v2/dog dog -", ""),
    "container in each class": ("cat/images cat -, dog/images dog -", ""),
    "splits": ("train/cat cat train, train/dog dog train, test/dog dog test", ""),
    "wrapped splits": ("pets/train/cat cat train, pets/val/cat cat val", ""),
    "train alone": ("train/cat cat train, train/dog dog train", ""),
    "flat splits": ("train - train, test - test", ""),
    "unlabelled test": ("train/cat cat train, train/dog dog train, test/images - test", ""),
    "usual names": ("Training/a a train, VALID/a a val, testing/a a test", "VALID as val"),
    "sets": ("training_set/a a train, TestSet/a a test", "TestSet as test"),
    "prefixed": (
        "seg_train/seg_train/a a train, seg_test/seg_test/a a test, seg_pred/seg_pred - -",
        "seg_pred",
    ),
    "splits in classes": ("cat/train cat train, cat/test cat test, dog/train dog train", ""),
    "a class called train": ("train train -, bus bus -", ""),
    "a class called train in a split": (
        "train/train train train, train/bus bus train, test/train train test, test/bus bus test",
        "",
    ),
    "a class called test in a split": ("train/test test train, train/control control train", ""),
    "valid and invalid": ("valid valid -, invalid invalid -", ""),
    "classes that mention splits": ("bullet_train bullet_train -, test_tube test_tube -", ""),
    "case across splits": ("train/Cat Cat train, test/cat Cat test", "'Cat' = 'cat'"),
    "letters": ("train/A A train, test/a a test", ""),
    "unlabelled pool": ("cat cat -, dog dog -, unlabeled - -", ""),
    "pool beside splits": ("train/cat cat train, test/cat cat test, extra - -", "extra"),
    "loose images": ("cat cat -, dog dog -, . - -", "outside the class folders"),
    "a subfolder": ("cat cat -, cat/more cat -, dog dog -", "subfolders"),
    "classes in batches": ("2023/rome rome -, 2023/oslo oslo -, 2024/rome rome -", "are batches"),
    "views": ("ash/top - -, ash/side - -, oak/top - -, oak/side - -", "several folders deep"),
    "lettered patients": ("a/patientA a -, a/patientB a -, b/patientA b -, b/patientB b -", "too few"),
    "classes in patients": ("p1/0 0 -, p1/1 1 -, p2/0 0 -, p2/1 1 -", "are groups"),
    "missing as a folder": ("0 0 -, 1 1 -, -1 - -, NA - -", "taken as unlabelled"),
    "one name in every class": ("cat/raw cat -, dog/raw dog -", "subfolders"),
    "uneven": ("a - -, b/c - -, b/d/e - -", "several folders deep"),
    "dates": ("2024-05-01 - -, 20240502 - -", "dates"),
    "camera": ("DCIM/100CANON - -, DCIM/101CANON - -", "batches"),
    "batches": ("batch_1 - -, batch_2 - -", "batches"),
    "a class called image": ("image image -, table table -, text text -", ""),
    "one deep folder": ("phone/DCIM/Camera - -", "several folders deep"),
    "repeated split names": ("train/train - train, test/test - test", ""),
    "a logo beside a wrapper": (". - -, pets/train/cat cat train, pets/test/cat cat test", "top folder"),
    "splits among many": ("train/a a train, test/a a test, x - -, y - -, z - -", "no split"),
    "labelled and not": ("labelled/cat cat -, labelled/dog dog -, unlabelled - -", ""),
    "images and masks": ("images - -, masks - -", "only one"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    described, word = LAYOUTS[layout]
    expected = {
        f"{folder}/a.png".removeprefix("./"): tuple(None if value == "-" else value for value in values)
        for folder, *values in map(str.split, described.split(", "))
    }
    images, notices = load(write_images(tmp_path, *expected))
    assert by_path(images, "labels", "splits") == expected
    assert word in notices if word else not notices
    assert all(np.array_equal(images.read(index), pixels_of(path)) for index, path in enumerate(images.paths))


def test_litter_and_our_own_output_are_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSIGHT_CACHE", str(tmp_path / "cache"))
    write_images(tmp_path, "cache/archives/a.png")
    litter = [
        "cat/._a.png",
        "__MACOSX/cat/a.png",
        ".git/x.png",
        "cat/Thumbs.db",
        "cat/.ipynb_checkpoints/a.png",
    ]
    with claim(tmp_path / "out", "inspect", {}):
        write_images(tmp_path, "cat/a.png", "dog/a.png", "out/figure.png", *litter)
    images, notices = load(tmp_path)
    assert (images.paths, images.skipped, notices) == (["cat/a.png", "dog/a.png"], [], "")
    with pytest.raises(FewsightError, match="output folder"):
        load_images(tmp_path / "out")


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_images(tmp_path, "data/cat/a.png", "elsewhere/a.png")
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/up").symlink_to("..")
    images = load_images(tmp_path / "data")
    assert images.labels == ["cat", "dog"]
    assert "folder above" in reasons(images)["cat/up"]


def test_a_class_whose_files_are_all_unreadable_shifts_no_label(tmp_path):
    write_images(tmp_path, "ash/a.png", "beech/a.png", "cedar/a.png")
    (tmp_path / "beech/a.png").write_bytes(b"")
    assert by_path(load_images(tmp_path), "labels") == {"ash/a.png": "ash", "cedar/a.png": "cedar"}


def test_missing_empty_and_unknown_data(tmp_path):
    for data, cause in (
        (tmp_path / "no", "does not exist"),
        ("", "does not exist"),
        (tmp_path, "no readable images"),
    ):
        with pytest.raises(FewsightError, match=cause):
            load_images(data)
    (tmp_path / "a.pdf").write_text("%PDF-1.4")
    with pytest.raises(FewsightError, match="not a kind of file"):
        load_images(tmp_path / "a.pdf")


def test_names_for_result_rows(tmp_path):
    write_images(tmp_path, "pets/test/cat/a.png")
    assert [load_images(tmp_path / name).name for name in ("pets", "pets/test")] == ["pets", "pets/test"]


WORDS = [
    "train",
    "test",
    "Val",
    "seg_train",
    "seg_test",
    "cat",
    "dog",
    "images",
    "unlabeled",
    "2024-01-01",
    "é",
]


@given(st.lists(st.lists(st.sampled_from(WORDS), max_size=4), max_size=8), st.randoms())
def test_any_tree_gives_labels_from_each_images_own_path_in_any_order(trees, random):
    paths = ["/".join([*folders, f"{number}.png"]) for number, folders in enumerate(trees)]
    named = read_folder_names(paths)
    assert all(label in (None, *folders) for label, folders in zip(named.labels, trees, strict=True))
    shuffled = random.sample(paths, len(paths))
    again = read_folder_names(shuffled)
    assert {*zip(paths, *named[:2], strict=True)} == {*zip(shuffled, *again[:2], strict=True)}
