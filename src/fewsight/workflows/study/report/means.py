"""Means over seeds, from a study's table alone."""

from collections.abc import Sequence

import numpy as np

from fewsight.core.results import Difference, ResultRow
from fewsight.stats.means import mean_interval
from fewsight.workflows.study.result import COSTS, SCORED, Row

FIGURES = (
    "seeds",
    "value",
    "sd",
    "low",
    "high",
    "baseline",
    "n",
    "p",
    "p_adjusted",
    "versus",
    "gain",
    "gain_sd",
    "gain_low",
    "gain_high",
)
_BOUNDED = ("accuracy", "auc", "f1", "balanced_accuracy", "auc_within_folds", "reclassification_rate")


def summary_columns(axes: Sequence[str]) -> list[str]:
    return ["experiment", *axes, *SCORED, *FIGURES, *COSTS, "tuned", "status", "note"]


def summarise(axes: Sequence[str], rows: Sequence[Row]) -> list[Row]:
    """A row for each score of an arm. Student's interval over seeds adds in quadrature to the test set's."""
    groups: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        if row["source"] == "ours" and row["value"] is not None and row["part"] != "tuning":
            groups.setdefault(tuple(row[name] for name in ("experiment", *axes, *SCORED)), []).append(row)
    return [_over_seeds(group) for group in groups.values()]


def _over_seeds(rows: list[Row]) -> Row:
    def each(name: str) -> list[float]:
        return [row[name] for row in rows if row[name] is not None]

    def estimate(name: str, low: str, high: str) -> tuple[float | None, ...]:
        if not len(values := np.array(each(name))):
            return (None,) * 4
        mean, by_seeds = values.mean(), mean_interval(values).high - values.mean() if len(values) > 1 else 0.0
        below, above = (
            np.hypot(np.mean(each(end)) - mean if each(end) else 0, by_seeds) for end in (low, high)
        )
        ends = np.clip(
            [mean - below, mean + above],
            *((0, 1) if name == "value" and rows[0]["metric"] in _BOUNDED else (None, np.inf)),
        )
        known = ends.tolist() if each(low) or len(values) > 1 else [None, None]
        return float(mean), float(values.std(ddof=1)) if len(values) > 1 else None, *known

    summary = rows[0] | {
        name: float(np.mean(each(name))) if each(name) else None for name in (*COSTS, "baseline")
    }
    summary |= zip(("value", "sd", "low", "high"), estimate("value", "low", "high"), strict=True)
    summary |= zip(
        ("gain", "gain_sd", "gain_low", "gain_high"), estimate("gain", "gain_low", "gain_high"), strict=True
    )
    # Each seed's test is of the same images, so they cannot be pooled; the largest p is shown.
    summary |= {name: max(each(name), default=None) for name in ("p", "p_adjusted")}
    summary["status"] = "stale" if any(row["status"] == "stale" for row in rows) else "done"
    summary["versus"] = max(row["versus"] for row in rows)
    return summary | {"seeds": len(rows), "note": "leak" * any("leak" in row["note"] for row in rows)}


def arm_name(axes: Sequence[str], row: Row) -> str:
    parts = [row["encoder"]] * (row["encoder"] != "trained") + [
        f"{axis}={row[axis]}" for axis in axes if row[axis]
    ]
    parts += [f"at {row['point']}"] * (row["point"] != "end")
    return f"{row['experiment']}: {', '.join(parts) or 'trained'}"


def as_result_rows(axes: Sequence[str], summary: Sequence[Row]) -> tuple[list[ResultRow], list[Difference]]:
    results, differences = [], []
    for row in (row for row in summary if row["part"] != "leave-one-out"):
        shared = {name: row[name] for name in ("dataset", "protocol", "metric", "label_fraction", "n")}
        note = ", ".join(
            filter(
                None,
                (
                    f"{row['seeds']} seed{'s' * (row['seeds'] > 1)}",
                    row["note"],
                    "stale" * (row["status"] == "stale"),
                ),
            )
        )
        shared |= {"encoder": arm_name(axes, row), "note": note}
        results.append(
            ResultRow(
                **shared,
                **{name: row[name] for name in ("value", "low", "high", "baseline", "p", "p_adjusted")},
            )
        )
        if row["gain"] is not None:
            differences.append(
                Difference(
                    **shared,
                    value=row["gain"],
                    low=row["gain_low"],
                    high=row["gain_high"],
                    reference=row["versus"],
                )
            )
    return results, differences
