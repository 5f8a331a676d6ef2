"""Each class's recall on held-out images, which one accuracy can hide."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fewsight.core.messages import examples
from fewsight.core.results import Record
from fewsight.evaluation.held_out import HeldOut
from fewsight.reporting.tables import TextTable, percent
from fewsight.stats.classification import Accuracy

_WEAK_BELOW = 0.5
_WEAK_BEHIND = 0.1


class ClassRecall(Record):
    """The share of one class's test images that were given that class, with its 95% interval."""

    label: str
    n: int
    recall: float
    low: float
    high: float


def class_recalls(held_out: HeldOut, labels: Sequence[Any]) -> list[ClassRecall]:
    """Return the recall of each class among the true ``labels`` [n], or none if they are not names."""
    if not held_out.target.labels_are_names:
        return []
    accuracy = Accuracy()
    records = accuracy.records(held_out.scores, held_out.y)
    names, codes = np.unique(np.array(labels, dtype=object), return_inverse=True)
    recalls = []
    for code, name in enumerate(names):
        rows = codes == code
        value, low, high = accuracy.interval([records[rows]], held_out.groups[rows])
        recalls.append(ClassRecall(label=name, n=int(rows.sum()), recall=value, low=low, high=high))
    return recalls


def weak_classes(recalls: Sequence[ClassRecall], subject: str = "It") -> list[str]:
    """Return a sentence that names the classes found under half the time, or far less than the whole."""
    if not recalls:
        return []
    overall = np.average([row.recall for row in recalls], weights=[row.n for row in recalls])
    low = [row for row in recalls if row.recall < max(_WEAK_BELOW, overall - _WEAK_BEHIND)]
    # One miss in two images is no evidence.
    weak = [row for row in low if row.high < max(_WEAK_BELOW, overall)]
    named = [
        f"“{row.label}”, where it misses {(1 - row.recall) * row.n:.0f} of {row.n} (recall "
        f"{percent(row.recall)}, {percent(row.low)} to {percent(row.high)})"
        for row in sorted(weak, key=lambda row: (row.recall, -row.n))
    ]
    return [f"{subject} is weak on {examples(named, separator='; ')}."] if named else []


def recall_table(recalls: Sequence[ClassRecall]) -> TextTable:
    """Return the recalls as cells of text, the lowest first."""
    cells = [
        [row.label, str(row.n), percent(row.recall), f"{percent(row.low)} to {percent(row.high)}"]
        for row in sorted(recalls, key=lambda row: row.recall)
    ]
    return TextTable(["class", "test images", "recall", "95% interval"], cells)
