"""What is fitted on the training rows before a head, so that it is fair to a baseline's features.

Cosines of all-positive values, or of values on unlike scales, would make a baseline look weaker than it is.
So raw pixels are centred, and the classical features are standardised.

The classical encoder's rows hold eight statistics, then a histogram of saturation and one of value. The
histograms become features as distances to each class's reference, which is the pooled histogram of its
training images. Held-out images never enter it, or their labels would leak into their own features.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Protocol, Self

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.feature_blocks import FeatureBlock
from fewsight.data.folds import Fold
from fewsight.heads.base import Arrays, Head, LabelledFeatures, UnlabelledFeatures
from fewsight.heads.batched.heads import BatchedLinearHead
from fewsight.targets.base import Target

TRANSFORM_ARRAYS = ("references", "feature_mean", "feature_scale")
_STATISTICS = 8


class FeatureNeeds(Protocol):
    """What an encoder says of its features."""

    @property
    def needs_centring(self) -> bool: ...

    @property
    def needs_references(self) -> bool: ...

    @property
    def blocks(self) -> tuple[FeatureBlock, ...]: ...


def head_for(encoder: FeatureNeeds, head: Head) -> Head:
    """Return ``head`` with the weights of this encoder's layers, or behind any transform that it needs."""
    if encoder.blocks:
        return head.with_blocks(encoder.blocks)
    centres = encoder.needs_centring and not head.ignores_scale
    if not (centres or encoder.needs_references):
        return head
    return TransformedHead(head, centres=centres, uses_references=encoder.needs_references)


@dataclass(frozen=True, eq=False)
class TransformedHead(Head):
    """A head behind a transform of the features. It has that head's kind, and adds to its arrays."""

    head: Head
    centres: bool = False
    uses_references: bool = False
    transform: Arrays = field(default_factory=dict, repr=False)
    """Those of ``TRANSFORM_ARRAYS`` that were fitted."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", self.head.kind)

    def fit(
        self,
        train: LabelledFeatures,
        target: Target,
        seed: int,
        validation: LabelledFeatures | None = None,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> Self:
        transform = self._fit_transform(train, target)
        train = replace(train, features=_apply(transform, train.features))
        if validation is not None:
            validation = replace(validation, features=_apply(transform, validation.features))
        if unlabelled is not None:
            unlabelled = replace(unlabelled, features=_apply(transform, unlabelled.features), derived={})
        return replace(
            self, head=self.head.fit(train, target, seed, validation, unlabelled), transform=transform
        )

    def _fit_transform(self, train: LabelledFeatures, target: Target) -> Arrays:
        transform = {}
        features = train.features
        if self.uses_references:
            strata = target.strata(train.y)
            count = max(len(target.names), int(strata.max()) + 1)
            # Trees draw features by their places, so these must not follow the classes' names.
            places = replace(train, y=strata).class_ranks(count)[strata]
            transform["references"] = reference_histograms(features, places, count)
            features = distances_to(transform["references"], features).astype(np.float32)
        if self.centres:
            rows = features.reshape(-1, features.shape[-1])
            transform["feature_mean"] = rows.mean(axis=0)
            if self.uses_references:
                transform["feature_scale"] = rows.std(axis=0) + 1e-8
        return transform

    def scores(self, features: np.ndarray) -> np.ndarray:
        return self.head.scores(_apply(self.transform, features))

    def arrays(self) -> dict[str, np.ndarray]:
        return {**self.head.arrays(), **self.transform}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        raise TypeError("The arrays do not name the head behind the transform. Use head_from_arrays.")

    def as_module(self) -> NoReturn:
        raise FewsightError(
            "A head on a baseline's features cannot be made into a network. Use another encoder."
        )

    def untuned(self) -> Self:
        return replace(self, head=self.head.untuned())

    @property
    def note(self) -> str:
        return self.head.note

    @property
    def chosen_settings(self) -> dict[str, Any]:
        return self.head.chosen_settings

    @property
    def is_batched(self) -> bool:
        return self.head.is_batched

    def native_scores(self, scores: np.ndarray) -> np.ndarray:
        return self.head.native_scores(scores)

    def cross_validate(
        self,
        data: LabelledFeatures,
        target: Target,
        folds: Sequence[Fold],
        seed: int,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> np.ndarray:
        if self.is_batched:
            return self._batched(target).cross_validate(data, target, folds, seed)
        return super().cross_validate(data, target, folds, seed, unlabelled)

    def cross_validate_labellings(
        self,
        features: np.ndarray,
        labellings: np.ndarray,
        target: Target,
        folds: Sequence[Fold],
        advance: Callable[[int], None] = lambda _: None,
    ) -> np.ndarray:
        return self._batched(target).cross_validate_labellings(features, labellings, target, folds, advance)

    def _batched(self, target: Target) -> BatchedLinearHead:
        """Return the batched head, set to fit the references anew for each fold and labelling."""

        def fold_transform(features: np.ndarray, train: np.ndarray, labels: np.ndarray) -> np.ndarray:
            return distances_to(reference_histograms(features[train], labels, len(target.names)), features)

        assert isinstance(self.head, BatchedLinearHead)
        return replace(self.head, fold_transform=fold_transform)


def _apply(transform: Arrays, features: np.ndarray) -> np.ndarray:
    if "references" in transform:
        features = distances_to(transform["references"], features)
    if "feature_mean" in transform:
        features = np.asarray(features, dtype=np.float32) - transform["feature_mean"]
    if "feature_scale" in transform:
        features = features / transform["feature_scale"]
    return features


def reference_histograms(features: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Return [..., C, 2 × bins] from rows [m, D] and ``labels`` [..., m]. A class without rows gets zeros."""
    members = labels[..., None, :] == np.arange(classes)[:, None]
    return members / np.maximum(members.sum(-1, keepdims=True), 1) @ features[:, _STATISTICS:]


def distances_to(references: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return [..., n, 8 + 2C]: the statistics, then Bhattacharyya distances in the form √(1 - Σ√pq)."""
    histogram_roots = np.split(np.sqrt(features[:, _STATISTICS:].astype(np.float64)), 2, axis=-1)
    reference_roots = np.split(np.sqrt(references), 2, axis=-1)
    overlaps = [own @ reference.mT for own, reference in zip(histogram_roots, reference_roots, strict=True)]
    distances = np.sqrt(np.maximum(1 - np.concatenate(overlaps, axis=-1), 0))
    statistics = np.broadcast_to(features[:, :_STATISTICS], (*distances.shape[:-1], _STATISTICS))
    return np.concatenate([statistics, distances], axis=-1)
