"""The baseline that never looks at a picture: a head on the files' sizes, formats and camera tags.

Where classes were photographed or saved in different ways, an encoder can tell them apart by the traces of
that. So a finding has to beat this baseline wherever it does better than chance.
"""

from typing import Self

import numpy as np

from fewsight.data.dataset import Dataset
from fewsight.data.file_properties import AMOUNTS, PROPERTIES
from fewsight.encoders.base import Encoder

_MOST_KINDS = 32
_FEWEST_OF_A_KIND = 2
_QUARTILES = (0.25, 0.5, 0.75)


class FileEncoder(Encoder):
    """Describes a file by its amounts, and by whether it is of each common kind.

    The ``detailed`` form adds common values and quartiles of the amounts, by which a linear head can single
    out an exact size or a middling one. With few images they are mostly noise, so both forms are tried.
    """

    kind = "files"
    name = "file properties"
    is_baseline = True

    def __init__(self, properties: np.ndarray, detailed: bool) -> None:
        """Suit the features to the ``properties`` of the training files. Labels play no part."""
        self._detailed = detailed
        self._varying = np.flatnonzero(np.ptp(properties, axis=0))
        self._kinds = [_common_values(column) for column in properties.T]
        self._quartiles = np.quantile(properties, _QUARTILES, axis=0).T
        self._shapes = _common_values(_aspect_ratios(properties))
        self.width = self._described(properties[:1]).shape[1]

    @classmethod
    def forms(cls, train: Dataset) -> list[Self]:
        """Return the encoders for these files: none if they are all alike, or if no head can read them."""
        properties = train.file_properties()
        if train.target.layer != "pooled" or not len(train) or not np.ptp(properties, axis=0).any():
            return []
        return [cls(properties, detailed) for detailed in (False, True)]

    def features(self, dataset: Dataset, layer: str = "pooled") -> np.ndarray:
        return self._described(dataset.file_properties())

    def _described(self, properties: np.ndarray) -> np.ndarray:
        aspect_ratios = _aspect_ratios(properties)[:, None]
        columns = [np.log(aspect_ratios)]
        details = [aspect_ratios == self._shapes]
        for place in self._varying:
            values = properties[:, place, None]
            if PROPERTIES[place] in AMOUNTS:
                columns.append(np.log(np.where(values > 0, values, 1)))
                details += [values == self._kinds[place], values > self._quartiles[place]]
            else:
                columns.append(values == self._kinds[place])
        return np.hstack(columns + details if self._detailed else columns, dtype=np.float32)


def _common_values(values: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(values, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:_MOST_KINDS]
    return distinct[commonest[counts[commonest] >= _FEWEST_OF_A_KIND]]


def _aspect_ratios(properties: np.ndarray) -> np.ndarray:
    heights, widths = (properties[:, PROPERTIES.index(side)].clip(1) for side in ("height", "width"))
    return widths / heights
