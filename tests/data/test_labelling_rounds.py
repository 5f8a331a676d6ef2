import shutil

import numpy as np
import pytest
from PIL import Image

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices
from tests.data.samples import by_path, load, noise, write_images

HEADER = "path,label,group,note\n"


def write_round(folder, name, *rows):
    (folder / f"{name}.csv").write_text(HEADER + "".join(f"{folder}/{row},,\n" for row in rows))
    (folder / f"{name}.html").write_text("The pictures, as release 0.1.0 wrote them.")


@pytest.fixture
def photos(tmp_path):
    write_images(tmp_path, "a.png", "b.png", "c.png", "d.png")
    (tmp_path / "all.csv").write_text("path,label,group\na.png,oak,1\nb.png,,1\nc.png,,2\nd.png,,3\n")
    return tmp_path


def test_rounds_add_labels_to_a_table_and_keep_its_groups(photos):
    write_round(photos, "first", "b.png,ash", "c.png,")
    write_round(photos, "second", "c.png,oak", "a.png,oak")
    images, notices = load(photos)
    assert (images.labels, images.groups) == (["oak", "ash", "oak", None], ["1", "1", "2", "3"])
    assert images.skipped == [] and "Read 3 labels from first.csv, second.csv" in notices


def test_a_round_that_contradicts_a_label_is_named(photos):
    write_round(photos, "first", "a.png,ash")
    with pytest.raises(FewsightError, match=r"a.png has the label 'oak' before and 'ash' in row 2 of first"):
        load(photos)


def test_the_images_that_a_round_does_not_ask_for_get_no_notice(photos):
    (photos / "all.csv").unlink()
    write_round(photos, "first", "b.png,ash")
    for data in (photos, photos / "first.csv"):
        images, notices = load(data)
        assert images.classes == ["ash"] and images.skipped == [] and "c.png" not in notices


def test_tiles_keep_their_rounds_when_moved_and_other_tables_are_named(tmp_path):
    Image.fromarray(noise(0, (16, 32, 3))).save(tmp_path / "s.png")
    tiles = fewsight.tile(tmp_path / "s.png", 16, tmp_path / "tiles").out
    fresh, notices = load(tiles)
    assert notices == ""
    write_round(tiles, "first", f"{fresh.paths[1]},ash")
    (tiles / "mine.csv").write_text(f"path,label\n{fresh.paths[0]},oak\n")
    images, notices = load(shutil.move(tiles, tmp_path / "moved"))
    assert by_path(images, "labels") == dict(zip(fresh.paths, [None, "ash"], strict=True))
    assert "mine.csv is not used for labels. They belong in tiles.csv" in notices


def test_a_few_small_scenes_give_enough_groups_to_split_by(tmp_path):
    for seed in range(2):
        Image.fromarray(noise(seed, (6 * 4, 9 * 4, 3))).save(tmp_path / f"{seed}.png")
    assert fewsight.tile(tmp_path, 4, tmp_path / "tiles").groups == 24


def test_labels_in_too_few_groups_are_counted(tmp_path):
    features = np.random.default_rng(0).normal(size=(6, 4))
    np.savez(tmp_path / "a.npz", features=features, labels=list("abcabd"), groups=list("xxxyyy"))
    with pytest.raises(FewsightError), collect_notices() as notices:
        fewsight.evaluate(tmp_path / "a.npz")
    assert any("6 labels are on 2 separate images or groups" in notice for notice in notices)
