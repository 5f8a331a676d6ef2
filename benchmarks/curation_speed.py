"""k-means beside faiss and scikit-learn, and the memory of curating a million features.

k-means: 100,000 × 384 around 2,000 centres of long-tailed weights, k = 1,000 and 20 iterations, each library
from its own quickest start (ours is k-means++), three turns. Memory is the peak of all resident pages,
mapped ones included, of a whole ``curate`` command.
"""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Ledger, measured_command, verdict
from fewsight.curation.kmeans import assign, kmeans
from fewsight.curation.points import Points

WIDTH, K, ITERATIONS, TURNS, CPU = 384, 1000, 20, 3, torch.device("cpu")


def blobs(count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    centres, weights = rng.standard_normal((2000, WIDTH), np.float32), 1 / np.arange(1, 2001) ** 0.7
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


def curate_a_million() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(pool := Path(scratch, "pool.npz"), features=blobs(1_000_000))
        result, seconds, peak = measured_command(
            "curate", pool, "--size", "100k", "--out", Path(scratch, "a.csv")
        )
    return {"seconds": seconds, "gibibytes": peak / 2**30, "levels": result["levels"]}


def main() -> None:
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
    large = ledger.measure("million", curate_a_million)
    print(
        f"A million: {large['seconds']:.0f} s, {large['gibibytes']:.2f} GiB: "
        f"{verdict(large['gibibytes'] <= 4)}"
    )


if __name__ == "__main__":
    main()
