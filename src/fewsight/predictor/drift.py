"""Whether a batch of images differs from those that a model learned from.

Both sides give one image of each group. They are compared class by class, so that a change in the classes'
shares is not taken for new kinds of image. ``docs/statistics.md`` has the reasoning.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

from fewsight.core.feature_blocks import FeatureBlock
from fewsight.core.messages import counted, examples, notify
from fewsight.core.results import Record, RowRecord
from fewsight.data.dataset import Dataset
from fewsight.data.image_table import ImageTable
from fewsight.encoders.base import Encoder
from fewsight.encoders.fusion import width_when_fused
from fewsight.heads.blocks import column_factors, mean_and_spread, usual_weighting
from fewsight.predictor.decision import OutOfDistribution, mean_of_patches
from fewsight.reporting.tables import p_value
from fewsight.stats.two_sample import (
    SampleDifference,
    contrast,
    gaussian_kernel,
    mean_shift,
    share_shift,
    smoother,
)
from fewsight.targets.base import Target

FEWEST_IMAGES = 20
LEVEL = 0.02
"""Stricter than usual, as a model meets batch after batch with the same reference."""
NEGLIGIBLE = 0.1
"""A change that is shown to concern a smaller share of the batch raises no alarm."""
MOST_GROUPS = 1000
"""On each side."""

_FEWEST_GROUPS = 10
_FEWEST_OF_A_CLASS = 5
_FEWEST_NEW_TO_THE_ENCODER = 30
_NOVEL_NAMED = 10
_FEWEST_COPIES_TO_NAME = 10
_STEPS_TO_FIND_SHARES = 30


class ClassShare(RowRecord):
    """How often the model gives one class."""

    label: str
    before: float
    """To the images that it learned from, when they were held out."""
    now: float


class Drift(Record):
    """How a batch stands to the images that the model learned from."""

    p: float
    changed: bool
    """Whether it holds new kinds of image: ``p`` is under 0.02, and ``size`` may be a tenth or more."""
    size: float
    """The share of the batch that stands out beyond chance, with its 95% interval."""
    low: float
    high: float
    distance: float
    """How far the batch has moved on average, in units of the spread within a class."""
    shares_changed: bool
    """Whether the classes come in other shares."""
    shares: list[ClassShare]
    most_novel: list[str]
    """The paths of the images that are least like those learned from, the most novel first."""
    images: int
    """How many were compared: new ones, and one of each group."""
    summary: str


class ReferenceImages(NamedTuple):
    """Images that a model learned from, of which a reference is made."""

    images: Dataset
    features: np.ndarray
    groups: np.ndarray
    scores: np.ndarray
    """From a head that had not seen the image's label."""
    y: np.ndarray | None = None

    def classes(self, target: Target) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's predicted class, and its true one if that is known. Other targets have one."""
        if not target.labels_are_names:
            return np.zeros(len(self.images), np.int64), np.zeros(len(self.images), np.int64)
        predicted = self.scores.argmax(axis=1)
        return predicted, predicted if self.y is None else self.y


