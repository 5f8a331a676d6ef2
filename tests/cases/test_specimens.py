"""Tables that label groups, groups from names and bursts, and one answer for each specimen."""

import numpy as np
import pytest

import fewsight
from fewsight.core.errors import FewsightError
from fewsight.data.loading import load_images
from fewsight.data.structure import Structure
from tests.pictures import photograph, striped
from tests.specimens import save, write_fields, write_photos, write_shot, write_table

STONES = [f"G-{number:03}" for number in range(1, 13)]
GRADES = {stone: ("fine", "poor")[number % 2] for number, stone in enumerate(STONES)}
LAYOUTS = {
    "folders": ("Specimen", ["{}/IMG_1.jpg", "{}/IMG_2.jpg", "{}/IMG_3.jpg"]),
    "views": ("Specimen", ["{}_top.jpg", "{}_side.jpg"]),
    "copies": ("id", ["{}.jpg", "{} (2).jpg", "{} (3).jpg"]),
    "another title": ("Stone", ["photos/{}a.jpg", "photos/{}b.jpg"]),
    "after a counter": ("Sample ID", ["IMG_1_{}.jpg", "IMG_22_{}.jpg"]),
    "a folder for each view": ("specimen", ["top/{}.jpg", "side/{}.jpg"]),
}


def assert_by_stone(images):
    stones = [next(stone for stone in STONES if stone in path) for path in images.paths]
    assert images.labels == [GRADES[stone] for stone in stones]
    assert len(set(zip(images.groups, stones, strict=True))) == len(set(images.groups)) == len(STONES)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_labels_and_groups_all_of_its_images(tmp_path, layout):
    title, names = LAYOUTS[layout]
    write_photos(tmp_path, [name.format(stone) for stone in STONES for name in names])
    rows = [(stone.lower().replace("-00", " "), grade) for stone, grade in GRADES.items()]
    for data in (write_table(tmp_path / "stones.csv", f"{title},label", rows), tmp_path):
        images = load_images(data)
        assert len(images) == len(names) * len(STONES)
        assert_by_stone(images)


def test_a_specimens_photographs_may_be_in_several_columns(tmp_path):
    rows = [(f"{stone}.jpg", f"{stone}-b.jpg", f"{stone}-c.jpg", grade) for stone, grade in GRADES.items()]
    rows[0] = (*rows[0][:2], "", rows[0][3])
    write_photos(tmp_path, [name for row in rows for name in row[:3] if name])
    for data in (write_table(tmp_path / "stones.csv", "Photo,Photo 2,Photo 3,label", rows), tmp_path):
        images = load_images(data)
        assert len(images) == 35 and not images.skipped
        assert_by_stone(images)


def test_a_key_is_found_in_one_place_only(tmp_path):
    write_photos(tmp_path, [f"S{stone}_s{view}.jpg" for stone in (1, 2, 3, 10, 11) for view in (1, 2)])
    write_table(tmp_path / "t.csv", "specimen,label", [("S1", "a"), ("S2", "b"), ("S10", "b"), ("S7", "a")])
    found = fewsight.embed(tmp_path, "pixels")
    labels = {path.partition("_")[0]: label for path, label in zip(found.paths, found.labels, strict=True)}
    assert labels == {"S1": "a", "S2": "b", "S3": None, "S10": "b", "S11": None}
    (skipped,) = found.skipped
    assert skipped.path == "S7" and "row 5 of t.csv); correct" in skipped.reason


def test_a_key_of_two_specimens_and_a_specimen_with_two_labels_stop_the_command(tmp_path):
    write_photos(tmp_path, [f"2023/{stone}/a.jpg" for stone in STONES[:6]])
    write_photos(tmp_path, [f"2024/{stone}/a.jpg" for stone in STONES[5:]], seed=1)
    write_table(tmp_path / "t.csv", "specimen,label", GRADES.items())
    with pytest.raises(FewsightError, match=r"'G-006'.*more than one specimen: 2023/G-006, 2024/G-006"):
        load_images(tmp_path)
    with pytest.raises(FewsightError, match="'fine' in row 2 and 'poor' in row 3"):
        load_images(write_table(tmp_path / "t.csv", "specimen,label", [("G-001", "fine"), ("g1", "poor")]))


