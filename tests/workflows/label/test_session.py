"""Labelling through the server, as the page does."""

import errno
import io
import json
import signal
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

import fewsight
from fewsight.data.loading import load_images
from fewsight.workflows.label.pictures import brightening_curve
from tests.data.samples import by_path, load, write_images
from tests.dicom_files import write_dicom
from tests.labelling import (
    HISTORY,
    KINDS,
    TABLE,
    Refusal,
    kind_of,
    labelling,
    labelling_process,
    saved_labels,
    saved_rows,
    write_pool,
)


@pytest.fixture
def pool(tmp_path):
    return write_pool(tmp_path / "pool")


def paths_of(screen):
    return [card["path"] for card in screen["cards"]]


def content_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_folder_is_labelled_until_the_page_says_to_stop(tmp_path):
    write_pool(tmp_path, 240)
    with labelling(tmp_path) as user:
        screens = []
        while not user.ask("progress")["can_stop"]:
            screens.append(user.answer())
    first, second, checks, *_ = screens

    assert [screen["kind"] for screen in screens] == ["next", "next", "checks"] * 2
    assert not any("suggestion" in card for card in first["cards"] + checks["cards"])
    assert [card["suggestion"] for card in second["cards"]] == [[kind_of(path)] for path in paths_of(second)]
    assert {path: row["asked"] for path, row in saved_rows(tmp_path).items()} == {
        path: {"next": "chosen", "checks": "check"}[screen["kind"]]
        for screen in screens
        for path in paths_of(screen)
    }
    assert user.result.saved == 120 and user.result.progress.checks == 40
    assert "100% (91% to 100%)" in user.result.summary


def test_what_is_only_shown_or_suggested_is_not_stored(pool):
    before = content_of(pool)
    with labelling(pool) as user:
        user.ask("screen")
    assert content_of(pool) == before and "Nothing was saved" in user.result.summary
    with labelling(pool) as user:
        answered = user.answer()
        assert "suggestion" in user.ask("screen")["cards"][0]
    assert [*saved_rows(pool)] == paths_of(answered)


def test_label_quit_reopen_and_add_a_class(pool):
    with labelling(pool) as user:
        first = user.answer()
        user.ask("add-class", name="unused")
        classes = user.classes()
    with labelling(pool) as user:
        second = user.answer(lambda _: "aphid")
        assert list(user.classes().items()) == [*classes.items(), ("aphid", 20)]
    expected = {path: kind_of(path) for path in paths_of(first)} | dict.fromkeys(paths_of(second), "aphid")
    assert len(expected) == 40 and saved_labels(pool) == expected


def test_equal_names_in_two_folders_keep_their_own_labels(tmp_path):
    write_images(tmp_path, "day1/001.jpg", "day2/001.jpg")
    labels = {"day1/001.jpg": "oak", "day2/001.jpg": "ash"}
    with labelling(tmp_path) as user:
        assert user.ask("status")["foldersAreClasses"] is False
        user.answer(labels.get)
        assert user.ask("screen")["kind"] == "finished"
    assert by_path(load_images(tmp_path), "labels") == labels


def test_labels_follow_their_pictures_when_files_are_renumbered_or_moved(pool):
    with labelling(pool) as user:
        labelled = paths_of(user.answer())
    for file in list(pool.glob("*.png")):
        file.rename(file.with_suffix(".old"))
    for number in range(60):
        (pool / f"{number:03}.old").rename(pool / f"{number + 1:03}.png")
    expected = {f"{int(path[:3]) + 1:03}.png": kind_of(path) for path in labelled}

    images, notices = load(pool)
    assert {path: label for path, label in by_path(images, "labels").items() if label} == expected
    assert "20 images were moved or renamed" in notices
    with labelling(pool):
        assert saved_labels(pool) == expected


def test_a_label_stays_with_a_resaved_picture_and_not_with_another(pool):
    with labelling(pool) as user:
        first, second, *_ = paths_of(user.answer())
    Image.open(pool / first).resize((48, 48)).save(pool / first)
    assert by_path(load_images(pool), "labels")[first] == kind_of(first)

    write_images(pool, second)
    with pytest.raises(fewsight.FewsightError, match=f"the picture that was labelled: {second}"):
        load_images(pool)
    table = (pool / TABLE).read_text()
    (pool / TABLE).write_text(table.replace(saved_rows(pool)[second]["fingerprint"], ""))
    assert load_images(pool).is_labelled.sum() == 20


