"""How quickly ``similar`` answers from 100,000 cached images, beside scikit-learn's brute-force search.

``python -m benchmarks.similar [embed]``

The gallery is CIFAR-10's 50,000 training images, each also mirrored, under the default encoder in int8. The
queries are from its test images. Embedding is resumed from the cache, and ``embed`` stops after it.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from sklearn.neighbors import NearestNeighbors

import fewsight
from benchmarks.harness import RESULTS, Ledger, data_root, verdict
from fewsight.data.loading import load_images

HOME = RESULTS / "similar"
QUERIES, TOP, MOST_SECONDS = 100, 10, 1.0


def gallery_folder() -> Path:
    folder = HOME / "gallery"
    for file in sorted((data_root() / "cifar10" / "train").glob("*/*")):
        mirrored = folder / file.parent.name / f"{file.stem}-mirrored.png"
        if not mirrored.exists():
            mirrored.parent.mkdir(parents=True, exist_ok=True)
            mirrored.with_name(file.name).write_bytes(file.read_bytes())
            ImageOps.mirror(Image.open(file)).save(mirrored)
    return folder


def seconds_of(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(folder: Path, gallery: fewsight.Gallery) -> dict[str, Any]:
    files = sorted((data_root() / "cifar10" / "test").glob("*/*"))
    queries = [files[row] for row in np.random.default_rng(0).permutation(len(files))[:QUERIES]]
    seconds = [seconds_of(partial(gallery.similar, query, top=TOP)) for query in queries]

    features = gallery.encoder.features(load_images(queries))
    peer = NearestNeighbors(n_neighbors=TOP, metric="cosine", algorithm="brute")
    theirs = peer.fit(gallery.features.astype(np.float64)).kneighbors(features.astype(np.float64))[1]
    ours = [row.match for row in gallery.similar(queries, top=TOP).matches]
    peer.fit(gallery.features)
    command = [sys.executable, "-m", "fewsight", "similar", queries[0], folder, "--precision", "int8"]
    return {
        "images": len(gallery.images),
        "median seconds": statistics.median(seconds),
        "longest seconds": max(seconds),
        "scikit-learn's search alone": statistics.median(
            seconds_of(partial(peer.kneighbors, row[None])) for row in features[:20]
        ),
        "agreement": np.mean(
            [gallery.images.paths[row] == path for row, path in zip(theirs.ravel(), ours, strict=True)]
        ),
        "whole command": seconds_of(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)),
    }


def main() -> None:
    os.environ["FEWSIGHT_CACHE"] = str(HOME / "cache")
    folder = gallery_folder()
    gallery = fewsight.Gallery.load(folder, precision="int8")
    if "embed" in sys.argv:
        return
    found = Ledger("similar").measure("cifar10", partial(measure, folder, gallery))
    for key, value in found.items():
        print(f"{key}: {value:.6g}")
    print(verdict(found["longest seconds"] < MOST_SECONDS and found["agreement"] == 1))


if __name__ == "__main__":
    main()
