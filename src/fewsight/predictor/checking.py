"""Scores stored predictors on the labelled images that none of them learned from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.core.results import ResultRow
from fewsight.data.dataset import Dataset, SetT
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_table import Seen
from fewsight.evaluation import label_faults
from fewsight.evaluation.outputs import Outputs
from fewsight.evaluation.seen_images import SHARED_NAMES
from fewsight.evaluation.stored_models import ModelAnswers, ModelScores, score_models
from fewsight.predictor.model import Model
from fewsight.targets.anomalies import Anomalies

_FROM_PREDICTIONS = (
    "These labels began as predictions, so the scores are too high unless every one was checked."
)


def how_learned(predictor: Model, images: Dataset, features: np.ndarray | None = None) -> np.ndarray:
    """Return [n] of ``Seen``: how the model learned from each image, or from a copy or group mate of it.

    Args:
        features: The predictor's own of these images, if they are at hand.
    """
    are_anonymous = isinstance(images, FeatureDataset) and images.stored_signatures is None
    if are_anonymous and predictor.image_table.signatures.any():
        raise FewsightError(
            f"These features do not say which images they are of, so those that {predictor.name} learned "
            "from cannot be left out. Give the images, or an .npz that embed writes today."
        )
    levels = predictor.image_table.how_seen(images)
    if predictor.target.kind == Anomalies.kind:
        # A defect beside a good picture of the same part is harder to find, and no leak.
        levels[images.y(predictor.target) == 1] = Seen.NOT
        features = None
    is_hashed_alike = predictor.lists_its_images and not isinstance(images, FeatureDataset)
    # predict decodes a large JPEG only at a reduced size, which has another hash.
    if features is not None or not is_hashed_alike:
        features = predictor.features(images) if features is None else features
        levels[_known_only_by_features(predictor, features, levels)] = Seen.WITH_LABEL
    if predictor.image_table.has_groups and not any(images.groups):
        notify(
            f"The images that {predictor.name} learned from had groups, and these have "
            "none. Any that show the same subjects make its score too high: name them in a table.",
            kind="the new images have no groups",
        )
    if predictor.target.kind == Anomalies.kind:
        return levels
    groups = images.group_ids()
    highest = np.zeros(len(images), np.uint8)
    np.maximum.at(highest, groups, levels)
    return highest[groups]


def _known_only_by_features(predictor: Model, features: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Find the training images by their features, for the table misses those of a head of release 0.1.0."""
    familiar = predictor.rule.out_of_distribution
    if familiar is None:
        return np.zeros(len(levels), bool)
    is_kept = familiar.are_training_images(familiar.relative_distances(features))
    if (levels[is_kept] == Seen.NOT).any() and familiar.is_a_sample:
        fix = (
            "Give the images to fewsight evaluate --model"
            if predictor.lists_its_images
            else "Give only new images"
        )
        raise FewsightError(
            f"{predictor.name} learned from some of these images, and cannot tell all of them from the "
            f"others, so any score could be a leak. {fix}."
        )
    return is_kept


def check_models(
    predictors: Sequence[Model], images: Dataset, outputs: Sequence[Outputs] = ()
) -> ModelScores:
    """Return the predictors' scores, or refuse data that can give none.

    Args:
        outputs: Each predictor's own of all the ``images``, if they are at hand.
    """
    images = _with_sound_labels(images, predictors[0])
    if not images.is_labelled.any():
        raise FewsightError(
            f"{images.name} has no labels to score against. Give class folders, or a table with a label "
            "column."
        )
    at_hand: list[Outputs | None] = [*outputs] or [None for _ in predictors]
    levels = {
        each.name: how_learned(each, images, own and own.features)
        for each, own in zip(predictors, at_hand, strict=True)
    }
    is_new = np.max(list(levels.values()), axis=0) == Seen.NOT
    rows = np.flatnonzero(is_new & images.is_labelled)
    _notify_of_left_out(images, [name for name, own in levels.items() if own[images.is_labelled].any()], rows)

    scored = images.subset(rows)
    models = [
        answers_of(each, each.scores(scored) if own is None else own.scores[rows])
        for each, own in zip(predictors, at_hand, strict=True)
    ]
    scores = score_models(models, scored)
    if not images.has_predicted_labels:
        return scores
    if any(_is_perfect(row) and not row.note for row in scores.results):
        raise FewsightError("These labels are the model's own answers. Correct them first.")
    return scores.model_copy(update={"summary": f"{_FROM_PREDICTIONS} {scores.summary}"})


def _is_perfect(row: ResultRow) -> bool:
    # The intervals of any model may hold every label, and a table rounds the numbers in it.
    return (
        row.metric in ("accuracy", "kappa", "f1", "r2", "mean_iou")
        and row.value is not None
        and row.value > 1 - 1e-6
    )


def answers_of(predictor: Model, scores: np.ndarray) -> ModelAnswers:
    """Return what a predictor decides for images to which its head gave these scores."""
    scores = predictor.target.decision_scores(scores, predictor.rule.calibration)
    return ModelAnswers(predictor.name, predictor.target, scores, predictor.stored_score)


def _with_sound_labels(images: SetT, predictor: Model) -> SetT:
    """Take off the labels that contradict each other, and the placeholders of a test split."""
    is_test = np.array([split == "test" for split in images.splits])
    test = replace(images.subset(np.flatnonzero(is_test)).labelled(), name=f"{images.name}/test")
    if len(label_faults.without_placeholders(test, predictor.target.names)) < len(test):
        labels = [None if drop else label for label, drop in zip(images.labels, is_test, strict=True)]
        images = replace(images, labels=labels)
    contradicted = label_faults.contradicted_digests([images])
    skipped = [*images.skipped, *label_faults.report_contradictions([images], contradicted)]
    return replace(label_faults.without_labels_of(images, contradicted), skipped=skipped)


def _notify_of_left_out(images: Dataset, learners: Sequence[str], scored: np.ndarray) -> None:
    labelled = int(images.is_labelled.sum())
    subject = " or ".join(learners)
    if not len(scored):
        advice = f" {SHARED_NAMES}" if any(images.groups) else ""
        raise FewsightError(
            f"{subject} learned from all these labelled images, or from their copies or group "
            f"mates, so any score would be a leak. Give new images.{advice}"
        )
    if len(scored) < labelled:
        notify(
            f"{subject} learned from {labelled - len(scored):,} of the {labelled:,} labelled images, or from "
            "their copies or group mates, so those are not scored.",
            kind="images not scored because a model learned from them",
            count=labelled - len(scored),
        )
    if labelled < len(images):
        notify(
            f"Not scored, for having no label: {counted(len(images) - labelled, 'image')}.",
            kind="images without a label not scored",
            count=len(images) - labelled,
        )