@pytest.mark.first_case
@pytest.mark.parametrize(
    "option", [{"group": "nest"}, {"group_pattern": r"^(\d\d)"}], ids=["column", "pattern"]
)
def test_the_groups_of_the_checks_are_kept_for_later_commands(pool, option):
    rows = [f"{number:03}.png,,N{number // 10}" for number in range(60)]
    (pool / "sheet.csv").write_text("\n".join(["path,label,nest", *rows]))
    with labelling(pool, **option) as user:
        user.answer()
    with labelling(pool) as user:
        user.answer()
        user.answer()
    nests = [
        {path[:2] for path, row in saved_rows(pool).items() if row["asked"] == how}
        for how in ("chosen", "check")
    ]
    images, notices = load(pool)
    assert [len(each) for each in nests] == [5, 1] and not nests[0] & nests[1]
    assert len(set(images.groups)) == 6 and "grouped as in `fewsight label`" in notices


def test_a_grade_gets_its_place_from_the_order_alone(pool):
    with labelling(pool, order="miner,phoma") as user:
        user.answer(lambda _: "phoma")
        with pytest.raises(Refusal, match="--order"):
            user.ask("add-class", name="rust")
    with labelling(pool, order="miner,rust,phoma"):
        pass
    assert list(load_images(pool).order) == ["miner", "rust", "phoma"]


def test_commands_take_folders_as_the_page_does_after_only_one_was_labelled(tmp_path):
    write_pool(tmp_path / "day1", 9)
    write_images(tmp_path, "day2/1.png")
    with labelling(tmp_path / "day1") as user:
        user.answer()
    with labelling(tmp_path) as user:
        assert sorted(user.classes()) == load_images(tmp_path).classes == sorted(KINDS)


def test_a_skipped_image_is_not_asked_again_and_undo_brings_it_back(pool):
    with labelling(pool) as user:
        cards = user.ask("screen")["cards"]
        revision = user.save(cards, lambda _: None)["revision"]
        assert not {*paths_of(user.ask("screen"))} & {card["path"] for card in cards}
        assert len(user.ask("screen", kind="skipped")["cards"]) == 20
        assert not load_images(pool).is_labelled.any()
        user.ask("undo", revision=revision)
        assert paths_of(user.ask("screen")) == [card["path"] for card in cards]


def test_more_like_this_is_of_its_class_and_never_reaches_a_check(pool):
    with labelling(pool) as user:
        card, checks = user.ask("screen")["cards"][0], user.ask("screen", kind="checks")
        similar = paths_of(user.ask("screen", kind="similar", row=card["row"]))
        assert {*map(kind_of, similar[:8])} == {kind_of(card["path"])}
        assert len(checks["cards"]) == 12 and not {*similar} & {*paths_of(checks)}
        assert user.ask("screen", kind="similar", row=checks["cards"][0]["row"])["cards"] == []


def test_classes_are_renamed_and_merged_and_that_can_be_undone(pool):
    with labelling(pool) as user:
        user.answer()
        before, order = saved_labels(pool), list(user.classes())
        user.ask("rename-class", old="rust", new="Roya")
        assert list(user.classes()) == [name.replace("rust", "Roya") for name in order]
        merged = user.ask("rename-class", old="miner", new="phoma")
        assert set(saved_labels(pool).values()) == set(user.classes()) == {"Roya", "phoma"}
        user.ask("undo", **merged)
        assert saved_labels(pool) == {path: name.replace("rust", "Roya") for path, name in before.items()}


def test_a_name_that_would_not_read_back_as_its_class_is_refused(pool):
    with labelling(pool) as user:
        user.ask("add-class", name="rust")
        for name in ("", "N/A", "a;b", "RUST", "x" * 101, "a\0b"):
            with pytest.raises(Refusal):
                user.ask("add-class", name=name)
        assert list(user.classes()) == ["rust"]


