"""How many planted copies the near-duplicate search finds, what else it reports, and how long it takes.

python -m benchmarks.near_duplicates recall    # planted copies, by set and kind of edit
python -m benchmarks.near_duplicates pairs     # what is reported on the sets as they are, with contact sheets
python -m benchmarks.near_duplicates time      # 10,000 and 100,000 images
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.harness import RESULTS, Ledger, data_root, verdict
from benchmarks.planted_copies import EDITS
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_images

SETS = {
    "flowers": "**/*.jpg",
    "coffee-symptom": "**/*.jpg",
    "busi": "**/*.jpg",
    "cifar10": "test/**/*.jpg",
    "magnetic-tile": "**/*.jpg",
    "adipocyte": "**/*.jpeg",
    "eurosat": "**/*.jpg",
    "kth-tips": "**/*.jpg",
    "elpv": "**/*.jpg",
    "deeppcb": "t*/**/*.png",
    "gems300": "**/*.jpg",
    "miml-scenes": "**/*.jpg",
    "coffee-leaf": "**/*.jpg",
    "tiny-imagenet-200": "**/*.JPEG",
}
_PLANTED_OF_EACH_KIND = 40
_PAIRS_SHOWN, _SIDE, _COLUMNS = 20, 192, 4
_TIMED_SIZES = (10_000, 100_000)


def files(name: str) -> list[str]:
    return sorted(map(str, (data_root() / name).glob(SETS[name])))


@contextmanager
def empty_cache() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEWSIGHT_CACHE"] = f"{folder}/cache"
        yield folder


def recall(name: str) -> dict[str, Any]:
    """Plant one copy each of some images in the whole set, and count those that are joined to theirs."""
    rng = np.random.default_rng(1)
    paths = rng.permutation(files(name)).tolist()
    kinds = list(EDITS) * min(_PLANTED_OF_EACH_KIND, len(paths) // len(EDITS))
    with empty_cache() as folder:
        for row, kind in enumerate(kinds):
            picture = Image.open(paths[row]).convert("RGB")
            paths[row] = f"{folder}/{row}-original.png"
            paths.append(f"{folder}/{row}-copy.png")
            for edit, path in zip(EDITS[kind], (paths[row], paths[-1]), strict=True):
                edit(picture, rng).save(path, compress_level=1)
        copies = load_images(paths).copies()
    assert len(copies) == len(paths)
    is_found = copies[: len(kinds)] == copies[-len(kinds) :]
    by_kind = {kind: float(is_found[np.array(kinds) == kind].mean()) for kind in EDITS}
    return {"planted": len(kinds), "all": float(is_found.mean()), **by_kind}


def pairs(name: str) -> dict[str, int]:
    """Count the pairs of distinct images that are joined in the set as it is, and draw a random few."""
    with empty_cache():
        images = load_images(files(name))
        images = images.subset(images.distinct_rows())
        copies = images.copies()
        sizes = np.bincount(copies)
        families = [np.flatnonzero(copies == family) for family in np.flatnonzero(sizes > 1)]
        found = [(first, second) for rows in families for first in rows for second in rows if first < second]
        chosen = np.random.default_rng(0).permutation(len(found))[:_PAIRS_SHOWN]
        if found:
            contact_sheet(images, [found[pair] for pair in chosen]).save(RESULTS / f"pairs-{name}.png")
    return {"images": len(images), "pairs": len(found), "sets": len(families), "largest": int(sizes.max())}


def contact_sheet(images: ImageDataset, shown: list[tuple[int, int]]) -> Image.Image:
    width, height = 2 * _SIDE + 16, _SIDE + 18
    sheet = Image.new("RGB", (_COLUMNS * width, -(-len(shown) // _COLUMNS) * height), "white")
    for number, pair in enumerate(shown):
        line, column = divmod(number, _COLUMNS)
        for side, row in enumerate(pair):
            left, top = column * width + side * (_SIDE + 2), line * height
            sheet.paste(Image.open(images.file(row)).convert("RGB").resize((_SIDE, _SIDE)), (left, top + 14))
            ImageDraw.Draw(sheet).text((left, top + 2), images.paths[row][-32:], "black")
    return sheet


def seconds(count: int) -> dict[str, float]:
    """Time the search alone, on small photographs and tiles of which one in a hundred is a planted copy."""
    rng = np.random.default_rng(0)
    pictures = []
    for pattern in ("cifar10/**/*.jpg", "eurosat/**/*.jpg", "tiny-imagenet-200/**/*.JPEG"):
        pictures += [(path, None) for path in sorted(data_root().glob(pattern))]
    # There are too few for 100,000, so the 64-pixel images give their quarters too.
    quarters = [(left, top, left + 32, top + 32) for left in (0, 32) for top in (0, 32)]
    pictures += [(path, box) for path, _ in pictures if "cifar10" not in path.parts for box in quarters]

    planted = count // 100
    pixels = np.empty((count, 32, 32, 3), np.uint8)
    for row, choice in enumerate(rng.permutation(len(pictures))[: count - planted]):
        path, box = pictures[choice]
        pixels[row] = Image.open(path).convert("RGB").resize((32, 32), box=box)
    _, turned = EDITS["turned"]
    pixels[-planted:] = [turned(Image.fromarray(picture), rng) for picture in pixels[:planted]]
    with empty_cache():
        images = load_images(pixels)
        started, started_cpu = time.perf_counter(), time.process_time()
        copies = images.copies()
        spent = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - started_cpu}
    return spent | {"found": float((copies[:planted] == copies[-planted:]).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("recall", "pairs", "time"))
    parser.add_argument("sets", nargs="*", default=list(SETS))
    arguments = parser.parse_args()
    RESULTS.mkdir(exist_ok=True)
    ledger = Ledger(f"near_duplicates_{arguments.part}")

    if arguments.part == "time":
        small, large = (ledger.measure(str(count), partial(seconds, count)) for count in _TIMED_SIZES)
        for count, result in zip(_TIMED_SIZES, (small, large), strict=True):
            print(f"{count:,} images: {result['seconds']:.1f} s, {result['found']:.0%} of the copies found")
        ratio = large["seconds"] / small["seconds"]
        print(f"Ten times the images take {ratio:.1f} times as long. At most 15: {verdict(ratio <= 15)}")
        return
    for name in arguments.sets:
        result = ledger.measure(name, partial(recall if arguments.part == "recall" else pairs, name))
        cells = [
            f"{key} {value:.0%}" if isinstance(value, float) else f"{key} {value:,}"
            for key, value in result.items()
        ]
        print(f"{name}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
