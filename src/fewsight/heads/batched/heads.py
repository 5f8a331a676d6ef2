"""The linear heads of ``compare``, which solve many folds or many labellings at once."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Annotated, Self

import numpy as np
from pydantic import Field
from scipy import special

from fewsight.core.threads import limited_threads, loaded_libraries, worker_count
from fewsight.data.folds import Fold
from fewsight.heads.base import AffineHead, LabelledFeatures, UnlabelledFeatures
from fewsight.heads.batched.logistic import solve_logistic
from fewsight.heads.batched.row_span import RowSpan, times
from fewsight.heads.batched.svm import solve_svm
from fewsight.targets.base import Target

Strength = Annotated[float, Field(ge=1e-4, le=100)]
"""The values of ``c`` for which the solvers are known to converge."""

_NUMBERS_AT_ONCE = 120_000
"""Rows × classes × labellings in one solve: enough to outweigh Python, few enough to stay in cache."""
_FEWEST_AT_ONCE = 16
_MOST_NUMBERS = 4_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchedLinearHead(AffineHead):
    """A linear classifier on standardised features, with a fixed penalty."""

    c: float = 1.0
    """scikit-learn's ``C``. It is not tuned: with a few dozen images that would fit noise."""
    fold_transform: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray] | None = None
    """In cross-validation, gives [..., n, D] from the features, a fold's training rows and their labels."""

    ignores_scale = True

    @abstractmethod
    def _solve(self, span: RowSpan, labellings: np.ndarray, classes: int) -> np.ndarray:
        """Return [r, C, P] weights on the span's columns, from training ``labellings`` [m, P]."""

    def _comparable(self, scores: np.ndarray) -> np.ndarray:
        """Return scores [..., C] in a form in which those of different folds can be ranked together."""
        return scores

    @property
    def is_batched(self) -> bool:
        return True

    def fit(
        self,
        train: LabelledFeatures,
        target: Target,
        seed: int,
        validation: LabelledFeatures | None = None,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> Self:
        span = RowSpan.of(train.features, train.features[:1])
        solution = self._solve(span, train.y[:, None], len(target.names))
        weight, bias = span.as_layer(solution[..., 0], train.features)
        return replace(self, weight=weight, bias=bias)

    def cross_validate(
        self,
        data: LabelledFeatures,
        target: Target,
        folds: Sequence[Fold],
        seed: int,
        unlabelled: UnlabelledFeatures | None = None,
    ) -> np.ndarray:
        """Return [n, C] held-out scores. The folds are solved together, as far as their shapes agree."""
        classes = len(target.names)
        scores = np.zeros((len(data), classes))
        for (rows, _), alike in groupby(sorted(folds, key=_shape), key=_shape):
            while stack := list(islice(alike, max(1, _NUMBERS_AT_ONCE // rows**2))):
                labellings = np.stack([data.y[fold.train] for fold in stack])
                spans = [self._span(data.features, fold, data.y[fold.train]) for fold in stack]
                span = RowSpan(np.stack([one.train for one in spans]), np.stack([one.test for one in spans]))
                scores[np.stack([fold.test for fold in stack])] = self._held_out(span, labellings, classes)
        return self._comparable(scores)

    def cross_validate_labellings(
        self,
        features: np.ndarray,
        labellings: np.ndarray,
        target: Target,
        folds: Sequence[Fold],
        advance: Callable[[int], None] = lambda _: None,
    ) -> np.ndarray:
        classes = len(target.names)
        scores = np.zeros((*labellings.shape, classes))

        def solve_fold(fold: Fold) -> np.ndarray:
            numbers = len(fold.train) * classes
            at_once = max(1, _NUMBERS_AT_ONCE // numbers, min(_FEWEST_AT_ONCE, _MOST_NUMBERS // numbers))
            parts = []
            span = None
            for chunk in np.array_split(labellings[:, fold.train], math.ceil(len(labellings) / at_once)):
                if span is None or self.fold_transform is not None:
                    span = self._span(features, fold, chunk)
                parts.append(self._held_out(span, chunk, classes))
            return np.concatenate(parts)

        # One small problem is mostly Python, and threads would only queue for the interpreter.
        threads = min(worker_count(), len(folds)) if scores.size > _NUMBERS_AT_ONCE / 10 else 1
        pool = ThreadPoolExecutor(threads)
        try:
            with limited_threads(worker_count() // threads, loaded_libraries("blas")):
                for fold, held_out in zip(folds, pool.map(solve_fold, folds), strict=True):
                    scores[:, fold.test] = held_out
                    advance(len(labellings))
        finally:
            pool.shutdown(cancel_futures=True)
        return self._comparable(scores)

    def _span(self, features: np.ndarray, fold: Fold, labels: np.ndarray) -> RowSpan:
        if self.fold_transform is not None:
            features = self.fold_transform(features, fold.train, labels)
        return RowSpan.of(features[..., fold.train, :], features[..., fold.test, :])

    def _held_out(self, span: RowSpan, labellings: np.ndarray, classes: int) -> np.ndarray:
        """Return [P, t, C] scores of the span's test rows, from training ``labellings`` [P, m]."""
        solution = self._solve(span, np.ascontiguousarray(labellings.T), classes)
        return times(span.test, solution).transpose(2, 0, 1)


class LogisticHead(BatchedLinearHead):
    """The model of scikit-learn's ``LogisticRegression``."""

    kind = "logistic"

    def _solve(self, span: RowSpan, labellings: np.ndarray, classes: int) -> np.ndarray:
        return solve_logistic(span, labellings, classes, self.c)

    def _comparable(self, scores: np.ndarray) -> np.ndarray:
        # The floor keeps a class that a fold never saw from dominating the calibration.
        return np.log(special.softmax(scores, axis=-1) + np.finfo(np.float64).tiny)

    def native_scores(self, scores: np.ndarray) -> np.ndarray:
        return np.exp(scores)


class SvmHead(BatchedLinearHead):
    """The model of scikit-learn's ``LinearSVC``. Its scores are decision values."""

    kind = "svm"

    def _solve(self, span: RowSpan, labellings: np.ndarray, classes: int) -> np.ndarray:
        return solve_svm(span, labellings, classes, self.c)


class LeastSquaresHead(BatchedLinearHead):
    """Ridge regression on each class's indicator. It takes one product, where the others take hundreds."""

    kind = "least-squares"

    def _solve(self, span: RowSpan, labellings: np.ndarray, classes: int) -> np.ndarray:
        indicators = (labellings[:, None, :] == np.arange(classes)[:, None]).astype(np.float64)
        # Standardised features have unit variance, so this is a kernel's usual ridge of 1.
        ridge = np.full((span.train.shape[-1], 1, 1), span.train.shape[-1] / self.c)
        ridge[-1] = 0
        return times(span.train.mT, indicators) / (span.energies() + ridge)


def _shape(fold: Fold) -> tuple[int, int]:
    return len(fold.train), len(fold.test)
