"""The numbers of one figure, arranged in panels and series, and as a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fewsight.core.study_record import COSTS, SCORED, FigureSpec, Row
from fewsight.reporting.tables import TextTable, p_value

_NOT_PERCENT = ("margin_drop", "scaled_margin_drop", "beyond_sham")
_MOST_COLUMNS = 8


class Point(NamedTuple):
    x: str
    """Empty for a baseline, which holds at every x."""
    value: float
    low: float | None
    high: float | None
    remark: str = ""


def is_percent(metric: object) -> bool:
    return metric not in _NOT_PERCENT


def _text(value: Any) -> str:
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class View:
    spec: FigureSpec
    panels: dict[str, dict[str, list[Point]]]
    published: dict[str, list[Point]]
    unit: str
    caption: str

    @classmethod
    def of(
        cls, spec: FigureSpec, axes: Sequence[str], summary: Sequence[Row], published: Sequence[Row]
    ) -> "View":
        rows = [row for row in summary if _is_shown(spec, axes, row)]
        scale = 100 if is_percent(rows[0]["metric"] if rows else spec.where.get("metric")) else 1
        series = [*spec.series, *_what_else_differs(spec, axes, rows)]
        panels: dict[str, dict[str, list[Point]]] = {}
        levelled = [row for row in rows if _is_level(spec, axes, row)]
        for row in (row for row in rows if row not in levelled):
            panels.setdefault(_label(row, spec.panels, axes), {}).setdefault(
                _label(row, series, axes), []
            ).append(_point(spec, row, scale, _text(row[spec.x])))
        for row in levelled:
            for title, panel in panels.items():
                if any(
                    _label(other, spec.panels, axes) == title
                    and _stands_beside(row, other, [*spec.panels, "dataset"])
                    for other in rows
                    if other not in levelled
                ):
                    name = ", ".join(
                        filter(
                            None,
                            [
                                row["encoder"],
                                _label(
                                    row,
                                    [
                                        c
                                        for c in series
                                        if c != "encoder" and not (c == "protocol" and row[c] == "head")
                                    ],
                                    axes,
                                ),
                            ],
                        )
                    )
                    panel[name] = [_point(spec, row, scale, "")]
        theirs: dict[str, list[Point]] = {}
        for row in (row for row in published if row["experiment"] == spec.name):
            theirs.setdefault(row["encoder"], []).append(
                Point(row["point"], scale * row["value"], None, None)
            )
        metric = rows[0]["metric"].replace("_", " ") if rows else "score"
        unit = (
            f"gain over {rows[0]['versus']}, points"
            if spec.y == "gain" and rows
            else f"{metric}{', %' * (scale == 100)}"
        )
        seeds = sorted({row["seeds"] for row in rows})
        counts = f"{' or '.join(map(str, seeds))} seed{'s' * (seeds != [1])}"
        caption = f"Means over {counts}, with 95% intervals for the seeds and the test images together."
        return cls(spec, panels, theirs, unit, caption if rows else "No finished cell has these scores.")

    def table(self) -> TextTable:
        def cell(point: Point) -> str:
            sign, digits = (
                "+" * (self.spec.y == "gain"),
                1 if "%" in self.unit or "points" in self.unit else 2,
            )
            value, low, high = ("" if each is None else f"{each:{sign}.{digits}f}" for each in point[1:4])
            return value + f" ({low} to {high})" * bool(low) + f", {point.remark}" * bool(point.remark)

        lines = {
            "; ".join(filter(None, (title, name))) or self.unit: {point.x: cell(point) for point in points}
            for title, panel in self.panels.items()
            for name, points in panel.items()
        }
        return _grid(lines, self.spec.x)

    def published_table(self) -> TextTable:
        return _grid(
            {
                name: {point.x: f"{point.value:.4g}" for point in points}
                for name, points in self.published.items()
            },
            "published",
        )


def _grid(lines: dict[str, dict[str, str]], corner: str) -> TextTable:
    xs = sorted(dict.fromkeys(x for line in lines.values() for x in line if x), key=lambda x: number(x) or 0)
    if xs and all(len(line) == 1 for line in lines.values()) and len(lines) > 1 and len(xs) > 2:
        return TextTable(
            ["", corner, "value"],
            [[name, x, text] for name, line in lines.items() for x, text in line.items()],
        )
    rows = [
        [name, *(line.get(x, line.get("", "") * (not place)) for place, x in enumerate(xs))]
        for name, line in lines.items()
    ]
    table = [[corner, *xs], *rows]
    header, *body = map(list, zip(*table, strict=True)) if len(xs) > max(_MOST_COLUMNS, len(rows)) else table
    return TextTable(header, body)


def number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _is_level(spec: FigureSpec, axes: Sequence[str], row: Row) -> bool:
    return (
        spec.x != "encoder"
        and row["encoder"] != "trained"
        and (not _text(row[spec.x]) or (spec.x in COSTS and not any(row[a] for a in axes)))
    )


def _stands_beside(level: Row, other: Row, columns: Sequence[str]) -> bool:
    return all(level[name] in ("", "head", other[name]) for name in columns)


def _is_shown(spec: FigureSpec, axes: Sequence[str], row: Row) -> bool:
    if (spec.experiments and row["experiment"] not in spec.experiments) or row[spec.y] is None:
        return False
    named = {spec.x, *spec.series, *spec.panels, *spec.where}
    if row["part"] == "leave-one-out" and "part" not in named:
        return False
    if row["point"] != "end" and not named & {"point", *COSTS}:
        return False
    for name, wanted in spec.where.items():
        is_free = (name in axes and not row[name]) or (name, row[name]) == ("protocol", "head")
        if not is_free and _text(row[name]) not in map(
            _text, wanted if isinstance(wanted, list) else [wanted]
        ):
            return False
    return True


def _what_else_differs(spec: FigureSpec, axes: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """Further columns to part the series by, so that unlike scores never share a line."""
    used = [spec.x, *spec.series, *spec.panels]
    rows = [row for row in rows if not _is_level(spec, axes, row)]
    for name in (*axes, *SCORED, "experiment"):
        values: dict[tuple[str, ...], set[str]] = {}
        for row in rows:
            values.setdefault(tuple(_text(row[column]) for column in used), set()).add(_text(row[name]))
        used += [name] * any(len(found) > 1 for found in values.values())
    return used[1 + len(spec.series) + len(spec.panels) :]


def _label(row: Row, columns: Sequence[str], axes: Sequence[str]) -> str:
    texts = {name: _text(row[name]) for name in columns}
    return ", ".join(
        f"{name.rpartition('.')[2]} {text}" if number(text) is not None else text
        for name, text in texts.items()
        if text
    )


def _point(spec: FigureSpec, row: Row, scale: int, x: str) -> Point:
    ends = ("gain_low", "gain_high") if spec.y == "gain" else ("low", "high")
    value, low, high = (None if row[name] is None else scale * row[name] for name in (spec.y, *ends))
    remarks = [
        row["note"],
        "stale" * (row["status"] == "stale"),
        f"adjusted p {p_value(row['p_adjusted'])}" * (row["p_adjusted"] is not None),
    ]
    return Point(x, value or 0.0, low, high, ", ".join(filter(None, remarks)))


def default_figures(axes: Sequence[str], summary: Sequence[Row]) -> list[FigureSpec]:
    """For each experiment: its first axis along x, and its paired differences."""
    figures = []
    for place, name in enumerate(dict.fromkeys(row["experiment"] for row in summary), start=1):
        rows = [row for row in summary if row["experiment"] == name]
        x = next((axis for axis in axes if any(row[axis] for row in rows)), "encoder")
        numbers = [number(row[x]) for row in rows if row[x]]
        is_line = None not in numbers
        parts = (
            ["suite", "category"]
            if any(row["part"] == "suite" for row in rows) and all(row["category"] for row in rows)
            else ["task", "suite"]
        )
        spec = FigureSpec(
            name=f"scores-{place}",
            title=name,
            experiments=(name,),
            x=x,
            panels=("dataset", "protocol", "metric"),
            kind="line" if is_line else "bar",
            where={"part": parts},
            log_x=is_line
            and 0 < 10 * min(filter(None, numbers), default=0) <= max(filter(None, numbers), default=0)
            and 0 not in numbers,
        )
        figures.append(spec)
        if any(row["gain"] is not None for row in rows):
            figures.append(
                spec.model_copy(
                    update={"name": f"gains-{place}", "title": f"{name}: paired differences", "y": "gain"}
                )
            )
    return figures
