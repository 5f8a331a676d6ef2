"""How far an edit moves an image towards another class, under a probe that never saw the original."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fewsight.probes.batched_logistic import logistic_logits
from fewsight.probes.cross_validation import Representation
from fewsight.probes.folds import Fold
from fewsight.probes.task import Task


@dataclass(frozen=True)
class Margins:
    """[k] for each edited image: its own class's logit less the strongest other. Positive is right."""

    clean: np.ndarray
    edited: np.ndarray
    sham: np.ndarray


def held_out_margins(
    originals: Representation,
    rows: np.ndarray,
    versions: Sequence[np.ndarray],
    task: Task,
    folds: Sequence[Fold],
    c: float,
) -> Margins:
    """``versions`` holds the clean, edited and sham features [k, D] of the originals at ``rows`` [k]."""
    joined = Representation(np.concatenate([originals.features, *versions]), originals.needs_references)
    margins = np.full((len(versions), len(rows)), np.nan)
    places = len(task.labels) + np.arange(margins.size).reshape(margins.shape)
    for train, test in folds:
        if (here := np.isin(rows, test)).any():
            span = joined.span(Fold(train, places[:, here].ravel()), task.labels[train], task.classes)
            logits = logistic_logits(span, task.labels[train, None], task.classes, c)
            logits = logits.reshape(len(versions), here.sum(), task.classes)
            own = task.labels[rows[here], None] == np.arange(task.classes)
            margins[:, here] = (logits * own).sum(-1) - np.where(own, -np.inf, logits).max(-1)
    return Margins(*margins)
