"""Makes a ``compare`` folder for each kind of winner: `python -m tests.stored.make_comparisons`.

As with ``tests.stored.make``, run it once, with the source of the release's own commit.
"""

from pathlib import Path

import numpy as np
import timm
import torch

import fewsight
from tests.pictures import write_class_folders
from tests.stored.make import make

ARCHIVE = Path(__file__).resolve().with_name("comparisons") / "0.1.0.zip"
QUICK = {"permutations": 0, "settings": {"folds": 2, "repeats": 1, "trees": 5, "rounds": 3}}
COMPARISONS = {
    "pretrained": {"data": "images", "encoder": "model", "probe": "logistic"},
    "forest": {"data": "images", "encoder": "pixels", "probe": "forest"},
    "classical": {"data": "images", "encoder": "classical", "probe": "svm"},
    "boosted": {"data": "images", "encoder": "classical", "probe": "xgboost"},
    "features": {"data": "features.npz", "probe": "svm"},
}


def write_model():
    """Write a small timm model. Its weights are too large to store, so NumPy draws the same ones again."""
    model = timm.create_model("test_resnet")
    generator = np.random.default_rng(0)
    for _, parameter in sorted(model.named_parameters()):
        parameter.data = torch.tensor(generator.normal(0, 0.3, parameter.shape), dtype=torch.float32)
    timm.models._hub.save_for_hf(model, "model", safe_serialization=True)


def predictions_of(folder):
    data = "new.npz" if folder == "features" else "new"
    return [each.model_dump() for each in fewsight.predict(folder, data).predictions]


def _comparisons():
    write_class_folders(Path("images"), per_class=6, side=16)
    write_class_folders(Path("new"), per_class=2, side=16, seed=1)
    y = np.arange(24) % 3
    features = np.random.default_rng(0).normal(size=(24, 4)) + 2 * np.eye(4)[y]
    np.savez("features.npz", features=features[:18], labels=y[:18])
    np.savez("new.npz", features=features[18:])
    write_model()
    for folder, options in COMPARISONS.items():
        fewsight.compare(**options, **QUICK, out=folder)
    expected = {folder: predictions_of(folder) for folder in COMPARISONS}
    for file in Path("model").iterdir():
        file.unlink()
    return expected


if __name__ == "__main__":
    ARCHIVE.parent.mkdir(exist_ok=True)
    make(ARCHIVE, [_comparisons])
