"""Heads on a candidate's encoder, and how they are judged on the training labels."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewsight.data import splits_0_1
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.splits import label_subset
from fewsight.encoders.base import Encoder
from fewsight.encoders.network import NetworkEncoder
from fewsight.evaluation.held_out import HeldOut, choose, cross_validate, validate
from fewsight.heads.base import Head, LabelledFeatures, UnlabelledFeatures
from fewsight.heads.registry import make_head
from fewsight.heads.transforms import head_for
from fewsight.training.setup import FinishedTraining
from fewsight.workflows.run import policy
from fewsight.workflows.run.choosing import keeps_pool
from fewsight.workflows.run.training_data import TrainingData


@dataclass(frozen=True)
class TrainingRecord:
    """A candidate's training, once it has ended."""

    folder: Path
    images: ImageDataset
    finished: FinishedTraining
    encoder: NetworkEncoder
    """What it gave, from which a longer training can go on."""
    began_untrained: bool
    """Whether the network had random weights before this training and any trial of it."""

    @property
    def exposures(self) -> int:
        """How many images it saw, counting repeats."""
        return self.finished.state.steps * self.finished.recipe.optim.batch_size


@dataclass(frozen=True, eq=False)
class FittedEncoder:
    """What a candidate gives to be scored."""

    encoder: Encoder
    """A candidate gives it in float32. The search then sets the precision, for all that follows."""
    head: Head | None = None
    """A head that was trained with the encoder, on all the labels but those for validation."""
    training: TrainingRecord | None = None
    slowness: float = 1.0
    """How long it takes to embed an image, over what its FLOPs would take at the planned speed."""
    unlabelled: ImageDataset | None = None
    """The images of the pool that its heads may learn from too."""
    is_pool_foreign: bool = False
    """Whether it has none because its features show the pool to be of another kind of image."""
    share_to_embed: float = 1.0
    """Of the images. An update has the features of the others already."""

    @property
    def flops(self) -> float:
        """What the plan counts for embedding one image."""
        return self.share_to_embed * self.slowness * self.encoder.flops


@dataclass(frozen=True)
class Validation:
    """A candidate's predictions for training labels that its head did not learn from."""

    held_out: HeldOut
    scored_on: str
    """Which labels those are, in words."""
    labels: int
    """How many labels the head had."""
    head: Head | None = None
    """The head that was trained with the encoder, if that gave these predictions."""
    uses_pool: bool = False
    pool_loss: HeldOut | None = None
    """The predictions of a head that also learned from the pool, if that did worse."""


class HeadInputs(NamedTuple):
    """An unfitted head, and what it learns from: features without any whitening that it can fold in later."""

    head: Head
    train: LabelledFeatures
    pool: UnlabelledFeatures | None


