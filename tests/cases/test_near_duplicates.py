"""Copies of one picture are found, however they were edited, and images that only look alike are not."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import fewsight
from tests.pictures import photograph, shape, striped, with_noise, with_object
from tests.tiny import settings_for

pytestmark = pytest.mark.usefixtures("blank_figures")

sweep = pytest.mark.sweep


def recompressed(image, quality=60):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return Image.open(file).convert(image.mode)


def turned(image, rng, fill="black"):
    return image.rotate(rng.uniform(-10, 10), Image.Resampling.BILINEAR, fillcolor=fill)


EDITS = {
    "resized": lambda image, rng: image.resize((image.width * 3 // 4, image.height * 3 // 4)),
    "recompressed": lambda image, rng: recompressed(image),
    "shifted": lambda image, rng: image.rotate(0, translate=(image.width // 16, -image.height // 20)),
    "cropped": lambda image, rng: image.crop((image.width // 10, 1, image.width - 1, image.height * 0.95)),
    "turned": lambda image, rng: turned(image, rng, "white"),
    "brightened": lambda image, rng: ImageEnhance.Brightness(image).enhance(1.3),
    "mirrored": lambda image, rng: ImageOps.mirror(image),
    "combined": lambda image, rng: recompressed(turned(image, rng).resize((56, 56)), 80),
}


def originals_and_copies(count, side=64, copied=None):
    """Return ``count`` pictures, and a copy of each of the first ``copied``, by each edit in turn."""
    rng = np.random.default_rng(0)
    originals = [Image.fromarray(photograph(rng, side)) for _ in range(count)]
    edits = list(EDITS.values())
    return originals, [edits[row % len(edits)](image, rng) for row, image in enumerate(originals[:copied])]


def sets_found(data):
    """Return the sets of near-duplicates that ``inspect`` reports, as rows."""
    reported = fewsight.inspect(data).model_dump().get("near_duplicates", [])
    return {frozenset(map(int, paths)) for paths in reported}


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def write_roboflow_export(root):
    """Write 30 pictures with arbitrary labels, each saved three times and turned by up to 10 degrees."""
    rng = np.random.default_rng(0)
    for number in range(30):
        picture = Image.fromarray(photograph(rng))
        for _ in range(3):
            name = f"IMG_{number}_jpg.rf.{rng.bytes(16).hex()}.jpg"
            save(root / "ab"[number % 2] / name, turned(picture, rng))
    return root


@pytest.mark.parametrize("side", [64, pytest.param(32, marks=sweep), pytest.param(160, marks=sweep)])
def test_every_kind_of_copy_is_found_and_nothing_else(side):
    originals, copies = originals_and_copies(60, side, copied=40)
    planted = {frozenset((row, 60 + row)) for row in range(40)}
    found = sets_found(originals + copies)
    assert found <= planted and len(found) >= 38


@pytest.mark.parametrize("form", ["grey", "16-bit", "five bands", "floats with gaps"])
def test_copies_are_found_whatever_the_bands_and_depth(form):
    rng = np.random.default_rng(0)
    bands = 5 if form == "five bands" else 1
    scenes = np.stack([photograph(rng, 52, bands) for _ in range(12)])
    images = np.concatenate([scenes[:, :48, :48], scenes[:8, 2:50, 3:51]])
    if form in ("16-bit", "five bands"):
        images = images.astype(np.uint16) * 4 + 1000
    elif form == "floats with gaps":
        images = images.astype(np.float32) / 1e6
        images[:, :6, :6] = np.nan
    assert sets_found(images) == {frozenset((row, 12 + row)) for row in range(8)}


def look_alikes(kind, count):
    rng = np.random.default_rng(0)
    scenes = [photograph(rng, 72) for _ in range(5)]
    board = np.kron(rng.integers(2, size=(12, 12, 1)) * 255, np.ones((12, 12, 1))).astype(np.uint8)

    def shaken(scene):
        top, left = rng.integers(4, size=2)
        return scene[top : top + 64, left : left + 64]

    make = {
        "one camera": lambda row: with_object(rng, scenes[0]),
        "five cameras": lambda row: with_object(rng, scenes[row % 5]),
        "a shaking camera": lambda row: with_object(rng, shaken(scenes[0]), size=7),
        "one scene and noise": lambda row: with_noise(rng, scenes[0], 4),
        "one template": lambda row: with_object(rng, np.repeat(board // 2 + 60, 3, axis=2), noise=0),
        "stripes": lambda row: striped(rng, row % 3),
        "shapes": lambda row: shape(rng, row),
        "plain ground": lambda row: with_noise(rng, np.full((32, 32, 3), 90), 2),
        "blank": lambda row: np.full((32, 32, 3), row, np.uint8),
    }[kind]
    return [make(row) for row in range(count)]


@pytest.mark.parametrize(
    "kind",
    [
        *("one camera", "one scene and noise", "stripes", "shapes", "blank"),
        *(pytest.param(kind, marks=sweep) for kind in ("five cameras", "a shaking camera", "one template")),
        pytest.param("plain ground", marks=sweep),
    ],
)
def test_look_alikes_stay_apart_and_a_copy_among_them_is_found(kind):
    images = look_alikes(kind, 40)
    picture = Image.fromarray(photograph(np.random.default_rng(1)))
    assert sets_found([*images, picture, recompressed(picture)]) == {frozenset((40, 41))}


def test_a_resized_frame_of_a_fixed_camera_is_found():
    frames = look_alikes("one camera", 30)
    copies = [Image.fromarray(frame).resize((60, 60)) for frame in frames[:5]]
    assert sets_found(frames + copies) == {frozenset((row, 30 + row)) for row in range(5)}


@pytest.mark.parametrize(("marked", "found"), [(1, 1), (20, 0)])
def test_a_rare_mark_is_on_a_copy_and_a_common_one_is_an_object(marked, found):
    rng = np.random.default_rng(0)
    pictures = [photograph(rng, 48) for _ in range(120)]
    copies = [picture.copy() for picture in pictures[:marked]]
    for copy in copies:
        copy[20:25, 20:25] = (255, 0, 255)
    assert len(sets_found(pictures + copies)) == found


def test_many_copies_of_one_picture_are_one_set():
    rng = np.random.default_rng(1)
    originals, _ = originals_and_copies(50, copied=0)
    bases = [originals[0], turned(originals[0], rng), ImageOps.mirror(originals[0])]
    copies = [with_noise(rng, np.asarray(base), 1) for base in bases for _ in range(6)]
    assert sets_found(originals + copies) == {frozenset((0, *range(50, 68)))}


@pytest.mark.parametrize("cameras", [1, pytest.param(4, marks=sweep)])
def test_a_few_frames_that_differ_by_noise_stay_apart_beside_frames_with_a_defect(cameras):
    rng = np.random.default_rng(0)
    scenes = [photograph(rng) for _ in range(cameras)]
    good = [with_noise(rng, scene, 3) for scene in scenes for _ in range(8)]
    defective = [with_object(rng, scene) for scene in scenes for _ in range(8)]
    assert sets_found(good + defective) == set()


def test_many_slightly_turned_copies_of_sharp_pictures_are_joined():
    rng = np.random.default_rng(0)
    blocks = [
        Image.fromarray(photograph(rng, 12)).resize((64, 64), Image.Resampling.NEAREST) for _ in range(5)
    ]
    copies = [
        recompressed(picture.rotate(rng.uniform(-3, 3), Image.Resampling.BILINEAR), 75)
        for picture in blocks
        for _ in range(15)
    ]
    assert [*map(len, sets_found(copies))] == [15] * 5


def test_roboflow_names_join_plain_tiles_but_not_different_pictures(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(6):
        for _ in range(3):
            tile = Image.fromarray(with_noise(rng, np.full((64, 64, 3), (30, 60, 80)), 4))
            save(tmp_path / f"sea{number}_jpg.rf.{rng.bytes(16).hex()}.jpg", turned(tile, rng))
        save(tmp_path / f"same_jpg.rf.{rng.bytes(16).hex()}.jpg", Image.fromarray(photograph(rng)))
    found = fewsight.inspect(tmp_path).model_dump().get("near_duplicates", [])
    stems = sorted([path.split("_")[0] for path in paths] for paths in found)
    assert stems == [[f"sea{number}"] * 3 for number in range(6)]


def test_inspect_names_the_copies_that_cross_a_split(tmp_path, cli):
    originals, copies = originals_and_copies(8, copied=3)
    for number, image in enumerate(originals):
        save(tmp_path / "data" / "train" / "ab"[number % 2] / f"{number}.png", image)
    for place, image in zip(("test/a", "train/a", "train/a"), copies, strict=True):
        save(tmp_path / "data" / place / f"copy{copies.index(image)}.png", image)

    text = cli("inspect", tmp_path / "data", "--out", tmp_path / "sheet.html").out
    assert "3 sets of near-duplicates" in text and "across splits" in text
    assert "<h2>Near-duplicates</h2>" in (tmp_path / "sheet.html").read_text(encoding="utf-8")
    result = json.loads(cli("inspect", tmp_path / "data", "--json").out)
    assert [set(paths) for paths in result["near_duplicate_leaks"]] == [{"train/a/0.png", "test/a/copy0.png"}]
    assert [set(paths) for paths in result["conflicting_near_duplicates"]] == [
        {"train/b/1.png", "train/a/copy1.png"}
    ]


@pytest.mark.parametrize("through_features", [False, True])
def test_a_roboflow_export_with_arbitrary_labels_is_no_finding(through_features, tmp_path):
    data, encoder = write_roboflow_export(tmp_path / "data"), "pixels"
    if through_features:
        fewsight.embed(data, encoder=encoder, out=tmp_path / "features.npz")
        data, encoder = tmp_path / "features.npz", None
    result = fewsight.compare(data, encoder, probe="logistic", permutations=99)
    assert result.verdict != "signal" and result.units == 30


def test_copies_are_found_between_the_data_and_a_separate_test_folder(tmp_path):
    originals, copies = originals_and_copies(64, copied=32)
    for folder, images in (("data", originals), ("held", copies)):
        for number, image in enumerate(images):
            save(tmp_path / folder / "ab"[number // 8 % 2] / f"{number}.png", image)
    result = fewsight.evaluate(tmp_path / "data", "pixels", test=tmp_path / "held")
    assert any(notice.startswith("Leak: 32 images") for notice in result.notices)


def test_curate_finds_the_planted_copies_and_draws_one_of_each():
    originals, copies = originals_and_copies(240, side=48, copied=180)
    result = fewsight.curate(originals + copies, 220, encoder="pixels")
    assert 162 <= result.near_duplicates <= 180
    assert len({int(path) % 240 for path in result.paths}) >= 215


def test_curate_can_be_told_to_find_none():
    originals, copies = originals_and_copies(16, side=32)
    result = fewsight.curate(originals + copies, 8, encoder="pixels", settings={"near_duplicate": 0})
    assert result.near_duplicates == 0


def centre_detail(path):
    """Return a unit vector that two ultrasound frames share if one is a barely moved copy of the other."""
    grey = np.asarray(Image.open(path).convert("L").resize((48, 48)), float)
    detail = np.diff(np.diff(grey, axis=0), axis=1)[6:-6, 6:-6].ravel()
    return detail / np.linalg.norm(detail)


@pytest.mark.real_data
def test_run_holds_out_no_copy_of_a_training_image_of_busi(real_data, tmp_path):
    data = real_data / "busi"
    fewsight.run(data, tmp_path / "out", budget="2steps", from_scratch=True, settings=settings_for("simclr"))
    with (tmp_path / "out" / "predictions.csv").open(encoding="utf-8-sig") as file:
        held_out = {data / Path(row["path"]) for row in csv.DictReader(file)}
    trained = set(data.glob("*/*.jpg")) - held_out
    likeness = np.array([*map(centre_detail, held_out)]) @ np.array([*map(centre_detail, trained)]).T
    # Copies come to about 0.95, and successive frames of one scan to 0.8.
    assert len(held_out) > 140 and (likeness.max(axis=1) > 0.85).sum() == 0
