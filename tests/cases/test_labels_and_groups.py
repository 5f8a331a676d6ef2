"""Labels, groups and splits follow one set of rules, whether they come from tables, arrays or objects."""

import os
import subprocess
import sys
import unicodedata

import numpy as np
import openpyxl
import pytest
import torch
from openpyxl.styles import PatternFill

import fewsight
from tests.data.samples import noise, write_images

sweep = pytest.mark.sweep


def names(count):
    return [f"{number:02}.png" for number in range(count)]


def write_table(path, files, **columns):
    rows = zip(files, *columns.values(), strict=True)
    lines = [",".join(["path", *columns]), *(",".join(map(str, row)) for row in rows)]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def as_folder(root, **columns):
    files = names(len(next(iter(columns.values()))))
    write_table(write_images(root, *files) / "meta.csv", files, **columns)
    return root


def as_items(_, **columns):
    rows = zip(*columns.values(), strict=True)
    return [{"image": noise(seed), **dict(zip(columns, row, strict=True))} for seed, row in enumerate(rows)]


def as_features(root, **columns):
    plurals = {"label": "labels", "group": "groups", "split": "splits"}
    arrays = {plurals.get(title, title): np.array(values) for title, values in columns.items()}
    count = len(next(iter(columns.values())))
    np.savez(root / "a.npz", features=np.random.default_rng(0).normal(size=(count, 4)), **arrays)
    return root / "a.npz"


every_source = pytest.mark.parametrize("source", [as_folder, as_items, as_features])


def outcome(data):
    """What inspect finds, or else its error as text."""
    try:
        return fewsight.inspect(data)
    except fewsight.FewsightError as error:
        return str(error)


@every_source
def test_minus_one_on_most_rows_is_missing(tmp_path, source):
    found = fewsight.inspect(source(tmp_path, label=[0, 1] + [-1] * 8, group=[1, 2] + [-1] * 8))
    assert (found.classes, found.unlabelled, found.groups) == ({"0": 1, "1": 1}, 8, 2)


@pytest.mark.parametrize(
    "mark", ["NA", *(pytest.param(mark, marks=sweep) for mark in ("N/A", "-", "<NA>", "nan", "#N/A", "−1"))]
)
@every_source
def test_a_mark_for_nothing_is_missing_in_every_column(tmp_path, source, mark):
    data = source(tmp_path, label=["ash", mark, mark], group=["p", mark, mark], split=["test", mark, mark])
    found = outcome(data)
    assert not isinstance(found, str), found
    assert (found.classes, found.groups, found.splits.get("test")) == ({"ash": 1}, 1, 1)


@pytest.mark.parametrize(
    "classes", [("-1", "1"), ("-1", "+1"), ("none", "mild"), ("-", "+"), ("-2", "-1", "0"), ("Na", "K")]
)
def test_classes_that_look_like_marks_stay(tmp_path, classes):
    assert set(fewsight.inspect(as_folder(tmp_path, label=classes)).classes) == set(classes)


def test_tables_that_agree_are_merged(tmp_path):
    root = as_folder(tmp_path, label=["a", "a", "b", "b"], patient=[1, 1, 2, 2])
    write_table(root / "meta - Copy.csv", names(3), label=["a", "", "b"], patient=[1, 1, 2])
    write_table(root / "parts.csv", names(4), split=["train", "train", "test", "test"])
    found = fewsight.inspect(root)
    assert (found.classes, found.groups, found.splits) == ({"a": 2, "b": 2}, 2, {"train": 2, "test": 2})


@pytest.mark.parametrize("column", ["label", "patient"])
def test_tables_that_disagree_stop(tmp_path, column):
    root = as_folder(tmp_path, label=["a", "b"], patient=["a", "b"])
    write_table(root / "meta - Copy.csv", names(2), **{column: ["a", "c"]})
    assert "'c' in row 3 of meta - Copy.csv and 'b' in row 3 of meta.csv" in str(outcome(root))


@pytest.mark.parametrize(
    ("name", "content"), [("meta.xls", b"\xd0\xcf\x11\xe0"), ("more.csv", b'path,patient\n"00.png,1\n')]
)
def test_an_unreadable_table_that_may_hold_groups_stops(tmp_path, name, content):
    (as_folder(tmp_path, label=["a", "b"]) / name).write_bytes(content)
    assert f"{name} may hold labels or groups, and cannot be read" in str(outcome(tmp_path))


