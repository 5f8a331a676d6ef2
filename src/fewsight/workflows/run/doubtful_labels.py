"""Finds labels that are probably wrong.

A calibrated model is sometimes confidently wrong about a right label, so its doubt alone would raise many
false alarms. The image's nearest labelled images have to side with it.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fewsight.evaluation.held_out import HeldOut

_LEAST_PROBABILITY = 0.7
_LEAST_ODDS = 10
"""Of the predicted class against the label."""
_WITNESSES = 5
_LEAST_AGREEING = 4
_FEWEST_GROUPS = 4
_LEAST_RECALL = 0.5


def doubtful_rows(
    held_out: HeldOut, neighbours_of: Callable[[np.ndarray], Sequence[np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows whose labels are probably wrong, the surest first, and their predictions' probability.

    Args:
        neighbours_of: Gives, for each of some rows, the classes of the labelled images of other groups, the
            nearest first.
    """
    y = held_out.y
    probabilities = held_out.target.probabilities(held_out.scores, held_out.calibration)
    assert probabilities is not None
    predicted = held_out.scores.argmax(axis=1)
    everyone = np.arange(len(y))
    confidence = probabilities[everyone, predicted]
    odds = confidence / np.maximum(probabilities[everyone, y], 1e-300)
    is_doubted = (confidence >= _LEAST_PROBABILITY) & (odds >= _LEAST_ODDS)
    rows = np.flatnonzero(is_doubted & _is_of_a_learned_class(held_out, predicted))
    is_backed = [
        (classes[:_WITNESSES] == predicted[row]).sum() >= _LEAST_AGREEING
        and y[row] not in classes[:_WITNESSES]
        for row, classes in zip(rows, neighbours_of(rows), strict=True)
    ]
    rows = rows[np.array(is_backed, dtype=bool)]
    rows = rows[np.argsort(-odds[rows], kind="stable")]
    return rows, confidence[rows]


def _is_of_a_learned_class(held_out: HeldOut, predicted: np.ndarray) -> np.ndarray:
    """Return [n] bool. A model that hardly knows a class, such as a rare one, doubts all of its labels."""
    is_learned = np.zeros(len(held_out), dtype=bool)
    for code in np.unique(held_out.y[held_out.target.is_known(held_out.y)]):
        rows = held_out.y == code
        has_examples = len(np.unique(held_out.groups[rows])) >= _FEWEST_GROUPS
        is_learned[rows] = has_examples and (predicted[rows] == code).mean() >= _LEAST_RECALL
    return is_learned
