"""The seven domains of the few-label benchmarks, each with a fixed test set, pool and draws of labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from benchmarks.harness import data_root
from fewsight.core.csv_text import write_csv
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import load_images
from fewsight.evaluation.splitting import split_data

DOMAINS = ("eurosat", "cifar10", "busi", "coffee-symptom", "flowers", "kth-tips", "magnetic-tile")
MOST_IMAGES = 1000
TEST_IMAGES_FOR_RUN = 50
_TEST_SHARE = 0.3
_MOST_FILES_READ = 2000
_THINNEST_SHARE = 0.1


class Item(NamedTuple):
    path: str
    label: str


@dataclass(frozen=True)
class Domain:
    """No group or near-duplicate lies on both sides. Each side is in an order that is as good as random."""

    name: str
    pool: list[Item]
    test: list[Item]

    def labels(self, per_class: int, draw: int) -> list[Item]:
        order = np.random.default_rng([2027, draw]).permutation(len(self.pool))
        shuffled = [self.pool[row] for row in order]
        classes = sorted({item.label for item in shuffled})
        return [item for name in classes for item in [i for i in shuffled if i.label == name][:per_class]]

    def unlabelled(self, labels: Sequence[Item], long_tail: int | None = None) -> list[Item]:
        """The rest of the pool. With a seed for a long tail, its classes keep from all to a tenth."""
        others = [item for item in self.pool if item not in set(labels)]
        if long_tail is None:
            return others
        rng = np.random.default_rng([2028, long_tail])
        classes = sorted({item.label for item in others})
        shares = dict(
            zip(classes, rng.permutation(np.geomspace(1, _THINNEST_SHARE, len(classes))), strict=True)
        )
        return [item for item in others if rng.random() < shares[item.label]]


def _labelled_files(folder: Path, most: int) -> tuple[list[str], list[str]]:
    files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    files = [files[row] for row in np.random.default_rng(2026).permutation(len(files))[:most]]
    return list(map(str, files)), [file.relative_to(folder).parts[0] for file in files]


def _items(images: ImageDataset, most: int) -> list[Item]:
    sample = images.labelled().sample(most)
    return [Item(str(sample.file(row)), sample.labels[row]) for row in range(len(sample))]


@cache
def domain(name: str, most_in_pool: int = MOST_IMAGES) -> Domain:
    """A set's own test split, or else three tenths of it."""
    folder = data_root().resolve() / name
    most = max(_MOST_FILES_READ, most_in_pool)
    has_test = (folder / "test").is_dir()
    data = load_images(_labelled_files(folder / "train" if has_test else folder, most))
    test = load_images(_labelled_files(folder / "test", MOST_IMAGES)) if has_test else None
    split = split_data(data, None, test, _TEST_SHARE, seed=0)
    return Domain(name, _items(split.train, most_in_pool), _items(split.test, MOST_IMAGES))


def write_table(
    table: Path, labels: Iterable[Item], unlabelled: Iterable[Item], test: Iterable[Item] = ()
) -> Path:
    rows = [(*item, "train") for item in labels] + [(item.path, "", "train") for item in unlabelled]
    write_csv(table, ("path", "label", "split"), rows + [(*item, "test") for item in test])
    return table


def mean_with_interval(values: Sequence[float] | np.ndarray, sign: str = "+") -> str:
    """The mean in points, with Student's 95% interval."""
    points = 100 * np.asarray(values, dtype=float)
    reach = stats.t.ppf(0.975, len(points) - 1) * stats.sem(points)
    return (
        f"{points.mean():{sign}.1f} ({points.mean() - reach:{sign}.1f} to {points.mean() + reach:{sign}.1f})"
    )
