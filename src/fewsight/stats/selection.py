"""Correcting the best of several scores for having been picked."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fewsight.stats.score_intervals import FOLD_DEPENDENCE, Estimate


def corrected_for_selection(
    criteria: Sequence[Estimate], scores: Sequence[Estimate], winner: int
) -> Estimate:
    """The score to expect from the candidate with the highest criterion.

    Each bootstrap draw splits the evidence in two: the estimates plus the draw's noise, and the
    estimates minus it, which are uncorrelated. The pick is made on the first and scored on the second.
    This is bootstrap bias-corrected cross-validation (Tsamardinos and others, "Bootstrapping the
    out-of-sample predictions"), with the noise widened for the dependence between folds. A clear
    winner loses nothing; the luckiest of equals falls back to their mean.
    """
    stretch = np.sqrt(FOLD_DEPENDENCE)

    def halves(estimates: Sequence[Estimate], sign: int) -> np.ndarray:
        return np.stack([estimate.value + sign * stretch * estimate.noise for estimate in estimates])

    picks = halves(criteria, +1).argmax(0)
    expected = float(halves(scores, -1)[picks, np.arange(len(picks))].mean())
    own = scores[winner]
    # The winner may have deserved its score, so only the lower limit moves down.
    return replace(own, value=float(np.clip(expected, own.minimum, own.value)), lowest_high=own.limits()[1])
