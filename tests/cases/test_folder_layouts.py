"""Nested folders, masks, annotation files, and folders that fail while they are listed."""

import errno
import importlib.util
import json
import os
import time

import numpy as np
import pytest
from PIL import Image

import fewsight
from tests.data.samples import noise, write_images

sweep = pytest.mark.sweep
NUMBERS = range(6)


def write_masks(root, *names):
    for seed, name in enumerate(names):
        mask = np.zeros((16, 16), np.uint8)
        mask[seed % 8 : 12, 4 : 8 + seed % 7] = 255
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(root / name, quality=95)
    return root


def numbered(*patterns):
    return [pattern.format(number) for pattern in patterns for number in NUMBERS]


def test_patients_in_class_folders_are_groups(tmp_path):
    folders = [f"benign/p{n}" for n in range(3)] + [f"tumour/p{n}" for n in range(2, 6)]
    found = fewsight.inspect(write_images(tmp_path, *(f"{each}/{n}.png" for each in folders for n in "ab")))
    assert (found.classes, found.groups) == ({"benign": 6, "tumour": 8}, 6)


@pytest.mark.parametrize("train", ["train/{0}/part_{1}", "train/part_{1}/{0}"])
def test_parts_of_a_training_class_are_not_groups(tmp_path, train):
    folders = [train.format(name, part) for name in ("ash", "oak") for part in (1, 2)]
    found = fewsight.inspect(
        write_images(tmp_path, *(f"{each}/a.png" for each in (*folders, "test/ash", "test/oak")))
    )
    assert (found.classes_by_split["train"], found.groups) == ({"ash": 2, "oak": 2}, 0)


@pytest.mark.parametrize(
    ("images", "masks", "classes"),
    [
        ("images/{}.jpg", "masks/{}.png", []),
        ("images/{}.jpg", "masks/{}.jpg", []),
        ("images/{}.jpg", "targets/{}.png", []),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", []),
        ("train/{}.jpg", "trainannot/{}.png", []),
        ("test/crack/{}.png", "ground_truth/crack/{}_mask.png", ["crack"]),
        ("crack/Imgs/{}.jpg", "crack/Imgs/{}.png", ["crack"]),
        ("benign/b ({}).png", "benign/b ({})_mask_1.png", ["benign"]),
        ("case_{0}/{0}.png", "case_{0}/{0}_seg.png", []),
    ],
)
def test_masks_are_neither_images_nor_classes(tmp_path, images, masks, classes):
    write_masks(write_images(tmp_path, *numbered(images)), *numbered(masks))
    found = fewsight.inspect(tmp_path, task="classification")
    assert (found.images, list(found.classes)) == (6, classes)
    assert [skip.path for skip in found.skipped] == numbered(masks)


@pytest.mark.parametrize("write", [write_images, write_masks], ids=["photographs", "drawings"])
@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("with_mask", "without_mask"), ("face", "mask")])
def test_classes_that_are_called_mask_stay(tmp_path, write, classes):
    found = fewsight.inspect(write(tmp_path, *numbered(*(f"{name}/{{}}.png" for name in classes))))
    assert found.classes == dict.fromkeys(classes, 6)


def with_files(files, images=("images/{}.png",)):
    def write(root):
        write_images(root, *numbered(*images))
        for name, content in files.items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text(content if isinstance(content, str) else json.dumps(content))

    return write


def table(header, row):
    return "\n".join([header, *(row.format(number, number % 2, 1 - number % 2) for number in NUMBERS)])


COCO = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "dent"}]}
UNREAD = {
    "COCO": with_files({"instances.json": COCO}, ("north/{}.png", "south/{}.png")),
    "side": with_files(
        {}, [f"{kind}/{view}/{{}}.png" for kind in ("fox", "elk") for view in ("top", "side")]
    ),
    "CVAT": with_files({"annotations.xml": "<annotations><version/></annotations>"}),
    "vector": with_files({"fields.geojson": {"type": "FeatureCollection"}}),
    "Label Studio": with_files({"export.json": [{"annotations": [{"result": [{"from_name": "kind"}]}]}]}),
    "Stone": with_files({"stones.csv": table("Stone,Kind", "G-00{0},kind {1}")}, ("G-00{}/a.png",)),
    "Gem type": with_files({"stones.csv": table("file,Gem type", "{0}.png,kind {1}")}),
    "Foto": with_files({"stones.csv": table("Foto,label", "{0}.png,kind {1}")}),
}


