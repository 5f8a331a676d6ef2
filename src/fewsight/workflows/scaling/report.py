"""Draws the tables, figures and page of ``scaling``, after Figures 1 to 3 of "Beyond Data Size"."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from fewsight.core.records import read_record
from fewsight.reporting.page import (
    MUTED,
    PANEL_WIDTH,
    figure_uri,
    log_ticks,
    new_panels,
    save_figure,
    write_report,
)
from fewsight.reporting.privacy import for_sharing
from fewsight.reporting.tables import TextTable, compact
from fewsight.workflows.scaling.result import RESULT_FILE, Agreement, Fit, ScalingResult

_NAMES = {
    "unique": "unique images U",
    "exposures": "exposures C",
    "repetitions": "repetitions R",
    "vendi": "Vendi score V",
    "params": "parameters N",
    "tokens": "tokens D",
    "unique_tokens": "unique tokens U",
}
_FITTED = {"marker": "o", "linewidths": 0}
_HELD_OUT = {"marker": "s", "linewidths": 0.7, "edgecolors": "black"}

_DrawPanel = Callable[[Axes], None]


def _figure_of(panels: Sequence[_DrawPanel]) -> Figure:
    figure, grid = new_panels(len(panels), PANEL_WIDTH, 3.5)
    for panel, axes in zip(panels, grid, strict=True):
        panel(axes)
    return figure


def _panels(result: ScalingResult) -> dict[str, list[_DrawPanel]]:
    """Return the panels of each figure, by the name of its file."""
    columns = {name: np.array(each) for name, each in result.runs.items()}
    target = result.fits[0].target
    budget, data = ("exposures", "unique") if target == "score" else ("tokens", "unique_tokens")
    if data in columns:
        columns["repetitions"] = columns[budget] / columns[data]
    plots = _RunPlots(columns, np.array(result.held_out), target, budget)
    panels: dict[str, list[_DrawPanel]] = {
        "predicted": [partial(plots.predicted, fit) for fit in result.every_fit],
        "curves": [partial(plots.curves, data if data in columns else None)],
    }
    names = [name for name in ("vendi", "params", "repetitions", data) if name in columns]
    if len(names) == 3:
        first, second, third = names
        orders = ((first, second, third), (third, second, first), (first, third, second))
        panels["design"] = [partial(plots.design, x, y, shade) for x, y, shade in orders]
    return panels


@dataclass(frozen=True)
class _RunPlots:
    """Scatter plots of the runs, in which those that are held out have another marker."""

    columns: dict[str, np.ndarray]
    held: np.ndarray
    target: str
    budget: str

    def predicted(self, fit: Fit, axes: Axes) -> None:
        """Plot the predicted values against the measured ones."""
        self._scatter(axes, self.columns[self.target], np.array(fit.predicted), self.budget)
        # One range for both axes, so that the diagonal is the diagonal.
        ends = (*axes.get_xlim(), *axes.get_ylim())
        limits = min(ends), max(ends)
        axes.plot(limits, limits, color=MUTED, linestyle="--", linewidth=1, zorder=0)
        axes.set(
            xlim=limits, ylim=limits, xlabel=f"measured {self.target}", ylabel=f"predicted {self.target}"
        )
        title = f"{fit.law} law"
        if self.held.any() and fit.test is None:
            title += ", fitted on every run"
        axes.set_title(title, fontsize=10)
        axes.locator_params(nbins=5)

    def curves(self, data: str | None, axes: Axes) -> None:
        """Plot the measured values against the budget, with a line for each amount of data."""
        budgets = self.columns[self.budget]
        scores = self.columns[self.target]
        norm = self._scatter(axes, budgets, scores, data)
        sizes = self.columns[data] if data else np.ones(len(scores))
        for size in np.unique(sizes):
            places, ids = np.unique(budgets[sizes == size], return_inverse=True)
            means = np.bincount(ids, scores[sizes == size]) / np.bincount(ids)
            axes.plot(places, means, color=colormaps["viridis"](norm(size)), linewidth=1, zorder=0)
        axes.set(xlabel=_NAMES[self.budget], ylabel=self.target, xscale="log")
        _plain_ticks(axes.xaxis, budgets)

    def design(self, x: str, y: str, shade: str, axes: Axes) -> None:
        """Plot two inputs against each other, to show what the runs cover."""
        self._scatter(axes, self.columns[x], self.columns[y], shade)
        axes.set(xlabel=_NAMES[x], ylabel=_NAMES[y], xscale="linear" if x == "vendi" else "log", yscale="log")
        _plain_ticks(axes.yaxis, self.columns[y])
        if x != "vendi":
            _plain_ticks(axes.xaxis, self.columns[x])

    def _scatter(self, axes: Axes, x: np.ndarray, y: np.ndarray, shade: str | None) -> LogNorm:
        shades = self.columns[shade] if shade else np.ones(len(x))
        norm = LogNorm(shades.min(), max(shades.max(), 1.01 * shades.min()))
        styles: tuple[tuple[np.ndarray, dict], ...] = ((~self.held, _FITTED), (self.held, _HELD_OUT))
        for rows, style in styles:
            axes.scatter(x[rows], y[rows], 20, shades[rows], norm=norm, **style)
        if shade:
            bar = axes.figure.colorbar(ScalarMappable(norm), ax=axes, aspect=30)
            bar.set_label(_NAMES[shade], fontsize=9)
            bar.ax.tick_params(labelsize=8.5)
            _plain_ticks(bar.ax.yaxis, shades)
        if self.held.any():
            marks = [
                Line2D([], [], linestyle="", marker=marker, color=MUTED, markeredgecolor=edge, markersize=5)
                for marker, edge in (("o", MUTED), ("s", "black"))
            ]
            # Under the panel, where it can hide no point.
            names = ["fitted", "held out"]
            axes.legend(
                marks,
                names,
                loc="upper center",
                bbox_to_anchor=(0.5, -0.17),
                ncols=2,
                frameon=False,
                fontsize=8,
            )
        return norm


def _plain_ticks(axis: Axis, values: np.ndarray) -> None:
    axis.set_major_locator(log_ticks(np.log10(values.max() / values.min())))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: compact(value)))


def _digits(value: float, count: int) -> str:
    rounded = f"{value:.{count}g}"
    return f"{float(rounded):,g}" if abs(value) < 1e6 else rounded


def parameter_table(result: ScalingResult) -> TextTable:
    """Tabulate each law's parameters with their intervals."""
    rows = []
    for fit in result.every_fit:
        for name, value in fit.parameters.items():
            ends = fit.intervals.get(name)
            note = "" if ends else "held fixed"
            if name in fit.unidentified:
                note = "not identified"
            between = " to ".join(_digits(end, 3) for end in ends or ())
            rows.append([fit.law, name, _digits(value, 4), between, note])
    return TextTable(["law", "parameter", "value", "95% interval", "note"], rows)


