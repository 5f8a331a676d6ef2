"""A study's figures: ours with intervals and baselines, and the published ones in a panel of their own."""

import math
import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, Locator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation, offset_copy

from fewsight.reporting.page import (
    ACCENT,
    MUTED,
    PANEL_WIDTH,
    WIDEST,
    log_ticks,
    new_figure,
    new_panels,
    plain,
)
from fewsight.workflows.study.report.panels import SHAM, FigureData, Panel, Point
from fewsight.workflows.study.report.wording import as_number, column_name, value_name
from fewsight.workflows.study.result import Claim

# Grey is kept for baselines.
_COLOURS = [ACCENT, *(f"C{place}" for place in (1, 2, 3, 4, 5, 6, 8, 9)), "#393b79", "#637939", "#843c39"]
_MARKERS = "osD^vPX"
_INK = "#39424e"
# As a share of the axis; closer labels would touch.
_LEAST_TICK_GAP = 0.11
_LEGEND_CHARACTERS = 58
_MOST_BANDS = 3

Style = dict[str, Any]


def study_figure(view: FigureData, panels: Sequence[Panel]) -> Figure:
    """Draw these ``panels`` of a figure. A legend that all would have stands only under the last."""
    styles = _styles(view)
    legends = [_legend_entries(view, panel, styles) for panel in panels]
    if len({tuple(entry.get_label() for entry in legend) for legend in legends}) == 1:
        legends[:-1] = [[] for _ in legends[:-1]]
    heights = [
        _height(view, panel) + 0.18 * math.ceil(len(legend) / _legend_columns(legend))
        for panel, legend in zip(panels, legends, strict=True)
    ]
    figure, grid = new_panels(len(panels), PANEL_WIDTH, max(heights, default=1))
    for axes, panel, legend in zip(grid, panels, legends, strict=True):
        is_line = _is_line(view, panel)
        unit = "\n".join(
            [*textwrap.wrap(plain(panel.unit, 72), 38), *filter(None, [plain(panel.manner, 38)])]
        )
        if is_line:
            _lines(axes, view, panel, styles)
            axes.set(ylim=_limits(view, panel), ylabel=unit)
        else:
            _dots(axes, view, panel, styles)
            axes.set(xlim=_limits(view, panel), xlabel=unit)
        _baselines(axes, view, panel, styles, is_line)
        axes.grid(axis="y" if is_line else "x", alpha=0.2)
        title = panel.title or ("This study" if view.published and not view.spec.overlay else "")
        axes.set_title(plain(title, 44), fontsize=10)
        if panel.is_published:
            axes.set_facecolor("#f4f6f8")
        if legend:
            # Under the panel, where it can hide no point.
            axes.legend(
                handles=legend,
                labels=[str(entry.get_label()) for entry in legend],
                loc="upper center" if is_line else "upper right",
                bbox_to_anchor=(0.5 if is_line else 1, 0),
                bbox_transform=offset_copy(axes.transAxes, figure, y=-34, units="points"),
                ncols=_legend_columns(legend),
                frameon=False,
                fontsize=8,
                columnspacing=1.2,
            )
    return figure


def claims_figure(claims: Sequence[Claim]) -> Figure:
    """Draw each claimed effect with its interval, and the published one beneath it."""
    figure, axes = new_figure(WIDEST, 1.0 + 0.55 * len(claims))
    for place, claim in enumerate(claims):
        if claim.value is None:
            axes.text(
                0.02,
                place - 0.1,
                "not measured",
                transform=axes.get_yaxis_transform(),
                va="center",
                fontsize=8,
            )
        else:
            axes.plot(np.array([claim.low, claim.high], float), [place - 0.1] * 2, color=ACCENT, linewidth=2)
            face, name = (
                (ACCENT, "here, with its 95% interval")
                if claim.seeds > 1
                else ("white", "here, one seed only")
            )
            axes.plot(
                claim.value, place - 0.1, "o", color=ACCENT, markerfacecolor=face, markersize=5, label=name
            )
        if claim.published is not None:
            axes.plot(
                claim.published,
                place + 0.15,
                "D",
                color=_INK,
                markersize=5,
                fillstyle="none",
                label="published",
            )
    axes.axvline(0, color=_INK, linewidth=0.8)
    axes.grid(axis="x", alpha=0.2)
    axes.set_yticks(range(len(claims)), [textwrap.fill(plain(claim.text, 90), 32) for claim in claims])
    axes.tick_params(axis="y", length=0)
    units = " or ".join(dict.fromkeys(claim.unit for claim in claims if claim.unit))
    axes.set(ylim=(len(claims) - 0.5, -0.5), xlabel=plain(units, 44))
    handles, labels = axes.get_legend_handles_labels()
    if entries := dict(zip(labels, handles, strict=True)):
        figure.legend(
            entries.values(), entries, loc="outside lower right", ncols=2, frameon=False, fontsize=8
        )
    return figure


