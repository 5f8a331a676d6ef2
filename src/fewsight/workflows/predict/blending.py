"""Joins the scores of overlapping windows into one map, of which only a strip is in memory at a time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fewsight.data.transforms.windows import taper
from fewsight.evaluation.patches.mapping import highest
from fewsight.targets.masks import VOID

_ROWS_AT_ONCE = 64


class ScoredWindow(NamedTuple):
    """A window of a scene, with a score for each class at each pixel."""

    top: int
    left: int
    scores: np.ndarray
    """[C, h, w]"""
    is_absent: np.ndarray | None = None
    """[h, w] where the scene has no data."""


def blended(
    windows: Iterable[ScoredWindow], shape: tuple[int, int], classes: int, side: int
) -> Iterator[np.ndarray]:
    """Yield the whole map from the top, in bands [rows, W] of class indices, with ``VOID`` where none is.

    Args:
        windows: In order of their tops. None is higher than ``side``.
    """
    height, width = shape
    # Row r of the scene lies in row r % side of these.
    totals = np.zeros((classes, side, width), np.float32)
    is_covered = np.zeros((side, width), bool)
    done = 0

    def finish(end: int) -> Iterator[np.ndarray]:
        step = min(_ROWS_AT_ONCE, side)
        for start in range(done, end, step):
            rows = np.arange(start, min(start + step, end)) % side
            yield np.where(is_covered[rows], highest(totals[:, rows]).astype(np.int16), np.int16(VOID))
            totals[:, rows] = 0
            is_covered[rows] = False

    for top, left, scores, is_absent in windows:
        yield from finish(top)
        done = top
        say = np.outer(*map(taper, scores.shape[1:]))
        say = (say if is_absent is None else say * ~is_absent)[: height - top, : width - left]
        rows = (top + np.arange(len(say))) % side
        columns = slice(left, left + say.shape[1])
        totals[:, rows, columns] += scores[:, : len(say), : say.shape[1]] * say
        is_covered[rows, columns] |= say > 0
    yield from finish(height)
