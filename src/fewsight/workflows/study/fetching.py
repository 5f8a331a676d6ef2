"""The plain folders that built-in studies name: how each is made, or where it is to be had."""

import shutil
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from fewsight.core.files import disk_faults_explained
from fewsight.core.messages import say
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.suites.finding import download, load_task, task_folder
from fewsight.data.suites.published import SUITES
from fewsight.encoders.preprocessing import batch_rows

_IMAGES = {"eurosat/train": 10_000, "eurosat/test": 3000, "cifar10/train": 50_000, "cifar10/test": 10_000}
"""How many images each folder takes from that split of the published set."""
_SOURCES = {
    "tiny-imagenet-200": "cs231n.stanford.edu/tiny-imagenet-200.zip",
    "imagenet-21k": "image-net.org",
    "gems300": "Kaggle's Gemstones Images; any class folders do with --data",
    "busi": 'the authors of "Dataset of breast ultrasound images"',
    "coffee-symptom": "github.com/esgario/lara2018",
    "magnetic-tile": 'the authors of "Surface defect saliency of magnetic tile"',
    "maxar-tiles": "Maxar's Open Data Program, cut by fewsight tile",
}
_ROWS_AT_ONCE = 1000


def advice(name: str) -> str:
    """Return a sentence on how to get a missing folder, if that is known."""
    if name in _IMAGES:
        return " --download makes it."
    return f" It is to be had from {_SOURCES[name]}." if name in _SOURCES else ""


def fetch(name: str, root: Path) -> None:
    """Make the folder ``name`` under ``root`` from a download, if it is one that can be made so."""
    if name not in _IMAGES:
        return
    source, _, part = name.partition("/")
    task = next(each for each in SUITES["recognition-15"].tasks if each.name == source)
    # Apart from the folders that are made, as both would be taken for the published set.
    downloads = root / "downloads"
    with disk_faults_explained(root):
        downloads.mkdir(parents=True, exist_ok=True)
        download(task, downloads)
        with FileLock(downloads / f".{source}.lock"):
            if (root / name).exists():
                return
            folder = task_folder(task, downloads)
            assert folder is not None
            whole = load_task(task, folder)
            images = whole.subset(np.flatnonzero([split == part for split in whole.splits]))
            say(f"Making {root / name}.")
            staging = downloads / f".{source}-{part}"
            shutil.rmtree(staging, ignore_errors=True)
            _write_class_folders(images.sample(_IMAGES[name]), staging)
            (root / source).mkdir(exist_ok=True)
            staging.rename(root / name)


def _write_class_folders(images: ImageDataset, folder: Path) -> None:
    """Write square images of one size as PNG, each named by its content."""
    store = images.store(int(images.sizes.max()))
    for name in images.classes:
        (folder / name).mkdir(parents=True)
    for rows in batch_rows(len(images), _ROWS_AT_ONCE):
        for row, pixels in zip(rows.tolist(), store.take(rows), strict=True):
            Image.fromarray(pixels).save(
                folder / str(images.labels[row]) / f"{images.content_hashes[row]:016x}.png"
            )