def test_tables_about_other_things_stop_nothing(tmp_path):
    write_images(tmp_path, "0/a.png", "1/b.png")
    (tmp_path / "costs.csv").write_text('item,price\n"lens,12\n')
    (tmp_path / "legend.csv").write_text("id,label\n0,ash\n1,oak\n")
    (tmp_path / "empty.csv").write_text("")
    write_images(tmp_path, "1/a.png")
    (tmp_path / "sizes.csv").write_text("filename,width\na.png,8\n")
    (tmp_path / "credits.json").write_text('{"a.png": "Ann"}')
    assert fewsight.inspect(tmp_path).classes == {"0": 1, "1": 2}


def test_a_table_of_broader_kinds_leaves_the_class_folders(tmp_path):
    write_images(tmp_path, "ash/a.png", "oak/a.png", "rose/a.png")
    (tmp_path / "kinds.csv").write_text("name,category\nash,tree\noak,tree\nrose,shrub\n")
    assert list(fewsight.inspect(tmp_path).classes) == ["ash", "oak", "rose"]


def test_an_image_in_the_tables_of_two_splits_is_held_out(tmp_path):
    write_images(tmp_path, *names(4))
    write_table(tmp_path / "train.csv", names(3), label="abb")
    write_table(tmp_path / "test.csv", names(4)[2:])
    assert fewsight.inspect(tmp_path).splits == {"train": 2, "test": 2}


@every_source
def test_every_subject_column_joins_images(tmp_path, source):
    # The chain runs through the first four. Patient 1 has nothing to do with group 1.
    data = source(tmp_path, group=[5, 6, 6, 7, 1, 8], patient=[1, 1, 2, 2, 3, 4])
    assert fewsight.inspect(data).groups == 3


@pytest.mark.parametrize(
    "title",
    [
        "participant_id",
        *(pytest.param(title, marks=sweep) for title in ("donor", "Case No.", "anon_patient_id", "MouseID")),
    ],
)
def test_more_titles_name_a_subject(tmp_path, title):
    assert fewsight.inspect(as_folder(tmp_path, **{title: ["x", "x", "y"]})).groups == 2


@pytest.mark.parametrize(
    "other", [{"group": ["treated"] * 6 + ["control"] * 6}, {"lesion_no": [1, 2] * 6}], ids=["arm", "counter"]
)
def test_a_category_or_a_counter_does_not_join_all_patients(tmp_path, other):
    assert fewsight.inspect(as_folder(tmp_path, patient=np.repeat(range(6), 2), **other)).groups == 6


def test_a_patient_typed_once_applies_to_the_block(tmp_path):
    root = as_folder(tmp_path, patient=["p1", "", "", "p2", "", "NA", ""])
    fewsight.embed(root, "pixels", tmp_path / "a.npz")
    assert np.load(tmp_path / "a.npz")["groups"].tolist() == ["p1", "p1", "p1", "p2", "p2", "", ""]


@pytest.mark.parametrize(("first", "second"), [("P-01", "p1"), ("007", "7"), ("ann", "Ann")])
def test_one_subject_spelled_in_two_ways_in_two_tables(tmp_path, first, second):
    write_images(tmp_path, *names(3))
    write_table(tmp_path / "monday.csv", names(3)[:2], patient=[first, "other"])
    write_table(tmp_path / "friday.csv", names(3)[2:], subject_id=[second])
    assert fewsight.inspect(tmp_path).groups == 2


@pytest.mark.parametrize(
    "columns",
    [
        {"is_test": [False, False, True]},
        pytest.param({"is_training_image": [1, 1, 0]}, marks=sweep),
        pytest.param({"holdout": ["no", "no", "yes"]}, marks=sweep),
        pytest.param({"train": [1, 1, 0], "test": [0, 0, 1]}, marks=sweep),
        pytest.param({"usage": ["Training", "Training", "Test"]}, marks=sweep),
    ],
)
@every_source
def test_a_flag_is_the_split(tmp_path, source, columns):
    assert fewsight.inspect(source(tmp_path, label=[0, 1, 1], **columns)).splits == {"train": 2, "test": 1}


@pytest.mark.parametrize("data", [".", "book.xlsx"])
def test_sheets_called_train_and_test_are_the_split(tmp_path, data):
    write_images(tmp_path, *names(3))
    book = openpyxl.Workbook()
    book.active.append(["name", "class"])
    book.active.append(["Ann", "author"])
    for title, files in (("Train", names(3)[:2]), ("Test", names(3)[2:])):
        sheet = book.create_sheet(title)
        for row in (["file", "label"], *([file, "ash"] for file in files)):
            sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    found = outcome(tmp_path / data)
    assert not isinstance(found, str), found
    assert (found.splits, found.classes) == ({"train": 2, "test": 1}, {"ash": 3})


@pytest.mark.parametrize("key", ["target", "class", "y"])
def test_a_key_that_is_the_label_is_read(key):
    assert fewsight.inspect(as_items(None, **{key: ["ash", "oak"]})).classes == {"ash": 1, "oak": 1}


