"""One answer for each specimen: the mean of its images' scores, judged against its one label."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fewsight.core.messages import counted
from fewsight.core.results import ResultRow
from fewsight.data.dataset import Dataset, joined_by
from fewsight.evaluation.rows import Scored, result_rows, strongest
from fewsight.reporting.tables import interval, metric_name, shown
from fewsight.stats.classification import Accuracy

OF_GROUPS = "one answer for each group"
"""The note of such a row, whose ``n`` counts groups."""


class LevelScores(NamedTuple):
    """A model's score at the level of groups or batches, then its strongest baseline's; and both in words."""

    rows: Sequence[ResultRow] = ()
    sentence: str = ""


def mean_by_group(values: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return [groups, ...]: the mean of ``values`` [n, ...] for each of the ``ids``, which run from 0."""
    sums = np.zeros((ids.max() + 1, *values.shape[1:]))
    np.add.at(sums, ids, values)
    return sums / np.bincount(ids).reshape(-1, *[1] * (values.ndim - 1))


def by_group(scored: Scored, images: Dataset) -> Scored | None:
    """Return a prediction for each group, provided that each has one label and some have several images."""
    if not any(images.groups) or images.target.layer != "pooled" or images.target.reads_patches:
        return None
    ids = joined_by(images.groups)
    firsts = np.unique(ids, return_index=True)[1]
    labels = joined_by(images.label_keys())
    if len(firsts) == len(ids) or (labels != labels[firsts][ids]).any():
        return None
    first, *further = (mean_by_group(scores, ids) for scores in scored.held_out.all_scores)
    held_out = replace(scored.held_out.subset(firsts), scores=first, further_scores=further)
    return replace(scored, held_out=held_out, note=OF_GROUPS, baseline_y=images.y()[firsts])


def group_scores(
    scored: Scored, baselines: Sequence[Scored], images: Dataset, corrected: ResultRow | None = None
) -> LevelScores:
    """Return the score of the groups among the scored ``images``, if they can have one.

    Args:
        corrected: That score, where it has been corrected for the model's having been picked.
    """
    own = by_group(scored, images)
    if own is None:
        return LevelScores()
    rows = [corrected or result_rows(own)[0]]
    if rivals := [each for baseline in baselines if (each := by_group(baseline, images))]:
        rows.append(result_rows(strongest(rivals))[0])
    noun = images.levels.group_noun
    value = shown(rows[0], rows[0].value)
    score = (
        f"it is right on {value} of"
        if _is_accuracy(rows[0])
        else f"its {metric_name(rows[0].metric)} is {value} on"
    )
    opening = f"With one answer for each {noun}{'' if corrected is None else ', and corrected likewise'}"
    return LevelScores(rows, f"{opening}, {score} {counted(rows[0].n or 0, noun)} {in_context(rows)}.")


def in_context(rows: Sequence[ResultRow]) -> str:
    """Return the bracket that follows the first row's score: its interval, a guess, and any baseline."""
    own, *baselines = rows
    guess = "the commonest class" if _is_accuracy(own) else "ignoring the images"
    parts = [f"95% interval {interval(own)}", f"{guess} gets {shown(own, own.baseline)}"]
    parts += [f"the strongest baseline, {row.encoder}, gets {shown(row, row.value)}" for row in baselines]
    return f"({'; '.join(parts)})"


def _is_accuracy(row: ResultRow) -> bool:
    return row.metric == Accuracy.name
