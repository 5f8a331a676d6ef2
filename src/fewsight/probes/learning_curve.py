"""How a probe's score grows with the number of labelled images."""

from dataclasses import dataclass

import numpy as np

from fewsight.data.ranking import seeded_order
from fewsight.probes.cross_validation import CrossValidation
from fewsight.probes.folds import Fold, Scheme, folds_of, unit_strata
from fewsight.probes.task import Task
from fewsight.stats.score_intervals import Estimate

_SHARES = (0.125, 0.25, 0.5, 0.75, 1.0)
_FOLDS = 5


@dataclass(frozen=True)
class CurvePoint:
    images: float
    """The mean size of the training sets."""
    balanced_accuracy: Estimate


def learning_curve(validation: CrossValidation) -> list[CurvePoint]:
    """Stratified folds whose training units are thinned to nested shares, at least one of each class."""
    task = validation.task
    scheme = Scheme.stratified(
        task.labels, task.units, _FOLDS, 4 if len(task.labels) <= 300 else 1, task.seed
    )
    points: dict[int, CurvePoint] = {}
    for share in _SHARES:
        repeats = [
            _thinned_folds(task, assignment, share, r) for r, assignment in enumerate(scheme.assignments)
        ]
        size = float(np.mean([len(fold.train) for folds in repeats for fold in folds]))
        scores = np.stack([validation.scores(folds) for folds in repeats])
        points[round(size)] = CurvePoint(size, task.label_metrics(scores)["balanced_accuracy"])
    return list(points.values())


def _thinned_folds(task: Task, assignment: np.ndarray, share: float, repeat: int) -> list[Fold]:
    folds = []
    for number, (train, test) in enumerate(folds_of(assignment)):
        keys, ids = np.unique(task.units[train], return_inverse=True)
        strata = unit_strata(task.labels[train], ids)
        order = seeded_order(keys, task.seed, "curve", repeat, number)
        by_stratum = (order[strata[order] == stratum] for stratum in np.unique(strata))
        kept = np.concatenate([members[: max(1, round(share * len(members)))] for members in by_stratum])
        folds.append(Fold(train[np.isin(ids, kept)], test))
    return folds
