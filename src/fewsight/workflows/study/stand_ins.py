"""Stand-ins for the papers' data, made in the cache from EuroSAT and CIFAR-10."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from fewsight.core.messages import say
from fewsight.data.io.cache import Lease, locked, version_folder
from fewsight.data.layouts.walk import walk
from fewsight.data.suites.finding import CATEGORY_FILE

_IMAGES_BY_PART = {"train800": 800, "val200": 200, "test": 500}
_Make = Callable[[Image.Image, int, np.random.Generator], tuple[Image.Image, int]]
"""Turns an image and its class into those of a task."""


def _labelled_files(folder: Path) -> list[tuple[Path, int]]:
    names = walk(folder)[0]
    classes = sorted({name.partition("/")[0] for name in names})
    return [(folder / name, classes.index(name.partition("/")[0])) for name in names]


def _as_it_is(picture: Image.Image, label: int, _: np.random.Generator) -> tuple[Image.Image, int]:
    return picture, label


def _animal(picture: Image.Image, label: int, _: np.random.Generator) -> tuple[Image.Image, int]:
    """Label the six animals of CIFAR-10 as 1, and its vehicles as 0."""
    return picture, int(2 <= label <= 7)


def _zoomed(picture: Image.Image, label: int, _: np.random.Generator) -> tuple[Image.Image, int]:
    return picture.crop(tuple(round(picture.width * share) for share in (0.3, 0.3, 0.7, 0.7))), label  # type: ignore[arg-type]


def _turned(picture: Image.Image, _: int, rng: np.random.Generator) -> tuple[Image.Image, int]:
    turns = int(rng.integers(4))
    return picture.rotate(90 * turns), turns


def _counted(picture: Image.Image, _: int, rng: np.random.Generator) -> tuple[Image.Image, int]:
    """Paste one to six small copies on a grid, and label their number."""
    canvas = Image.new("RGB", (48, 48), "grey")
    count = int(rng.integers(6))
    for cell in rng.permutation(9)[: count + 1].tolist():
        canvas.paste(picture.resize((14, 14)), (cell % 3 * 16 + 1, cell // 3 * 16 + 1))
    return canvas, count


_SMALL_TASKS: dict[str, tuple[str, str, _Make]] = {
    "objects": ("natural", "cifar10/test", _as_it_is),
    "animal-or-not": ("natural", "cifar10/test", _animal),
    "land": ("specialised", "eurosat/test", _as_it_is),
    "land-zoomed": ("specialised", "eurosat/test", _zoomed),
    "orientation": ("structured", "cifar10/test", _turned),
    "count": ("structured", "cifar10/test", _counted),
}


def _small_vtab(root: Path, out: Path) -> None:
    """Write six tasks in VTAB's layout. No image is in two, or in the training split of its source."""
    rng = np.random.default_rng(0)
    stock = {}
    for name, (category, source, make) in _SMALL_TASKS.items():
        if source not in stock:
            files = _labelled_files(root / source)
            stock[source] = [files[row] for row in rng.permutation(len(files))]
        (out / name / "images").mkdir(parents=True)
        (out / name / CATEGORY_FILE).write_text(category, "utf-8")
        for part, count in _IMAGES_BY_PART.items():
            lines = []
            for number, (file, label) in enumerate(stock[source][:count]):
                with Image.open(file) as original:
                    picture, label = make(original.convert("RGB"), label, rng)
                picture.save(out / name / f"images/{part}-{number}.png", compress_level=1)
                lines.append(f"images/{part}-{number}.png {label}\n")
            (out / name / f"{part}.txt").write_text("".join(lines), "utf-8")
            del stock[source][:count]


def _long_tailed(root: Path, out: Path) -> None:
    """Write a redundant pool, in which each class has two thirds of the originals of the one before.

    Each original is saved a Zipf-distributed number of times, with another JPEG quality and brightness.
    """
    rng = np.random.default_rng(0)
    source = root / "eurosat" / "train"
    folders = sorted(folder for folder in source.iterdir() if folder.is_dir())
    for rank, place in enumerate(rng.permutation(len(folders))):
        (out / folders[place].name).mkdir(parents=True)
        for file in sorted(folders[place].iterdir())[: int(1000 * (2 / 3) ** rank)]:
            with Image.open(file) as original:
                for copy in range(min(rng.zipf(2.0), 100)):
                    picture = ImageEnhance.Brightness(original).enhance(rng.uniform(0.95, 1.05))
                    picture.save(
                        out / folders[place].name / f"{file.stem}-{copy}.jpg",
                        quality=int(rng.integers(88, 98)),
                    )


MADE = {
    "vtab-small": (_small_vtab, ("cifar10/test", "eurosat/test")),
    "eurosat-long-tailed": (_long_tailed, ("eurosat/train",)),
}
"""By name: how to make it, and the folders that it is made from."""

_leases: dict[Path, Lease] = {}
"""Only paths are handed out, so the folders are held until the process ends."""


def made_folder(name: str, root: Path) -> Path:
    """Return the cache's folder of a stand-in, which is first made from the data under ``root``."""
    make, sources = MADE[name]
    version = hashlib.sha256(
        ascii([1, name, *(walk(root / source)[0] for source in sources)]).encode()
    ).hexdigest()
    home = version_folder("archives", f"{name} from {root.absolute()}", version)
    with locked(home):
        if not (home / name).exists():
            say(f"Making {name} from {' and '.join(sources)}.")
            shutil.rmtree(home / "unfinished", ignore_errors=True)
            make(root, home / "unfinished")
            (home / "unfinished").rename(home / name)
        _leases[home] = Lease(home)
    return home / name
