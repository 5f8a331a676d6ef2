"""The page that ``curate`` writes beside its table."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from fewsight.reporting.curation_record import CurateResult, Versus
from fewsight.reporting.exhibits import Strip
from fewsight.reporting.page import ACCENT, MUTED, figure_uri, new_figure, picture_uri, write_page
from fewsight.reporting.tables import TextTable

MOST_CLUSTERS_SHOWN = 32


class ClusterSizes(NamedTuple):
    """For each top cluster, largest first."""

    pool: np.ndarray
    kept: np.ndarray


def subset_table(result: CurateResult) -> TextTable:
    def versus(measure: Versus | None) -> list[str]:
        if measure is None:
            return []
        return [
            f"{measure.value:.3g}",
            f"{measure.random:.3g} ({measure.random_low:.3g} to {measure.random_high:.3g})",
        ]

    first, header = result.subsets[0], ["images"]
    header += ["Vendi", "of random subsets"] if first.vendi else []
    header += ["class entropy", "of random subsets"] if first.class_entropy else []
    rows = [[f"{each.size:,}", *versus(each.vendi), *versus(each.class_entropy)] for each in result.subsets]
    return TextTable(header, rows)


def _class_table(result: CurateResult) -> TextTable:
    rows = [
        [name, f"{count:,}", *(f"{each.classes.get(name, 0):,}" for each in result.subsets)]
        for name, count in sorted(result.classes.items(), key=lambda pair: -pair[1])
    ]
    return TextTable(["class", "pool", *(f"subset of {each.size:,}" for each in result.subsets)], rows)


def _clusters_figure(sizes: ClusterSizes) -> Figure:
    figure, axes = new_figure(7.5, 3.0)
    edges = np.arange(len(sizes.pool) + 1) + 0.5
    axes.stairs(sizes.pool, edges, fill=True, color=MUTED, alpha=0.35, label="pool")
    axes.stairs(sizes.kept, edges, fill=True, color=ACCENT, label="kept")
    axes.stairs(
        sizes.pool * sizes.kept.sum() / sizes.pool.sum(),
        edges,
        color="black",
        ls=":",
        label="a random subset",
    )
    axes.set(xlabel="top cluster, largest first", ylabel="images", yscale="log", ylim=(0.7, None))
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return figure


def draw(path: Path, result: CurateResult, sizes: ClusterSizes | None, strips: Sequence[Strip]) -> Path:
    return write_page(
        path,
        "curation.html",
        result=result,
        subsets=subset_table(result),
        classes=_class_table(result),
        clusters=sizes and figure_uri(_clusters_figure(sizes)),
        strips=strips,
        picture_uri=picture_uri,
    )
