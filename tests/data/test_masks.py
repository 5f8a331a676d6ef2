"""Masks as they are published and painted: their layouts, values, lists of classes and faults."""

import json

import numpy as np
import pytest
from PIL import Image, ImageFilter

import fewsight
from fewsight import FewsightError
from fewsight.data.loading import load_data
from fewsight.data.structure import Structure
from fewsight.targets.masks import Legend
from tests.painted import COLOURS, painted, save, write_painted

ORDER = [0, 1, 2]


def read(data, **options):
    return load_data(data, Structure.of(**options), takes_patch_tasks=True)


def indices_of(images):
    return [images.target.indices(mask) for mask in images.labels]


def in_palette(indices, order=ORDER):
    picture = Image.fromarray(np.argsort(order).astype(np.uint8)[indices])
    picture.putpalette(COLOURS[order].tobytes())
    return picture


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("img/train/{}.jpg", "Labels/train/{}.PNG"),
        ("images/{}.jpg", "annotations/{}_mask.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("train/{}.jpg", "trainannot/{}.png"),
        ("test/crack/{}.png", "ground_truth/crack/{}_mask.png"),
        ("{}.jpg", "{}.png"),
        ("a{}.png", "mask_a{}.tif"),
        ("case_{}/image.png", "case_{}/mask.png"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
    ],
)
def test_each_image_gets_its_own_mask(tmp_path, image, mask):
    true = write_painted(tmp_path, image=image, mask=mask)
    images = read(tmp_path)
    assert (images.target_kind, list(images.skipped)) == ("segmentation", [])
    np.testing.assert_array_equal(indices_of(images), true)


@pytest.mark.parametrize("way", ["--masks", "table", "table outside", "arrays"])
def test_masks_that_no_layout_shows_can_be_named(tmp_path, way, monkeypatch):
    true = write_painted(tmp_path / "set", image="one/{}.png", mask="two/{}.png")
    start = "set/" * (way == "table outside")
    rows = "".join(f"{start}one/{n}.png;{start}two/{n}.png\n" for n in range(6))
    table = tmp_path / ("" if start else "set") / "pairs.csv"
    if "table" in way:
        table.write_text(f"Image;Mask\n{rows}")
    arrays = [painted(n)[0] for n in range(6)], true
    data = {"table outside": table, "arrays": arrays}.get(way, tmp_path / "set")
    images = read(data, masks=tmp_path / "set/two" if way == "--masks" else None)
    np.testing.assert_array_equal(indices_of(images), true)


@pytest.mark.parametrize(
    ("stored", "values"),
    [
        (lambda each: np.uint8([0, 128, 255])[each], (0, 128, 255)),
        (lambda each: np.uint16([0, 300, 1000])[each], (0, 300, 1000)),
        (lambda each: each[..., None].repeat(3, axis=2), (0, 1, 2)),
        (in_palette, (0, 1, 2)),
        (lambda each: in_palette(each, np.roll(ORDER, each.argmax())), tuple(map(tuple, COLOURS))),
        (COLOURS.__getitem__, tuple(map(tuple, COLOURS))),
    ],
    ids=["greys", "16-bit", "grey as RGB", "palette", "a palette for each file", "colours"],
)
def test_values_are_read_as_they_are_stored(tmp_path, stored, values):
    true = write_painted(tmp_path, stored=stored)
    images = read(tmp_path)
    assert images.target.legend.values == values
    np.testing.assert_array_equal(indices_of(images), true)


@pytest.mark.parametrize(
    ("suffix", "stored", "classes"),
    [
        ("jpg", lambda each: np.uint8(255) * (each > 0), 2),
        (
            "png",
            lambda each: Image.fromarray(np.uint8(255) * (each > 0)).filter(ImageFilter.GaussianBlur(1)),
            2,
        ),
        ("jpg", COLOURS.__getitem__, 3),
    ],
)
def test_blurred_edges_are_no_classes(tmp_path, suffix, stored, classes):
    true = []
    for seed in range(6):
        pixels, mask = (each.repeat(4, axis=0).repeat(4, axis=1) for each in painted(seed))
        save(tmp_path / f"images/{seed}.png", pixels)
        save(tmp_path / f"masks/{seed}.{suffix}", stored(np.roll(mask, 1, (0, 1))), quality=85)
        true.append(np.roll(mask, 1, (0, 1)).clip(max=classes - 1))
    images = read(tmp_path)
    assert len(images.target.names) == classes
    assert np.mean(np.equal(indices_of(images), true)) > 0.995


@pytest.mark.parametrize(
    ("name", "text", "stored"),
    [
        ("classes.txt", "0: soil\n1: leaf\n2: spot\n", np.asarray),
        ("masks/class_names.txt", "\ufeffsoil\r\nleaf\r\n\r\nspot\r\n", np.asarray),
        ("Classes.csv", "Our classes\nname;id\nsoil;0\nleaf;1\nspot;2\n;\n", np.asarray),
        ("classes.json", json.dumps({"soil": 0, "leaf": 1, "spot": 2}), np.asarray),
        ("class_dict.csv", "name,r,g,b\nsoil,0,0,0\nleaf,0,176,0\nspot,255,0,0\n", COLOURS.__getitem__),
        (
            "colours.csv",
            "Blue,Green,Red,id,Name\n0,0,0,1,soil\n0,176,0,2,leaf\n0,0,255,3,spot\n",
            COLOURS.__getitem__,
        ),
        ("label_colors.txt", "0 0 0 soil\n0 176 0 leaf\n255 0 0 spot\n", in_palette),
        ("classes.txt", "#000000: soil\n#00B000: leaf\n#ff0000: spot\n", COLOURS.__getitem__),
    ],
)
def test_a_list_names_the_classes(tmp_path, name, text, stored):
    true = write_painted(tmp_path, stored=stored)
    (tmp_path / name).write_bytes(text.encode())
    images = read(tmp_path)
    assert images.target.names == ["soil", "leaf", "spot"]
    np.testing.assert_array_equal(indices_of(images), true)


