"""A study's figures: ours with intervals, and the published ones in a panel of their own."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from fewsight.reporting.page import MUTED, plain
from fewsight.reporting.study_views import Point, View, number

_ACROSS = 3
_MARKERS = "osD^vP*X"
_MOST_TICKS = 9


def _compact(value: float, _: object = None) -> str:
    for suffix, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= value < 1e12:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def study_figure(view: View) -> Figure:
    panels = list(view.panels.items()) + [("Published", view.published)] * bool(view.published)
    bars = max(
        (len({point.x for points in panel.values() for point in points}) * len(panel) for _, panel in panels),
        default=1,
    )
    across, height = min(_ACROSS, max(1, len(panels))) if len(panels) != 4 else 2, 3.4
    height = max(2.6, min(12, 1.3 + 0.16 * bars)) if view.spec.kind == "bar" else height
    down = max(1, -(-len(panels) // across))
    figure = Figure(figsize=(4.4 * across + 0.8 * (across == 1), height * down + 0.3), layout="constrained")
    colours = {
        name: f"C{place}"
        for place, name in enumerate(
            dict.fromkeys(name for _, panel in panels for name, points in panel.items() if points[0].x)
        )
    }
    for place, (title, panel) in enumerate(panels, start=1):
        axes = figure.add_subplot(down, across, place)
        is_line = view.spec.kind == "line" and all(
            number(point.x) is not None for points in panel.values() for point in points if point.x
        )
        (_lines if is_line else _bars)(axes, panel, colours, view)
        axes.set_title(plain(title, 48), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        if panel is view.published:
            axes.set_facecolor("#f4f6f8")
        if any(panel) and (
            len(view.panels) == 1
            or panel is view.published
            or place == 1
            or list(panel) != list(panels[0][1])
        ):
            # Under the panel, where it can hide no point.
            axes.legend(
                frameon=False, fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.55 / height), ncols=2
            )
    return figure


def _errors(points: list[Point]) -> np.ndarray:
    return np.array(
        [[0, 0] if p.low is None or p.high is None else [p.value - p.low, p.high - p.value] for p in points]
    ).T.clip(min=0)


def _levels(axes: Axes, panel: dict[str, list[Point]], colours: dict[str, str], is_upright: bool) -> None:
    draw = axes.axvline if is_upright else axes.axhline
    for name, (point, *_) in panel.items():
        if not point.x:
            colour = next(
                (colour for series, colour in colours.items() if series and name.endswith(f", {series}")),
                MUTED,
            )
            style = "--" if name.startswith("untrained") else ":"
            draw(
                point.value,
                color=colour,
                linestyle=style,
                linewidth=1,
                label=plain(name, 36) if colour == MUTED else None,
            )


def _lines(axes: Axes, panel: dict[str, list[Point]], colours: dict[str, str], view: View) -> None:
    ticks: set[float] = set()
    for place, (name, points) in enumerate((name, points) for name, points in panel.items() if points[0].x):
        points = sorted(points, key=lambda point: float(point.x))
        xs, values, marker = (
            [float(point.x) for point in points],
            [point.value for point in points],
            _MARKERS[place % len(_MARKERS)],
        )
        axes.errorbar(
            xs,
            values,
            _errors(points),
            marker=marker,
            markersize=4,
            elinewidth=0.7,
            capsize=2,
            color=colours[name],
            label=plain(name, 36),
        )
        ticks |= set(xs)
    _levels(axes, panel, colours, is_upright=False)
    if view.spec.y == "gain":
        axes.axhline(0, color=MUTED, linewidth=0.8)
    if view.spec.log_x and min(ticks, default=0) > 0:
        axes.set_xscale("log")
    if len(ticks) <= _MOST_TICKS and all(len(points) > 1 for points in panel.values() if points[0].x):
        axes.set_xticks(sorted(ticks))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(_compact))
    axes.tick_params(labelsize=8)
    axes.set(xlabel=plain(view.spec.x.replace("_", " ")), ylabel=plain(view.unit, 48))


def _bars(axes: Axes, panel: dict[str, list[Point]], colours: dict[str, str], view: View) -> None:
    series = {name: points for name, points in panel.items() if points[0].x}
    names, thickness = (
        list(dict.fromkeys(point.x for points in series.values() for point in points)),
        0.8 / max(1, len(series)),
    )
    for place, (name, points) in enumerate(series.items()):
        at = [names.index(point.x) - 0.4 + (place + 0.5) * thickness for point in points]
        values = [point.value for point in points]
        axes.barh(
            at,
            values,
            thickness,
            xerr=_errors(points),
            color=colours[name],
            alpha=0.8,
            error_kw={"linewidth": 0.8},
            label=plain(name, 36),
        )
    _levels(axes, panel, colours, is_upright=True)
    axes.set_yticks(range(len(names)), [plain(name, 34) for name in names], fontsize=8)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel=plain(view.unit, 48))
