"""Held-out scores of a probe, for the real labels or for many shuffles of them.

Everything that learns from data is fitted on a fold's training rows: the standardisation, the
classical references and the probe.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np
from scipy import special
from threadpoolctl import ThreadpoolController

from fewsight.core.threads import limited_threads, worker_count
from fewsight.data.folds import Fold
from fewsight.encoders.reference_distances import distances_to, reference_histograms
from fewsight.evaluation.task import Task
from fewsight.heads.batched.logistic import logistic_logits
from fewsight.heads.batched.row_span import RowSpan
from fewsight.heads.batched.svm import svm_decisions
from fewsight.heads.settings import LINEAR_PROBES, ProbeSettings

_NUMBERS_AT_ONCE = 120_000
"""Rows × classes × labellings in one solve: enough to outweigh Python, few enough to stay in cache."""
_FEWEST_AT_ONCE = 16
_BLAS = ThreadpoolController()


@dataclass(frozen=True)
class Representation:
    features: np.ndarray
    """[n, D]"""
    needs_references: bool = False
    """Whether these are the classical encoder's rows, which each fold must finish."""

    def finished(self, train: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
        """[..., n, D] features for a fold whose ``train`` rows have ``labels`` [..., m]."""
        if not self.needs_references:
            return self.features
        return distances_to(reference_histograms(self.features[train], labels, classes), self.features)

    def span(self, fold: Fold, labels: np.ndarray, classes: int) -> RowSpan:
        features = self.finished(fold.train, labels, classes)
        return RowSpan.of(features[..., fold.train, :], features[..., fold.test, :])


@dataclass(frozen=True)
class CrossValidation:
    """Scores are probabilities, or decision values for the SVM."""

    probe: str
    representation: Representation
    task: Task
    settings: ProbeSettings

    def scores(self, folds: Sequence[Fold], labels: np.ndarray | None = None) -> np.ndarray:
        """[n, C] for one labelling: the task's own, unless given."""
        labels = self.task.labels if labels is None else labels
        if self.probe in LINEAR_PROBES:
            return self._stacked_scores(folds, labels)
        return self._tree_scores(folds, labels)

    def linear_scores(
        self, folds: Sequence[Fold], labellings: np.ndarray, advance: Callable[[int], None] = lambda _: None
    ) -> np.ndarray:
        """[P, n, C] for ``labellings`` [P, n], solved together. Calls ``advance(P)`` after each fold."""
        scores = np.zeros((*labellings.shape, self.task.classes))
        # One small problem is mostly Python, and threads would only queue for the interpreter.
        threads = min(worker_count(), len(folds)) if scores.size > _NUMBERS_AT_ONCE / 10 else 1
        pool = ThreadPoolExecutor(threads)
        try:
            with limited_threads(worker_count() // threads, "blas", _BLAS):
                solved = pool.map(lambda fold: self._linear_fold(fold, labellings[:, fold.train]), folds)
                for fold, held_out in zip(folds, solved, strict=True):
                    scores[:, fold.test] = held_out.transpose(2, 0, 1)
                    advance(len(labellings))
        finally:
            pool.shutdown(cancel_futures=True)
        return self._finish(scores)

    def _stacked_scores(self, folds: Sequence[Fold], labels: np.ndarray) -> np.ndarray:
        """With one labelling it is the folds that are solved together, as far as their shapes agree."""
        scores = np.zeros((len(labels), self.task.classes))
        for (rows, _), alike in groupby(sorted(folds, key=_shape), key=_shape):
            while stack := list(islice(alike, max(1, _NUMBERS_AT_ONCE // rows**2))):
                spans = [
                    self.representation.span(fold, labels[fold.train], self.task.classes) for fold in stack
                ]
                span = RowSpan(
                    np.stack([each.train for each in spans]), np.stack([each.test for each in spans])
                )
                solved = self._solve(span, np.stack([labels[fold.train] for fold in stack]))
                scores[np.stack([fold.test for fold in stack])] = solved.transpose(2, 0, 1)
        return self._finish(scores)

    def _solve(self, span: RowSpan, labellings: np.ndarray) -> np.ndarray:
        """[t, C, P] from training ``labellings`` [P, m]."""
        solve = logistic_logits if self.probe == "logistic" else svm_decisions
        return solve(span, np.ascontiguousarray(labellings.T), self.task.classes, self.settings.c)

    def _finish(self, scores: np.ndarray) -> np.ndarray:
        return special.softmax(scores, axis=-1) if self.probe == "logistic" else scores

    def _linear_fold(self, fold: Fold, labellings: np.ndarray) -> np.ndarray:
        classes = self.task.classes
        step = max(_FEWEST_AT_ONCE, _NUMBERS_AT_ONCE // (len(fold.train) * classes))
        parts, span = [], None
        for chunk in np.array_split(labellings, -(-len(labellings) // step)):
            if span is None or self.representation.needs_references:
                span = self.representation.span(fold, chunk, classes)
            parts.append(self._solve(span, chunk))
        return np.concatenate(parts, axis=-1)

    def _tree_scores(self, folds: Sequence[Fold], labels: np.ndarray) -> np.ndarray:
        # scikit-learn and XGBoost take longer to import than the linear probes take to run, and XGBoost may
        # lack a system library. So each is imported only for its own probe.
        if self.probe == "forest":
            from fewsight.heads import forest
        else:
            from fewsight.heads import boosting

        task, settings, classes = self.task, self.settings, self.task.classes
        if self.probe == "forest" and not self.representation.needs_references and self._leave_one_out(folds):
            features = self.representation.features
            return forest.leave_one_out_votes(features, labels, task.groups, settings.trees, task.seed)
        scores = np.zeros((len(labels), classes))
        for train, test in folds:
            features = self.representation.finished(train, labels[train], classes)
            if self.probe == "forest":
                trees = forest.grow_forest(
                    features[train], labels[train], task.groups[train], settings.trees, task.seed
                )
                scores[test] = forest.forest_votes(trees, features[test], classes)
            else:
                booster = boosting.fit_booster(features[train], labels[train], classes, settings, task.seed)
                scores[test] = boosting.booster_probabilities(booster, features[test])
        return scores

    def _leave_one_out(self, folds: Sequence[Fold]) -> bool:
        groups = self.task.groups
        whole = all(len(fold.train) + len(fold.test) == len(groups) for fold in folds)
        return whole and len(folds) == len(np.unique(groups))


def _shape(fold: Fold) -> tuple[int, int]:
    return len(fold.train), len(fold.test)
