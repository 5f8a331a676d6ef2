"""The finding of ``compare`` in words and in tables, the same in the terminal and in the report."""

from collections.abc import Sequence

from fewsight.core.results import ResultRow
from fewsight.evaluation.ranking import Verdict
from fewsight.reporting.tables import TextTable, metric_name, p_value, percent
from fewsight.workflows.compare.result import Choice, CompareResult

_MAIN_METRICS = ("auc", "accuracy", "balanced_accuracy", "f1", "kappa")
_PERCENTAGES = ("accuracy", "balanced_accuracy")


def summarise(verdict: Verdict, chosen: Choice, p: float | None, images: int, was_picked: bool) -> str:
    """Put the verdict into a few sentences.

    Args:
        p: The chosen encoder's smallest adjusted p.
        was_picked: Whether it was chosen among several encoders or probes.
    """
    rows = {row.metric: row for row in chosen.results}
    accuracy = rows["accuracy"]
    best = f"{chosen.encoder} with the {chosen.probe} probe"
    subject = "Corrected for having been picked, it" if was_picked else "It"
    scores = (
        f"{subject} scores AUC {_with_interval(rows['auc'])} and accuracy {_with_interval(accuracy)}, where "
        f"always guessing the largest class gives {percent(accuracy.baseline)}."
    )
    like_luck = f"the top score, that of {best}, cannot be told from luck (adjusted p = {p_value(p)})."
    if verdict == "too few":
        return (
            f"The data are too few to say: on these {images:,} images {like_luck} {scores} "
            "Label more images, above all of the smallest class."
        )
    if verdict == "no signal":
        return f"No encoder sees these labels: {like_luck} {scores} Check the labels, or try other encoders."
    if verdict == "untested":
        opening = f"The top score is that of {best}, but too few permutations were run to rule out luck."
    else:
        opening = f"Use {best}. It beats shuffled labels (adjusted p = {p_value(p)})."
    sentences = [opening, scores]
    if (accuracy.low or 0) <= (accuracy.baseline or 0):
        sentences.append("Its accuracy is not clearly above that guess.")
    if chosen.indistinguishable:
        sentences.append(f"These data cannot tell it apart from {_listed(chosen.indistinguishable, 'or')}.")
    if chosen.behind:
        sentences.append(f"It is clearly ahead of {_listed(chosen.behind, 'and')}.")
    return " ".join(sentences)


def probe_table(result: CompareResult, probe: str, metrics: Sequence[str] = _MAIN_METRICS) -> TextTable:
    """Tabulate one probe's scores: a line for each encoder, best first, and a line for the baseline."""
    rows = {(row.encoder, row.metric): row for row in result.results if row.protocol == probe}
    aucs = [row for row in rows.values() if row.metric == "auc"]
    aucs.sort(key=lambda row: -(row.value or 0))
    scored = {metric for _, metric in rows}
    metrics = [metric for metric in metrics if metric in scored]
    shows_tests = "auc" in metrics and any(auc.p for auc in aucs)

    header = ["encoder", *map(metric_name, metrics)]
    lines = []
    for auc in aucs:
        line = [auc.encoder]
        for metric in metrics:
            row = rows.get((auc.encoder, metric))
            line.append("" if row is None else _with_interval(row))
        if shows_tests:
            line += [p_value(auc.p), p_value(auc.p_adjusted)]
        lines.append(line)

    baselines = ["baseline"]
    for metric in metrics:
        # An AUC's own baseline is its mean under shuffled labels, which differs between encoders.
        baseline = 0.5 if metric.startswith("auc") else rows[aucs[0].encoder, metric].baseline
        baselines.append(_number(metric, baseline))
    if shows_tests:
        header += ["p", "adjusted p"]
        baselines += ["", ""]
    return TextTable(header, [*lines, baselines])


def probe_caption(result: CompareResult, probe: str) -> str:
    """Name the probe and its permutation test, for the title of its table."""
    if probe not in result.p_floor:
        return f"{probe} probe, no permutation test"
    floor = p_value(result.p_floor[probe])
    return f"{probe} probe, {result.permutations[probe]:,} permutations (p cannot go below {floor})"


def gaps_table(result: CompareResult, probe: str, only: str | None = None) -> TextTable:
    """Tabulate the paired differences in AUC and accuracy; with ``only``, those that involve that encoder."""
    cells: dict[tuple[str, str], list[str]] = {}
    for row in result.differences:
        if row.protocol != probe or only not in (None, row.encoder, row.reference):
            continue
        form = "+.1%" if row.metric in _PERCENTAGES else "+.3f"
        difference = f"{row.value:{form}} ({row.low:{form}} to {row.high:{form}})"
        cells.setdefault((row.encoder, row.reference), []).extend([difference, p_value(row.p_adjusted)])
    header = ["encoder", "minus", "AUC", "adjusted p", "accuracy", "adjusted p"]
    return TextTable(header, [[*pair, *line] for pair, line in cells.items()])


def _listed(names: list[str], conjunction: str) -> str:
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"


def _number(metric: str, value: float | None) -> str:
    return percent(value) if metric in _PERCENTAGES or value is None else f"{value:.3f}"


def _with_interval(row: ResultRow) -> str:
    value = _number(row.metric, row.value)
    if row.low is None or row.high is None:
        return value
    form = ".0%" if row.metric in _PERCENTAGES else ".2f"
    return f"{value} ({row.low:{form}} to {row.high:{form}})"
