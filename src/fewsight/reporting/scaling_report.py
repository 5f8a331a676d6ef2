"""The tables, figures and page of ``scaling``."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from fewsight.reporting.page import MUTED, figure_uri, new_figure, save_figure, write_page
from fewsight.reporting.scaling_record import RESULT_FILE, Agreement, ScalingResult
from fewsight.reporting.stored import read_record
from fewsight.reporting.tables import TextTable

_NAMES = {
    "unique": "unique images U",
    "exposures": "exposures C",
    "repetitions": "repetitions R",
    "vendi": "Vendi score V",
    "params": "parameters N",
    "tokens": "tokens D",
    "unique_tokens": "unique tokens U",
}


def parameter_table(result: ScalingResult) -> TextTable:
    rows = []
    for fit in result.every_fit:
        for name, value in fit.parameters.items():
            ends = fit.intervals.get(name)
            note = "not identified" if name in fit.unidentified else "" if ends else "held fixed"
            rows.append(
                [fit.law, name, f"{value:.4g}", f"{ends[0]:.3g} to {ends[1]:.3g}" if ends else "", note]
            )
    return TextTable(["law", "parameter", "value", "95% interval", "note"], rows)


def agreement_table(result: ScalingResult) -> TextTable:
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
    rows = [
        [
            fit.law,
            ", ".join(f"{name} {value:.4g}" for name, value in each.run.items()),
            f"{each.value:.4g}",
            f"{each.low:.4g} to {each.high:.4g}",
            f"outside the fitted {', '.join(each.outside)}" * bool(each.outside),
        ]
        for fit in result.fits
        for each in fit.predictions
    ]
    return TextTable(["law", "planned run", "predicted", "95% interval", "caution"], rows)


def _scatter(
    axes: Axes, x: np.ndarray, y: np.ndarray, shade: np.ndarray, held: np.ndarray, title: str
) -> None:
    norm = LogNorm(shade.min(), max(shade.max(), 1.01 * shade.min()))
    for rows, marker, name in ((~held, "o", "fitted"), (held, "s", "held out")):
        dots = axes.scatter(
            x[rows], y[rows], 22, shade[rows], marker=marker, norm=norm, label=name, linewidths=0
        )
    axes.figure.colorbar(dots, ax=axes, label=title)
    axes.spines[["top", "right"]].set_visible(False)


def _legend(axes: Axes) -> None:
    marks = [axes.plot([], [], marker, color=MUTED)[0] for marker in "os"]
    axes.legend(marks, ["fitted", "held out"], frameon=False, fontsize=8)


def figures(result: ScalingResult) -> dict[str, tuple[Figure, str]]:
    """By file name, with a caption. They follow Figures 1 to 3 of "Beyond Data Size"."""
    runs, held = {name: np.array(column) for name, column in result.runs.items()}, np.array(result.held_out)
    target = result.fits[0].target
    budget, data = ("exposures", "unique") if target == "score" else ("tokens", "unique_tokens")
    if data in runs:
        runs["repetitions"] = runs[budget] / runs[data]
    drawn = {}
    if len(names := [name for name in ("vendi", "params", "repetitions", data) if name in runs]) == 3:
        figure = Figure(figsize=(11, 3.1), layout="constrained")
        for axes, (x, y, shade) in zip(figure.subplots(1, 3), ((0, 1, 2), (2, 1, 0), (0, 2, 1)), strict=True):
            _scatter(axes, runs[names[x]], runs[names[y]], runs[names[shade]], held, _NAMES[names[shade]])
            scale = "linear" if names[x] == "vendi" else "log"
            axes.set(xlabel=_NAMES[names[x]], ylabel=_NAMES[names[y]], xscale=scale, yscale="log")
        drawn["design"] = figure, "The runs. Squares are held out to test extrapolation."
    count = len(result.every_fit)
    figure = Figure(figsize=(4.2 * min(count, 3), 3.3 * -(-count // 3)), layout="constrained")
    for place, fit in enumerate(result.every_fit, start=1):
        axes = figure.add_subplot(-(-count // 3), min(count, 3), place, title=fit.law)
        _scatter(axes, runs[target], np.array(fit.predicted), runs[budget], held, _NAMES[budget])
        axes.axline((runs[target].mean(),) * 2, slope=1, color=MUTED, linestyle="--", linewidth=1)
        axes.set(xlabel=f"measured {target}", ylabel=f"predicted {target}")
        _legend(axes)
    drawn["predicted"] = figure, "Predicted against measured, by laws that did not see the held-out runs."
    drawn["curves"] = (
        _curves(runs, target, budget, data),
        f"The measured {target}; lines join means over equal data.",
    )
    return drawn


def _curves(runs: dict[str, np.ndarray], target: str, budget: str, data: str) -> Figure:
    figure, axes = new_figure()
    sizes = runs.get(data, np.ones(len(runs[target])))
    norm = LogNorm(sizes.min(), max(sizes.max(), 1.01 * sizes.min()))
    dots = axes.scatter(runs[budget], runs[target], 12, sizes, norm=norm, linewidths=0)
    for size in np.unique(sizes):
        budgets, ids = np.unique(runs[budget][sizes == size], return_inverse=True)
        means = np.bincount(ids, runs[target][sizes == size]) / np.bincount(ids)
        axes.plot(budgets, means, color=colormaps["viridis"](norm(size)), linewidth=1)
    if data in runs:
        figure.colorbar(dots, label=_NAMES[data])
    axes.set(xlabel=_NAMES[budget], ylabel=target, xscale="log")
    return figure


def draw(folder: Path) -> Path:
    result = read_record(folder / RESULT_FILE, ScalingResult)
    drawn = figures(result)
    for name, (figure, _) in drawn.items():
        save_figure(figure, folder / "figures" / name)
    return write_page(
        folder / "report.html",
        "scaling.html",
        result=result,
        parameters=parameter_table(result),
        agreement=agreement_table(result),
        forecasts=forecast_table(result),
        figures=[(figure_uri(figure), caption) for figure, caption in drawn.values()],
    )
