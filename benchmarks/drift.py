"""How often ``predict`` says that a batch of 100 images has changed, and what each change costs in accuracy.

``python -m benchmarks.drift [labelled|pool|scratch] [DOMAIN ...]``

``labelled``  The frozen default on up to 300 labels. Each class in turn is left out of training.
``pool``      The same on five labels a class and up to 500 unlabelled images, for three classes.
``scratch``   ``run --from-scratch`` for 60 s on up to 300 labels, without the first class.

Each model meets 20 batches of each kind, and five of each edit. All are drawn from a few hundred images.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

import fewsight
from benchmarks.few_labels import use_cache_of
from benchmarks.harness import Ledger, verdict
from benchmarks.label_draws import DOMAINS, Item, domain
from fewsight.core.messages import collect_notices
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_images

BATCH, BATCHES, LABELS, POOL, EDITED = 100, 20, 300, 500, 160
FIVE_SETS = ("eurosat", "cifar10", "coffee-symptom", "flowers", "kth-tips")
"""Those that leave 300 labels and full batches whichever class is left out."""
MOST_FALSE_ALARMS, LEAST_POWER = 0.05, 0.9
_FUSION = {"encoder": ["facebook/dinov2-small", "timm/resnet18.a1_in1k"], "precision": "int8"}
_LEFT_FOR_BATCHES = 140
_MOST_MODELS = {"labelled": None, "pool": 3, "scratch": 1}


def _cast(image: Image.Image, strength: float) -> Image.Image:
    gains = np.array([1 + strength, 1, 1 - strength])
    return Image.fromarray((np.asarray(image) * gains).round().clip(0, 255).astype(np.uint8))


def _blurred(image: Image.Image, share_of_side: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(share_of_side * min(image.size)))


EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "cast 1%": partial(_cast, strength=0.01),
    "cast 5%": partial(_cast, strength=0.05),
    "cast 25%": partial(_cast, strength=0.25),
    "blur 0.5%": partial(_blurred, share_of_side=0.005),
    "blur 2%": partial(_blurred, share_of_side=0.02),
}


def _loaded(items: Sequence[Item]) -> ImageDataset:
    return load_images(([item.path for item in items], [item.label for item in items]))


@cache
def _edited(name: str, edit: str) -> ImageDataset:
    items = domain(name).test[:EDITED]
    images = [EDITS[edit](Image.open(item.path).convert("RGB")) for item in items]
    return load_images((images, [item.label for item in items]))


def _model(setting: str, items: Sequence[Item]) -> tuple[fewsight.Predictor, Sequence[Item]]:
    """A model that learns from the first of ``items``, and those that it learned from."""
    used = items[: POOL if setting == "pool" else LABELS]
    labels = used
    if setting == "pool":
        classes = sorted({item.label for item in used})
        labels = [item for name in classes for item in [i for i in used if i.label == name][:5]]
    paths, y = map(list, zip(*labels, strict=True))
    if setting == "scratch":
        with tempfile.TemporaryDirectory() as out:
            fewsight.run((paths, y), out, from_scratch=True, budget="60s")
            return fewsight.Predictor.load(out), used
    pool = [item.path for item in used if item not in labels] or None
    return fewsight.SklearnClassifier(**_FUSION, unlabelled=pool).fit(paths, y).predictor_, used


def _alarms(model: fewsight.Predictor, images: ImageDataset, batches: Sequence[np.ndarray]) -> dict[str, Any]:
    unlabelled = replace(images, labels=[None] * len(images))
    with collect_notices(is_apart=True):
        drifts = [model.result(part, model.answer(part)).drift for part in map(unlabelled.subset, batches)]
    tested = [drift for drift in drifts if drift is not None]
    return {
        "changed": sum(drift.changed for drift in tested) / len(drifts),
        "shares changed": sum(drift.shares_changed for drift in tested) / len(drifts),
        "too small": 1 - len(tested) / len(drifts),
        "size": sum(drift.size for drift in tested) / max(1, len(tested)),
        "distance": sum(drift.distance for drift in tested) / max(1, len(tested)),
    }


def _accuracy(model: fewsight.Predictor, images: ImageDataset) -> float:
    return float(np.mean(np.array(model.answer(images).columns["label"]) == np.array(images.labels)))


def measure(setting: str, name: str, left_out: str) -> dict[str, Any]:
    use_cache_of(name)
    data = domain(name)
    rng = np.random.default_rng(list(left_out.encode()))
    known = [data.pool[row] for row in rng.permutation(len(data.pool)) if data.pool[row].label != left_out]
    lacking = max(0, _LEFT_FOR_BATCHES - sum(item.label != left_out for item in data.test))
    model, used = _model(setting, known[: len(known) - lacking])

    images = _loaded([*data.pool, *data.test])
    labels = np.array(images.labels)
    groups = images.group_ids()
    is_used = np.isin(images.paths, [item.path for item in used])
    is_free = ~np.isin(groups, groups[is_used])
    ordinary = np.flatnonzero(is_free & (labels != left_out))
    novel = np.flatnonzero(is_free & (labels == left_out))

    def drawn(*parts: tuple[np.ndarray, int]) -> np.ndarray:
        return np.concatenate([rng.permutation(rows)[:count] for rows, count in parts])

    def with_one_class_grown(batch: int) -> np.ndarray:
        is_grown = labels[ordinary] == model.target.names[batch % len(model.target.names)]
        count = min(70, int(is_grown.sum()))
        return drawn((ordinary[is_grown], count), (ordinary[~is_grown], max(15, count * 3 // 7)))

    third = min(BATCH // 3, len(novel))
    batches = {
        "ordinary": [drawn((ordinary, BATCH)) for _ in range(BATCHES)],
        "one class at 70%": [with_one_class_grown(batch) for batch in range(BATCHES)],
        "unseen class": [drawn((novel, third), (ordinary, 2 * third + 1)) for _ in range(BATCHES)],
    }
    found = {kind: _alarms(model, images, rows) for kind, rows in batches.items()}
    if setting == "labelled":
        originals = _loaded(data.test[:EDITED])
        rows = np.flatnonzero(np.array(originals.labels) != left_out)
        before = _accuracy(model, originals.subset(rows))
        for edit in EDITS:
            edited = _edited(name, edit)
            found[edit] = _alarms(model, edited, [drawn((rows, BATCH)) for _ in range(BATCHES // 4)])
            found[edit]["accuracy"] = _accuracy(model, edited.subset(rows)) - before
    return found


def main() -> None:
    setting, *names = sys.argv[1:] or ["labelled"]
    means = {}
    for name in names or DOMAINS:
        classes = sorted({item.label for item in domain(name).pool})[: _MOST_MODELS[setting]]
        found = [
            Ledger(f"drift-{setting}").measure(f"{name} {each}", partial(measure, setting, name, each))
            for each in classes
        ]
        means[name] = {
            kind: {key: np.mean([each[kind][key] for each in found]) for key in values}
            for kind, values in found[0].items()
        }
        print(f"{name}, {len(found)} models")
        for kind, values in means[name].items():
            print(
                f"  {kind}: {', '.join(f'{key} {100 * value:.1f}' for key, value in values.items())}",
                flush=True,
            )
    if setting == "labelled" and set(FIVE_SETS) <= means.keys():
        false_alarms = max(means[name]["ordinary"]["changed"] for name in FIVE_SETS)
        power = np.mean([means[name]["unseen class"]["changed"] for name in FIVE_SETS])
        print(f"Most false alarms {false_alarms:.1%}: {verdict(false_alarms <= MOST_FALSE_ALARMS)}")
        print(f"Unseen class {power:.1%}: {verdict(power >= LEAST_POWER)}")


if __name__ == "__main__":
    main()
