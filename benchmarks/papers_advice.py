"""What the papers' advice gains on the fusion of ``run``: SigLIP2 as a part, and trees as the head.

``python -m benchmarks.papers_advice``

It reads no test split. Each domain gives 240 training images, and a draw of labels is scored on the others.
"""

from collections import defaultdict
from functools import partial

import numpy as np

from benchmarks.harness import Ledger
from benchmarks.label_draws import DOMAINS, domain, mean_with_interval
from fewsight.data.loading import load_images
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.fusion import FusedEncoder
from fewsight.encoders.loading import load_encoder
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.registry import make_head
from fewsight.heads.transforms import head_for

IMAGES = 240
DRAWS = 12
LABELS_A_CLASS = (5, 12)
MODELS = {
    "small": ("facebook/dinov2-small", 224),
    "resnet": ("timm/resnet18.a1_in1k", 112),
    "base": ("facebook/dinov2-base", 224),
    "siglip": ("google/siglip2-base-patch16-224", None),
}
DEFAULT = ("small", "resnet", "base")
ARMS = {
    "the default": (DEFAULT, "ridge"),
    "SigLIP2 as a fourth part": ((*DEFAULT, "siglip"), "ridge"),
    "SigLIP2 in place of DINOv2-base": (("small", "resnet", "siglip"), "ridge"),
    "a forest as the head": (DEFAULT, "forest"),
    "XGBoost as the head": (DEFAULT, "xgboost"),
}


def drawn_rows(y: np.ndarray, per_class: int, draw: int) -> np.ndarray:
    """About half of a small class is left to score on."""
    order = np.random.default_rng(draw).permutation(len(y))
    classes = [order[y[order] == label] for label in np.unique(y)]
    return np.concatenate([rows[: min(per_class, len(rows) // 2 + 1)] for rows in classes])


def measure(name: str) -> dict[str, float]:
    items = domain(name).pool[:IMAGES]
    images = load_images(([item.path for item in items], [item.label for item in items])).labelled()
    scaling = PixelScaling.fit(images)
    encoders = {
        key: load_encoder(spec, size=size, scaling=scaling).with_precision("bf16")
        for key, (spec, size) in MODELS.items()
    }
    y, groups = images.y(), images.group_ids()
    accuracies = defaultdict(list)
    for arm, (parts, kind) in ARMS.items():
        fusion = FusedEncoder([encoders[key] for key in parts], [key == "resnet" for key in parts])
        features = fusion.features(images)
        head = head_for(fusion, make_head(kind)) if kind == "ridge" else make_head(kind)
        for per_class in LABELS_A_CLASS:
            for draw in range(DRAWS):
                rows = drawn_rows(y, per_class, draw)
                others = ~np.isin(groups, groups[rows])
                fitted = head.fit(LabelledFeatures(features[rows], y[rows], groups[rows]), images.target, 0)
                is_right = fitted.scores(features[others]).argmax(axis=1) == y[others]
                accuracies[f"{arm}, {per_class}"].append(is_right.mean())
    return {key: float(np.mean(values)) for key, values in accuracies.items()}


def main() -> None:
    ledger = Ledger("papers_advice")
    found = [ledger.measure(name, partial(measure, name)) for name in DOMAINS]
    for per_class in LABELS_A_CLASS:
        default, *others = (np.array([each[f"{arm}, {per_class}"] for each in found]) for arm in ARMS)
        print(f"{per_class} labels a class: the default scores {mean_with_interval(default, sign='')}")
        for arm, scores in zip(list(ARMS)[1:], others, strict=True):
            print(f"  {arm}: {mean_with_interval(scores - default)}")


if __name__ == "__main__":
    main()
