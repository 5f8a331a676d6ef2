"""A study's columns and values, as a reader would say them."""

from collections.abc import Sequence
from typing import Any

from fewsight.core.wording import examples
from fewsight.reporting.tables import compact, metric_name
from fewsight.workflows.study.result import COSTS, Row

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
_PROTOCOLS = {"knn": "kNN", "head": "own head", "linear-sgd": "SGD linear", "svm": "SVM"}
_NOT_PERCENT = ("margin_drop", "scaled_margin_drop", "beyond_sham")
EDIT_METRICS = (*_NOT_PERCENT, "reclassification_rate")


def is_percent(metric: object) -> bool:
    return metric not in _NOT_PERCENT


def as_text(value: Any) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def as_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def column_name(column: str) -> str:
    return _COLUMNS.get(column, column.rpartition(".")[2].replace("_", " "))


def protocol_name(protocol: str) -> str:
    return _PROTOCOLS.get(protocol, protocol)


def scoring(*rows: Row) -> str:
    """On what and how the rows were scored. For an edit, the ``protocol`` is the edit."""
    sets: dict[str, dict[str, None]] = {}
    for row in rows:
        name = protocol_name(row["protocol"])
        manner = {"kNN": "by kNN", "own head": "by the network's own head"}.get(name, f"by the {name} probe")
        manner = f"with the edit “{name}”" if row["metric"] in EDIT_METRICS else manner
        sets.setdefault(manner, {})[row["dataset"]] = None
    return "; ".join(f"on {examples(list(names), 4)} {manner}" for manner, names in sets.items())


def value_name(column: str, text: str) -> str:
    if column in ("metric", "protocol"):
        return metric_name(text) if column == "metric" else protocol_name(text)
    if (value := as_number(text)) is None or column in ("dataset", "encoder", "experiment"):
        return text
    if column.endswith("label_fraction"):
        return f"{100 * value:g}%"
    if column in COSTS or float(f"{value:.3g}") == value:
        return compact(value)
    # Settings are told apart by their names, so none of their digits may be rounded away.
    return f"{value:,.0f}" if value.is_integer() else text


def label(row: Row, columns: Sequence[str]) -> str:
    """What sets ``row`` apart in ``columns``. A bare number is given its column's name."""
    parts = []
    for column in columns:
        text = as_text(row[column])
        if column == "subset" and text:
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
