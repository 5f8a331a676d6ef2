"""The table of ``label`` and its history: nothing is lost, and every command reads them."""

import csv
import errno
import io
import shutil
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewsight.core.errors import FewsightError
from fewsight.data.loading import load_images
from fewsight.data.saved_labels import store as store_module
from fewsight.data.saved_labels.history import LabelSettings
from fewsight.data.saved_labels.store import LabelStore
from fewsight.data.saved_labels.table import TableContent, read_table, row_name, table_bytes
from fewsight.data.structure import Structure
from tests.data.samples import by_path, load, write_images
from tests.labelling import HISTORY, TABLE, saved_labels, saved_rows


def save(folder, labels, asked="chosen", settings=None, name=TABLE):
    store = LabelStore(folder / name)
    with store.locked():
        return store.save(
            {path: {"label": label, "asked": asked} for path, label in labels.items()}, settings
        )


def labels_in(folder):
    return LabelStore(folder / TABLE).labels()


def edit(folder, old, new):
    table = folder / TABLE
    assert old in table.read_text("utf-8")
    table.write_text(table.read_text("utf-8").replace(old, new), "utf-8")


@given(st.dictionaries(st.text(min_size=1).map(row_name).filter(bool), st.sampled_from(["=1+1", "é", "a,b"])))
def test_any_path_reads_back_as_it_was_written(tmp_path_factory, labels):
    table = tmp_path_factory.mktemp("table") / TABLE
    content = TableContent({f"{path}.png": {"label": label} for path, label in labels.items()}, "r1-abc")
    table.write_bytes(table_bytes(content))
    assert read_table(table, None).rows == content.rows


def test_a_save_merges_what_a_spreadsheet_changed_added_and_deleted(tmp_path):
    save(tmp_path, {"a.png": "oak", "b.png": "oak", "c.png": "oak"})
    _, a, _, c = (tmp_path / TABLE).read_text().splitlines()
    lines = ["path,label,asked,revision,My note", a.replace("oak", "ash"), f"{c},blurred", "d.png,elm"]
    (tmp_path / TABLE).write_text("\n".join(lines))

    save(tmp_path, {"e.png": "fir"})

    assert saved_labels(tmp_path) == {"a.png": "ash", "c.png": "oak", "d.png": "elm", "e.png": "fir"}
    assert saved_rows(tmp_path)["c.png"]["My note"] == "blurred"


def test_a_spreadsheet_that_stays_open_takes_no_later_label_away(tmp_path):
    save(tmp_path, {"a.png": "oak", "b.png": "oak"})
    in_the_spreadsheet = (tmp_path / TABLE).read_text().replace("a.png,oak", "a.png,ash")
    save(tmp_path, {"b.png": "elm", "c.png": "fir"})

    (tmp_path / TABLE).write_text(in_the_spreadsheet)
    assert labels_in(tmp_path) == {"a.png": "ash", "b.png": "elm", "c.png": "fir"}

    # Saved once more, its old edit does not overrule what the page has said since.
    save(tmp_path, {"a.png": "yew"})
    (tmp_path / TABLE).write_text(in_the_spreadsheet)
    assert labels_in(tmp_path) == {"a.png": "yew", "b.png": "elm", "c.png": "fir"}


@pytest.mark.parametrize("seed", range(5))
def test_saves_and_stale_spreadsheets_in_any_order_keep_the_last_word_on_each_image(tmp_path, seed):
    rng, expected, sheet = np.random.default_rng(seed), {"0.png": "first"}, None
    save(tmp_path, expected)
    for step in range(30):
        path, action = f"{rng.integers(6)}.png", rng.integers(3)
        if action == 0:
            save(tmp_path, {path: f"page {step}"})
            expected[path] = f"page {step}"
        elif action == 1 or sheet is None:
            LabelStore(tmp_path / TABLE).bring_table_up_to_date()
            sheet = saved_rows(tmp_path)
        else:
            LabelStore(tmp_path / TABLE).bring_table_up_to_date()
            sheet.setdefault(path, {"path": path})["label"] = expected[path] = f"sheet {step}"
            with (tmp_path / TABLE).open("w", newline="") as file:
                writer = csv.DictWriter(file, ["path", "label", "asked", "revision"])
                writer.writeheader()
                writer.writerows(sheet.values())
        assert labels_in(tmp_path) == expected