def test_review_corrects_a_set_that_came_labelled_and_changes_none_of_its_files(pool, cli):
    wrong = {"004.png": "miner", "030.png": "phoma"}
    rows = [f"{file.name},{wrong.get(file.name, kind_of(file))}" for file in sorted(pool.iterdir())]
    (pool / "mine.csv").write_text("\n".join(["path,label", *rows]))
    before = content_of(pool)
    with labelling(pool) as user:
        cards = user.ask("screen", kind="review")["cards"]
        assert {card["path"]: card["suggestion"] for card in cards} == {
            path: [kind_of(path)] for path in wrong
        }
        user.save(cards, {"004.png": "rust", "030.png": "phoma"}.get, in_review=True)
        assert user.ask("screen", kind="review")["cards"] == []

    assert before.items() <= content_of(pool).items()
    inspected = cli("inspect", pool, "--json")
    assert inspected.json["classes"] == {"miner": 19, "rust": 20, "phoma": 21}
    assert "correcting 1 that" in inspected.err


def test_a_review_goes_on_with_its_list_and_under_new_names(pool):
    rows = [f"{number:03}.png,{KINDS[(number + (number < 3)) % 3]}" for number in range(60)]
    (pool / "mine.csv").write_text("\n".join(["path,label", *rows]))
    with labelling(pool) as user:
        first, *others = user.ask("screen", kind="review")["cards"]
        user.save([first], kind_of, in_review=True)
        assert (
            len(others) == 2 and user.ask("screen", kind="review", passed=[first["row"]])["cards"] == others
        )
        user.ask("rename-class", old=others[0]["suggestion"][0], new="renamed")
        cards = user.ask("screen", kind="review", passed=[first["row"]])["cards"]
        assert ["renamed"] in [card["suggestion"] for card in cards]


def test_folders_that_are_no_classes_can_be_set_aside(tmp_path):
    write_pool(tmp_path / "north", 9)
    write_images(tmp_path, "south/1.png")
    with labelling(tmp_path) as user:
        assert user.classes() == {"north": 9, "south": 1}
        user.ask("folders", are_classes=False)
        assert user.classes() == {} and load_images(tmp_path).classes == []
        labelled = paths_of(user.answer())
    images, notices = load(tmp_path)
    assert images.is_labelled.sum() == len(labelled) == 8 and "the folders are no classes" in notices


@pytest.mark.first_case
@pytest.mark.parametrize(
    ("options", "classes_of", "names"),
    [
        ({"task": "multilabel"}, lambda path: list(KINDS[: KINDS.index(kind_of(path))]), ("miner", "rust")),
        ({"order": "rust,miner,phoma"}, kind_of, ("rust", "miner", "phoma")),
    ],
    ids=["multilabel", "ordinal"],
)
def test_the_task_is_kept_with_the_labels(pool, options, classes_of, names):
    with labelling(pool, **options) as user:
        user.answer(classes_of)
        task = user.ask("status")["task"]
    with labelling(pool) as user:
        cards = user.ask("screen")["cards"]
        assert [card["suggestion"] for card in cards] == [
            np.ravel(classes_of(c["path"])).tolist() for c in cards
        ]
    images = load_images(pool)
    assert task == options.get("task", "ordinal") == images.target_kind
    assert tuple(images.target.names) == names and images.is_labelled.sum() == 20


def test_a_second_tab_or_server_never_overwrites_an_answer_that_it_has_not_seen(pool):
    with labelling(pool) as one, labelling(pool) as other:
        cards = one.ask("screen")["cards"][:3]
        one.save(cards[:2], lambda _: "oak")
        answered = other.save(cards[1:], lambda _: "ash")["cards"]
        assert [(card["label"], card["isInConflict"]) for card in answered] == [
            (["oak"], True),
            (["ash"], False),
        ]
        assert one.classes() == {"oak": 2, "ash": 1}


