"""1,000 logistic permutations on 37 × 768 features: the whole command against a scikit-learn loop.

Run as ``python -m benchmarks.compare_speed``. The features are the supervised ViT's on ``gems37``. The
loop gets every core too, one single-threaded process each. It is timed on a sample of the permutations
after a warm-up, without its imports, and scaled up.
"""

import statistics
import time

import numpy as np
from joblib import Parallel, delayed
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from benchmarks.harness import RESULTS, Ledger, data_root, timed_command
from fewsight.core.threads import worker_count
from fewsight.data.folds import folds_of
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.stored_features import read_features, write_features
from fewsight.encoders.loading import load_encoder
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.registry import make_head
from fewsight.targets.base import Target

PERMUTATIONS, SAMPLED = 1000, 40
FEATURES = RESULTS / "gems37-vit.npz"


def loop(
    features: np.ndarray, labels: np.ndarray, model: object, method: str = "predict_proba"
) -> np.ndarray:
    scores = []
    for train, test in LeaveOneOut().split(features):
        fitted = make_pipeline(StandardScaler(), model).fit(features[train], labels[train])
        scores.append(getattr(fitted, method)(features[test])[0])
    return np.array(scores)


def loop_auc(features: np.ndarray, labels: np.ndarray) -> float:
    return roc_auc_score(labels, loop(features, labels, LogisticRegression(max_iter=1000)), multi_class="ovr")


def loop_seconds(features: np.ndarray, labels: np.ndarray) -> float:
    rng = np.random.default_rng(0)
    with Parallel(n_jobs=worker_count()) as parallel:
        for count in (2 * worker_count(), SAMPLED):
            started = time.perf_counter()
            parallel(delayed(loop_auc)(features, rng.permutation(labels)) for _ in range(count))
    return (time.perf_counter() - started) * PERMUTATIONS / SAMPLED


def largest_gaps(features: np.ndarray, labels: np.ndarray, target: Target) -> dict[str, float]:
    """Return the gaps to scikit-learn, both at its default tolerance and when it is run to convergence."""
    features = features.astype(np.float64)
    data = LabelledFeatures(features, labels, np.arange(len(labels)))
    peers = {
        "logistic": (LogisticRegression, "predict_proba"),
        "svm": (LinearSVC, "decision_function"),
    }
    gaps = {}
    for probe, (kind, method) in peers.items():
        head = make_head(probe)
        ours = head.native_scores(head.cross_validate(data, target, folds_of(data.groups), seed=0))
        for tolerance in (1e-4, 1e-8):
            theirs = loop(features, labels, kind(tol=tolerance, max_iter=100_000, random_state=0), method)
            gaps[f"{probe}, tol={tolerance:g}"] = float(np.abs(ours - theirs).max())
    return gaps


def main() -> None:
    if not FEATURES.exists():
        images = load_images(data_root() / "gems37")
        encoder = load_encoder("google/vit-base-patch16-224", scaling=PixelScaling.fit(images), fit="crop")
        write_features(FEATURES, images, encoder.features(images))
    data = read_features(FEATURES)
    labels = data.y()
    ledger = Ledger("compare_speed")
    gaps = ledger.measure("gaps", lambda: largest_gaps(data.features, labels, data.target))
    print("largest gap to scikit-learn:", gaps)
    command = ("compare", FEATURES, "--probe", "logistic", "--permutations", PERMUTATIONS)
    ours = ledger.measure("ours", lambda: statistics.median(timed_command(*command)[1] for _ in range(3)))
    theirs = ledger.measure("loop", lambda: loop_seconds(data.features, labels))
    print(
        f"{worker_count()} cores: fewsight {ours:.2f} s, loop {theirs:.0f} s, {theirs / ours:.1f} times "
        "faster"
    )


if __name__ == "__main__":
    main()