def _styles(view: FigureData) -> dict[str, Style]:
    """Give each series one look and one name for all panels, however the published figures spell it."""
    looks = cycle({"color": colour, "marker": mark} for colour, mark in zip(_COLOURS, cycle(_MARKERS)))
    by_key: dict[str, Style] = {}
    styles = {}
    for name in (name for panel in view.every_panel for name in panel.series):
        key = name.replace("_", " ").lower()
        if key not in by_key:
            by_key[key] = next(looks) | {"text": name}
        styles[name] = by_key[key]
    return styles


def _is_line(view: FigureData, panel: Panel) -> bool:
    return view.spec.kind == "line" and all(as_number(point.x) is not None for point in panel.points)


def _height(view: FigureData, panel: Panel) -> float:
    if _is_line(view, panel):
        return 3.1
    return min(14, 1.1 + len({point.x for point in panel.points}) * (0.2 + 0.08 * len(panel.series)))


def _sharing(view: FigureData, panel: Panel) -> list[Panel]:
    """Return the panels whose axis of scores has the same range as this one's."""
    ours = [each for each in view.every_panel if not each.is_published]
    return ours if view.is_one_scale and not panel.is_published else [panel]


def _extent(view: FigureData, panel: Panel) -> list[float]:
    """Return every score, and every end of an interval, on the panel's axis."""
    panels = _sharing(view, panel)
    points = [point for each in panels for point in (*each.points, *(level.point for level in each.levels))]
    ends = [end for point in points for end in (point.value, point.low, point.high) if end is not None]
    return [*ends, 0] if _has_zero_line(view, panel) else ends


def _has_zero_line(view: FigureData, panel: Panel) -> bool:
    return view.spec.y == "gain" or panel.chance_name == SHAM


def _chance_marks(view: FigureData, panel: Panel) -> Literal["line", "crosses", "none"]:
    """Return how to draw the blind guess. Far from every score, it would squash their differences."""
    chances = panel.chances
    if not chances:
        return "none"
    if panel.chance_name != SHAM:
        extent = _extent(view, panel)
        gap = min(extent) - max(chances) if panel.higher_is_better else min(chances) - max(extent)
        if gap > 0.5 * np.ptp(extent):
            return "none"
        if np.ptp(chances) < 0.5 * 10.0**-panel.digits:
            return "line"
    return "none" if _is_line(view, panel) else "crosses"


def _limits(view: FigureData, panel: Panel) -> tuple[float, float]:
    drawn = [each for each in _sharing(view, panel) if _chance_marks(view, each) != "none"]
    ends = _extent(view, panel) + [chance for each in drawn for chance in each.chances]
    margin = 0.06 * (max(ends) - min(ends)) or 1
    return min(ends) - margin, max(ends) + margin


def _errors(points: list[Point]) -> np.ndarray:
    """Return [2, n]: how far each point's interval reaches below and above it."""
    return np.array(
        [[0, 0] if p.low is None or p.high is None else [p.value - p.low, p.high - p.value] for p in points]
    ).T.clip(min=0)


def _marks(axes: Axes, xs: Any, ys: Any, points: list[Point], style: Style, **options: Any) -> None:
    faces = ["white" if point.has_fewer_seeds else style["color"] for point in points]
    axes.scatter(xs, ys, 24, faces, marker=style["marker"], edgecolors=style["color"], zorder=3, **options)


def _lines(axes: Axes, view: FigureData, panel: Panel, styles: dict[str, Style]) -> None:
    """Draw each series as a line along a numeric x."""
    places = sorted({float(point.x) for point in panel.points})
    is_log = view.spec.log_x and places[0] > 0
    # Series that share an x are drawn a little apart, or their intervals would hide one another.
    share_an_x = len(places) < len(panel.points) and not panel.is_published
    step = min(3, 14 / len(panel.series)) if share_an_x else 0
    for place, (name, points) in enumerate(panel.series.items()):
        points = sorted(points, key=lambda point: float(point.x))
        style = styles[name]
        xs = [float(point.x) for point in points]
        values = [point.value for point in points]
        shift = step * (place - (len(panel.series) - 1) / 2)
        moved = axes.transData + ScaledTranslation(shift / 72, 0, axes.figure.dpi_scale_trans)
        axes.errorbar(xs, values, _errors(points), color=style["color"], elinewidth=0.9, transform=moved)
        _marks(axes, xs, values, points, style, transform=moved)
    scaled = np.log10(places) if is_log else np.array(places)
    ends = scaled[[0, -1]] + np.array([-1, 1]) * (0.08 * np.ptp(scaled) or 0.5)
    axes.set_xscale("log" if is_log else "linear")
    axes.set_xlim(*(10**ends if is_log else ends))
    axes.xaxis.set_major_locator(_ticks(places, scaled, is_log))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: value_name(view.spec.x, f"{value:.10g}")))
    axes.set_xlabel(plain(column_name(view.spec.x), 40) + (" (log scale)" if is_log else ""))


