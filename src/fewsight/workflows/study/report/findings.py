"""What each experiment of a study found on its main score, in plain words."""

from collections.abc import Sequence

from fewsight.core.wording import counted, examples
from fewsight.reporting.tables import metric_name, p_value
from fewsight.workflows.study.report.panels import rival_name, score_point
from fewsight.workflows.study.report.tables import with_interval
from fewsight.workflows.study.report.wording import is_percent, label, scoring
from fewsight.workflows.study.result import Row

_MOST_NAMED = 3


def findings(axes: Sequence[str], summary: Sequence[Row]) -> dict[str, str]:
    """By experiment."""
    ends: dict[str, list[Row]] = {}
    for row in (row for row in summary if row["point"] == "end"):
        ends.setdefault(row["experiment"], []).append(row)
    return {name: _finding(axes, _main_rows(rows)) for name, rows in ends.items()}


def _main_rows(rows: list[Row]) -> list[Row]:
    """Those of the first score that the experiment lists, or of its suite's mean, with the most labels."""
    first = next((row for row in rows if row["encoder"] == "trained"), rows[0])
    if first["category"] or any(row["part"] == "suite" and row["headline"] == "True" for row in rows):
        first = next((row for row in rows if row["part"] == "suite"), first)
    # Unscaled margins of different encoders are not comparable.
    first = next((row for row in rows if row["metric"] == "beyond_sham"), first)
    alike = [row for row in rows if all(row[key] == first[key] for key in ("dataset", "protocol", "metric"))]
    most = max(row["label_fraction"] or 0 for row in alike)
    return [row for row in alike if (row["label_fraction"] or 0) == most]


def _finding(axes: Sequence[str], rows: list[Row]) -> str:
    arms = [row for row in rows if row["encoder"] == "trained"] or rows
    columns = [name for name in ("encoder", *axes) if len({row[name] for row in arms}) > 1]
    best = max(arms, key=lambda row: row["value"])
    what = f"{metric_name(best['metric'])} {scoring(best)}"
    sentences = [
        f"The highest {what} is {_score(best)}, for “{label(best, columns)}”."
        if columns
        else f"The {what} is {_score(best)}."
    ]
    if best["p_adjusted"] is not None:
        sentences.append(f"Its adjusted p is {p_value(best['p_adjusted'])}.")
    baselines = [f"{row['encoder']} {_score(row)}" for row in rows if row not in arms]
    if (floor := score_point(best, "value").floor) is not None and is_percent(best["metric"]):
        baselines.append(f"blind guess {floor:.1f}%")
    if baselines:
        sentences.append(f"Baseline{'s' * (len(baselines) > 1)}: {', '.join(baselines)}.")
    if paired := [row for row in arms if row["gain_low"] is not None]:
        sentences.append(_paired(paired, columns))
    if lone := sum(row["seeds"] == 1 for row in arms):
        subject = "There is" if lone == len(arms) else "Some arms have"
        sentences.append(f"{subject} only one seed, whose luck the intervals leave out.")
    if any(row["note"] == "leak" for row in arms):
        sentences.append("Some encoders saw test images in training, so their scores are too high.")
    if any(row["status"] == "stale" for row in arms):
        sentences.append("Some scores are stale: their settings, data or code have changed since.")
    return " ".join(sentences)


def _score(row: Row) -> str:
    point = score_point(row, "value")
    return with_interval(point, 1, unit="%") if is_percent(row["metric"]) else with_interval(point, 2)


def _paired(rows: list[Row], columns: Sequence[str]) -> str:
    def listed(found: list[Row]) -> str:
        named = [
            f"“{label(row, columns)}” by {with_interval(score_point(row, 'gain'), 1, True, ' points')}"
            for row in sorted(found, key=lambda row: -abs(row["gain"]))
        ]
        return examples(named, _MOST_NAMED, "; ")

    sides = {
        "Ahead": [row for row in rows if row["gain_low"] > 0],
        "Behind": [row for row in rows if row["gain_high"] < 0],
    }
    opening, count = f"Against “{rival_name(rows[0])}”, all else equal", sum(map(len, sides.values()))
    if not count:
        return f"{opening}, no arm is clearly ahead or behind."
    opening += f", {count} of {counted(len(rows), 'arm')} differ{'s' * (count == 1)}."
    return " ".join([opening, *(f"{side}: {listed(found)}." for side, found in sides.items() if found)])
