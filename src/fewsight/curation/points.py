"""Rows of a feature matrix that may be far larger than memory, read a piece at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from fewsight.data.io.large_arrays import copied_rows

_VALUES_IN_A_PIECE = 2**21
_MOST_VALUES_HELD = 2**28


@dataclass(frozen=True)
class Points:
    """The ``rows`` of a matrix, as points to cluster on a device."""

    matrix: np.ndarray
    """[N, D], often mapped from disk."""
    rows: np.ndarray
    origin: np.ndarray
    """[D], subtracted from every row. Distances from products lose their digits far from the origin."""
    device: torch.device
    resident_values: torch.Tensor | None = field(default=None, repr=False)
    is_shared: bool = False
    """Whether the followers have the same matrix, and can take shares of the work."""

    @classmethod
    def centred(cls, matrix: np.ndarray, device: torch.device, rows: np.ndarray | None = None) -> "Points":
        """Take the rows with their mean as the origin."""
        rows = np.arange(len(matrix)) if rows is None else rows
        total = sum(
            copied_rows(matrix, piece).sum(axis=0, dtype=np.float64)
            for piece in pieces_of(rows, matrix.shape[1])
        )
        return cls(matrix, rows, np.asarray(total / len(rows), dtype=np.float32), device)

    @classmethod
    def plain(cls, matrix: np.ndarray, device: torch.device) -> "Points":
        """Take all rows as they are."""
        return cls(matrix, np.arange(len(matrix)), np.zeros(matrix.shape[1], np.float32), device)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def subset(self, places: np.ndarray | slice) -> "Points":
        """Return the points at ``places``."""
        return replace(
            self,
            rows=self.rows[places],
            resident_values=None if self.resident_values is None else self.resident_values[places],
        )

    def take(self, places: np.ndarray | slice) -> torch.Tensor:
        """Return the values of the points at ``places``, on the device."""
        if self.resident_values is not None:
            return self.resident_values[places]
        values = copied_rows(self.matrix, self.rows[places]).astype(np.float32, copy=False)
        return torch.from_numpy(np.subtract(values, self.origin, out=values)).to(self.device)

    def resident(self) -> "Points":
        """Keep the points on the device, if they are few enough, for work that reads them often."""
        if self.resident_values is not None:
            return self
        is_small = len(self) * self.width <= _MOST_VALUES_HELD
        return replace(self, resident_values=self.take(slice(None))) if is_small else self

    def piece_size(self, partners: int) -> int:
        """Return how many points are in each of :meth:`pieces`."""
        values = _VALUES_IN_A_PIECE * (1 if self.device.type == "cpu" else 32)
        return max(256, values // max(self.width, partners // 2))

    def pieces(self, partners: int = 0) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield pieces that are small enough to be compared with ``partners`` other points at once."""
        step = self.piece_size(partners)
        for start in range(0, len(self), step):
            yield slice(start, start + step), self.take(slice(start, start + step))


def pieces_of(rows: np.ndarray, width: int) -> list[np.ndarray]:
    """Split ``rows`` of a matrix of this ``width`` into pieces that fit in memory."""
    return np.array_split(rows, max(1, len(rows) * width // _VALUES_IN_A_PIECE))