@dataclass(frozen=True, eq=False)
class Reference:
    """What a model keeps of its training images to compare batches with: one of each of m groups."""

    features: np.ndarray
    """[m, D]"""
    predicted: np.ndarray
    """[m] the class that each was given when it was held out."""
    labels: np.ndarray
    """[m] the true class, or else the predicted one."""
    blocks: np.ndarray
    """[blocks, 2] the width and the weight of each run of columns."""

    @classmethod
    def fit(cls, encoder: Encoder, target: Target, *parts: ReferenceImages) -> Self:
        """Return the reference for a model on this ``encoder``. Earlier ``parts`` are drawn on first.

        A network sets the images that it was trained on apart from all others. So those images are left out
        if there are enough others, and so is such a network beside one that is frozen.
        """
        features = np.concatenate([mean_of_patches(part.features) for part in parts], dtype=np.float32)
        blocks, trained_on = _untouched_blocks(encoder, features.shape[1])
        groups = np.concatenate([part.groups for part in parts])
        predicted, labels = np.concatenate([part.classes(target) for part in parts], axis=1)
        hashes = np.concatenate([part.images.content_hashes for part in parts])
        part_of_row = np.repeat(np.arange(len(parts)), [len(part.images) for part in parts])
        order = np.lexsort((hashes, part_of_row))
        new = _first_of_each(order[~np.isin(hashes[order], trained_on)], groups)
        rows = new if len(new) >= _FEWEST_NEW_TO_THE_ENCODER else _first_of_each(order, groups)
        return cls(
            features=features[rows],
            predicted=predicted[rows],
            labels=labels[rows],
            blocks=np.array([(block.width, block.weight) for block in blocks]),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arguments that make it again."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self | None:
        """Return the reference that gave these :meth:`arrays`, if there are any."""
        return cls(**arrays) if arrays else None


def _untouched_blocks(encoder: Encoder, width: int) -> tuple[Sequence[FeatureBlock], np.ndarray]:
    """Return the blocks to compare by, and the content hashes of the images that they were trained on."""
    is_frozen = [not len(part.image_table.learned_from) for part in encoder.parts]
    if all(is_frozen) or not any(is_frozen) or not encoder.blocks:
        return usual_weighting(encoder.blocks, width), encoder.image_table.learned_from
    is_kept = np.repeat(is_frozen, [width_when_fused(part) for part in encoder.parts])
    starts = np.cumsum([0, *(block.width for block in encoder.blocks)])
    blocks = [
        block._replace(weight=block.weight * is_kept[start])
        for block, start in zip(encoder.blocks, starts, strict=False)
    ]
    return blocks, np.zeros(0, np.uint64)


def _first_of_each(order: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the first row in ``order`` of each group, up to the limit on their number."""
    return order[np.sort(np.unique(groups[order], return_index=True)[1])][:MOST_GROUPS]


class AnsweredBatch(NamedTuple):
    """New images, with what a model made of them."""

    images: Dataset
    features: np.ndarray
    distances: np.ndarray
    """[n] from the nearest training image, where 1 is the limit of the familiar."""
    probabilities: np.ndarray | None
    """[n, C], if the target has classes."""


@dataclass(frozen=True)
class DriftTest:
    """The parts of a predictor that the test needs."""

    reference: Reference
    image_table: ImageTable
    names: Sequence[str]
    inverse_whitening: tuple[np.ndarray, np.ndarray] | None

    def of(self, batch: AnsweredBatch) -> Drift | None:
        """Return the verdict on a batch, or say why there can be none."""
        distances = batch.distances
        repeated = _of_a_repeated_picture(batch.images)
        new = self._new_rows(batch)
        rows = _first_of_each(new, batch.images.group_ids())
        if min(len(rows), len(self.reference.features)) < _FEWEST_GROUPS:
            notify(
                f"The batch is not tested for drift, which takes {_FEWEST_GROUPS} separate images or groups "
                f"on each side. It has {len(rows):,} that are new to the model, which keeps "
                f"{len(self.reference.features):,} to compare with.",
                kind="too few separate images to test for drift",
            )
            return None
        probabilities = np.ones((len(rows), 1)) if batch.probabilities is None else batch.probabilities[rows]
        in_batch = np.repeat([False, True], [len(self.reference.features), len(rows)])
        predicted = np.concatenate([self.reference.predicted, probabilities.argmax(axis=1)])
        kernel = gaussian_kernel(self._standardised_with(mean_of_patches(batch.features[rows])))
        found = self._contrast(smoother(kernel), probabilities, in_batch, predicted)
        changed = found.p < LEVEL and found.excess.high >= NEGLIGIBLE
        shift, p_of_shift = share_shift(in_batch, predicted)

        # A tight cluster of a new kind may lie nearer to the training images than an ordinary oddity does.
        is_suspect = distances > 1
        is_suspect[rows] |= changed & found.stands_out
        by_novelty = new[np.lexsort((-distances[new], ~is_suspect[new]))]
        drift = Drift(
            p=found.p,
            changed=changed,
            size=found.excess.value,
            low=found.excess.low,
            high=found.excess.high,
            distance=mean_shift(kernel, in_batch, _with_rare_classes_joined(predicted, in_batch)),
            shares_changed=p_of_shift < LEVEL and shift >= NEGLIGIBLE,
            shares=[] if batch.probabilities is None else self._shares(predicted, in_batch),
            most_novel=[batch.images.paths[row] for row in by_novelty[:_NOVEL_NAMED]],
            images=len(rows),
            summary="",
        )
        lacks_groups = self.image_table.has_groups and not any(batch.images.groups)
        summary = f"{repeated} {_in_words(drift, len(batch.images), lacks_groups)}".lstrip()
        return drift.model_copy(update={"summary": summary})

    def _new_rows(self, batch: AnsweredBatch) -> np.ndarray:
        """Return the rows that are no training image and no copy of one, in an order as good as random."""
        images = batch.images
        is_known = np.isin(images.content_hashes, self.image_table.learned_from)
        rows = np.flatnonzero(~is_known & ~OutOfDistribution.are_training_images(batch.distances))
        rows = rows[np.argsort(images.content_hashes[rows], kind="stable")]
        # Copies are slow to seek, and matter only among the images that can be compared.
        first = rows[: 2 * MOST_GROUPS]
        return np.concatenate([first[~self.image_table.are_copies(images.subset(first))], rows[len(first) :]])

    def _standardised_with(self, features: np.ndarray) -> np.ndarray:
        """Return the reference's features and then these, on one scale."""
        both = np.concatenate([self.reference.features, features])
        if self.inverse_whitening is not None:
            # A whitening spreads new images wider than those that it was fitted on.
            matrix, offset = self.inverse_whitening
            both = (both - offset) @ matrix.T
        mean, spread = mean_and_spread(both)
        blocks = [FeatureBlock(int(width), weight) for width, weight in self.reference.blocks.tolist()]
        return ((both - mean) * column_factors(spread, blocks)).astype(np.float32)

    def _contrast(
        self, kernel: np.ndarray, probabilities: np.ndarray, in_batch: np.ndarray, predicted: np.ndarray
    ) -> SampleDifference:
        found = contrast(kernel, in_batch, _with_rare_classes_joined(predicted, in_batch))
        # A class that has grown brings its mistakes along, and they look new in the classes that they are
        # taken for. So the difference must also hold between the classes that the images likely have.
        labels = self.reference.labels
        likeliest = _under_own_shares(probabilities, np.bincount(labels, minlength=probabilities.shape[1]))
        beyond_shares = contrast(
            kernel, in_batch, _with_rare_classes_joined(np.r_[labels, likeliest], in_batch)
        )
        return found._replace(p=max(found.p, beyond_shares.p))

    def _shares(self, predicted: np.ndarray, in_batch: np.ndarray) -> list[ClassShare]:
        before, now = (
            np.bincount(side, minlength=len(self.names)) / len(side)
            for side in (predicted[~in_batch], predicted[in_batch])
        )
        return [
            ClassShare(label=name, before=before[index], now=now[index])
            for index, name in enumerate(self.names)
        ]


def _with_rare_classes_joined(classes: np.ndarray, in_batch: np.ndarray) -> np.ndarray:
    """Count a class that the reference hardly has as its commonest.

    A drastic change can push a whole batch into such a class, where nothing would be left to compare it with.
    """
    counts = np.bincount(classes[~in_batch], minlength=classes.max() + 1)
    commonest = classes[~in_batch][counts[classes[~in_batch]].argmax()]
    return np.where(counts[classes] < _FEWEST_OF_A_CLASS, commonest, classes)


def _of_a_repeated_picture(images: Dataset) -> str:
    """Name a picture that fills much of a batch, as a dead camera's does. The test counts it only once."""
    copies = images.copies()
    rows = np.flatnonzero(copies == np.bincount(copies).argmax())
    if len(rows) < max(_FEWEST_COPIES_TO_NAME, NEGLIGIBLE * len(images)):
        return ""
    sentence = (
        f"{len(rows):,} of the {len(images):,} images are one and the same picture, such as "
        f"{images.paths[rows[0]]}: check how they were taken."
    )
    notify(sentence, kind="much of the batch is one picture", count=len(rows))
    return sentence


def _under_own_shares(probabilities: np.ndarray, training_counts: np.ndarray) -> np.ndarray:
    """Return each image's likeliest class, given the classes' shares in the batch itself.

    Those are found by EM, as in "Adjusting the Outputs of a Classifier to New a Priori Probabilities".
    """
    likelihoods = probabilities / np.maximum(training_counts, 1)
    posteriors = probabilities
    for _ in range(_STEPS_TO_FIND_SHARES):
        posteriors = likelihoods * posteriors.mean(axis=0)
        posteriors /= posteriors.sum(axis=1, keepdims=True)
    return posteriors.argmax(axis=1)


def _in_words(drift: Drift, given: int, lacks_groups: bool) -> str:
    evidence = f"p = {p_value(drift.p)}"
    if drift.images < given:
        evidence += f", from {counted(drift.images, 'separate new image')} of the {given:,}"
    size = f"{drift.size:.0%} of it stands out (95% interval {drift.low:.0%} to {drift.high:.0%})"
    distance = f"On average it has moved by {drift.distance:.2f} of the spread within a class."
    if drift.changed:
        doubt = (
            " The training images had groups and these have none: many images of a few subjects can look "
            "like a change too."
        )
        return (
            f"The batch has changed: it holds kinds of image that the model did not learn from ({evidence}). "
            f"About {size}, above all {examples(drift.most_novel)}. {distance} The model's stored score may "
            "not hold for such images: label some, and give them to run --update."
            + (doubt if lacks_groups else "")
        )
    finding = f"The batch is not shown to hold new kinds of image ({evidence}): {size}."
    if drift.p < LEVEL:
        finding = (
            f"The batch differs from the training images ({evidence}), but only slightly: {size}. {distance}"
        )
    if not drift.shares_changed:
        return finding
    most = max(drift.shares, key=lambda share: share.now - share.before)
    return (
        f"{finding} The classes' shares have changed: “{most.label}” is {most.now:.0%} of the answers, and "
        f"was {most.before:.0%} in training."
    )