def written_with(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("form", "encoding"),
    [
        (lambda rows: written_with(rows, delimiter=";"), "cp1252"),
        (lambda rows: written_with(rows, delimiter="\t"), "utf-16"),
        (lambda rows: written_with([["My labels"], [], *rows, ["", "", "", ""]]), "utf-8"),
        (lambda rows: written_with([[cell.upper() for cell in rows[0]], *rows[:0:-1]]), "utf-8-sig"),
        (lambda rows: written_with([row[::-1] for row in rows], quoting=csv.QUOTE_ALL), "utf-8"),
        (lambda rows: written_with([row[:2] for row in rows]), "utf-8"),
        (lambda rows: written_with(rows).replace("check", "Checked."), "utf-8"),
        (lambda rows: written_with(rows).replace("day/", "day\\"), "utf-8"),
    ],
    ids=["semicolons", "utf-16", "title", "capitals", "reordered", "two columns", "retyped", "backslashes"],
)
def test_a_table_is_read_however_it_was_saved(tmp_path, form, encoding):
    save(tmp_path, {"day/a.png": "Hêtre pourpré", "day/b.png": "oak"}, "check")
    rows = list(csv.reader((tmp_path / TABLE).read_text("utf-8-sig").splitlines()))
    rows[2][1] = "ash"
    (tmp_path / TABLE).write_bytes(form(rows).encode(encoding))
    assert LabelStore(tmp_path / TABLE).rows == {
        "day/a.png": {"label": "Hêtre pourpré", "asked": "check"},
        "day/b.png": {"label": "ash", "asked": "check"},
    }


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("path,label", "one,two", "has lost its header"),
        ("b.png,ash", "a.png,ash", "an earlier row gives it 'oak'"),
        ("b.png,ash", ",ash", "has a label and no path"),
    ],
)
def test_a_spoilt_table_is_named_and_kept_while_the_history_takes_new_labels(tmp_path, old, new, words):
    save(tmp_path, {"a.png": "oak", "b.png": "ash"})
    store = LabelStore(tmp_path / TABLE)
    edit(tmp_path, old, new)
    spoilt = (tmp_path / TABLE).read_bytes()
    with store.locked():
        store.save({"c.png": {"label": "elm"}})

    assert words in store.table_fault and (tmp_path / TABLE).read_bytes() == spoilt
    with pytest.raises(FewsightError, match=words):
        LabelStore(tmp_path / TABLE)
    (tmp_path / TABLE).unlink()
    assert labels_in(tmp_path) == {"a.png": "oak", "b.png": "ash", "c.png": "elm"}


def test_a_kill_at_any_byte_of_a_save_loses_no_earlier_label(tmp_path):
    save(tmp_path, {"a.png": "oak"})
    table, before = (tmp_path / TABLE).read_bytes(), (tmp_path / HISTORY).stat().st_size
    save(tmp_path, {"b.png": "ash"})
    history = (tmp_path / HISTORY).read_bytes()
    for length in range(before, len(history) + 1):
        (tmp_path / TABLE).write_bytes(table)
        (tmp_path / HISTORY).write_bytes(history[:length])
        save(tmp_path, {"c.png": "elm"})
        whole = {"b.png": "ash"} if length == len(history) else {}
        assert saved_labels(tmp_path) == {"a.png": "oak", "c.png": "elm"} | whole


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_disk_with_room_for_the_history_alone_keeps_the_label(tmp_path, monkeypatch):
    save(tmp_path, {"a.png": "oak"})
    store = LabelStore(tmp_path / TABLE)
    with monkeypatch.context() as patch, store.locked():
        patch.setattr("pathlib.Path.write_bytes", no_space)
        store.save({"b.png": {"label": "ash"}})

    assert store.table_fault and saved_labels(tmp_path) == {"a.png": "oak"}
    assert labels_in(tmp_path) == {"a.png": "oak", "b.png": "ash"}
    store.bring_table_up_to_date()
    assert not store.table_fault and saved_labels(tmp_path) == labels_in(tmp_path)


def test_an_edit_in_the_middle_of_a_save_is_not_replaced(tmp_path, monkeypatch):
    save(tmp_path, {"a.png": "oak"})

    def edited_meanwhile(content):
        edit(tmp_path, "oak", "elm")
        return table_bytes(content)

    with monkeypatch.context() as patch:
        patch.setattr(store_module, "table_bytes", edited_meanwhile)
        save(tmp_path, {"b.png": "ash"})
    assert labels_in(tmp_path) == {"a.png": "elm", "b.png": "ash"}


