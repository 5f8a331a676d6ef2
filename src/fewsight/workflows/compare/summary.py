"""The finding of ``compare``, in plain words.

The tables of ``compare``, the same in the terminal and in the report.
"""

from collections.abc import Sequence

from fewsight.core.results import ResultRow
from fewsight.reporting.tables import TextTable, metric_name, p_value, percent
from fewsight.workflows.compare.result import Choice, CompareResult, Verdict


def summarise(verdict: Verdict, chosen: Choice | None, p: float | None, images: int, picked: bool) -> str:
    """``p`` is the chosen encoder's smallest adjusted p; ``picked`` says whether it had rivals."""
    if chosen is None:
        return "Only noise was scored, which shows what chance can do on these labels. Name an encoder too."
    rows = {row.metric: row for row in chosen.results}
    accuracy, best = rows["accuracy"], f"{chosen.encoder} with the {chosen.probe} probe"
    scores = (
        f"{'Corrected for having been picked, it' if picked else 'It'} scores AUC "
        f"{with_interval(rows['auc'])} and accuracy {with_interval(accuracy)}, where always guessing the "
        f"largest class gives {percent(accuracy.baseline)}."
    )
    if verdict in ("too few", "no signal"):
        opening = (
            f"The data are too few to say: on these {images:,} images"
            if verdict == "too few"
            else "No encoder sees these labels:"
        )
        advice = (
            "Label more images, above all of the smallest class."
            if verdict == "too few"
            else "Check the labels, or try other encoders."
        )
        return (
            f"{opening} the top score, that of {best}, cannot be told from luck (adjusted p = {p_value(p)}). "
            f"{scores} {advice}"
        )
    if verdict == "untested":
        sentences = [
            f"The top score is that of {best}, but too few permutations were run to rule out luck.",
            scores,
        ]
    else:
        sentences = [f"Use {best}.", f"It beats shuffled labels (adjusted p = {p_value(p)}).", scores]
    if (accuracy.low or 0) <= (accuracy.baseline or 0):
        sentences.append("Its accuracy is not clearly above that guess.")
    if chosen.indistinguishable:
        sentences.append(f"These data cannot tell it apart from {_listed(chosen.indistinguishable, 'or')}.")
    if chosen.behind:
        sentences.append(f"It is clearly ahead of {_listed(chosen.behind, 'and')}.")
    return " ".join(sentences)


def _listed(names: list[str], last: str) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {last} {names[-1]}"


_PERCENTAGES = ("accuracy", "balanced_accuracy")


def number(metric: str, value: float | None) -> str:
    return percent(value) if metric in _PERCENTAGES or value is None else f"{value:.3f}"


def with_interval(row: ResultRow) -> str:
    if row.low is None or row.high is None:
        return number(row.metric, row.value)
    limits = "{:.0%} to {:.0%}" if row.metric in _PERCENTAGES else "{:.2f} to {:.2f}"
    return f"{number(row.metric, row.value)} ({limits.format(row.low, row.high)})"


def probe_table(result: CompareResult, probe: str, metrics: Sequence[str]) -> TextTable:
    """One line an encoder, best first, above a line for guessing."""
    cells = {(row.encoder, row.metric): row for row in result.results if row.protocol == probe}
    names = sorted(
        dict.fromkeys(name for name, _ in cells), key=lambda name: -(cells[name, "auc"].value or 0)
    )
    shown = [metric for metric in metrics if any((name, metric) in cells for name in names)]
    header = ["encoder", *map(metric_name, shown)]
    lines = [
        [name, *(with_interval(cells[name, m]) if (name, m) in cells else "" for m in shown)]
        for name in names
    ]
    guesses = (0.5 if metric.startswith("auc") else cells[names[0], metric].baseline for metric in shown)
    lines.append(["best blind guess", *map(number, shown, guesses)])
    if "auc" in shown and any(cells[name, "auc"].p for name in names):
        header += ["p", "adjusted p"]
        for line, name in zip(lines, names, strict=False):
            line += [p_value(cells[name, "auc"].p), p_value(cells[name, "auc"].p_adjusted)]
        lines[-1] += ["", ""]
    return TextTable(header, lines)


def probe_caption(result: CompareResult, probe: str) -> str:
    if probe not in result.p_floor:
        return f"{probe} probe, no permutation test"
    floor = p_value(result.p_floor[probe])
    return f"{probe} probe, {result.permutations[probe]:,} permutations (p cannot go below {floor})"


def gaps_table(result: CompareResult, probe: str, only: str | None = None) -> TextTable:
    """Paired differences in AUC and accuracy; with ``only``, those that involve this encoder."""
    pairs: dict[tuple[str, str], list[str]] = {}
    for row in result.differences:
        if row.protocol == probe and only in (None, row.encoder, row.reference):
            gap = "{:+.3f} ({:+.3f} to {:+.3f})" if row.metric == "auc" else "{:+.1%} ({:+.1%} to {:+.1%})"
            cells = [gap.format(row.value, row.low, row.high), p_value(row.p_adjusted)]
            pairs.setdefault((row.encoder, row.reference), []).extend(cells)
    header = ["encoder", "minus", "AUC", "adjusted p", "accuracy", "adjusted p"]
    return TextTable(header, [[*pair, *cells] for pair, cells in pairs.items()])
