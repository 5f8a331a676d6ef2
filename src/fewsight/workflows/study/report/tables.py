"""The tables of a study, the same in the terminal, in files and in the report."""

from collections.abc import Sequence

from fewsight.reporting.tables import TextTable, metric_name
from fewsight.workflows.study.report.means import arm_name
from fewsight.workflows.study.report.panels import GUESS, SHAM, FigureData, Panel, Point
from fewsight.workflows.study.report.wording import (
    EDIT_METRICS,
    as_number,
    column_name,
    shown_value,
    value_name,
)
from fewsight.workflows.study.result import Row

# A grid with fewer of its cells filled than this reads better as a list.
_LEAST_FILLED = 0.55


def with_interval(point: Point, digits: int, is_gain: bool = False, unit: str = "") -> str:
    """Return a point as text, such as ``81.2% (79.0 to 83.1)``. A gain has a sign."""
    form = f"+.{digits}f" if is_gain else f".{digits}f"
    text = f"{point.value:{form}}{unit}"
    return text if point.low is None else f"{text} ({point.low:{form}} to {point.high:{form}})"


def score_tables(view: FigureData) -> list[TextTable]:
    """Tabulate the numbers of a figure, and then its baselines."""

    def cell(panel: Panel, point: Point) -> str:
        parts = [with_interval(point, panel.digits, view.spec.y == "gain"), point.remark]
        if panel.chance_name == SHAM and point.chance is not None:
            parts.append(f"sham {point.chance:.{panel.digits}f}")
        if point.has_fewer_seeds:
            parts.append("1 seed")
        return ", ".join(filter(None, parts))

    lines = {}
    baselines = []
    guesses: dict[tuple[str, str], set[str]] = {}
    for panel in view.panels:
        title = panel.title if len(view.panels) > 1 else ""
        for name, points in panel.series.items():
            lines[_joined(title, name) or panel.unit] = {point.x: cell(panel, point) for point in points}
        baselines += [
            [_joined(title, level.series, level.encoder), with_interval(level.point, panel.digits)]
            for level in panel.levels
        ]
        for point in panel.points:
            if panel.chance_name != SHAM and point.chance is not None:
                guesses.setdefault((point.dataset, panel.unit), set()).add(f"{point.chance:.{panel.digits}f}")
    has_sets, has_units = (len({key[place] for key in guesses}) > 1 for place in (0, 1))
    baselines += [
        [_joined(name if has_sets else "", unit if has_units else "", GUESS), " or ".join(sorted(chances))]
        for (name, unit), chances in guesses.items()
    ]
    tables = [_grid(lines, view.spec.x, view.unit), TextTable(["baseline", view.unit], baselines)]
    return [table for table in tables if table.rows]


def published_table(panel: Panel, column: str) -> TextTable:
    """Tabulate the numbers that a paper gives for a figure."""
    lines = {name: {each.x: f"{each.value:.4g}" for each in points} for name, points in panel.series.items()}
    (corner, *header), rows = _grid(lines, column, panel.unit)
    return TextTable([f"as published: {corner}" if corner else "as published", *header], rows)


def _joined(*names: str) -> str:
    return "; ".join(filter(None, names))


def _grid(lines: dict[str, dict[str, str]], column: str, unit: str) -> TextTable:
    """Lay out each line's cells by their x, turned whichever way is narrower."""
    xs = sorted(dict.fromkeys(x for line in lines.values() for x in line), key=lambda x: as_number(x) or 0)
    names = {x: value_name(column, x) for x in xs}
    if sum(map(len, lines.values())) < _LEAST_FILLED * len(xs) * len(lines):
        rows = [[name, names[x], line[x]] for name, line in lines.items() for x in xs if x in line]
        return TextTable(["", column_name(column), unit], rows)
    if len(xs) < len(lines):
        rows = [[name, *(line.get(x, "") for x in xs)] for name, line in lines.items()]
        return TextTable([column_name(column), *names.values()], rows)
    rows = [[names[x], *(line.get(x, "") for line in lines.values())] for x in xs]
    return TextTable([column_name(column), *lines], rows)


def tuning_table(axes: Sequence[str], rows: Sequence[Row]) -> TextTable:
    """Tabulate the validation score of every candidate that an arm's first seed tried."""
    chosen = {row["cell"] for row in rows if row["part"] == "task"}
    tuning = [row for row in rows if row["part"] == "tuning"]
    first_seeds: dict[str, str] = {}
    lines = []
    for row in tuning:
        name = arm_name(axes, row | {"point": "end"})
        if first_seeds.setdefault(name, row["model_seed"]) == row["model_seed"]:
            lines.append(
                [name, row["tuned"], shown_value(row, "value"), "chosen" if row["cell"] in chosen else ""]
            )
    metrics = " or ".join(dict.fromkeys(metric_name(row["metric"]) for row in tuning))
    return TextTable(["arm", "candidate", metrics, ""], lines)


def sets_table(summary: Sequence[Row]) -> TextTable:
    """Tabulate each test set's size, and what a blind guess scores on it: by accuracy, if it has one."""
    by_dataset: dict[str, Row] = {}
    for row in summary:
        is_wanted = row["dataset"] not in by_dataset or row["metric"] == "accuracy"
        if is_wanted and row["part"] != "leave-one-out" and row["metric"] not in EDIT_METRICS:
            by_dataset[row["dataset"]] = row
    return TextTable(
        ["data", "test images", "blind guess", "by"],
        [
            [name, f"{row['n'] or 0:,.0f}", shown_value(row, "baseline"), metric_name(row["metric"])]
            for name, row in by_dataset.items()
        ],
    )
