"""Heads on a candidate's encoder: those that validate it, and the one that makes the winner a predictor.

All of them learn from the training labels, and are judged on those.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fewsight.core.messages import notify
from fewsight.core.outputs import write_bytes
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.loading import concatenate
from fewsight.data.splits import group_keys, label_subset
from fewsight.encoders.base import Encoder
from fewsight.encoders.network import IMAGES_TO_WHITEN_ON, NetworkEncoder
from fewsight.evaluation.held_out import HeldOut, choose, cross_validate, held_out_for_calibration, validate
from fewsight.heads.base import Head, LabelledFeatures
from fewsight.heads.registry import make_head
from fewsight.heads.transforms import head_for
from fewsight.nn.whitening import fit_whitening
from fewsight.predictor.decision import DecisionRule
from fewsight.predictor.predictor import Predictor
from fewsight.reporting.tables import shown
from fewsight.training.checkpoint import CHECKPOINT
from fewsight.training.loop import METRICS
from fewsight.training.setup import RECIPE, FinishedTraining
from fewsight.workflows.run.inputs import TrainingData

# A hundred labels cannot measure a gain of a few points, so the pool is dropped only on a clear loss.
_CLEAR_LOSS = 0.04
"""As a share of the metric's range or, if it has none, of its value."""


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

    @property
    def flops(self) -> float:
        """What the plan counts for embedding one image."""
        return self.slowness * self.encoder.flops


@dataclass(frozen=True)
class Validation:
    """A candidate's predictions for training labels that its head did not learn from."""

    held_out: HeldOut
    scored_on: str
    """Which labels those are, in words."""
    labels: int
    """How many labels the head had."""
    head: Head | None = None
    """Of an encoder that was trained on the labels: the head that gave these predictions."""


@dataclass(frozen=True)
class Validator:
    """Scores every candidate on the same labels: the validation set, or else by cross-validation."""

    data: TrainingData
    seed: int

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
        """Score the encoder under a head that learns from a ``share`` of about so many labels."""
        if not len(self.data.validation):
            return self.cross_validate(fitted, self.sample(labels), share)
        sample = self.sample(int(share * labels))
        held = replace(self.features(fitted, self.data.validation), groups=self.data.validation.group_ids())
        scored_on = f"{len(held)} validation images"
        probe = self.fit_head(fitted, sample)
        if fitted.head is None:
            return Validation(validate(probe, held, self.data.target), scored_on, len(sample))
        # A trained head that had few steps, or few labels in each, may have learned less than a probe can.
        heads = [fitted.head, probe]
        held_outs = [validate(head, held, self.data.target) for head in heads]
        best = choose(held_outs)
        return Validation(held_outs[best], scored_on, len(self.data.labelled), heads[best])

    def cross_validate(self, fitted: FittedEncoder, images: ImageDataset, share: float = 1.0) -> Validation:
        """Score the encoder under heads that learn from a ``share`` of the other folds of ``images``."""
        target = self.data.target
        head = self.default_head(fitted)
        train = self.features_for(head, fitted, images)
        strata = target.strata(train.y)

        def thinned(rows: np.ndarray) -> np.ndarray:
            return rows[label_subset(strata[rows], images.content_hashes[rows], share, self.seed)]

        held_out = self.scorable_part(cross_validate(head, train, target, self.seed, thinned=thinned), images)
        return Validation(held_out, f"cross-validation on {len(held_out)} labels", len(images))

    def scorable_part(self, held_out: HeldOut, images: ImageDataset) -> HeldOut:
        """Return cross-validated predictions of ``images`` without those that a model has learned from.

        Where that would leave none, all are kept. They then serve to calibrate, and are never reported.
        """
        seen_groups = group_keys(images)[~self.data.is_scorable(images)]
        rows = ~np.isin(held_out.groups, seen_groups)
        if rows.all() or not rows.any():
            return held_out
        return replace(
            held_out, scores=held_out.scores[rows], y=held_out.y[rows], groups=held_out.groups[rows]
        )

    def default_head(self, fitted: FittedEncoder) -> Head:
        """Return the target's head for this encoder, unfitted."""
        return head_for(fitted.encoder, make_head(self.data.target.head))

    def fit_head(self, fitted: FittedEncoder, images: ImageDataset, pool: ImageDataset | None = None) -> Head:
        """Return the target's head, or the one that also learns from a ``pool``, on its own features."""
        target = self.data.target
        if pool is not None and target.semi_supervised_head is not None:
            head = head_for(fitted.encoder, make_head(target.semi_supervised_head))
            unlabelled = fitted.encoder.features(pool, target.layer)
            return head.fit(self.features(fitted, images), target, self.seed, unlabelled=unlabelled)
        head = self.default_head(fitted)
        head = head.fit(self.features_for(head, fitted, images), target, self.seed)
        return self.behind_whitening(head, fitted)

    def features(self, fitted: FittedEncoder, images: ImageDataset) -> LabelledFeatures:
        """Return the encoder's own features of labelled ``images``, in the layer that the target reads."""
        features = fitted.encoder.features(images, self.data.target.layer)
        return LabelledFeatures(features, images.y(self.data.target), group_keys(images))

    def features_for(self, head: Head, fitted: FittedEncoder, images: ImageDataset) -> LabelledFeatures:
        """Return the features to fit ``head`` on: without any whitening, if it can fold that in afterwards.

        Whitening blows up weak directions, which a few labels would overfit.
        """
        train = self.features(fitted, images)
        inverse = self._inverse_whitening(head, fitted)
        if inverse is None:
            return train
        matrix, offset = inverse
        return replace(train, features=((train.features - offset) @ matrix.T).astype(np.float32))

    def behind_whitening(self, head: Head, fitted: FittedEncoder) -> Head:
        """Return a head that was fitted on :meth:`features_for`, as one of the encoder's own features."""
        inverse = self._inverse_whitening(head, fitted)
        return head if inverse is None else head.after_affine(*inverse)

    def _inverse_whitening(self, head: Head, fitted: FittedEncoder) -> tuple[np.ndarray, np.ndarray] | None:
        # Only the pooled features are ever whitened.
        can_undo = head.is_affine and self.data.target.layer == "pooled"
        return fitted.encoder.inverse_whitening() if can_undo else None


