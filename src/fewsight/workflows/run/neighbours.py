"""The labelled images that are nearest to an image, by the features that the predictor reads."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fewsight.data.dataset import joined_by
from fewsight.data.image_dataset import ImageDataset
from fewsight.heads.neighbour_graph import unit
from fewsight.predictor.predictor import Predictor
from fewsight.reporting.assets import ImageRow
from fewsight.workflows.pretrain.collecting import AssetCollector

_OF_EACH_CLASS = 2
_PICTURE_SIDE = 128


class Disagreement(NamedTuple):
    """An image whose label is not what was predicted, with its nearest labelled images of both classes."""

    section: str
    predicted: str
    image: ImageDataset
    neighbours: ImageDataset

    def drawn(self, collector: AssetCollector) -> ImageRow:
        """Return it as pictures, the image first. The title is the prediction, and captions are labels."""
        parts = [part for part in (self.image, self.neighbours) if len(part)]
        return ImageRow(
            self.section,
            self.predicted,
            np.concatenate([collector.pictures(part, side=_PICTURE_SIDE) for part in parts]),
            [label for part in parts for label in part.labels],
            [path for part in parts for path in part.paths],
        )


@dataclass(frozen=True, eq=False)
class LabelledBank:
    """The labelled images, ready to be searched."""

    predictor: Predictor
    images: ImageDataset
    y: np.ndarray
    centre: np.ndarray
    directions: np.ndarray
    """[n, D] of unit length, from ``centre``."""

    @classmethod
    def of(cls, predictor: Predictor, images: ImageDataset) -> Self:
        """Return the bank of these labelled ``images``, whose features the cache holds."""
        features = _vectors(predictor, images)
        # What all images have in common says nothing of which are alike.
        centre = features.mean(axis=0)
        return cls(predictor, images, images.y(predictor.target), centre, unit(features - centre))

    def ranked(self, queries: ImageDataset) -> list[np.ndarray]:
        """Return the bank's rows for each query, the nearest first, without its own group or its copies."""
        if not len(queries):
            return []
        both = (queries, self.images)
        groups = joined_by(
            np.concatenate([each.content_hashes for each in both]),
            np.concatenate([each.copy_keys() for each in both]),
            [group for each in both for group in each.groups],
        )
        own_groups, bank_groups = np.split(groups, [len(queries)])
        cosines = unit(_vectors(self.predictor, queries) - self.centre) @ self.directions.T
        orders = np.argsort(-cosines, axis=1, kind="stable")
        return [order[bank_groups[order] != own] for order, own in zip(orders, own_groups, strict=True)]

    def beside(self, section: str, images: ImageDataset, predicted: np.ndarray) -> list[Disagreement]:
        """Return each image with its nearest of its ``predicted`` class [n], then those of its label."""
        target = self.predictor.target
        cases = []
        for row, (order, label) in enumerate(zip(self.ranked(images), images.y(target), strict=True)):
            nearest = [order[self.y[order] == code][:_OF_EACH_CLASS] for code in (predicted[row], label)]
            neighbours = self.images.subset(np.concatenate(nearest))
            cases.append(
                Disagreement(section, target.names[predicted[row]], images.subset([row]), neighbours)
            )
        return cases


def _vectors(predictor: Predictor, images: ImageDataset) -> np.ndarray:
    features = predictor.features(images)
    inverse = predictor.encoder.inverse_whitening() if predictor.target.layer == "pooled" else None
    if inverse is not None:
        # Whitening blows up weak directions, so that noise would decide which images are near.
        matrix, offset = inverse
        features = (features - offset) @ matrix.T
    return features.mean(axis=tuple(range(1, features.ndim - 1)), dtype=np.float32)
