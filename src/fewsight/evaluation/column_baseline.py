"""The baseline that reads one column of the table, such as the plate, and never a picture.

Where the batch, or anything else that was written down, goes with the labels, an encoder can score by its
traces in the images.
"""

from collections import Counter
from typing import Self

import numpy as np
from scipy import special

from fewsight.core.results import LEVEL
from fewsight.data.dataset import Dataset, joined_by
from fewsight.data.tables.columns import column_in_words
from fewsight.encoders.base import Encoder

_MOST_KINDS = 256


class ColumnEncoder(Encoder):
    """Describes an image by which of a column's common values it has."""

    kind = "column"
    is_baseline = True

    def __init__(self, title: str, cells: np.ndarray) -> None:
        self.name = column_in_words(title)
        self._title = title
        counts = Counter(cells.tolist())
        self._kinds = np.array(
            sorted(counts, key=lambda cell: (-counts[cell], str(cell)))[:_MOST_KINDS], object
        )
        self.width = len(self._kinds)

    @classmethod
    def suspects(cls, train: Dataset) -> list[Self]:
        """Return the batch, and the likeliest other column, each if it goes with these images' labels."""
        if not train.columns or train.target.layer != "pooled" or not len(train):
            return []
        strata = train.target.strata(train.y())
        groups = train.group_ids()
        p = {title: association_p(cells, strata, groups) for title, cells in train.columns.items()}
        others = [title for title in p if title != train.batch_title]
        titles = [title for title in p if title == train.batch_title and p[title] < LEVEL]
        titles += [title for title in sorted(others, key=p.__getitem__)[:1] if p[title] * len(others) < LEVEL]
        return [cls(title, train.columns[title]) for title in titles]

    def features(self, dataset: Dataset, layer: str = "pooled") -> np.ndarray:
        cells = dataset.columns.get(self._title, np.full(len(dataset), None))
        return (cells[:, None] == self._kinds).astype(np.float32)


def association_p(cells: np.ndarray, strata: np.ndarray, groups: np.ndarray) -> float:
    """Return the p of Pearson's test that a column has nothing to do with the labels. A group counts once."""
    kinds = joined_by([cell or "" for cell in cells.tolist()])
    kinds, strata, _ = np.unique([kinds, np.unique(strata, return_inverse=True)[1], groups], axis=1)
    counts = np.zeros((kinds.max() + 1, strata.max() + 1))
    np.add.at(counts, (kinds, strata), 1)
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    return float(special.chdtrc(freedom, ((counts - expected) ** 2 / expected).sum())) if freedom else 1.0
