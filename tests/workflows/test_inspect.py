import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import fewsight
from tests.data.samples import noise, pixels_of, write_images


@pytest.fixture
def faulty(tmp_path):
    root = write_images(
        tmp_path / "data", "train/ash/1.png", "train/ash/2.png", "train/oak/3.png", "test/yew/4.png"
    )
    shutil.copy(root / "train/ash/1.png", root / "train/oak/copy.png")
    (root / "test/ash").mkdir()
    Image.open(root / "train/ash/2.png").save(root / "test/ash/resaved.bmp")
    (root / "train/oak/empty.jpg").touch()
    return root


def test_json_has_counts_skips_duplicates_and_leaks(cli, faulty):
    found = cli("inspect", faulty, "--json").json
    conflict, leak = ["train/ash/1.png", "train/oak/copy.png"], ["test/ash/resaved.bmp", "train/ash/2.png"]
    assert (found["images"], found["classes"]) == (6, {"ash": 3, "oak": 2, "yew": 1})
    assert found["skipped"] == [{"path": "train/oak/empty.jpg", "reason": "an empty file"}]
    assert (found["duplicates"], found["conflicting_duplicates"], found["leaks"]) == (
        [leak, conflict],
        [conflict],
        [leak],
    )
    assert found["classes_by_split"] == {"train": {"ash": 2, "oak": 2}, "test": {"ash": 1, "yew": 1}}
    assert (found["bands"], found["depths"], found["sizes"]["median"]) == (3, {"8-bit": 6}, [6, 8])
    assert found["classes_not_in_training"] == ["yew"]


def test_the_terminal_shows_the_same(cli, faulty):
    shown = cli("inspect", faulty)
    assert all(
        text in shown.out for text in ("6 images", "an empty file", "different labels", "across splits")
    )
    assert "leak" in shown.err


def test_a_group_in_two_splits_is_a_leak(tmp_path):
    write_images(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "t.csv").write_text("file,patient,split\na,p1,train\nb,p1,test\nc,p2,test\n")
    found = fewsight.inspect(tmp_path / "t.csv")
    assert (found.groups, found.leaking_groups) == (2, ["p1"])


def test_a_grey_image_saved_as_colour_is_a_duplicate():
    grey = Image.fromarray(noise(0, (6, 8)))
    assert fewsight.inspect([grey, grey.rotate(180), grey.convert("RGB")]).duplicates == [["0", "2"]]


def test_many_copies_make_one_set():
    assert [len(paths) for paths in fewsight.inspect(np.zeros((1000, 2, 2), np.uint8)).duplicates] == [1000]


def test_features(cli, tmp_path):
    np.savez(tmp_path / "f.npz", features=np.eye(4), labels=list("aabb"))
    assert "4 features each" in cli("inspect", tmp_path / "f.npz").out


def test_the_contact_sheet_shows_the_images_and_is_not_read_as_data(tmp_path):
    write_images(tmp_path, "ash/a.png", "oak/b.png")
    for _ in range(2):
        found = fewsight.inspect(tmp_path, out=tmp_path / "sheet")
        assert (found.images, found.skipped) == (2, [])
    page, picture = found.contact_sheets
    assert page.read_text().count("data:image/jpeg") == 2
    tile = Image.fromarray(pixels_of("oak/b.png")).resize((112, 112), Image.BICUBIC)
    assert np.asarray(tile)[50].tobytes() in Image.open(picture).tobytes()


def test_the_contact_sheet_overwrites_no_other_work(cli, faulty):
    for out in (faulty, faulty / "train/ash/1.png"):
        assert cli("inspect", faulty, "--out", out).code == 2


def test_names_stay_text(cli, tmp_path):
    names = ["<script>alert(1)/[bold]a.png", "\x1b[2Jb/$x$.png", "caf\udce9/\udcff.png"]
    root = write_images(tmp_path / "data", *names)
    (root / "[red]\udcff.jpg").touch()
    shown = cli("inspect", root, "--out", tmp_path / "sheet")
    assert "\x1b" not in shown.out + shown.err
    assert "[red]" in shown.out
    page = (tmp_path / "sheet/contact_sheet.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert len(cli("inspect", root, "--json").json["classes"]) == 3


def test_inspect_does_not_import_torch(class_folders):
    code = "import sys, fewsight; fewsight.inspect(sys.argv[1]); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, class_folders], check=True)
