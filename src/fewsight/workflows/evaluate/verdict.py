"""Says how each encoder stands to the strongest baseline."""

from collections.abc import Collection, Sequence

import numpy as np

from fewsight.core.results import Difference, ResultRow
from fewsight.evaluation.rows import Scored, paired_differences, result_rows, strongest
from fewsight.reporting.tables import VERSUS, difference_unit, interval, metric_name, shown, shown_difference
from fewsight.stats.permutation import holm


def headline_of(results: Sequence[Scored]) -> Scored:
    """Return the one of an encoder's results that its verdict rests on. No score has a say in that."""
    return max(results, key=lambda each: (each.label_fraction, each.protocol == each.held_out.target.head))


def verdict(headlines: Sequence[Scored], baselines: Sequence[Scored]) -> list[str]:
    """Return a sentence for each encoder. The tests are corrected for the number of encoders.

    A baseline counts with its best protocol, which can only make a claim harder to earn.
    """
    rivals = [_rival_of(baselines, headline) for headline in headlines]
    leads = [
        paired_differences(headline, rival)[0] if rival else None
        for headline, rival in zip(headlines, rivals, strict=True)
    ]
    adjusted = holm(np.array([lead.p if lead and lead.p is not None else 0 for lead in leads], float))
    sentences = []
    for headline, rival, lead, p in zip(headlines, rivals, leads, adjusted.tolist(), strict=True):
        row = result_rows(headline)[0]
        sentence = f"{row.encoder} scores {_score(row)} by {row.protocol}"
        guess = f"{headline.held_out.metric.baseline_is} ({shown(row, row.baseline)})"
        if rival is None or lead is None or _is_beaten_by_guessing(rival, row):
            standing = "beats" if row.beats_baseline else "is not shown to beat"
            sentences.append(f"{sentence}, which {standing} the strongest baseline, {guess}.")
            continue
        sentences.append(f"{sentence}, which {_against(rival, lead.model_copy(update={'p_adjusted': p}))}.")
        if not row.beats_baseline:
            sentences.append(f"It is not shown to beat {guess}.")
    return sentences


def suite_verdict(means: Sequence[ResultRow], encoders: Collection[str]) -> str:
    """Quote the best of a suite's ``means`` that is not one of the ``encoders``, if there is any."""
    at_most_labels = max(row.label_fraction for row in means)
    rivals = [
        row
        for row in means
        if row.encoder not in encoders
        and (row.metric, row.label_fraction) == (means[0].metric, at_most_labels)
    ]
    best = max(rivals, key=lambda row: row.gain(row.value or 0), default=None)
    if best is None or best.gain((best.value or 0) - (best.baseline or 0)) < 0:
        guess = shown(means[0], means[0].baseline)
        return f"The strongest baseline is always naming a task's commonest class ({guess})."
    return f"The strongest baseline, {best.encoder} by {best.protocol}, has a mean {_score(best)}."


def _rival_of(baselines: Sequence[Scored], headline: Scored) -> Scored | None:
    rivals = [
        each
        for each in baselines
        if each.encoder != headline.encoder and each.label_fraction == headline.label_fraction
    ]
    return strongest(rivals) if rivals else None


def _is_beaten_by_guessing(rival: Scored, row: ResultRow) -> bool:
    return row.baseline is not None and row.gain(rival.held_out.value() - row.baseline) < 0


def _score(row: ResultRow) -> str:
    return f"{metric_name(row.metric)} {shown(row, row.value)} ({interval(row)})"


def _against(rival: Scored, lead: Difference) -> str:
    return (
        f"{VERSUS[lead.direction]} the strongest baseline, {rival.encoder} by {rival.protocol} at "
        f"{shown(lead, rival.held_out.value())}: {shown_difference(lead, lead.value)}{difference_unit(lead)} "
        f"({interval(lead)})"
    )
