"""Whether the hand-written numerics of the heads and metrics pay, against the library call for each.

Run as ``python -m benchmarks.hand_written``. No data are needed. Each figure is the least CPU time of three
turns on one thread. The features are Gaussian with a decaying spectrum, like an encoder's.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.harness import Ledger
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.linear import LinearHead
from fewsight.stats.classification import midranks
from fewsight.targets.classes import Classes

TURNS = 3
WIDTH = 384
CLASSES = 10

_IMPORT_SCIPY_STATS = """
import time
import fewsight.workflows.compare.api
started = time.process_time()
import scipy.stats
print(time.process_time() - started)
"""


def cpu_seconds(**works: Callable[[], object]) -> dict[str, float]:
    """Return the least CPU time of each work. They take turns."""
    least = dict.fromkeys(works, np.inf)
    for _ in range(TURNS):
        for name, work in works.items():
            started = time.process_time()
            work()
            least[name] = min(least[name], time.process_time() - started)
    return least


def simulated(count: int) -> LabelledFeatures:
    rng = np.random.default_rng(count)
    y = np.arange(count) % CLASSES
    latent = rng.standard_normal((count, WIDTH), np.float32)
    latent += rng.normal(0, 0.15, (CLASSES, WIDTH)).astype(np.float32)[y]
    rotation = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]
    mixing = rotation / np.sqrt(np.arange(1, WIDTH + 1))[:, None]
    return LabelledFeatures(latent @ mixing.astype(np.float32), y, np.arange(count))


def logistic(count: int) -> dict[str, float]:
    """Time one fit at C = 1, and give each side's largest error in a probability."""
    train = simulated(count)
    target = Classes([str(index) for index in range(CLASSES)])

    def ours() -> np.ndarray:
        fitted = LinearHead(penalty=1 / count).fit(train, target, 0)
        return special.softmax(fitted.scores(train.features), axis=1)

    def library(features: np.ndarray = train.features, tolerance: float = 1e-4) -> np.ndarray:
        model = make_pipeline(StandardScaler(), LogisticRegression(tol=tolerance, max_iter=5000))
        return model.fit(features, train.y).predict_proba(features)

    exact = library(train.features.astype(np.float64), 1e-7)
    return cpu_seconds(ours=ours, library=library) | {
        "our error": float(np.abs(ours() - exact).max()),
        "its error": float(np.abs(library() - exact).max()),
    }


def ranks() -> dict[str, float]:
    """Time the ranks of 1,000 permutations of 37 images in three classes, with the import that they need."""
    scores = np.random.default_rng(0).random((3000, 37))
    seconds = cpu_seconds(ours=partial(midranks, scores), library=partial(stats.rankdata, scores, axis=-1))
    seconds["library"] += float(subprocess.check_output([sys.executable, "-c", _IMPORT_SCIPY_STATS]))
    return seconds


WORKS = {
    "logistic regression on 1,000 rows, against scikit-learn": partial(logistic, 1000),
    "logistic regression on 10,000 rows, against scikit-learn": partial(logistic, 10_000),
    "ranks, against scipy.stats": ranks,
}


def main() -> None:
    ledger = Ledger("hand_written")
    with threadpool_limits(1):
        for name, work in WORKS.items():
            found = dict(ledger.measure(name, work))
            ours = found.pop("ours")
            library = found.pop("library")
            errors = "".join(f"; {key} {value:.2g}" for key, value in found.items())
            print(f"{name}: {ours:.3f} s against {library:.3f} s, {library / ours:.2f} times{errors}")


if __name__ == "__main__":
    main()