def test_stores_that_save_at_once_lose_nothing(tmp_path):
    def work(name):
        store = LabelStore(tmp_path / TABLE)
        for number in range(10):
            with store.locked():
                store.save({f"{name}{number}.png": {"label": name}})

    threads = [threading.Thread(target=work, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert saved_labels(tmp_path) == {f"{name}{number}.png": name for name in "abc" for number in range(10)}


def test_undo_leaves_what_has_changed_since(tmp_path):
    save(tmp_path, {"a.png": "oak"})
    revision = save(tmp_path, {"a.png": "ash", "b.png": "ash", "c.png": "ash"})
    edit(tmp_path, "c.png,ash", "c.png,elm")
    store = LabelStore(tmp_path / TABLE)
    with store.locked():
        store.undo(revision)
    assert saved_labels(tmp_path) == {"a.png": "oak", "c.png": "elm"}


def test_saved_labels_override_folders_and_tables_and_are_counted(tmp_path):
    write_images(tmp_path, "oak/a.png", "oak/b.png", "ash/c.png", "ash/d.png")
    (tmp_path / "mine.csv").write_text(
        "path,label\noak/a.png,oak\noak/b.png,oak\nash/c.png,elm\nash/d.png,ash\n"
    )
    save(tmp_path, {"oak/a.png": "ash", "oak/b.png": "OAK", "ash/c.png": "ash"}, "")
    for data in (tmp_path, tmp_path / "mine.csv"):
        images, notices = load(data)
        assert [images.labels[images.paths.index(path)].lower() for path in sorted(images.paths)] == [
            *("ash", "ash", "ash", "oak")
        ]
        assert "Read 3 labels" in notices and "correcting 2" in notices and images.skipped == []


def test_saved_labels_follow_the_images_to_a_part_a_parent_a_list_or_a_moved_folder(tmp_path):
    photos = write_images(tmp_path / "all/photos", "day1/001.png", "day2/001.png", "day2/002.png")
    save(
        photos,
        {"day1/001.png": "oak", "day2/001.png": "ash"},
        settings=LabelSettings(folders_are_classes=False),
    )
    assert load_images(photos).labels == ["oak", "ash", None]
    assert load_images(photos / "day2").labels == ["ash", None]
    assert load_images(tmp_path / "all").labels == ["oak", "ash", None]
    assert load_images(sorted(photos.glob("*/*.png"))).labels == ["oak", "ash", None]
    assert load_images((sorted(photos.glob("*/*.png")), [None, None, "elm"])).labels == ["oak", "ash", "elm"]
    assert load_images(shutil.move(photos, tmp_path / "moved")).labels == ["oak", "ash", None]


def test_a_label_whose_image_is_gone_is_named(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    save(tmp_path, {"a.png": "oak", "old.png": "ash"})
    assert "cannot be used, as the images are not found" in load(tmp_path)[1]


def test_labels_that_were_saved_for_one_column_do_not_reach_another(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "mine.csv").write_text("path,label,colour\na.png,oak,red\nb.png,ash,blue\n")
    save(tmp_path, {"a.png": "green"}, "", name="fewsight-labels.colour.csv")
    images, notices = load(tmp_path)
    assert by_path(images, "labels") == {"a.png": "oak", "b.png": "ash"} and "another --column" in notices
    assert load_images(tmp_path, Structure.of(column="colour")).labels == ["green", "blue"]


def test_the_table_itself_may_be_named_as_data(tmp_path):
    write_images(tmp_path, "a.png", "b.png", "c.png", "d.png")
    save(tmp_path, {"a.png": "oak", "b.png": "ash"})
    save(tmp_path, {"c.png": "ash"}, "check")
    images = load_images(tmp_path / TABLE)
    assert images.labels == ["oak", "ash", "ash"]
    assert images.is_among(images.checks).tolist() == [False, False, True]


def test_a_zipped_folder_keeps_its_saved_labels(tmp_path):
    photos = write_images(tmp_path / "photos", "oak/a.png", "oak/b.png", "ash/c.png")
    save(photos, {"oak/a.png": "ash"}, "")
    archive = shutil.make_archive(tmp_path / "packed", "zip", photos)
    assert by_path(load_images(archive), "labels") == by_path(load_images(photos), "labels")


def test_a_copy_of_the_table_is_named_and_not_read(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    save(tmp_path, {"a.png": "oak", "b.png": "ash"})
    shutil.copy(tmp_path / TABLE, tmp_path / "fewsight-labels - Copy.csv")
    save(tmp_path, {"b.png": ""})
    images, notices = load(tmp_path)
    assert images.labels == ["oak", None] and "fewsight-labels - Copy.csv" in notices


def test_a_renamed_table_still_tells_which_images_were_chosen(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    save(tmp_path, {"a.png": "oak"})
    save(tmp_path, {"b.png": "ash"}, "check")
    (tmp_path / TABLE).rename(tmp_path / "mine.csv")
    (tmp_path / HISTORY).unlink()
    images = load_images(tmp_path)
    assert [images.is_among(each).tolist() for each in (images.chosen, images.checks)] == [
        [True, False],
        [False, True],
    ]