@dataclass(frozen=True)
class FinalModel:
    """What a run stores: the winner's encoder and, given labels, the predictor that is built on it."""

    fitted: FittedEncoder
    labelled: ImageDataset
    """The labelled images that its head, and every final probe, may learn from."""
    validation: ImageDataset
    """The images that it was chosen on, unless it was cross-validated."""
    predictor: Predictor | None = None
    note: str = ""
    """How its head was made."""
    unlabelled: ImageDataset | None = None
    """The unlabelled images that its head learned from."""

    def save(self, folder: Path, tested_on: ImageDataset) -> None:
        """Write it, with the record of its training and the table of the images that it met."""
        encoder = self.fitted.encoder
        if self.predictor is None:
            encoder.save(folder)
        else:
            self.predictor.save(folder, self.labelled)
        met_by_head = ImageTable.of(
            {
                "unlabelled": self.unlabelled,
                "labelled": self.labelled,
                "validation": self.validation,
                "test": tested_on,
            },
            origin="head",
        )
        ImageTable.joined(encoder.image_table, met_by_head).save(folder)
        if self.fitted.training is not None:
            for name in (METRICS, RECIPE, CHECKPOINT):
                write_bytes(folder / name, (self.fitted.training.folder / name).read_bytes())


def fit_final_model(
    fitted: FittedEncoder,
    validation: Validation | None,
    validator: Validator,
    labelled: ImageDataset,
    unlabelled: ImageDataset,
) -> FinalModel:
    """Return the winner with its head and decision rule.

    An encoder that was trained on the labels keeps the head that was validated, since only the validation
    images can calibrate it. Any other gets a head on all of ``labelled``, and on ``unlabelled`` if it helps.
    """
    target = validator.data.target
    if validation is not None and validation.head is not None:
        head = validation.head
        held_out = validation.held_out
        note = "the head it was trained with" if head is fitted.head else f"{head.kind} head"
    else:
        semi_supervised = _semi_supervised_model(fitted, validator, labelled, unlabelled)
        if semi_supervised is not None:
            return semi_supervised
        head = validator.default_head(fitted)
        train = validator.features_for(head, fitted, labelled)
        head = head.fit(train, target, validator.seed)
        held_out = held_out_for_calibration(head, train, target, validator.seed)
        held_out = validator.scorable_part(held_out, labelled)
        head = validator.behind_whitening(head, fitted)
        note = f"{head.kind} head, on {len(labelled)} labels"
    familiar = validator.features(fitted, labelled)
    rule = _decision_rule(held_out, fitted, validator, labelled, familiar.features, familiar.groups)
    predictor = Predictor(fitted.encoder, head, rule, target)
    return FinalModel(fitted, labelled, validator.data.validation, predictor, note)


