"""Says in plain words whether training helped, by how much, and how sure that is."""

from collections.abc import Mapping, Sequence

from fewsight.core.results import Difference, ResultRow
from fewsight.reporting.tables import difference_unit, interval, metric_name, shown, shown_difference
from fewsight.targets.base import Target

VERSUS = {"better": "beats", "unclear": "cannot be told apart from", "worse": "is worse than"}
"""The verb for each ``Difference.direction``."""
HELPED = {"better": "Training helped", "unclear": "It is not clear that training helped"}

_PROTOCOL_NAMES = {"knn": "kNN", "attentive": "attentive-probe"}
_FEW_TEST_IMAGES = 50


def training_verdict(
    rows: Sequence[ResultRow], differences: Sequence[Difference], protocol: str, target: Target
) -> str:
    """Compare the trained encoder with its start and with raw pixels, in the target's headline metric."""
    judged = (protocol, target.metrics[0].name)
    scores = {row.encoder: row for row in rows if (row.protocol, row.metric) == judged}
    gains = {
        row.reference: row
        for row in differences
        if row.encoder == "trained" and (row.protocol, row.metric) == judged
    }
    trained = scores["trained"]
    gain = gains["start"]
    opening = HELPED.get(gain.direction, "Training made the encoder worse")
    measure = f"{_PROTOCOL_NAMES.get(protocol, protocol)} {metric_name(trained.metric)}"
    if not trained.higher_is_better:
        measure += " (lower is better)"
    change = shown_difference(gain, gain.value) + difference_unit(gain)
    sentences = [
        f"{opening}: {measure} on {trained.n} test images went from {shown(trained, scores['start'].value)} "
        f"to {shown(trained, trained.value)}, {change} (95% interval {interval(gain)})."
    ]
    if "pixels" in gains:
        versus = VERSUS[gains["pixels"].direction]
        sentences.append(f"That {versus} raw pixels, which score {shown(trained, scores['pixels'].value)}.")
    return " ".join(sentences + cautions(trained, target))


def cautions(row: ResultRow, target: Target) -> list[str]:
    """Return the sentences that should follow a score which says little."""
    sentences = []
    if row.baseline is not None and not row.beats_baseline:
        baseline = "always naming the commonest class"
        if not target.labels_are_names:
            baseline = "the baseline, which knows nothing of the images"
        sentences.append(f"It is not shown to beat {baseline} ({shown(row, row.baseline)}).")
    if (row.n or 0) < _FEW_TEST_IMAGES:
        remedy = "; fewsight compare tests on every labelled image in turn" if target.comparison_heads else ""
        sentences.append(f"So few test images say little{remedy}.")
    return sentences


def label_free_verdict(ranks: Mapping[str, float], width: int) -> str:
    """Say what can be said of a training without labels, from the effective ranks before and after."""
    return (
        "There are no labels to score on, so whether training helped is not known. The features' "
        f"effective rank went from {ranks['start']:.0f} to {ranks['trained']:.0f} of {width}; a rank near 1 "
        "would mean collapse, but a high one proves nothing. Look at the report's neighbours, "
        "or add a few labels with --labelled."
    )
