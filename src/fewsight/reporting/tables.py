"""Result rows as cells of text, the same in the terminal and in reports."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from fewsight.core.numbers import MULTIPLIERS
from fewsight.core.results import Difference, ResultRow, ShownAs

_METRIC_NAMES = {
    "auc": "AUC",
    "auroc": "AUROC",
    "mean_iou": "mean IoU",
    "false_alarm_rate": "false-alarm rate",
    "auc_within_folds": "AUC within folds",
    "f1": "macro F1",
    "r2": "R²",
    "kappa": "weighted kappa",
    "beyond_sham": "scaled drop beyond the sham's",
    "reclassification_rate": "share reclassified",
}
_SIGNIFICANT_DIGITS = 3

VERSUS = {"better": "beats", "unclear": "cannot be told apart from", "worse": "is worse than"}
"""The verb for each ``Difference.direction``."""


class TextTable(NamedTuple):
    """A table whose cells are ready to print."""

    header: list[str]
    rows: list[list[str]]


class Showable(Protocol):
    """What says how its values are shown: a result row or a metric."""

    @property
    def shown_as(self) -> ShownAs: ...


def metric_name(metric: str) -> str:
    """Return a metric's stored name as words."""
    return _METRIC_NAMES.get(metric, metric.replace("_", " "))


def shown(row: Showable, value: float | None) -> str:
    """Return a value of the row's metric as text, such as ``81.2%`` or ``3.25``."""
    return percent(value) if row.shown_as == "percent" else number(value)


def shown_difference(row: Showable, value: float | None) -> str:
    """Return a difference in the row's metric as text with a sign, without :func:`difference_unit`."""
    return points(value) if row.shown_as == "percent" else number(value, sign="+")


def difference_unit(row: Showable) -> str:
    """Return what follows a shown difference in a sentence: `` points``, or nothing."""
    return " points" if row.shown_as == "percent" else ""


def percent(value: float | None) -> str:
    """Return a fraction as a percentage."""
    return "undefined" if value is None else f"{100 * value:.1f}%"


def points(value: float | None) -> str:
    """Return a difference of fractions in percentage points, with its sign."""
    return "undefined" if value is None else f"{100 * value:+z.1f}"


def number(value: float | None, sign: str = "") -> str:
    """Return a number to three significant digits, or with all the digits before its point."""
    if value is None or not math.isfinite(value):
        return "undefined"
    if abs(value) < 1e-4:
        return f"{value:{sign}z.{_SIGNIFICANT_DIGITS}g}"
    decimals = max(0, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(value))))
    return f"{value:{sign},.{decimals}f}"


def p_value(value: float | None) -> str:
    """Return a p-value as text, with more digits where it is small."""
    if value is None:
        return ""
    if value < 1e-4:
        return "<0.0001"
    return f"{value:.4f}" if value < 0.01 else f"{value:.3f}"


def compact(value: float) -> str:
    """Return a number to three digits: 0.002, 24k, 1.5M, 2e13."""
    value = float(f"{value:.3g}")
    for suffix, size in MULTIPLIERS.items():
        if size <= value < 1000 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}".replace("e+", "e")


def interval(row: ResultRow, show: Callable[[float | None], str] | None = None) -> str:
    """Return the row's interval as text, by default in the form of its score or of its difference."""
    if row.low is None:
        return ""
    if show is not None:
        return f"{show(row.low)} to {show(row.high)}"
    as_text = shown_difference if isinstance(row, Difference) else shown
    return f"{as_text(row, row.low)} to {as_text(row, row.high)}"


def score_table(rows: Sequence[ResultRow]) -> TextTable:
    """Return scores with their intervals and baselines."""
    columns: dict[str, Callable[[ResultRow], str]] = {
        "encoder": lambda row: row.encoder,
        **_SUBJECT_COLUMNS,
        "score": lambda row: shown(row, row.value),
        "95% interval": interval,
        "σ": _deviation,
        "baseline": lambda row: "" if row.baseline is None else shown(row, row.baseline),
        **_TEST_COLUMNS,
    }
    return _table(rows, columns)


def difference_table(rows: Sequence[Difference]) -> TextTable:
    """Return paired differences with their intervals."""
    are_points = all(row.shown_as == "percent" for row in rows)

    def difference(row: Difference) -> str:
        unit = "" if are_points else difference_unit(row)
        return shown_difference(row, row.value) + unit

    columns: dict[str, Callable[[Difference], str]] = {
        "encoder": lambda row: row.encoder,
        "minus": lambda row: row.reference,
        **_SUBJECT_COLUMNS,
        "points" if are_points else "difference": difference,
        "95% interval": interval,
        **_TEST_COLUMNS,
    }
    return _table(rows, columns)


def metric_with_direction(row: ResultRow) -> str:
    """Return the name of a row's metric, and say so where lower is better."""
    name = metric_name(row.metric)
    return name if row.higher_is_better else f"{name} (lower is better)"


def _deviation(row: ResultRow) -> str:
    if row.deviation is None:
        return ""
    return f"{100 * row.deviation:.2f}" if row.shown_as == "percent" else number(row.deviation)


_SUBJECT_COLUMNS: dict[str, Callable[[ResultRow], str]] = {
    "data": lambda row: row.dataset,
    "protocol": lambda row: row.protocol,
    "labels": lambda row: f"{100 * row.label_fraction:g}%",
    "metric": metric_with_direction,
}
_TEST_COLUMNS: dict[str, Callable[[ResultRow], str]] = {
    "p": lambda row: p_value(row.p),
    "adjusted p": lambda row: p_value(row.p_adjusted),
    "note": lambda row: row.note,
}


def _table(rows: Sequence[Any], columns: dict[str, Callable[[Any], str]]) -> TextTable:
    """Return the table of these columns, without those that have nothing to say."""
    cells = {title: [cell(row) for row in rows] for title, cell in columns.items()}
    if set(cells["labels"]) <= {"100%"}:
        del cells["labels"]
    if len(set(cells["data"])) == 1:
        del cells["data"]
    titles = {}
    if len(set(cells["metric"])) == 1:
        metric = cells.pop("metric")[0]
        titles = {"score": metric, "points": f"{metric}, points", "difference": f"{metric}, difference"}
    kept = {titles.get(title, title): column for title, column in cells.items() if any(column)}
    return TextTable(list(kept), [list(line) for line in zip(*kept.values(), strict=True)])
