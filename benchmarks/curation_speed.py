"""k-means beside faiss and scikit-learn, and the memory of curating ten million features.

``python -m benchmarks.curation_speed [k-means] [ROWS]``

k-means: 100,000 × 384 around 2,000 centres of long-tailed weights, k = 1,000 and 20 iterations, each library
from its own quickest start (ours is k-means++), three turns. Memory is the peak of all resident pages,
mapped ones included, of a whole ``curate`` command on Parquet with paths and groups. Ten million rows
take 31 GB of disk with their copy in the cache.
"""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet

from benchmarks.harness import Ledger, measured_command, verdict
from fewsight.curation.kmeans import assign, kmeans
from fewsight.curation.points import Points

WIDTH, K, ITERATIONS, TURNS, CPU = 384, 1000, 20, 3, torch.device("cpu")
_ROWS_IN_A_GROUP = 20_000


def blobs(count: int, part: int = 0) -> np.ndarray:
    rng = np.random.default_rng(0)
    centres, weights = rng.standard_normal((2000, WIDTH), np.float32), 1 / np.arange(1, 2001) ** 0.7
    rng = np.random.default_rng(part) if part else rng
    points = rng.standard_normal((count, WIDTH), np.float32)
    for piece in np.array_split(points, 20):
        piece += 0.5 * centres[rng.choice(2000, len(piece), p=weights / weights.sum())]
    return points


def cluster(library: str, points: np.ndarray, seed: int) -> dict[str, float]:
    import faiss
    from sklearn.cluster import KMeans

    started = time.perf_counter()
    if library == "fewsight":
        centres = kmeans(
            Points.plain(points, CPU), K, np.random.default_rng(seed), ITERATIONS
        ).centres.numpy()
    elif library == "faiss":
        model = faiss.Kmeans(WIDTH, K, niter=ITERATIONS, seed=seed)
        model.train(points)
        centres = model.centroids
    else:
        model = KMeans(K, init="random", n_init=1, max_iter=ITERATIONS, random_state=seed)
        centres = model.fit(points).cluster_centers_
    seconds = time.perf_counter() - started
    inertia = assign(Points.plain(points, CPU), torch.from_numpy(centres))[1].sum(dtype=np.float64)
    return {"seconds": seconds, "inertia": float(inertia)}


def write_pool(path: Path, rows: int) -> Path:
    schema = pa.schema({"path": pa.string(), "group": pa.string(), "features": pa.list_(pa.float32(), WIDTH)})
    with parquet.ParquetWriter(path, schema, use_dictionary=["group"]) as writer:
        for start in range(0, rows, _ROWS_IN_A_GROUP):
            own = range(start, min(rows, start + _ROWS_IN_A_GROUP))
            paths = [f"tiles/scene-{row // 1000:05}/scene-{row // 1000:05}_{row:08}.png" for row in own]
            features = pa.FixedSizeListArray.from_arrays(blobs(len(own), start).ravel(), WIDTH)
            writer.write(pa.record_batch([paths, [path.split("/")[1] for path in paths], features], schema))
    return path


def curate_rows(rows: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        pool = write_pool(Path(scratch, "pool.parquet"), rows)
        result, seconds, peak = measured_command(
            "curate", pool, "--size", rows // 10, "--out", Path(scratch, "subset.parquet")
        )
    return {"seconds": seconds, "gibibytes": peak / 2**30, "levels": result["levels"]}


def against_peers() -> None:
    ledger, points, found = Ledger("curation_speed"), blobs(100_000), {}
    for turn in range(TURNS):
        for library in ("fewsight", "faiss", "scikit-learn"):
            work = partial(cluster, library, points, turn)
            found.setdefault(library, []).append(ledger.measure(f"{library} {turn}", work))
    for library, turns in found.items():
        seconds, inertia = ([turn[key] for turn in turns] for key in ("seconds", "inertia"))
        ratios = [
            turn["seconds"] / own["seconds"] for turn, own in zip(turns, found["fewsight"], strict=True)
        ]
        print(
            f"{library}: {statistics.median(seconds):.1f} s, {statistics.median(ratios):.2f} times ours "
            f"({min(ratios):.2f} to {max(ratios):.2f}); inertia {statistics.mean(inertia):.5g}"
        )


def main() -> None:
    for part in sys.argv[1:] or ("k-means", "10000000"):
        if part == "k-means":
            against_peers()
            continue
        found = Ledger("curation_speed").measure(part, partial(curate_rows, int(part)))
        print(
            f"{int(part):,} rows: {found['seconds']:.0f} s, {found['gibibytes']:.2f} GiB, levels "
            f"{found['levels']}: {verdict(found['gibibytes'] < 8)}"
        )


if __name__ == "__main__":
    main()
