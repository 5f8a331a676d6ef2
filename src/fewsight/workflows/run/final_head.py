"""The classifier that ``run`` stores with its winner."""

import numpy as np

from fewsight.core.messages import notify
from fewsight.data.image_dataset import ImageSet
from fewsight.data.splits import unit_keys
from fewsight.evaluation.validation import cross_validated
from fewsight.heads.linear import LinearModel, fit_linear
from fewsight.heads.propagation import LabelGraph
from fewsight.predictor.classifier import Classifier, calibrated_linear
from fewsight.reporting.tables import percent
from fewsight.workflows.run.validator import Entry, Judge

_PENALTY = 0.01
# A hundred labels cannot measure a gain of a few points, so spreading is dropped only on a clear loss.
_CLEAR_LOSS = 0.04


def fit_classifier(
    winner: Entry, judge: Judge, bank: ImageSet, unlabelled: ImageSet
) -> tuple[Classifier, str]:
    """The classifier, and how it was made."""
    classes, features, units = judge.classes, winner.features.embed(bank), unit_keys(bank)
    if winner.head is not None and winner.standing is not None:
        classifier = Classifier.of(
            winner.head, winner.standing.sharpness, classes, features, units, judge.seed
        )
        return classifier, "logistic" if winner.head.penalty else "the head it was trained with"
    labels = bank.codes(classes)
    if len(unlabelled) and (spread := _from_spread_labels(winner, judge, bank, unlabelled)):
        return spread, f"{len(bank)} labels spread to {len(unlabelled)} more images"
    model, sharpness = calibrated_linear(winner.plain(bank), labels, len(classes), units, judge.seed)
    classifier = Classifier.of(winner.on_features(model), sharpness, classes, features, units, judge.seed)
    return classifier, f"logistic, on {len(bank)} labels"


def _from_spread_labels(
    winner: Entry, judge: Judge, bank: ImageSet, unlabelled: ImageSet
) -> Classifier | None:
    labels, units, count = bank.codes(judge.classes), unit_keys(bank), len(judge.classes)
    features = np.concatenate([winner.features.embed(bank), winner.features.embed(unlabelled)])
    graph = LabelGraph(features)

    def fit(rows: np.ndarray, left_out: np.ndarray) -> LinearModel:
        spread = graph.spread(rows, labels[rows], count)
        spread[left_out] = -1
        known = np.flatnonzero(spread >= 0)
        return fit_linear(features[known], spread[known], count, known, judge.seed, _PENALTY)

    standing = cross_validated(
        lambda train, held: fit(train, held).logits(features[held]), labels, units, count, judge.seed
    )
    plain = judge.cross_validate(winner, bank).accuracy.value
    if standing.accuracy.value < plain - _CLEAR_LOSS:
        notify(
            "Spreading the labels to the unlabelled images did worse in cross-validation "
            f"({percent(standing.accuracy.value)} against {percent(plain)}), so the classifier does "
            f"not use them.",
            kind="label propagation did worse and was not used",
        )
        return None
    model = fit(np.arange(len(bank)), np.arange(0))
    every_unit = np.append(bank.units(), unlabelled.units() + len(bank))
    return Classifier.of(model, standing.sharpness, judge.classes, features, every_unit, judge.seed)