@pytest.mark.parametrize(("value", "void"), [(255, None), (9, "9")])
def test_void_pixels_are_of_no_class(tmp_path, value, void):
    is_void = np.arange(48) < 5
    true = write_painted(tmp_path, stored=lambda each: np.where(is_void, value, each).astype(np.uint8))
    np.testing.assert_array_equal(
        indices_of(read(tmp_path, void=void)), np.where(is_void, -1, np.int16(true))
    )


def test_an_image_without_a_mask_is_unlabelled_and_one_with_a_blank_mask_is_background(tmp_path):
    write_painted(tmp_path)
    (tmp_path / "masks/0.png").unlink()
    save(tmp_path / "masks/1.png", np.zeros((32, 48), np.uint8))
    assert read(tmp_path).y()[:2].tolist() == [[0, 0, 0], [32 * 48, 0, 0]]
    found = fewsight.inspect(tmp_path, out=tmp_path.with_name("sheet.html"))
    assert found.unlabelled == 1 and "Under their masks (5)" in tmp_path.with_name("sheet.html").read_text(
        "utf-8"
    )


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("masks/3.png", COLOURS[painted(3)[1]][:16], r"masks/3.png is 48 x 16 .* images/3.png is 48 x 32"),
        (
            "masks/3.png",
            np.uint8([[0, 0, 0], [0, 176, 0], [0, 0, 255]])[painted(3)[1]],
            "3.png has the colour #0000ff",
        ),
        ("masks/3_mask.png", COLOURS[painted(3)[1]], "two masks.*--masks"),
        ("images/3.jpg", painted(9)[0], "could belong to.*--masks"),
    ],
    ids=["shape", "colour", "two masks", "two images"],
)
def test_a_faulty_mask_stops_the_command(tmp_path, name, mask, message):
    write_painted(tmp_path, stored=COLOURS.__getitem__)
    save(tmp_path / name, mask)
    with pytest.raises(FewsightError, match=message):
        read(tmp_path)


def test_masks_of_other_images_stop_only_a_command_that_learns(tmp_path):
    write_painted(tmp_path / "data", mask="masks/other{}x.png")
    assert fewsight.inspect(tmp_path / "data").images == 6
    for options in ({}, {"task": "segmentation"}):
        with pytest.raises(FewsightError, match=r"No mask is named after an image.*--masks"):
            fewsight.run(tmp_path / "data", tmp_path / "out", **options)


def test_folders_that_number_their_classes_differently_are_matched_by_name(tmp_path):
    true = []
    for split, seeds, order in (("test", range(3), [0, 2, 1]), ("train", range(3, 6), ORDER)):
        true += write_painted(tmp_path / split, seeds, stored=np.uint8(order).__getitem__)
        (tmp_path / split / "classes.txt").write_text("\n".join(np.take(["soil", "leaf", "spot"], order)))
    images = read(tmp_path)
    assert (np.take(images.target.names, indices_of(images)) == np.take(["soil", "leaf", "spot"], true)).all()


@pytest.mark.parametrize(("values", "painted_with"), [((0, 255), 1), ((0, 1, 2), 255)])
def test_sharp_masks_in_other_values_than_a_models_are_refused(tmp_path, values, painted_with):
    write_painted(tmp_path, stored=lambda each: np.uint8(painted_with) * (each > 0))
    with pytest.raises(FewsightError, match=f"has the value {painted_with},"):
        load_data(tmp_path, takes_patch_tasks=True, legend=Legend(tuple(map(str, values)), values))


@pytest.mark.parametrize("is_upright", [True, False])
def test_the_masks_of_turned_photographs_are_all_read_one_way(tmp_path, is_upright):
    true = []
    for seed, (tag, turns) in enumerate([(1, 0), (3, 2), (6, 1)]):
        pixels, mask = painted(seed)
        exif = Image.Exif()
        exif[0x112] = tag
        save(tmp_path / f"images/{seed}.jpg", np.rot90(pixels, turns), exif=exif)
        save(tmp_path / f"masks/{seed}.png", mask if is_upright else np.rot90(mask, turns))
        true.append(mask)
    np.testing.assert_array_equal(indices_of(read(tmp_path)), true)


def test_class_folders_go_before_their_masks(tmp_path):
    for kind, seeds in {"crack": range(3), "dent": range(3, 6)}.items():
        write_painted(tmp_path / kind, seeds, "{}.jpg", "{}.png")
    assert read(tmp_path).classes == ["crack", "dent"]
    assert read(tmp_path, task="segmentation").y().all()


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "options", "task", "counts"),
    [
        ("deeppcb", {}, "anomaly", (220, 2)),
        ("deeppcb", {"task": "segmentation"}, "segmentation", (60, 2)),
        ("magnetic-tile", {}, "classification", (494, 6)),
        ("magnetic-tile", {"task": "segmentation"}, "segmentation", (494, 2)),
        ("camvid", {}, "segmentation", (151, 11)),
        ("coffee-seg", {}, "segmentation", (100, 3)),
        ("exports/cvat-voc1.1", {}, "segmentation", (1, 9)),
        ("exports/labelme/semantic_segmentation/data_dataset_voc", {}, "segmentation", (3, 21)),
    ],
)
def test_published_sets_are_read_as_they_lie(real_data, name, options, task, counts):
    images = read(real_data / name, **options)
    assert (images.target_kind, (images.is_labelled.sum(), len(images.target.names))) == (task, counts)