def _semi_supervised_model(
    fitted: FittedEncoder, validator: Validator, labelled: ImageDataset, unlabelled: ImageDataset
) -> FinalModel | None:
    """Return the predictor that also learns from ``unlabelled``, unless it loses in cross-validation."""
    target = validator.data.target
    if target.semi_supervised_head is None or not len(unlabelled):
        return None
    head = head_for(fitted.encoder, make_head(target.semi_supervised_head))
    train = validator.features(fitted, labelled)
    pool = fitted.encoder.features(unlabelled, target.layer)
    held_out = cross_validate(head, train, target, validator.seed, unlabelled=pool)
    held_out = validator.scorable_part(held_out, labelled)
    without_pool = validator.cross_validate(fitted, labelled).held_out
    if validator.data.has_new_labels and _is_clearly_worse(held_out, without_pool):
        metric = held_out.metric
        notify(
            f"Learning from the unlabelled images by {head.kind} did worse in cross-validation "
            f"({shown(metric, held_out.value())} against {shown(metric, without_pool.value())}), so the "
            "final head does not use them.",
            kind="label propagation did worse and was not used",
        )
        return None
    head = validator.fit_head(fitted, labelled, unlabelled)
    familiar = np.concatenate([train.features, pool])
    groups = np.append(labelled.group_ids(), unlabelled.group_ids() + len(labelled))
    images = concatenate([labelled.with_bands(unlabelled.bands), unlabelled])
    rule = _decision_rule(held_out, fitted, validator, images, familiar, groups)
    note = f"{head.kind} head, on {len(labelled)} labels and {len(unlabelled)} unlabelled images"
    predictor = Predictor(fitted.encoder, head, rule, target)
    return FinalModel(fitted, labelled, validator.data.validation, predictor, note, unlabelled)


def _decision_rule(
    held_out: HeldOut,
    fitted: FittedEncoder,
    validator: Validator,
    familiar: ImageDataset,
    features: np.ndarray,
    groups: np.ndarray,
) -> DecisionRule:
    """Return the rule, with limits that suit new images although the encoder knows some ``familiar`` ones."""
    encoder = fitted.encoder
    learned_from = encoder.image_table.learned_from
    is_new = ~np.isin(familiar.content_hashes, learned_from)
    inverse = encoder.inverse_whitening()
    pool = validator.data.pool
    whitened_on = pool.subset(np.flatnonzero(np.isin(pool.content_hashes, learned_from)))
    if inverse is None or validator.data.target.layer != "pooled" or not len(whitened_on):
        return DecisionRule.fit(held_out, features, groups, validator.seed, is_new)

    matrix, offset = inverse
    sample = whitened_on.sample(IMAGES_TO_WHITEN_ON)
    plain_sample = (encoder.features(sample) - offset) @ matrix.T
    plain_familiar = (features - offset) @ matrix.T

    def whitened_without(rows: np.ndarray) -> np.ndarray:
        others = plain_sample[~np.isin(sample.content_hashes, familiar.content_hashes[rows])]
        if len(others) < 2:
            return features
        weight, bias = (each.numpy() for each in fit_whitening(others, encoder.whitening_power).parameters())
        return plain_familiar @ weight.T + bias

    return DecisionRule.fit(held_out, features, groups, validator.seed, is_new, whitened_without)


def _is_clearly_worse(held_out: HeldOut, reference: HeldOut) -> bool:
    metric = held_out.metric
    lowest, highest = metric.bounds
    scale = highest - lowest if math.isfinite(highest - lowest) else abs(reference.value())
    return metric.gain(held_out.value() - reference.value()) < -_CLEAR_LOSS * scale