@dataclass(frozen=True)
class Validator:
    """Scores every candidate on the same labels: the validation set, or else by cross-validation."""

    data: TrainingData
    seed: int
    _pools: dict[FittedEncoder, UnlabelledFeatures] = field(default_factory=dict, init=False, repr=False)

    def sample(self, count: int) -> ImageDataset:
        """Return about ``count`` labelled images, stratified. A smaller sample lies within a larger one."""
        labelled = self.data.labelled
        if count >= len(labelled):
            return labelled
        strata = self.data.target.strata(labelled.y(self.data.target))
        rows = label_subset(strata, labelled.content_hashes, count / len(labelled), self.seed)
        is_scorable = self.data.is_scorable(labelled)
        if not is_scorable[rows].any():
            rows = np.union1d(rows, np.flatnonzero(is_scorable))
        return labelled.subset(rows)

    def validate(self, fitted: FittedEncoder, labels: int, share: float = 1.0) -> Validation:
        """Score the encoder under its best head, which learns from a ``share`` of about so many labels."""
        score = self._validate if len(self.data.validation) else self._cross_validate
        best = score(fitted, labels, share, uses_pool=False)
        if fitted.unlabelled is not None:
            with_pool = score(fitted, labels, share, uses_pool=True)
            is_kept = keeps_pool(with_pool.held_out, best.held_out)
            best = with_pool if is_kept else replace(best, pool_loss=with_pool.held_out)
        if fitted.head is None or not len(self.data.validation):
            return best
        # Only the others can go on to learn from the validation labels, so the trained head has to beat them.
        trained = self.validate_own_head(fitted).held_out
        best = replace(best, labels=len(self.data.labelled))
        if choose([best.held_out, trained], incumbent=None if splits_0_1.in_force() else 0):
            return replace(best, held_out=trained, head=fitted.head, uses_pool=False, pool_loss=None)
        return best

    def validate_own_head(self, fitted: FittedEncoder) -> Validation:
        """Score the head that was trained with the encoder, on the validation set."""
        assert fitted.head is not None
        held_out = validate(fitted.head, self._validation_features(fitted), self.data.target)
        return Validation(
            held_out, f"{len(held_out)} validation images", len(self.data.labelled), fitted.head
        )

    def screen(self, fitted: FittedEncoder, labels: int) -> Validation:
        """Cross-validate the encoder on about so many labels, without the pool."""
        return self._cross_validate(fitted, labels, share=1.0, uses_pool=False)

    def _validate(self, fitted: FittedEncoder, labels: int, share: float, uses_pool: bool) -> Validation:
        sample = self.sample(int(share * labels))
        held = self._validation_features(fitted)
        held_out = validate(self.fit_head(fitted, sample, uses_pool), held, self.data.target)
        return Validation(held_out, f"{len(held)} validation images", len(sample), uses_pool=uses_pool)

    def _validation_features(self, fitted: FittedEncoder) -> LabelledFeatures:
        return replace(self.features(fitted, self.data.validation), groups=self.data.validation.group_ids())

    def _cross_validate(
        self, fitted: FittedEncoder, labels: int, share: float, uses_pool: bool
    ) -> Validation:
        target = self.data.target
        images = self.sample(labels)
        head, train, pool = self.head_inputs(fitted, images, uses_pool)
        strata = target.strata(train.y)

        def thinned(rows: np.ndarray) -> np.ndarray:
            return rows[label_subset(strata[rows], images.content_hashes[rows], share, self.seed)]

        held_out = cross_validate(head, train, target, self.seed, thinned=thinned, unlabelled=pool)
        held_out = self.scorable_part(held_out, images)
        scored_on = f"cross-validation on {len(held_out)} labels"
        return Validation(held_out, scored_on, len(images), uses_pool=uses_pool)

    def scorable_part(self, held_out: HeldOut, images: ImageDataset) -> HeldOut:
        """Return cross-validated predictions of ``images`` without those that a model has learned from.

        Where that would leave none, all are kept. They then serve to calibrate, and are never reported.
        """
        rows = ~np.isin(held_out.groups, self.data.group_keys(images)[~self.data.is_scorable(images)])
        return held_out.subset(rows) if rows.any() else held_out

    def head_inputs(self, fitted: FittedEncoder, images: ImageDataset, uses_pool: bool = False) -> HeadInputs:
        """Return the head for this encoder and so many labels, with the features to fit it on."""
        target = self.data.target
        kind = target.head
        if uses_pool:
            assert target.semi_supervised_head is not None
            kind = target.semi_supervised_head
        elif fitted.encoder.blocks and len(images) <= policy.MOST_LABELS_FOR_RIDGE:
            kind = target.fused_head or kind
        head = head_for(fitted.encoder, make_head(kind))
        train = self.features(fitted, images)
        train = replace(train, features=self._unwhitened(train.features, head, fitted))
        return HeadInputs(head, train, self._pool(fitted, head) if uses_pool else None)

    def fit_head(self, fitted: FittedEncoder, images: ImageDataset, uses_pool: bool = False) -> Head:
        """Return the head for this encoder's own features, fitted on labelled ``images``."""
        head, train, pool = self.head_inputs(fitted, images, uses_pool)
        return self.behind_whitening(head.fit(train, self.data.target, self.seed, unlabelled=pool), fitted)

    def features(self, fitted: FittedEncoder, images: ImageDataset) -> LabelledFeatures:
        """Return the encoder's own features of labelled ``images``, in the layer that the target reads."""
        features = fitted.encoder.features(images, self.data.target.layer)
        return LabelledFeatures(features, images.y(self.data.target), self.data.group_keys(images))

    def _pool(self, fitted: FittedEncoder, head: Head) -> UnlabelledFeatures:
        # It is kept, as it holds its graphs of neighbours.
        if fitted not in self._pools:
            assert fitted.unlabelled is not None
            features = fitted.encoder.features(fitted.unlabelled, self.data.target.layer)
            groups = self.data.group_keys(fitted.unlabelled)
            self._pools[fitted] = UnlabelledFeatures(self._unwhitened(features, head, fitted), groups)
        return self._pools[fitted]

    def _unwhitened(self, features: np.ndarray, head: Head, fitted: FittedEncoder) -> np.ndarray:
        """Undo any whitening, which blows up weak directions that a few labels would overfit."""
        inverse = self._inverse_whitening(head, fitted)
        if inverse is None:
            return features
        matrix, offset = inverse
        return ((features - offset) @ matrix.T).astype(np.float32)

    def behind_whitening(self, head: Head, fitted: FittedEncoder) -> Head:
        """Return a head that was fitted on :meth:`head_inputs`, as one of the encoder's own features."""
        inverse = self._inverse_whitening(head, fitted)
        return head if inverse is None else head.after_affine(*inverse)

    def _inverse_whitening(self, head: Head, fitted: FittedEncoder) -> tuple[np.ndarray, np.ndarray] | None:
        # Only the pooled features are ever whitened.
        can_undo = head.is_affine and self.data.target.layer == "pooled"
        return fitted.encoder.inverse_whitening() if can_undo else None
