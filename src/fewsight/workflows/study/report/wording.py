"""A study's columns and values, as a reader would say them."""

import math
from collections.abc import Sequence
from typing import Any

from fewsight.core.messages import examples
from fewsight.reporting.tables import compact, metric_name, percent
from fewsight.workflows.study.result import COSTS, MARGIN_METRICS, Row

_COLUMNS = {
    "subset": "pretraining images",
    "unique": "different images seen",
    "exposures": "images seen, repeats included",
    "repetitions": "times each image was seen",
    "label_fraction": "share of the labels",
    "vendi": "Vendi score",
    "flops": "training FLOPs",
    "proxy_cost": "cost proxy",
    "seconds": "training time, s",
    "step": "steps",
    "epoch": "epochs",
    "dataset": "data",
    "optim.lr": "learning rate",
}
_COUNTS = ("subset", "views.local_crops")
_PROTOCOLS = {
    "knn": "kNN",
    "head": "own head",
    "linear-sgd": "SGD linear",
    "svm": "SVM",
    "xgboost": "XGBoost",
}
_MANNERS = {"knn": "by kNN", "head": "by the network's own head"}
EDIT_METRICS = (*MARGIN_METRICS, "reclassification_rate")


def is_percent(row: Row) -> bool:
    """Return whether the row's metric is shown as a percentage."""
    return row["shown_as"] == "percent"


def decimals(rows: Sequence[Row]) -> int:
    """Return how many decimals show these rows' scores: one for percentages, else two or more."""
    if all(map(is_percent, rows)):
        return 1
    largest = max(abs(row["value"]) for row in rows)
    return max(2, 1 - math.floor(math.log10(largest or 1)))


def improvement(row: Row, change: float) -> float:
    """Return a change in the row's metric with the sign that makes an improvement positive."""
    return change if row["higher_is_better"] else -change


def shown_value(row: Row, column: str) -> str:
    """Return one of the row's numbers in the form of its metric, such as ``81.2%`` or ``3.25``."""
    if row[column] is None or is_percent(row):
        return percent(row[column])
    return f"{row[column]:.{decimals([row])}f}"


def as_text(value: Any) -> str:
    """Return a cell of a row as the text by which rows are grouped."""
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def as_number(text: str) -> float | None:
    """Return a text as a number, or ``None`` if it is none."""
    try:
        return float(text)
    except ValueError:
        return None


def column_name(column: str) -> str:
    """Return a column or an axis in words."""
    return _COLUMNS.get(column, column.rpartition(".")[2].replace("_", " "))


def protocol_name(protocol: str) -> str:
    """Return a protocol in words."""
    return _PROTOCOLS.get(protocol, protocol)


def manner(row: Row) -> str:
    """Say how a row was scored. For an edit, the ``protocol`` is the edit."""
    name = protocol_name(row["protocol"])
    if row["metric"] in EDIT_METRICS:
        return f"with the edit “{name}”"
    return _MANNERS.get(row["protocol"], f"by the {name} probe")


def scoring(*rows: Row) -> str:
    """Say on what and how the rows were scored."""
    datasets: dict[str, dict[str, None]] = {}
    for row in rows:
        datasets.setdefault(manner(row), {})[row["dataset"]] = None
    manners: dict[str, list[str]] = {}
    for how, names in datasets.items():
        manners.setdefault(examples(list(names), 4), []).append(how)
    on = "on draws from" if all(row.get("drawn_share") for row in rows) else "on"
    return "; ".join(f"{on} {names} {', '.join(hows)}" for names, hows in manners.items())


def value_name(column: str, text: str) -> str:
    """Return a value of a column in words, or as a short number."""
    if column == "metric":
        return metric_name(text)
    if column == "protocol":
        return protocol_name(text)
    value = as_number(text)
    if value is None or column in ("dataset", "encoder", "experiment"):
        return text
    if column.endswith("label_fraction"):
        return f"{100 * value:g}%"
    if column in COSTS or float(f"{value:.3g}") == value:
        return compact(value)
    # Settings are told apart by their names, so none of their digits may be rounded away.
    return f"{value:,.0f}" if value.is_integer() else text


def label(row: Row, columns: Sequence[str]) -> str:
    """Name a row by its values in ``columns``. A bare number is given its column's name."""
    parts = []
    for column in columns:
        text = as_text(row[column])
        if column in _COUNTS and text:
            parts.append(f"{value_name(column, text)} {column_name(column)}")
        elif as_number(text) is not None or text.lower() in ("true", "false"):
            parts.append(f"{column_name(column)} {value_name(column, text)}")
        elif text:
            parts.append(value_name(column, text))
    return ", ".join(parts)


def duration(seconds: float) -> str:
    """Return a rough length of time, in the largest unit that it holds twice."""
    for unit, length in (("years", 365 * 86400), ("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"
