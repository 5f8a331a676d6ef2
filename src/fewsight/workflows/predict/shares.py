"""Applying a predictor in shares, one for each process. The leader alone decides and writes."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fewsight.core.division import divided, process_count, shares_of
from fewsight.core.messages import progress, without_progress
from fewsight.data.dataset import Dataset
from fewsight.data.io.large_arrays import row_pieces, stacked
from fewsight.evaluation.outputs import MapTaker
from fewsight.predictor.predictor import Measurements, Predictor

MEASURE = "measure"
_MAPS_AT_ONCE = 32
"""For each process. A map is as large as its image."""


class _Map(NamedTuple):
    row: int
    values: np.ndarray


def measured_by_all(predictor: Predictor, dataset: Dataset, take_map: MapTaker | None) -> Measurements:
    """Return ``predictor.measure(dataset, take_map)``. Any followers must have :func:`measure_share`."""
    if process_count() == 1:
        return predictor.measure(dataset, take_map)
    step = len(dataset) if take_map is None else _MAPS_AT_ONCE * process_count()
    work = partial(measure_share, predictor, dataset)
    scores = []
    distances = []

    def features() -> Iterator[np.ndarray]:
        with progress("Predicting", len(dataset)) as advance, without_progress(take_map is not None):
            for start in range(0, len(dataset), step):
                shares = shares_of(range(len(dataset))[start : start + step])
                for piece in divided(MEASURE, work, [(rows, take_map is not None) for rows in shares]):
                    if isinstance(piece, Measurements):
                        scores.append(piece.scores)
                        distances.append(piece.distances)
                        advance(len(piece.scores))
                        yield piece.features
                    elif take_map is not None:
                        take_map(*piece)

    joined = stacked(features(), len(dataset))
    known = [each for each in distances if each is not None]
    return Measurements(joined, np.concatenate(scores), np.concatenate(known) if known else None)


def measure_share(
    predictor: Predictor, dataset: Dataset, task: tuple[range, bool]
) -> list[Measurements | _Map]:
    """Return the maps of a stretch of rows if they are wanted, and then its measurements in pieces."""
    rows, with_maps = task
    pieces: list[Measurements | _Map] = []
    if not rows:
        return pieces
    take_map = (lambda row, values: pieces.append(_Map(rows[row], values))) if with_maps else None
    whole = predictor.measure(dataset.subset(np.arange(rows.start, rows.stop)), take_map)
    start = 0
    for features in row_pieces(whole.features):
        own = slice(start, start + len(features))
        distances = None if whole.distances is None else whole.distances[own]
        pieces.append(Measurements(features, whole.scores[own], distances))
        start = own.stop
    return pieces
