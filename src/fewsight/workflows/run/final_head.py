"""The classifier that ``run`` stores with its winner."""

import numpy as np

from fewsight.core.messages import notify
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.splits import group_keys
from fewsight.evaluation.validation import cross_validated
from fewsight.heads.linear import LinearModel, fit_linear
from fewsight.heads.propagation import LabelPropagation
from fewsight.predictor.classifier import Classifier, calibrated_linear
from fewsight.reporting.tables import percent
from fewsight.workflows.run.validator import Entry, Validator

_PENALTY = 0.01
# A hundred labels cannot measure a gain of a few points, so spreading is dropped only on a clear loss.
_CLEAR_LOSS = 0.04


def fit_classifier(
    winner: Entry, judge: Validator, bank: ImageDataset, unlabelled: ImageDataset
) -> tuple[Classifier, str]:
    """The classifier, and how it was made."""
    classes, features, groups = judge.classes, winner.features.embed(bank), group_keys(bank)
    if winner.head is not None and winner.held_out is not None:
        classifier = Classifier.of(
            winner.head, winner.held_out.inverse_temperature, classes, features, groups, judge.seed
        )
        return classifier, "logistic" if winner.head.penalty else "the head it was trained with"
    labels = bank.codes(classes)
    if len(unlabelled) and (spread := _from_spread_labels(winner, judge, bank, unlabelled)):
        return spread, f"{len(bank)} labels spread to {len(unlabelled)} more images"
    model, inverse_temperature = calibrated_linear(
        winner.plain(bank), labels, len(classes), groups, judge.seed
    )
    classifier = Classifier.of(
        winner.on_features(model), inverse_temperature, classes, features, groups, judge.seed
    )
    return classifier, f"logistic, on {len(bank)} labels"


def _from_spread_labels(
    winner: Entry, judge: Validator, bank: ImageDataset, unlabelled: ImageDataset
) -> Classifier | None:
    labels, groups, count = bank.codes(judge.classes), group_keys(bank), len(judge.classes)
    features = np.concatenate([winner.features.embed(bank), winner.features.embed(unlabelled)])
    graph = LabelPropagation(features)

    def fit(rows: np.ndarray, left_out: np.ndarray) -> LinearModel:
        spread = graph.spread(rows, labels[rows], count)
        spread[left_out] = -1
        known = np.flatnonzero(spread >= 0)
        return fit_linear(features[known], spread[known], count, known, judge.seed, _PENALTY)

    held_out = cross_validated(
        lambda train, held: fit(train, held).logits(features[held]), labels, groups, count, judge.seed
    )
    plain = judge.cross_validate(winner, bank).accuracy.value
    if held_out.accuracy.value < plain - _CLEAR_LOSS:
        notify(
            "Spreading the labels to the unlabelled images did worse in cross-validation "
            f"({percent(held_out.accuracy.value)} against {percent(plain)}), so the classifier does "
            f"not use them.",
            kind="label propagation did worse and was not used",
        )
        return None
    model = fit(np.arange(len(bank)), np.arange(0))
    every_unit = np.append(bank.group_ids(), unlabelled.group_ids() + len(bank))
    return Classifier.of(model, held_out.inverse_temperature, judge.classes, features, every_unit, judge.seed)