def test_on_a_full_disk_a_save_fails_aloud_and_can_be_repeated(pool, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with labelling(pool) as user:
        user.answer()
        cards = user.ask("screen")["cards"]
        with monkeypatch.context() as patch, pytest.raises(Refusal, match=r"space|full"):
            patch.setattr("os.fsync", no_space)
            user.save(cards, kind_of)
        user.save(cards, kind_of)
    assert len(saved_labels(pool)) == 40


def test_a_killed_server_has_lost_nothing(pool):
    with labelling_process(pool) as (process, user):
        paths = paths_of(user.answer())
        process.kill()
    assert saved_labels(pool) == {path: kind_of(path) for path in paths}


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_ends_with_the_result(pool):
    with labelling_process(pool, "--json") as (process, user):
        user.answer()
        process.send_signal(signal.SIGINT)
        printed, _ = process.communicate(timeout=60)
    assert process.returncode == 0 and json.loads(printed)["saved"] == 20


def test_a_deleted_table_comes_back_from_its_history(pool):
    with labelling(pool) as user:
        user.answer()
    labels = saved_labels(pool)
    (pool / TABLE).unlink()
    images, notices = load(pool)
    assert images.is_labelled.sum() == 20 and HISTORY in notices
    with labelling(pool):
        assert saved_labels(pool) == labels


def test_curate_chooses_what_the_page_would_ask(pool):
    with labelling(pool) as user:
        for _ in range(2):
            chosen = fewsight.curate(pool, 20, encoder="pixels", to_label=True)
            assert sorted(paths_of(user.answer())) == sorted(chosen.paths) and chosen.report is None


def test_labels_of_a_round_are_not_taken_for_folders(tmp_path):
    write_pool(tmp_path / "photos")
    with labelling(tmp_path) as user:
        user.answer()
    table = tmp_path / "round.csv"
    fewsight.curate(tmp_path, 9, table, encoder="pixels", to_label=True)
    table.write_text(table.read_text("utf-8-sig").replace(".png,", ".png,rust"), "utf-8")
    with labelling(tmp_path) as user:
        assert user.ask("status")["labelled"] == load_images(tmp_path).is_labelled.sum() == 29


def test_test_images_are_neither_shown_nor_served(tmp_path):
    write_images(tmp_path, "test/oak/a.png", "train/ash/b.png", "train/oak/c.png")
    with labelling(tmp_path) as user:
        cards = user.ask("screen", kind="labelled")["cards"]
        assert sorted(card["path"] for card in cards) == ["train/ash/b.png", "train/oak/c.png"]
        assert sorted(user.request(f"pictures/{row}")[0] for row in range(3)) == [200, 200, 404]


def picture(user, path):
    status, _, content = user.request(f"pictures/{path}")
    assert status == 200
    return np.array(Image.open(io.BytesIO(content)))


def test_bands_of_16_bits_are_shown_in_the_colours_that_were_asked_for(tmp_path):
    ramp = np.linspace(200, 3000, 24 * 32).reshape(24, 32)
    values = np.stack([ramp * 0 + 900, ramp, ramp * 0 + 900, ramp[::-1], ramp[:, ::-1]], axis=2)
    for number in range(3):
        tifffile.imwrite(
            tmp_path / f"{number}.tif", (values + number).astype(np.uint16), planarconfig="contig"
        )
    with labelling(tmp_path, bands="3,1,0") as user:
        shown, band = picture(user, "0/large").astype(int), picture(user, "0/bands/3").astype(int)
    assert shown.shape == (24, 32, 3)
    assert shown[0, 0, 0] - shown[-1, 0, 0] > 150 and shown[-1, 0, 1] - shown[0, 0, 1] > 150
    assert band.reshape(24, 32, -1)[..., 0].tolist() == shown[..., 0].tolist()


def test_a_scan_is_shown_in_its_window_and_the_right_way_round(tmp_path):
    values = np.repeat([0, 1000, 1050, 1100, 4000], 40).reshape(10, 20).astype(np.uint16)
    window = {"WindowCenter": 1050, "WindowWidth": 100, "PhotometricInterpretation": "MONOCHROME1"}
    write_dicom(tmp_path / "scan.dcm", values, **window)
    with labelling(tmp_path) as user:
        shown = picture(user, "0").reshape(10, 20, -1)
    assert shown[::2, 0, 0].tolist() == pytest.approx([255, 255, 127, 0, 0], abs=3)


def test_dark_tiles_are_brightened_and_bright_ones_are_left():
    for values, shown in (([0, 30, 255], [0, 102, 255]), ([0, 130, 200], [0, 130, 200])):
        assert brightening_curve(np.uint8(values))[values].tolist() == shown


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--task", "regression"), "serves classes, grades and several labels"),
        (("--task", "ordinal"), "Name the grades"),
        (("--port", 70000), "Cannot listen on port"),
        (("--encoder", "./missing"), "missing"),
    ],
)
def test_what_cannot_be_served_is_refused(tmp_path, cli, options, words):
    before = content_of(write_pool(tmp_path, 6))
    outcome = cli("label", tmp_path, "--no-browser", *options)
    assert outcome.code == 2 and words in outcome.err and content_of(tmp_path) == before