class NumberedFolders(list):
    """As an ImageFolder whose numbers were set to the folders' values."""

    classes = sorted(map(str, range(12)))
    class_to_idx = {name: int(name) for name in classes}  # noqa: RUF012


def test_labels_are_named_by_class_to_idx():
    found = fewsight.inspect(NumberedFolders([(noise(0), 2), (noise(1), 2), (noise(2), 11)]))
    assert found.classes == {"2": 2, "11": 1}


def test_one_tensor_of_three_bands_is_one_image():
    planes = noise(0, (3, 8, 10))
    found = fewsight.inspect(torch.tensor(planes))
    assert (found.images, found.bands) == (1, 3)
    assert fewsight.inspect((torch.tensor(planes), [0, 1, 0])).images == 3
    assert fewsight.inspect(planes).images == 3
    assert fewsight.inspect(planes[:1] // np.uint8([[[1]], [[2]], [[3]]])).images == 1


@pytest.mark.parametrize(("on_disk", "written"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_an_absolute_path_in_another_unicode_form(tmp_path, on_disk, written):
    write_images(tmp_path, unicodedata.normalize(on_disk, "forêt/é.png"), "lists/a.png")
    files = [f"{tmp_path}/{unicodedata.normalize(written, 'forêt/é.png')}", f"{tmp_path}/lists/a.png"]
    assert fewsight.inspect(write_table(tmp_path / "lists/labels.csv", files)).images == 2
    assert fewsight.inspect(files).images == 2


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no backslash in a name")
def test_a_backslash_in_a_name_survives_curate(tmp_path):
    root = write_images(tmp_path / "photos", "a\\b.png", "c.png", "d.png")
    fewsight.curate(root, 3, tmp_path / "subset.csv", method="random")
    assert fewsight.inspect(tmp_path / "subset.csv").images == 3
    write_table(root / "labels.csv", ["a\\b.png"], label=["ash"])
    assert fewsight.inspect(root).classes == {"ash": 1}


def test_a_coloured_cell_at_the_end_of_a_sheet(tmp_path):
    book = openpyxl.Workbook()
    for row in (["path", "label"], *([file, "ash"] for file in names(5))):
        book.active.append(row)
    book.active["J1048576"].fill = PatternFill("solid", fgColor="FFFF00")
    book.save(write_images(tmp_path, *names(5)) / "labels.xlsx")
    assert getattr(outcome(tmp_path / "labels.xlsx"), "classes", None) == {"ash": 5}


@pytest.mark.parametrize("traces", ["all", "no ledger", "none"])
def test_a_subset_in_the_folder_never_displaces_the_labels(tmp_path, traces):
    root = as_folder(tmp_path, label=["a", "b"] * 3, patient=[1, 2, 3] * 2)
    fewsight.curate(root, 4, root / "subset.csv", method="random")
    for pattern in {"all": [], "no ledger": [".*"], "none": [".*", "*.html"]}[traces]:
        for trace in root.glob(pattern):
            trace.unlink()
    write_table(root / "meta.csv", names(6), label=["c", "d"] * 3, patient=[1, 2, 3] * 2)
    found = fewsight.inspect(root)
    assert (found.classes, found.groups) == ({"c": 3, "d": 3}, 3)


def test_predictions_are_passed_over_and_a_filled_round_adds_its_labels(tmp_path):
    root = as_folder(tmp_path, label=["a", "b", "", ""])
    write_table(root / "subset.csv", [root / "00.png"], label=["a"])
    write_table(root / "round.csv", [root / "02.png"], label=["b"], group=[""], note=[""])
    write_table(root / "out.csv", names(4), label=["z"] * 4, probability=[1] * 4, unfamiliar=[False] * 4)
    book = openpyxl.Workbook()
    for row in (["path", "label", "probability", "unfamiliar"], ["03.png", "z", 1, False]):
        book.active.append(row)
    book.save(root / "out.xlsx")
    assert fewsight.inspect(root).classes == {"a": 1, "b": 2}


def test_names_are_stored_in_the_c_locale_as_in_any(tmp_path):
    folders = write_images(tmp_path / "folders", "Forêt/é.png", "湖/a.png")
    table = write_table(tmp_path / "labels.csv", ["folders/Forêt/é.png"], label=["湖"])
    program = (
        "import sys, fewsight\nfor data in sys.argv[1:]: print(ascii(sorted(fewsight.inspect(data).classes)))"
    )
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", program, folders, table]
    printed = subprocess.run(command, env=ascii_only, capture_output=True, text=True, check=False)
    assert printed.stdout.splitlines() == [ascii(["Forêt", "湖"]), ascii(["湖"])], printed.stderr