@pytest.mark.parametrize(
    "name", ["A{well:02}_s{site}_w{channel}.tif", "r01c{well:02}f0{site}p01-ch{channel}sk1fk1fl1.tiff"]
)
def test_a_plate_map_labels_the_fields_of_each_well(tmp_path, name):
    write_fields(tmp_path / "plate 1", name)
    wells = [(f"A{number}", "ko" if number < 4 else "wt") for number in range(1, 7)]
    write_table(tmp_path / "map.csv", "Well,label", wells)
    images = load_images(tmp_path)
    assert images.labels == ["ko"] * 6 + ["wt"] * 6 and len(set(images.groups)) == 6

    write_fields(tmp_path / "plate 2", name, seed=1)
    with pytest.raises(FewsightError, match=r"more than one specimen.*such as the plate"):
        load_images(tmp_path)
    mirrored = [(well, label) for (well, _), (_, label) in zip(wells, reversed(wells), strict=True)]
    rows = [*(("Plate 1", *row) for row in wells), *(("Plate 2", *row) for row in mirrored)]
    write_table(tmp_path / "map.csv", "plate,well,label", rows)
    images = load_images(tmp_path)
    assert images.labels == ["ko"] * 6 + ["wt"] * 12 + ["ko"] * 6
    assert (len(set(images.groups)), images.batches) == (12, ["Plate 1"] * 12 + ["Plate 2"] * 12)


def test_a_path_may_be_in_two_columns(tmp_path):
    rows = [
        (f"IMG_{at}.JPG", rf"{site}\cam", ("fox", "elk")[at % 2])
        for site in ("hill", "lake")
        for at in range(6)
    ]
    write_photos(tmp_path, [f"{folder[:4]}/cam/{name}" for name, folder, _ in rows])
    for data in (write_table(tmp_path / "log.csv", "File,RelativePath,Species", rows), tmp_path):
        images = load_images(data)
        assert images.labels == [species for *_, species in rows]
        assert images.batches == ["hill/cam"] * 6 + ["lake/cam"] * 6


def write_parts(root, numbers, seed, name="{kind}/part{number:02}_{view}.png"):
    """Write five views of each part, of which one looks like the other class."""
    rng = np.random.default_rng(seed)
    rows = []
    for number in numbers:
        kind = ("good", "scrap")[number % 2]
        for view in range(5):
            path = name.format(kind=kind, number=number, view=view)
            pixels = photograph(rng, 24) // 4 + np.uint8(150 * ((number + (view == 0)) % 2))
            save(root / path, pixels)
            rows.append((path, kind, f"part{number:02}"))
    return rows


def test_a_pattern_groups_by_name_and_inspect_suggests_it(tmp_path):
    write_parts(tmp_path, range(8), 0)
    (hint,) = [notice for notice in fewsight.inspect(tmp_path).notices if "--group-pattern" in notice]
    found = fewsight.inspect(tmp_path, group_pattern=hint.split("'")[-2])
    assert found.levels["group"] == "8 groups of 5 images, by --group-pattern"
    with pytest.raises(FewsightError, match="matches no image's name"):
        fewsight.inspect(tmp_path, group_pattern="stone")
    assert load_images(tmp_path, Structure.of(group_pattern=r"part0[01]")).groups.count(None) == 30


def test_specimens_get_a_score_and_an_answer_of_their_own(tmp_path, cli):
    write_table(tmp_path / "old.csv", "path,label,specimen", write_parts(tmp_path, range(16), 0))
    result = fewsight.compare(tmp_path / "old.csv", "pixels", probe="svm", out=tmp_path / "model")
    images = next(row for row in result.chosen.results if row.metric == "accuracy")
    groups = result.group_scores[0]
    assert images.value <= 0.8 and (groups.value, groups.n) == (1, 16) and 0.6 < groups.low < 0.85
    assert "for each specimen, it is right on 100.0% of 16 specimens" in result.summary
    picked = fewsight.compare(tmp_path / "old.csv", "pixels", permutations=0)
    assert "for each specimen, and corrected likewise, it is right on" in picked.summary

    rows = write_parts(tmp_path / "new", range(20, 28), 1, "part{number:02}_{view}.png")
    assert (
        cli("predict", tmp_path / "model", tmp_path / "new", "--per-group", "--out", tmp_path / "a.csv").code
        == 0
    )
    header, *lines = (tmp_path / "a.csv").read_text("utf-8-sig").splitlines()
    assert header == "group,label,probability,unfamiliar"
    assert [tuple(line.split(",")[:2]) for line in lines] == sorted({(part, kind) for _, kind, part in rows})

    write_table(tmp_path / "new/labels.csv", "path,label,specimen", rows)
    scored = fewsight.Predictor.load(tmp_path / "model").predict(tmp_path / "new", per_group=True)
    assert [row.group for row in scored.predictions] == sorted({part for *_, part in rows})
    assert (scored.results[0].n, scored.group_scores[0].n, scored.group_scores[0].value) == (40, 8, 1)
    with pytest.raises(FewsightError, match="--per-group needs groups"):
        fewsight.predict(tmp_path / "model", write_photos(tmp_path / "loose", ["a.png"]), per_group=True)


