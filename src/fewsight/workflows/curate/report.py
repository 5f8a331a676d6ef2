"""Draws the page that ``curate`` writes beside its table."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fewsight.core.messages import examples
from fewsight.core.seeds import numpy_generator
from fewsight.data.bands import preview
from fewsight.data.dataset import Dataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.reporting.assets import ImageRow
from fewsight.reporting.page import ACCENT, MUTED, WIDEST, figure_uri, new_figure, write_page
from fewsight.reporting.tables import TextTable
from fewsight.workflows.curate.curator import Curator
from fewsight.workflows.curate.result import CurateResult

_SIDE = 96
_MEMBERS_SHOWN = 6
_PAIRS_SHOWN = 6
_MOST_CLUSTERS_SHOWN = 32


class ClusterSizes(NamedTuple):
    """How many images each top cluster has in the pool and in the subset, largest first."""

    pool: np.ndarray
    kept: np.ndarray


def draw_report(
    result: CurateResult,
    pool: Dataset,
    curator: Curator | None,
    kept: np.ndarray,
    bands: Sequence[int] | None,
    seed: int,
) -> None:
    """Write the page of a result whose largest subset is the rows ``kept``."""
    assert result.report is not None
    sizes = None
    image_rows = []
    if curator is not None:
        top = curator.top_clusters()
        sizes = ClusterSizes(np.bincount(top), np.bincount(top[kept], minlength=top.max() + 1))
        if isinstance(pool, ImageDataset):
            image_rows = _image_rows(pool, curator, top, sizes, bands, seed)
    _draw_subsets(result.report, result, sizes, image_rows)


def _image_rows(
    pool: ImageDataset,
    curator: Curator,
    top: np.ndarray,
    sizes: ClusterSizes,
    bands: Sequence[int] | None,
    seed: int,
) -> list[ImageRow]:
    """Return random members of each top cluster, and random pairs of near-duplicates."""
    rng = numpy_generator(seed, "curation report")
    scaling = PixelScaling.fit(pool)

    def image_row(section: str, title: str, rows: np.ndarray) -> ImageRow:
        shown = pool.subset(rows)
        pictures = preview(shown.store((_SIDE, _SIDE)).take(np.arange(len(rows))), scaling, bands)
        return ImageRow(section, title, pictures, list(shown.paths))

    count = len(sizes.pool)
    clusters = np.unique(np.linspace(0, count - 1, min(count, _MOST_CLUSTERS_SHOWN)).round())
    image_rows = [
        image_row(
            "clusters",
            f"Cluster {cluster + 1}: {sizes.kept[cluster]:,} of {sizes.pool[cluster]:,} kept",
            rng.permutation(np.flatnonzero(top == cluster))[:_MEMBERS_SHOWN],
        )
        for cluster in clusters.astype(int).tolist()
    ]
    for point in rng.permutation(np.flatnonzero(curator.originals >= 0))[:_PAIRS_SHOWN]:
        rows = curator.distinct[[curator.originals[point], point]]
        image_rows.append(
            image_row(
                "near-duplicates", " and ".join(pool.paths[row].rpartition("/")[2] for row in rows), rows
            )
        )
    return image_rows


def subset_table(result: CurateResult) -> TextTable:
    """Tabulate each subset's diversity and class entropy beside those of random subsets."""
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
    """Warn of lost or uneven classes, which a subset can have although the encoder finds it diverse."""
    largest = result.subsets[-1]
    cautions = []
    lost = [name for name in result.classes if name not in largest.classes]
    if lost:
        cautions.append(f"The subset has no image of {examples(lost, 5)}.")
    entropy = largest.class_entropy
    if entropy and entropy.value < entropy.random_low - 1e-9:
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


def _draw_subsets(
    path: Path, result: CurateResult, sizes: ClusterSizes | None, image_rows: Sequence[ImageRow]
) -> Path:
    return write_page(
        path,
        "workflows/curate/template.html",
        result=result,
        cautions=class_cautions(result),
        subsets=subset_table(result),
        classes=_class_table(result),
        clusters=sizes and figure_uri(_clusters_figure(sizes)),
        image_rows=image_rows,
    )
