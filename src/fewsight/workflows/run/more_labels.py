"""Whether more labels would help, judged by what the second half of them brought."""

from typing import NamedTuple

from fewsight.data.batches import more_of_what
from fewsight.evaluation.held_out import Evidence, weigh
from fewsight.reporting.tables import difference_unit, metric_name, shown_difference
from fewsight.stats.metric import Metric
from fewsight.workflows.run.tried import SearchResult

_SMALL_GAIN = 0.02
"""Of a metric that is shown as a percentage."""
_MOST_OF_THE_LABELS = 0.6
_FEW_GROUPS = 20


class MoreLabels(NamedTuple):
    """One finding, for two readers."""

    answer: str
    """For the first screen."""
    outlook: str
    """For those who know the candidates. It may be empty."""


def with_more_labels(search: SearchResult) -> MoreLabels:
    """Say what more labels would bring, and where to take them if the groups are few."""
    answer, outlook = _measured(search)
    labelled = search.context.data.labelled
    more = more_of_what(labelled) if len(labelled) else None
    if more and (count := len(set(labelled.group_ids().tolist()))) < _FEW_GROUPS:
        advice = f"Above all, add more {more}: it learned from only {count}."
        return MoreLabels(f"{answer} {advice}", f"{outlook} {advice}".strip())
    return MoreLabels(answer, outlook)


def _measured(search: SearchResult) -> MoreLabels:
    """Score a head on half of the labels, where that is possible, and say what the other half brought."""
    resources = search.resources
    if not resources.labelled:
        gain = "ten images of each class would let candidates be compared, and give a classifier."
        return MoreLabels(f"Yes: {gain}", f"More labels: {gain}")
    if resources.is_short:
        return MoreLabels("That cannot be told: the budget left no time to measure it.", "")
    # Features that were trained on every label cannot show what half of the labels would give.
    tried = search.winner if search.winner.fitted.head is None else search.incumbent
    if tried is None or tried.validation is None:
        return MoreLabels(
            "That cannot be told: every model that was tried had already learned from all the labels.",
            "More labels: not measured, because every candidate was trained on all of them.",
        )
    labels = tried.validation.labels
    sample_size = labels if resources.validation else resources.screening_labels
    halved = search.validator.validate(tried.fitted, sample_size, share=0.5)
    evidence = weigh(tried.held_out, halved.held_out)
    metric = tried.held_out.metric
    return MoreLabels(
        plain_answer(evidence, metric, labels, resources.labelled, is_of_winner=tried is search.winner),
        f"More labels: with {tried.name}, going from half of its {labels} labels to all changed its "
        f"{_change(evidence, metric)}. Doubling them again usually brings a little less.",
    )


def plain_answer(evidence: Evidence, metric: Metric, labels: int, available: int, is_of_winner: bool) -> str:
    """Say whether more labels would help, from the ``evidence`` for so many ``labels`` over half of them."""
    least, most = sorted(map(metric.gain, (evidence.difference.low, evidence.difference.high)))
    subject = "its" if is_of_winner else "a simpler model's"
    measured = f"Going from half of {labels:,} labels to all changed {subject} {_change(evidence, metric)}"
    if metric.shown_as == "percent" and most < _SMALL_GAIN:
        return f"Probably not much. {measured}."
    if labels < _MOST_OF_THE_LABELS * available:
        return f"That cannot be told, as it was measured on only some of your labels. {measured}."
    if least > 0:
        return f"Probably yes. {measured}. Doubling them again usually brings a little less."
    if evidence.is_better:
        return f"Probably, but it is not clear by how much. {measured}, and made its answers surer."
    return f"That cannot be told from these images. {measured}, which may be a gain or none."


def _change(evidence: Evidence, metric: Metric) -> str:
    value, low, high = (shown_difference(metric, each) for each in evidence.difference)
    return f"{metric_name(metric.name)} by {value}{difference_unit(metric)} (95% interval {low} to {high})"
