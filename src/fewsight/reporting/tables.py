"""Result rows as cells of text, the same in the terminal and in reports."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fewsight.core.results import Difference, ResultRow

_METRICS = {
    "auc": "AUC",
    "auc_within_folds": "AUC within folds",
    "f1": "macro F1",
    "kappa": "weighted kappa",
    "beyond_sham": "scaled drop beyond the sham's",
    "reclassification_rate": "share reclassified",
}


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def metric_name(metric: str) -> str:
    return _METRICS.get(metric, metric.replace("_", " "))


def percent(value: float | None) -> str:
    return "undefined" if value is None else f"{100 * value:.1f}%"


def points(value: float | None) -> str:
    return "undefined" if value is None else f"{100 * value:+z.1f}"


def p_value(value: float | None) -> str:
    if value is None:
        return ""
    return "<0.0001" if value < 1e-4 else f"{value:.4f}" if value < 0.01 else f"{value:.3f}"


def compact(value: float) -> str:
    """To three digits: 0.002, 24k, 1.5M, 2e13."""
    value = float(f"{value:.3g}")
    for suffix, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= value < 1e12:
            return f"{value / size:g}{suffix}"
    return f"{value:g}".replace("e+", "e")


def interval(row: ResultRow, show: Callable[[float | None], str] = percent) -> str:
    return "" if row.low is None else f"{show(row.low)} to {show(row.high)}"


def _table(rows: Sequence[Any], columns: dict[str, Callable[[Any], str]]) -> TextTable:
    """Columns with nothing to say are left out."""
    cells = {title: [cell(row) for row in rows] for title, cell in columns.items()}
    if set(cells["labels"]) <= {"100%"}:
        del cells["labels"]
    if len(set(cells["data"])) == 1:
        del cells["data"]
    titles = {}
    if len(set(cells["metric"])) == 1:
        metric = cells.pop("metric")[0]
        titles = {"score": metric, "points": f"{metric}, points"}
    kept = {titles.get(title, title): column for title, column in cells.items() if any(column)}
    return TextTable(list(kept), [list(line) for line in zip(*kept.values(), strict=True)])


_WHAT: dict[str, Callable[[ResultRow], str]] = {
    "data": lambda row: row.dataset,
    "protocol": lambda row: row.protocol,
    "labels": lambda row: f"{100 * row.label_fraction:g}%",
    "metric": lambda row: metric_name(row.metric),
}
_TESTS: dict[str, Callable[[ResultRow], str]] = {
    "p": lambda row: p_value(row.p),
    "adjusted p": lambda row: p_value(row.p_adjusted),
    "note": lambda row: row.note,
}


def score_table(rows: Sequence[ResultRow]) -> TextTable:
    scores: dict[str, Callable[[ResultRow], str]] = {
        "score": lambda row: percent(row.value),
        "95% interval": interval,
        "σ": lambda row: "" if row.deviation is None else f"{100 * row.deviation:.2f}",
        "baseline": lambda row: "" if row.baseline is None else percent(row.baseline),
    }
    return _table(rows, {"encoder": lambda row: row.encoder, **_WHAT, **scores, **_TESTS})


def difference_table(rows: Sequence[Difference]) -> TextTable:
    pair: dict[str, Callable[[Difference], str]] = {
        "encoder": lambda row: row.encoder,
        "minus": lambda row: row.reference,
    }
    gains: dict[str, Callable[[ResultRow], str]] = {
        "points": lambda row: points(row.value),
        "95% interval": lambda row: interval(row, points),
    }
    return _table(rows, {**pair, **_WHAT, **gains, **_TESTS})
