"""What a threshold for ``--min-recall`` gains, and what it costs, on the images that were scored."""

from collections.abc import Mapping, Sequence
from typing import Any

from fewsight.evaluation.held_out import HeldOut
from fewsight.evaluation.recall import ClassPrecision, ClassRecall, class_precisions, class_recalls
from fewsight.reporting.tables import percent
from fewsight.workflows.run.result import RecallPrice


def recall_prices(
    without: HeldOut, labels: Sequence[Any], wanted: Mapping[int, float], given_up: Sequence[int]
) -> list[RecallPrice]:
    """Return the figures of each favoured class, from the predictions ``without`` any threshold."""
    if not wanted:
        return []
    recalls = {row.label: row.recall for row in class_recalls(without, labels)}
    precisions = {row.label: row.precision for row in class_precisions(without, labels)}
    names = without.target.names
    return [
        RecallPrice(
            label=names[index],
            wanted=recall,
            has_threshold=index not in given_up,
            recall_without=recalls.get(names[index]),
            precision_without=precisions.get(names[index]),
            accuracy_without=without.value(),
        )
        for index, recall in wanted.items()
    ]


def price_sentences(
    prices: Sequence[RecallPrice], recalls: Sequence[ClassRecall], precisions: Sequence[ClassPrecision]
) -> list[str]:
    """Say for each favoured class what was asked and what was found, and last what accuracy it cost."""
    sentences = []
    for price in prices:
        asked = f"Asked to find {price.wanted * 100:g}% of “{price.label}”"
        if not price.has_threshold:
            asked += ", which could not be had and was given up"
        found = next((row for row in recalls if row.label == price.label), None)
        given = next((row for row in precisions if row.label == price.label), None)
        if found is None:
            sentences.append(f"{asked}, it could not be checked, as no such image was scored.")
            continue
        sentences.append(
            f"{asked}, it finds {percent(found.recall)} ({found.low:.0%} to {found.high:.0%}), against "
            f"{percent(price.recall_without)} without any threshold."
        )
        if given is not None and given.precision is not None and price.precision_without is not None:
            sentences.append(
                f"That answer is right {percent(given.precision)} of the time, against "
                f"{percent(price.precision_without)}."
            )
    if prices:
        sentences.append(
            f"Without any threshold its accuracy would be {percent(prices[0].accuracy_without)}."
        )
    return sentences
