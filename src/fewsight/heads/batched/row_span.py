"""Standardised features in the span of the training rows.

A linear model with an L2 penalty has its weights in that span, so 36 images of 768 features make a
problem of 36 unknowns a class with the same answer. The span does not depend on the labels, so one
decomposition serves every permutation.

Shapes: m training rows, t test rows, r span width, C classes, P labellings.
"""

from dataclasses import dataclass

import numpy as np

_EPSILON = float(np.finfo(np.float64).eps)
_ROUNDING = 1e-12


def standardisation(train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and scale of [..., m, D] rows. As in scikit-learn, a constant feature has scale 1."""
    mean = train.mean(-2, keepdims=True)
    scale = train.std(-2, keepdims=True)
    return mean, np.where(scale > train.shape[-2] * _EPSILON * np.abs(mean), scale, 1.0)


@dataclass(frozen=True)
class RowSpan:
    """Coordinates on orthogonal columns, of which the last is the intercept's ones.

    Each array has a leading axis P where the features themselves depend on the labelling.
    """

    train: np.ndarray
    """[m, r]"""
    test: np.ndarray
    """[t, r]"""

    @classmethod
    def of(cls, train: np.ndarray, test: np.ndarray) -> "RowSpan":
        """Return the coordinates of both sets of rows, which are standardised by ``train`` alone."""
        train = np.asarray(train, dtype=np.float64)
        mean, scale = standardisation(train)
        train = (train - mean) / scale
        test = (test - mean) / scale
        if train.shape[-2] > train.shape[-1]:
            axes = np.linalg.eigh(train.mT @ train)[1]
            return cls(_with_ones(train @ axes), _with_ones(test @ axes))
        energies, vectors = np.linalg.eigh(train @ train.mT)
        # Centring and duplicate rows leave directions that hold only rounding error.
        real = energies > _ROUNDING * energies[..., -1:]
        lengths = np.sqrt(np.where(real, energies, 1.0))
        return cls(
            _with_ones(vectors * (real * lengths)[..., None, :]),
            _with_ones(test @ train.mT @ (vectors * (real / lengths)[..., None, :])),
        )

    def as_layer(self, solution: np.ndarray, train: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight [C, D] and bias [C] of a ``solution`` [r, C] in the span of ``train`` [m, D]."""
        train = np.asarray(train, dtype=np.float64)
        mean, scale = standardisation(train)
        # The columns are the standardised rows times orthonormal axes. So the rows' product with a column
        # is that column's axis times its energy.
        columns = self.train[:, :-1]
        energies = np.square(columns).sum(0)
        is_real = energies > _ROUNDING * energies.max()
        row_weights = columns[:, is_real] @ (solution[:-1][is_real] / energies[is_real, None])
        weight = row_weights.T @ ((train - mean) / scale) / scale
        return weight, solution[-1] - weight @ mean[0]

    def select(self, labellings: np.ndarray) -> "RowSpan":
        """Return the span for these of the labellings."""
        return self if self.train.ndim == 2 else RowSpan(self.train[labellings], self.test[labellings])

    def energies(self) -> np.ndarray:
        """Return [r, 1, 1 or P]: the squared length of each training column."""
        return np.atleast_2d(np.square(self.train).sum(-2)).T[:, None, :]


def _with_ones(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows, np.ones((*rows.shape[:-1], 1))], axis=-1)


def times(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return [a, C, P]: the product of ``matrix`` [a, b] or [P, a, b] and ``columns`` [b, C, P]."""
    if matrix.ndim == 2:
        return (matrix @ columns.reshape(len(columns), -1)).reshape(len(matrix), *columns.shape[1:])
    stacked = matrix @ np.ascontiguousarray(columns.transpose(2, 0, 1))
    return np.ascontiguousarray(stacked.transpose(1, 2, 0))
