"""The page that ``curate`` writes beside its table."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fewsight.data.wording import examples
from fewsight.reporting.curation_record import CurateResult
from fewsight.reporting.exhibits import Strip
from fewsight.reporting.page import ACCENT, MUTED, WIDEST, figure_uri, new_figure, write_page
from fewsight.reporting.tables import TextTable

MOST_CLUSTERS_SHOWN = 32


class ClusterSizes(NamedTuple):
    """For each top cluster, largest first."""

    pool: np.ndarray
    kept: np.ndarray


def subset_table(result: CurateResult) -> TextTable:
    rows = [
        [
            name,
            f"{each.size:,}",
            f"{found.value:.2f}",
            f"{found.random:.2f} ({found.random_low:.2f} to {found.random_high:.2f})",
        ]
        for name, field in (("Vendi score", "vendi"), ("class entropy", "class_entropy"))
        for each in result.subsets
        if (found := getattr(each, field))
    ]
    return TextTable(["measure", "images", "chosen", "at random"], rows)


def class_cautions(result: CurateResult) -> list[str]:
    """A subset can be more diverse to the encoder, and yet have lost what the labels care about."""
    largest, cautions = result.subsets[-1], []
    # Only the unlabelled are offered for labelling.
    lost = [name for name in result.classes if name not in largest.classes and result.method != "to-label"]
    if lost:
        cautions.append(f"The subset has no image of {examples(lost, 5)}.")
    if (entropy := largest.class_entropy) and entropy.value < entropy.random_low - 1e-9:
        cautions.append(
            "Its classes are less even than those of a random subset. If they matter, try another "
            "--encoder, or --method stratified."
        )
    return cautions


def _class_table(result: CurateResult) -> TextTable:
    rows = [
        [name, f"{count:,}", *(f"{each.classes.get(name, 0):,}" for each in result.subsets)]
        for name, count in sorted(result.classes.items(), key=lambda pair: -pair[1])
    ]
    return TextTable(["class", "pool", *(f"subset of {each.size:,}" for each in result.subsets)], rows)


def _clusters_figure(sizes: ClusterSizes) -> Figure:
    figure, axes = new_figure(WIDEST, 2.6)
    edges = np.arange(len(sizes.pool) + 1) + 0.5
    axes.stairs(sizes.pool, edges, fill=True, color=MUTED, alpha=0.35, label="pool")
    axes.stairs(sizes.kept, edges, fill=True, color=ACCENT, alpha=0.7, label="kept")
    axes.stairs(
        sizes.pool * sizes.kept.sum() / sizes.pool.sum(),
        edges,
        color="black",
        ls=":",
        baseline=None,
        label="kept at random",
    )
    axes.set(xlabel="top cluster, largest first", ylabel="images (log scale)", yscale="log")
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0.7, max(12, 1.3 * sizes.pool.max())))
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    figure.legend(frameon=False, fontsize=9, loc="outside upper center", ncols=3)
    return figure


def draw(path: Path, result: CurateResult, sizes: ClusterSizes | None, strips: Sequence[Strip]) -> Path:
    return write_page(
        path,
        "curation.html",
        result=result,
        cautions=class_cautions(result),
        subsets=subset_table(result),
        classes=_class_table(result),
        clusters=sizes and figure_uri(_clusters_figure(sizes)),
        strips=strips,
    )