def test_a_group_with_two_labels_is_named_and_groups_are_not_scored(tmp_path):
    rows = write_parts(tmp_path, range(8), 0)
    rows[0] = (rows[0][0], "scrap", rows[0][2])
    result = fewsight.compare(
        write_table(tmp_path / "t.csv", "path,label,specimen", rows), "pixels", permutations=0
    )
    assert any("correct its labels: part00 (good and scrap)" in notice for notice in result.notices)
    assert not result.group_scores


def test_the_frames_of_a_burst_are_a_group_and_a_line_is_not_one_burst(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(36):
        name = f"{('elk', 'fox')[number // 3 % 2]}/IMG_{number:04}.JPG"
        write_shot(tmp_path / "trap" / name, striped(rng, 0), 600 * (number // 3) + number % 3)
        write_shot(tmp_path / "line" / name, striped(rng, 0), number)
    trap = load_images(tmp_path / "trap")
    bursts = [int(path[-8:-4]) // 3 for path in trap.paths]
    assert len(set(zip(trap.groups, bursts, strict=True))) == len(set(trap.groups)) == 12
    line = fewsight.inspect(tmp_path / "line")
    assert not line.groups and any("not taken as bursts" in notice for notice in line.notices)


def test_the_frames_of_a_visit_are_a_group_though_the_camera_waits_between_them(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(40):
        name = f"{('elk', 'fox')[number // 4 % 2]}/IMG_{number:04}.JPG"
        write_shot(tmp_path / "trap" / name, striped(rng, 0), 9000 * (number // 4) + 6 * (number % 4))
        write_shot(tmp_path / "bench" / name, striped(rng, 0), 6 * number)

    assert [fewsight.inspect(tmp_path / name).groups for name in ("trap", "bench")] == [10, 0]


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("S24-{slide}_{x}_1024.png", 6),
        ("S24-{slide}_x{x}_y7.png", 6),
        ("S24-{slide} [x={x},y=1024,w=512,h=512].png", 6),
        ("S24-{slide}_{x}_7.png", 0),
    ],
)
def test_tiles_that_another_tool_cut_are_grouped_by_their_slide(tmp_path, name, groups):
    names = [f"{'ab'[slide % 2]}/{name}".format(slide=slide, x=512 * x) for slide, x in np.ndindex(6, 3)]

    images = load_images(write_photos(tmp_path, names))

    assert len(set(images.groups) - {None}) == groups


def test_a_command_that_scores_says_that_names_seem_to_hold_specimens(tmp_path):
    write_photos(tmp_path, [f"{GRADES[stone]}/{stone}_{view}.jpg" for stone in STONES for view in "abc"])

    result = fewsight.compare(tmp_path, encoder="pixels", probe="logistic", permutations=0)

    assert any("--group-pattern" in notice for notice in result.notices)


@pytest.mark.usefixtures("blank_figures")
def test_the_rule_of_the_training_names_merges_no_new_specimens(tmp_path):
    def named(folder, stones):
        return write_photos(tmp_path / folder, [f"{stone}_{view}.jpg" for stone in stones for view in "ab"])

    write_table(named("stones", STONES) / "grades.csv", "Specimen,label", GRADES.items())
    model = tmp_path / "model"
    fewsight.compare(tmp_path / "stones", encoder="pixels", probe="logistic", permutations=0, out=model)

    rows = fewsight.predict(model, named("alike", ["H-7", "H-8"]), per_group=True).predictions
    assert [row.group for row in rows] == ["H-7", "H-8"]
    with pytest.raises(FewsightError, match="needs groups"):
        fewsight.predict(model, named("dated", ["2025_G-1", "2025_G-2"]), per_group=True)
    with pytest.raises(FewsightError, match="may be two specimens"):
        fewsight.predict(model, named("trays", ["mon/G-1", "tue/G-1"]), per_group=True)
