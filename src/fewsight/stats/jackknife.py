"""Intervals for statistics of per-image values whose units are the independent items."""

from collections.abc import Callable

import numpy as np
from scipy import special

from fewsight.stats.intervals import Interval

_MOST_BLOCKS = 200


def jackknife_interval(
    statistic: Callable[[np.ndarray], float], groups: np.ndarray
) -> tuple[Interval, float] | None:
    """Student's 95% interval and two-sided p against 0, from leaving out one unit at a time.

    ``statistic`` takes a mask [n] of the images to use. ``groups`` is [n], or [n, sources] where an image is
    made from several, and it is left out with any of them. ``None`` where there are too few units.
    """
    blocks = np.unique(groups, return_inverse=True)[1].reshape(len(groups), -1) % _MOST_BLOCKS
    count = int(blocks.max()) + 1
    kept = [(blocks != block).all(1) for block in range(count)]
    if not all(mask.any() for mask in kept):
        return None
    value = statistic(np.ones(len(groups), dtype=bool))
    left_out = np.array([statistic(mask) for mask in kept])
    if not np.isfinite([value, *left_out]).all():
        return None
    error = float(np.sqrt((count - 1) * left_out.var()))
    reach = error * float(special.stdtrit(count - 1, 0.975))
    p = float(2 * special.stdtr(count - 1, -abs(value) / max(error, 1e-12)))
    return Interval(value, value - reach, value + reach), max(p, 1e-6)
