"""The figures of the ``compare`` report."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fewsight.core.results import ResultRow
from fewsight.reporting.compare_record import LearningPoint, NullDistribution, RocCurve
from fewsight.reporting.page import ACCENT, MUTED, new_figure, plain

MOST_CLASSES_DRAWN = 12


def ranking(rows: Sequence[ResultRow], chosen: str) -> Figure:
    ordered = sorted(rows, key=lambda row: row.value or 0)
    figure, axes = new_figure(7.6, 0.9 + 0.32 * len(rows))
    for height, row in enumerate(ordered):
        colour = ACCENT if row.encoder == chosen else MUTED
        axes.plot(np.array([row.low, row.high]), [height, height], color=colour, linewidth=2)
        axes.plot(row.value or 0, height, "o", color=colour, clip_on=False)
    axes.axvline(0.5, color=MUTED, linestyle=":")
    axes.set_yticks(range(len(rows)), [plain(row.encoder, 36) for row in ordered])
    axes.set(xlabel="macro AUC (0.5 is chance)", ylim=(-0.6, len(rows) - 0.4))
    axes.set_xlim(right=1)
    return figure


def _grid(panels: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(3, panels)
    lines = -(-panels // columns)
    figure = Figure(figsize=(2.5 * columns + 0.3, height * lines + 0.4), layout="constrained")
    axes = [figure.add_subplot(lines, columns, panel + 1) for panel in range(panels)]
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.tick_params(labelsize=8)
    return figure, axes


def null_distributions(nulls: Sequence[NullDistribution]) -> Figure:
    figure, panels = _grid(len(nulls), 1.4)
    for axes, null in zip(panels, nulls, strict=True):
        axes.hist(null.shuffled, bins=40, range=(0, 1), color=MUTED)
        axes.axvline(null.observed, color=ACCENT, linewidth=2)
        axes.set_title(f"{plain(null.encoder, 32)}\n{len(null.shuffled):,} shuffles", fontsize=8)
        axes.set(xlim=(-0.02, 1.02), yticks=[])
    figure.supxlabel("macro AUC", fontsize=9)
    return figure


def roc_curves(curves: Sequence[RocCurve], chosen: str) -> Figure:
    labels = list(dict.fromkeys(curve.label for curve in curves))[:MOST_CLASSES_DRAWN]
    encoders = list(dict.fromkeys(curve.encoder for curve in curves))
    figure, panels = _grid(len(labels), 2.6)
    for axes, label in zip(panels, labels, strict=True):
        lines = [
            axes.plot(
                curve.false_positives,
                curve.true_positives,
                color=ACCENT if curve.encoder == chosen else f"C{1 + encoders.index(curve.encoder) % 9}",
                linewidth=2.4 if curve.encoder == chosen else 1,
                zorder=3 if curve.encoder == chosen else 2,
            )[0]
            for curve in curves
            if curve.label == label
        ]
        axes.plot([0, 1], [0, 1], color=MUTED, linestyle=":")
        axes.set_title(plain(label), fontsize=9)
        axes.set_xlabel("false positive rate", fontsize=8)
    panels[0].set_ylabel("true positive rate", fontsize=8)
    names = [plain(encoder, 32) for encoder in encoders]
    figure.legend(
        lines, names, loc="outside lower center", ncols=min(3, len(labels)), fontsize=8, frameon=False
    )
    return figure


def learning_curve(points: Sequence[LearningPoint], chance: float) -> Figure:
    figure, axes = new_figure(6.4, 2.8)
    sizes = [point.images for point in points]
    axes.fill_between(
        sizes, [p.low for p in points], [p.high for p in points], color=ACCENT, alpha=0.15, linewidth=0
    )
    axes.plot(sizes, [point.value for point in points], "o-", color=ACCENT)
    axes.axhline(chance, color=MUTED, linestyle=":")
    axes.set(xlabel="training images", ylabel="balanced accuracy", ylim=(0, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure
