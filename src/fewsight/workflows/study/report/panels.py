"""The numbers of one figure, arranged in panels and series."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fewsight.reporting.tables import metric_name, p_value
from fewsight.workflows.study.report.means import remarks
from fewsight.workflows.study.report.wording import (
    EDIT_METRICS,
    as_number,
    as_text,
    column_name,
    decimals,
    is_percent,
    label,
    manner,
    scoring,
)
from fewsight.workflows.study.result import COSTS, SCORED, FigureSpec, Row, shown_as_by_name

GUESS = "blind guess"
SHAM = "sham edit"
_COMPARE_PROBES = ("logistic", "svm", "forest", "xgboost")


class Point(NamedTuple):
    """One score with its interval, in the unit of its panel."""

    x: str
    value: float
    low: float | None = None
    high: float | None = None
    chance: float | None = None
    """What a blind guess scores; for an edit, what its sham does."""
    has_fewer_seeds: bool = False
    """It has one seed where others have several, so its interval is narrower than it should be."""
    remark: str = ""
    dataset: str = ""


class Level(NamedTuple):
    """A baseline, which holds at every x."""

    encoder: str
    series: str
    point: Point


@dataclass(frozen=True)
class Panel:
    """One pair of axes: the points of each series, and the baselines."""

    title: str
    unit: str
    digits: int
    chance_name: str = GUESS
    higher_is_better: bool = True
    is_published: bool = False
    manner: str = ""
    """How its scores were taken, if all were taken alike."""
    series: dict[str, list[Point]] = field(default_factory=dict)
    levels: list[Level] = field(default_factory=list)

    @property
    def points(self) -> list[Point]:
        """The points of all series."""
        return [point for points in self.series.values() for point in points]

    @property
    def chances(self) -> list[float]:
        """What a blind guess scores at each point, in rising order."""
        return sorted(point.chance for point in self.points if point.chance is not None)


@dataclass(frozen=True)
class FigureData:
    """The numbers of one figure and of its table."""

    spec: FigureSpec
    panels: list[Panel]
    published: Panel | None
    caption: str
    is_one_scale: bool
    """Whether every panel scores the same thing, so that they can share an axis."""

    @property
    def title(self) -> str:
        """The figure's title, or else its name."""
        return self.spec.title or self.spec.name

    @property
    def unit(self) -> str:
        """What its panels measure."""
        return "; ".join(dict.fromkeys(panel.unit for panel in self.panels)) or "no scores"

    @property
    def heading(self) -> str:
        """The line above its tables."""
        return f"{self.title}: {self.unit}. {self.caption}"

    @property
    def every_panel(self) -> list[Panel]:
        """Our panels, and then that of the published numbers, unless those are laid over ours."""
        if self.spec.overlay and self.published is not None and self.panels:
            theirs = {f"published: {name}": points for name, points in self.published.series.items()}
            return [
                replace(
                    panel, series={name or "this study": own for name, own in panel.series.items()} | theirs
                )
                for panel in self.panels
            ]
        return [*self.panels, *filter(None, [self.published])]

    @classmethod
    def of(
        cls, spec: FigureSpec, axes: Sequence[str], summary: Sequence[Row], published: Sequence[Row]
    ) -> "FigureData":
        """Pick the rows of ``summary`` that a figure shows, and arrange them."""
        shown = [row for row in summary if _is_shown(spec, axes, row)]
        levels = [
            row | {"encoder": _level_name(axes, row)}
            for row in shown
            if _is_level(spec, axes, row) and row["point"] == "end"
        ]
        rows = [row for row in shown if not _is_level(spec, axes, row)]
        series = [*spec.series, *_what_else_differs(spec, axes, rows)]
        has_seeds = any(row["seeds"] > 1 for row in rows)
        groups: dict[str, list[Row]] = {}
        for row in rows:
            groups.setdefault(label(row, spec.panels), []).append(row)
        return cls(
            spec,
            [_panel(spec, title, group, levels, series, has_seeds) for title, group in groups.items()],
            _published_panel(spec, [row for row in published if row["experiment"] == spec.name], rows),
            _caption(rows),
            is_one_scale=len({(row["dataset"], row["metric"]) for row in rows}) == 1,
        )


def _panel(
    spec: FigureSpec, title: str, rows: list[Row], levels: list[Row], series: list[str], has_seeds: bool
) -> Panel:
    sets = {row["dataset"] for row in rows}
    manners = set(map(manner, rows))
    panel = Panel(
        title or (min(sets) if len(sets) == 1 else ""),
        _unit(spec, rows),
        digits=decimals(rows),
        chance_name=SHAM if rows[0]["metric"] in EDIT_METRICS else GUESS,
        higher_is_better=rows[0]["higher_is_better"],
        manner=min(manners) if len(manners) == 1 else "",
    )
    for row in rows:
        point = score_point(row, spec.y, as_text(row[spec.x]))
        # A baseline has none of the arms' axes, so only its own name tells it from them.
        is_named = row["encoder"] == "trained" or "encoder" in (spec.x, *series, *spec.panels)
        name = label(row, series if is_named else ["encoder", *series])
        panel.series.setdefault(name, []).append(
            point._replace(has_fewer_seeds=has_seeds and row["seeds"] == 1)
        )
    # Baselines of several experiments are the same cells.
    distinct = {}
    for row in levels:
        if any(_stands_beside(row, other, [*spec.panels, "dataset", "protocol", "metric"]) for other in rows):
            own = [name for name in series if name != "encoder" and (name, row[name]) != ("protocol", "head")]
            distinct[row["encoder"], label(row, own)] = score_point(row, spec.y)
    panel.levels.extend(Level(*names, point) for names, point in distinct.items())
    return panel


def _published_panel(spec: FigureSpec, published: list[Row], ours: list[Row]) -> Panel | None:
    if not published:
        return None
    metric = str(ours[0]["metric"] if ours else spec.where.get("metric", "accuracy"))
    if (published[0]["shown_as"] or shown_as_by_name(metric)) == "percent":
        unit, scale = f"{metric_name(metric)}, %", 100
    else:
        unit, scale = metric_name(metric), 1
    panel = Panel("As published", unit, digits=2, is_published=True)
    for row in published:
        panel.series.setdefault(row["encoder"], []).append(Point(row["point"], scale * row["value"]))
    return panel


def _unit(spec: FigureSpec, rows: Sequence[Row]) -> str:
    """Return the label of a panel's axis of scores."""
    if spec.y == "gain":
        references = " or ".join(dict.fromkeys(map(reference_name, rows)))
        if not all(row["higher_is_better"] for row in rows):
            return f"{_metric_units(rows)} minus that of {references}"
        unit = "points" if all(map(is_percent, rows)) else _metric_units(rows)
        return f"gain over {references}, {unit}"
    return _metric_units(rows)


def _metric_units(rows: Sequence[Row]) -> str:
    units: dict[str, None] = {}
    for row in rows:
        unit = metric_name(row["metric"])
        if is_percent(row):
            unit += ", %"
        if not row["higher_is_better"]:
            unit += " (lower is better)"
        units[unit] = None
    return " or ".join(units)


def reference_name(row: Row) -> str:
    """Name the arm that a paired difference is taken from, which is stored like ``subset=250``."""
    axis, _, value = row["versus"].partition("=")
    return row["versus"] if "=" in value else label({axis: value}, [axis])


def _caption(rows: Sequence[Row]) -> str:
    if not rows:
        return "No finished cell has these scores."
    seeds = sorted({row["seeds"] for row in rows})
    sentences = [f"Scored {scoring(*rows)}."]
    if several := " or ".join(str(count) for count in seeds if count > 1):
        sentences.append(f"Means over {several} seeds; the 95% intervals cover seeds and test images.")
    if seeds[0] == 1:
        subject = "Hollow points have one seed, so their" if several else "There is one seed, so the 95%"
        sentences.append(f"{subject} intervals cover the test images only, not the luck of the seed.")
    if any(row["metric"] == "auc" and row["protocol"] in _COMPARE_PROBES for row in rows):
        sentences.append("An AUC that is pooled over folds runs low, so under 50 is no worse than a guess.")
    if any(row["encoder"] == "gaussian" and row["protocol"] in _COMPARE_PROBES for row in rows):
        sentences.append("gaussian is pure noise, and its range is where 95% of draws fall.")
    return " ".join(sentences)


def score_point(row: Row, y: str, x: str = "") -> Point:
    """Return the ``value`` or the ``gain`` of a row of the summary, in percent if its metric is shown so."""
    if y == "gain" or row["metric"] == "beyond_sham":
        chance = None
    elif row["metric"].startswith("auc"):
        # The stored baseline of a tested AUC is the mean of its own shuffles, which is no common yardstick.
        chance = 0.5
    else:
        chance = row["baseline"]
    columns = ("gain", "gain_low", "gain_high") if y == "gain" else ("value", "low", "high")
    scale = 100 if is_percent(row) else 1
    numbers = [*(row[name] for name in columns), chance]
    value, low, high, chance = (None if number is None else scale * number for number in numbers)
    notes = remarks(row)
    if row["p_adjusted"] is not None:
        notes.append(f"adjusted p {p_value(row['p_adjusted'])}")
    return Point(x, value or 0.0, low, high, chance, remark=", ".join(notes), dataset=row["dataset"])


def _is_level(spec: FigureSpec, axes: Sequence[str], row: Row) -> bool:
    """Return whether a row is drawn as a level line: it has no x, or is a baseline on an axis of cost."""
    is_plain_baseline = row["encoder"] != "trained" and not any(row[axis] for axis in axes)
    return not as_text(row[spec.x]) or (spec.x in COSTS and is_plain_baseline)


def _level_name(axes: Sequence[str], row: Row) -> str:
    return row["encoder"] if row["encoder"] != "trained" else label(row, axes) or row["experiment"]


def _stands_beside(level: Row, other: Row, columns: Sequence[str]) -> bool:
    """Return whether a baseline was scored as ``other`` was, as far as it has these columns."""
    return all(level[name] in ("", "head", other[name]) for name in columns)


def _is_shown(spec: FigureSpec, axes: Sequence[str], row: Row) -> bool:
    """Return whether a row passes the figure's filters."""
    if (spec.experiments and row["experiment"] not in spec.experiments) or row[spec.y] is None:
        return False
    named = {spec.x, *spec.series, *spec.panels, *spec.where}
    if row["part"] == "leave-one-out" and "part" not in named:
        return False
    if row["point"] != "end" and not named & {"point", *COSTS}:
        return False
    for name, wanted in spec.where.items():
        is_free = (name in axes and not row[name]) or (name, row[name]) == ("protocol", "head")
        allowed = map(as_text, wanted if isinstance(wanted, list) else [wanted])
        if not is_free and as_text(row[name]) not in allowed:
            return False
    return True


def _what_else_differs(spec: FigureSpec, axes: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """Return further columns to part the series by, so that unlike scores never share a line."""
    used = [spec.x, *spec.series, *spec.panels]
    for name in (*axes, *SCORED, "experiment"):
        values: dict[tuple[str, ...], set[str]] = {}
        for row in rows:
            values.setdefault(tuple(as_text(row[column]) for column in used), set()).add(as_text(row[name]))
        if any(len(found) > 1 for found in values.values()):
            used.append(name)
    return used[1 + len(spec.series) + len(spec.panels) :]


def default_figures(axes: Sequence[str], summary: Sequence[Row]) -> list[FigureSpec]:
    """Return figures of each experiment's scores and paired differences, with its first axis as x."""
    figures = []
    for place, name in enumerate(dict.fromkeys(row["experiment"] for row in summary), start=1):
        rows = [row for row in summary if row["experiment"] == name]
        x = next((axis for axis in axes if any(row[axis] for row in rows)), "encoder")
        parsed = [as_number(row[x]) for row in rows if row[x]]
        numbers = [] if None in parsed else [each for each in parsed if each is not None]
        has_categories = any(row["part"] == "suite" for row in rows) and all(row["category"] for row in rows)
        spec = FigureSpec(
            name=f"scores-{place}",
            title=f"{name}: scores by {column_name(x)}",
            experiments=(name,),
            x=x,
            panels=("dataset", "protocol", "metric"),
            kind="line" if numbers else "bar",
            where={"part": ["suite", "category"] if has_categories else ["task", "suite"]},
            log_x=bool(numbers) and 0 < 10 * min(numbers) <= max(numbers),
        )
        figures.append(spec)
        if any(row["gain"] is not None for row in rows):
            gains = {"name": f"gains-{place}", "title": f"{name}: paired differences", "y": "gain"}
            figures.append(spec.model_copy(update=gains))
    return figures