@pytest.mark.parametrize(
    "cause", [cause if at < 4 else pytest.param(cause, marks=sweep) for at, cause in enumerate(UNREAD)]
)
def test_a_run_that_would_ignore_labels_stops_and_inspect_goes_on(tmp_path, cli, cause):
    UNREAD[cause](tmp_path / "data")
    stopped = cli("run", tmp_path / "data", "--out", tmp_path / "run", "--from-scratch", "--budget", "1s")
    assert stopped.code == 2
    assert cause in stopped.err.partition("would ignore your labels")[2]
    assert not (tmp_path / "run").exists()
    found = fewsight.inspect(tmp_path / "data")
    assert not found.classes and any(cause in notice for notice in found.notices)


def test_a_table_of_specimens_groups_the_images_of_class_folders(tmp_path):
    views = [f"kind {n % 2}/G-00{n}_{view}.png" for n in NUMBERS for view in ("top", "side")]
    (write_images(tmp_path, *views) / "stones.csv").write_text(table("Specimen,label", "G-00{0},kind {1}"))
    found = fewsight.inspect(tmp_path)
    assert (found.classes, found.groups) == ({"kind 0": 6, "kind 1": 6}, 6)


def test_class_folders_that_the_annotations_name_stay_classes(tmp_path):
    voc = "<annotation><object><name>ash</name></object></annotation>"
    with_files({"ash/0.xml": voc}, ("ash/{}.png", "oak/{}.png"))(tmp_path)
    assert fewsight.inspect(tmp_path).classes == {"ash": 6, "oak": 6}


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "images", "classes"),
    [
        ("deeppcb", 220, 2),
        ("magnetic-tile", 494, 6),
        ("camvid", 151, 0),
        ("coffee-seg", 100, 0),
        ("exports/geojson", 1, 0),
    ],
)
def test_published_masks_are_not_counted(real_data, name, images, classes):
    found = fewsight.inspect(real_data / name)
    assert (found.images, len(found.classes)) == (images, classes)


def fail_to_list(monkeypatch, folder, code, times):
    scandir = os.scandir
    failures = iter(range(times))

    def failing(path):
        if str(path).rstrip("/") == str(folder) and next(failures, None) is not None:
            raise OSError(code, os.strerror(code), str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", failing)
    monkeypatch.setattr(time, "sleep", lambda _: None)


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.ENOENT])
@pytest.mark.parametrize("folder", ["train/oak", "train"])
def test_a_folder_that_is_away_is_waited_for_or_stops_the_command(tmp_path, monkeypatch, cli, code, folder):
    write_images(tmp_path, "train/ash/a.png", "train/oak/a.png", "test/ash/a.png")
    fail_to_list(monkeypatch, tmp_path / folder, code, times=1)
    assert list(cli("inspect", tmp_path, "--json").json["classes"]) == ["ash", "oak"]
    fail_to_list(monkeypatch, tmp_path / folder, code, times=100)
    stopped = cli("inspect", tmp_path)
    assert stopped.code != 0 and "repeat the command" in stopped.err


def test_a_class_that_links_to_a_drive_that_is_away_stops_the_command(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    (write_images(tmp_path, "ash/a.png") / "oak").symlink_to(tmp_path.parent / "away")
    stopped = cli("inspect", tmp_path)
    assert stopped.code != 0 and "oak" in stopped.err


def test_folders_past_the_stated_depth_are_refused(tmp_path, cli):
    deep = tmp_path.joinpath(*"d" * 65)
    deep.mkdir(parents=True)
    Image.fromarray(noise(0)).save(deep / "a.png")
    stopped = cli("inspect", tmp_path)
    assert stopped.code == 2 and "more than 64 deep" in stopped.err
    assert cli("inspect", tmp_path / "d").code == 0


@sweep
@pytest.mark.skipif(importlib.util.find_spec("gdown") is not None, reason="gdown is installed")
def test_fetching_pcam_names_the_package_that_it_needs(tmp_path, monkeypatch, cli):
    from torchvision import datasets

    for name in ("CIFAR10", "CIFAR100", "DTD", "EuroSAT", "Food101", "OxfordIIITPet", "PCAM"):
        monkeypatch.setattr(datasets, name, lambda *_, **__: 1 / 0)
    stopped = cli("evaluate", tmp_path, "--suite", "recognition-15", "--download", "--encoder", "pixels")
    assert 'pip install "gdown' in stopped.out + stopped.err
