"""The tables of a study, the same in the terminal, in files and in the report."""

from collections.abc import Sequence

from fewsight.reporting.tables import TextTable, percent
from fewsight.workflows.study.report.means import arm_name
from fewsight.workflows.study.report.panels import GUESS, SHAM, FigureData, Panel, Point
from fewsight.workflows.study.report.wording import as_number, column_name, value_name
from fewsight.workflows.study.result import Row

# A grid with fewer of its cells filled than this reads better as a list.
_LEAST_FILLED = 0.55


def with_interval(point: Point, digits: int, is_gain: bool = False, unit: str = "") -> str:
    show = f"{{:{'+' * is_gain}.{digits}f}}".format
    between = "" if point.low is None else f" ({show(point.low)} to {show(point.high)})"
    return f"{show(point.value)}{unit}{between}"


def score_tables(view: FigureData) -> list[TextTable]:
    """The numbers of a figure, and then its baselines."""

    def cell(panel: Panel, point: Point) -> str:
        parts = [with_interval(point, panel.digits, view.spec.y == "gain"), point.remark]
        if panel.floor_name == SHAM and point.floor is not None:
            parts.append(f"sham {point.floor:.{panel.digits}f}")
        return ", ".join(filter(None, [*parts, "1 seed" * point.has_fewer_seeds]))

    lines, baselines, guesses = {}, [], dict[str, set[str]]()
    for panel in view.panels:
        title = panel.title * (len(view.panels) > 1)
        for name, points in panel.series.items():
            lines[_joined(title, name) or panel.unit] = {point.x: cell(panel, point) for point in points}
        baselines += [
            [_joined(title, level.series, level.encoder), with_interval(level.point, panel.digits)]
            for level in panel.levels
        ]
        for point in panel.points:
            if panel.floor_name != SHAM and point.floor is not None:
                guesses.setdefault(point.dataset, set()).add(f"{point.floor:.{panel.digits}f}")
    baselines += [
        [_joined(name * (len(guesses) > 1), GUESS), " or ".join(sorted(floors))]
        for name, floors in guesses.items()
    ]
    tables = [_grid(lines, view.spec.x, view.unit), TextTable(["baseline", view.unit], baselines)]
    return [table for table in tables if table.rows]


def published_table(panel: Panel, column: str) -> TextTable:
    lines = {name: {each.x: f"{each.value:.4g}" for each in points} for name, points in panel.series.items()}
    (corner, *header), rows = _grid(lines, column, panel.unit)
    return TextTable([f"as published{f': {corner}' * bool(corner)}", *header], rows)


def _joined(*names: str) -> str:
    return "; ".join(filter(None, names))


def _grid(lines: dict[str, dict[str, str]], column: str, unit: str) -> TextTable:
    """Each line's cells by their x, turned whichever way is narrower."""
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
    chosen = {row["cell"] for row in rows if row["part"] == "task"}
    firsts: dict[str, str] = {}
    lines = []
    for row in (row for row in rows if row["part"] == "tuning"):
        name = arm_name(axes, row | {"point": "end"})
        if firsts.setdefault(name, row["model_seed"]) == row["model_seed"]:
            lines.append([name, row["tuned"], percent(row["value"]), "chosen" * (row["cell"] in chosen)])
    return TextTable(["arm", "candidate", "validation accuracy", ""], lines)


def sets_table(summary: Sequence[Row]) -> TextTable:
    rates = {
        row["dataset"]: row
        for row in summary
        if row["metric"] == "accuracy" and row["part"] != "leave-one-out"
    }
    return TextTable(
        ["data", "test images", "blind guess"],
        [[name, f"{row['n'] or 0:,.0f}", percent(row["baseline"])] for name, row in rates.items()],
    )