def _ticks(places: list[float], scaled: np.ndarray, is_log: bool) -> Locator:
    if len(places) == 1 or np.diff(scaled).min() >= _LEAST_TICK_GAP * np.ptp(scaled):
        return FixedLocator(places)
    return log_ticks(np.ptp(scaled)) if is_log else MaxNLocator(5, steps=[1, 2, 5, 10])


def _dots(axes: Axes, view: FigureData, panel: Panel, styles: dict[str, Style]) -> None:
    """Draw each series as dots. Bars would have to start at zero, and so hide small differences."""
    names = list(dict.fromkeys(point.x for point in panel.points))
    step = 0.75 / len(panel.series)
    for place, (name, points) in enumerate(panel.series.items()):
        at = [names.index(point.x) + step * (place - (len(panel.series) - 1) / 2) for point in points]
        values = [point.value for point in points]
        axes.errorbar(
            values, at, xerr=_errors(points), fmt="none", ecolor=styles[name]["color"], linewidth=1.2
        )
        _marks(axes, values, at, points, styles[name])
        if _chance_marks(view, panel) == "crosses":
            chances = np.array([point.chance for point in points], dtype=float)
            axes.plot(chances, at, "x", color=_INK, markersize=5, zorder=4)
    for row in range(1, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color=MUTED, alpha=0.07, linewidth=0)
    axes.set_yticks(range(len(names)), [plain(value_name(view.spec.x, name), 34) for name in names])
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(names) - 0.5, -0.5)


def _level_style(encoder: str, series: str, panel: Panel, styles: dict[str, Style]) -> Style:
    colour = styles[series]["color"] if series in panel.series and len(panel.series) > 1 else _INK
    return {"color": colour, "linestyle": "--" if encoder.startswith("untrained") else "-.", "linewidth": 1}


def _baselines(axes: Axes, view: FigureData, panel: Panel, styles: dict[str, Style], is_line: bool) -> None:
    line, band = (axes.axhline, axes.axhspan) if is_line else (axes.axvline, axes.axvspan)
    for encoder, series, point in panel.levels:
        style = _level_style(encoder, series, panel, styles)
        line(point.value, **style)
        if point.low is not None and point.high is not None and len(panel.levels) <= _MOST_BANDS:
            band(point.low, point.high, color=style["color"], alpha=0.07, linewidth=0)
    if _chance_marks(view, panel) == "line":
        line(panel.chances[0], color=_INK, linestyle=":", linewidth=1.2)
    if _has_zero_line(view, panel):
        line(0, color=_INK, linewidth=0.8)


def _legend_entries(view: FigureData, panel: Panel, styles: dict[str, Style]) -> list[Line2D]:
    def entry(text: str, **style: Any) -> Line2D:
        line = Line2D([], [], label=plain(text, _LEGEND_CHARACTERS), linestyle="", markersize=5, color=_INK)
        line.set(**style)
        return line

    entries = [entry(**styles[name]) for name in panel.series if name and name != panel.title]
    levels: dict[str, Style] = {}
    looks = [_level_style(encoder, series, panel, styles) for encoder, series, _ in panel.levels]
    has_several_colours = sum(style["color"] != _INK for style in looks) > 1
    for (encoder, series, point), style in zip(panel.levels, looks, strict=True):
        if style["color"] == _INK or not has_several_colours:
            name = f"{encoder}, {series}" if series not in ("", panel.title) else encoder
            levels[f"{name}: {point.value:.{panel.digits}f}"] = style
        else:
            levels[f"{encoder}, by colour"] = style | {"color": _INK}
    entries += [entry(text, **style) for text, style in levels.items()]
    if any(point.has_fewer_seeds for point in panel.points):
        entries.append(entry("one seed only", marker="o", markerfacecolor="white"))
    if panel.chances:
        ends = dict.fromkeys(f"{chance:.{panel.digits}f}" for chance in (panel.chances[0], panel.chances[-1]))
        text = f"{panel.chance_name}: {' to '.join(ends)}"
        ways = {
            "line": entry(text, linestyle=":"),
            "crosses": entry(panel.chance_name, marker="x"),
            "none": entry(f"{text}, not drawn"),
        }
        entries.append(ways[_chance_marks(view, panel)])
    return entries


def _legend_columns(entries: list[Line2D]) -> int:
    lengths = [len(str(entry.get_label())) for entry in entries]
    half = math.ceil(len(lengths) / 2)
    return 2 if max(lengths[:half], default=0) + max(lengths[half:], default=0) < _LEGEND_CHARACTERS else 1
