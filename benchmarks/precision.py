"""What a lower precision, a smaller input and a reduced JPEG do to DINOv2-small's features and probes.

python -m benchmarks.precision [SET ...] [small-inputs] [photographs]

Probes are cross-validated on a sample of training images, over ten draws of five folds.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fewsight
from benchmarks.harness import Ledger, data_root, verdict
from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.precision import Closeness, at_precision

MODEL = "facebook/dinov2-small"
SETS = ("flowers", "eurosat/train", "cifar10/train", "busi")
IMAGES = 400
PROBES = {
    "linear": make_pipeline(StandardScaler(), LogisticRegression(max_iter=300)),
    "knn": KNeighborsClassifier(10, weights="distance", metric="cosine"),
}


def sample_of(name: str) -> ImageDataset:
    """Return images that are drawn before any is read."""
    files = sorted(file for file in (data_root() / name).glob("*/*.*") if "mask" not in file.name)
    drawn = [files[row] for row in np.random.default_rng(0).permutation(len(files))[:IMAGES]]
    return load_images((drawn, [file.parent.name for file in drawn]))


def answers(probe: str, fitted_on: np.ndarray, y: np.ndarray, *given: np.ndarray) -> np.ndarray:
    """Return rows of held-out labels: the true ones, those for ``fitted_on``, and for each ``given``."""
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=10, random_state=0).split(fitted_on, y)
    rows = []
    for train, test in folds:
        fitted = PROBES[probe].fit(fitted_on[train], y[train])
        rows.append(np.stack([y[test], *(fitted.predict(each[test]) for each in (fitted_on, *given))]))
    return np.concatenate(rows, axis=1)


def accuracy(probe: str, features: np.ndarray, y: np.ndarray) -> float:
    truth, labels = answers(probe, features, y)
    return 100 * float((truth == labels).mean())


def against_fp32(name: str) -> dict[str, Any]:
    images = sample_of(name)
    encoder = load_encoder(MODEL, scaling=PixelScaling.fit(images), device="cpu")
    chosen = at_precision(encoder, "auto", images)
    exact, rough, y = encoder.features(images), chosen.features(images), images.y()
    _, labels, fallen_back = answers("linear", rough, y, exact)
    return {
        "precision": chosen.precision,
        "cosine": Closeness.of(rough, exact).cosine,
        "changes": {probe: accuracy(probe, rough, y) - accuracy(probe, exact, y) for probe in PROBES},
        "same_label_in_fp32": float((labels == fallen_back).mean()),
    }


def small_input(name: str, size: int) -> dict[str, float]:
    """Return the linear probe with the positions as transformers resamples them, and with ours."""
    images = sample_of(name)
    scores = {}
    for rule, is_plain in (("transformers", True), ("ours", False)):
        with splits_0_1.applied(is_plain):
            encoder = load_encoder(MODEL, scaling=PixelScaling.fit(images), device="cpu", size=size)
        scores[rule] = round(accuracy("linear", encoder.features(images), images.y()), 1)
    return scores


def reduced_jpegs() -> float:
    from benchmarks.speed.works import photographs

    with tempfile.TemporaryDirectory() as scratch:
        files = sorted(photographs(8, Path(scratch)).iterdir())
        whole = fewsight.embed([Image.open(file) for file in files], MODEL).features
        return Closeness.of(fewsight.embed(files, MODEL).features, whole).cosine


def main() -> None:
    ledger = Ledger("precision")
    for part in sys.argv[1:] or [*SETS, "small-inputs", "photographs"]:
        if part == "photographs":
            print(f"Reduced against whole JPEGs: mean cosine {ledger.measure(part, reduced_jpegs):.4f}")
        elif part == "small-inputs":
            for name in SETS[:3]:
                for size in (112, 84, 56):
                    print(
                        name,
                        size,
                        ledger.measure(f"{name} {size}", partial(small_input, name, size)),
                        flush=True,
                    )
        else:
            found = ledger.measure(part, partial(against_fp32, part))
            is_met = found["cosine"] >= 0.99 and min(found["changes"].values()) > -0.5
            print(f"{part}: {found} ({verdict(is_met)})", flush=True)


if __name__ == "__main__":
    main()