def agreement_table(result: ScalingResult) -> TextTable:
    """Tabulate how well each law predicts all runs, the fitted ones and the held-out ones."""

    def cells(found: Agreement) -> list[str]:
        correlations = [
            "undefined" if each is None else f"{each:.3f}" for each in (found.pearson, found.spearman)
        ]
        mse = f"{found.mse:.3g} ({found.mse_low:.2g} to {found.mse_high:.2g})"
        return [str(found.runs), mse, f"{found.baseline_mse:.3g}", *correlations]

    rows = [
        [fit.law, name, *cells(found)]
        for fit in result.every_fit
        for name, found in (("all", fit.agreement), ("train", fit.train), ("held out", fit.test))
        if found
    ]
    return TextTable(
        ["law", "runs", "n", "MSE (95% interval)", "MSE of the mean", "linear r", "rank r"], rows
    )


def forecast_table(result: ScalingResult) -> TextTable:
    """Tabulate each law's predictions for the planned runs."""
    rows = [
        [
            fit.law,
            ", ".join(f"{name} {compact(value)}" for name, value in each.run.items()),
            f"{each.value:.4g}",
            f"{each.low:.4g} to {each.high:.4g}",
            f"outside the fitted {', '.join(each.outside)}" if each.outside else "",
        ]
        for fit in result.fits
        for each in fit.predictions
    ]
    return TextTable(["law", "planned run", "predicted", "95% interval", "caution"], rows)


def draw(folder: Path, shareable: bool = False) -> Path:
    """Write the figures and the page from the stored result; or, to share, only a page."""
    result = read_record(folder / RESULT_FILE, ScalingResult)
    if shareable:
        result = for_sharing(result)
    sections = []
    for number, (series, part) in enumerate(result.by_series().items(), start=1):
        shown = {}
        for name, panels in _panels(part).items():
            if not shareable:
                save_figure(_figure_of(panels), folder / "figures" / (f"{name}-{number}" if series else name))
            shown[name] = [figure_uri(_figure_of([panel])) for panel in panels]
        sections.append(
            {
                "name": series,
                "result": part,
                "parameters": parameter_table(part),
                "agreement": agreement_table(part),
                "forecasts": forecast_table(part),
                "figures": shown,
            }
        )
    return write_report(
        folder, "workflows/scaling/template.html", shareable, result=result, sections=sections
    )
