"""Collecting the pictures for the report of ``curate``.

The page that ``curate`` writes beside its table.

The page beside a table to fill in. No image viewer shows a 13-band tile, so this one does.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fewsight.core.seeds import numpy_generator
from fewsight.core.wording import examples
from fewsight.data.bands import preview
from fewsight.data.dataset import Dataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.reporting.assets import ImageRow
from fewsight.reporting.page import ACCENT, MUTED, WIDEST, figure_uri, new_figure, picture_uri, write_page
from fewsight.reporting.tables import TextTable
from fewsight.workflows.curate.curator import Curator
from fewsight.workflows.curate.result import CurateResult

_SIDE, _MEMBERS, _PAIRS = 96, 6, 6
_SIDE_TO_LABEL, _MID_TONE = 160, 0.4


MOST_CLUSTERS_SHOWN = 32


class ClusterSizes(NamedTuple):
    """For each top cluster, largest first."""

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
    assert result.report is not None
    if result.method == "to-label" and isinstance(pool, ImageDataset):
        shown = pool.subset(kept[:MOST_SHOWN])
        pixels = shown.store(_SIDE_TO_LABEL).take(np.arange(len(shown)))
        pictures = preview(pixels, PixelScaling.fit(pool), bands)
        _draw_to_label(
            result.report, result, list(pictures if pixels.dtype == np.uint8 else brightened(pictures))
        )
        return
    sizes, strips = None, []
    if curator is not None:
        top = curator.top_clusters()
        sizes = ClusterSizes(np.bincount(top), np.bincount(top[kept], minlength=top.max() + 1))
        if isinstance(pool, ImageDataset):
            strips = _strips(pool, curator, top, sizes, bands, seed)
    _draw_subsets(result.report, result, sizes, strips)


def brightened(pictures: np.ndarray) -> np.ndarray:
    """A sensor's linear values look too dark to label. One curve serves all, so that they compare."""
    median = np.clip(np.median(pictures) / 255, 0.05, _MID_TONE)
    curve = 255 * np.linspace(0, 1, 256) ** (np.log(_MID_TONE) / np.log(median))
    return curve.round().astype(np.uint8)[pictures]


def _strips(
    pool: ImageDataset,
    curator: Curator,
    top: np.ndarray,
    sizes: ClusterSizes,
    bands: Sequence[int] | None,
    seed: int,
) -> list[ImageRow]:
    rng, scaling = numpy_generator(seed, "curation report"), PixelScaling.fit(pool)

    def strip(section: str, title: str, rows: np.ndarray) -> ImageRow:
        shown = pool.subset(rows)
        pictures = preview(shown.store(_SIDE).take(np.arange(len(rows))), scaling, bands)
        return ImageRow(section, title, pictures, list(shown.paths))

    count = len(sizes.pool)
    clusters = np.unique(np.linspace(0, count - 1, min(count, MOST_CLUSTERS_SHOWN)).round())
    strips = [
        strip(
            "clusters",
            f"Cluster {cluster + 1}: {sizes.kept[cluster]:,} of {sizes.pool[cluster]:,} kept",
            rng.permutation(np.flatnonzero(top == cluster))[:_MEMBERS],
        )
        for cluster in clusters.astype(int).tolist()
    ]
    for point in rng.permutation(np.flatnonzero(curator.twins >= 0))[:_PAIRS]:
        rows = curator.distinct[[curator.twins[point], point]]
        strips.append(strip("twins", " and ".join(pool.paths[row].rpartition("/")[2] for row in rows), rows))
    return strips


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


def _draw_subsets(
    path: Path, result: CurateResult, sizes: ClusterSizes | None, strips: Sequence[ImageRow]
) -> Path:
    return write_page(
        path,
        "workflows/curate/template.html",
        result=result,
        cautions=class_cautions(result),
        subsets=subset_table(result),
        classes=_class_table(result),
        clusters=sizes and figure_uri(_clusters_figure(sizes)),
        strips=strips,
    )


MOST_SHOWN = 1000


def _draw_to_label(path: Path, result: CurateResult, pictures: Sequence[np.ndarray]) -> Path:
    """``pictures`` are those of the first rows of the largest table."""
    table = result.subsets[-1].out
    assert table is not None
    # A spreadsheet counts the header as row 1.
    rows = [
        (number, name.rpartition("/")[2], picture_uri(picture))
        for number, (name, picture) in enumerate(zip(result.paths, pictures, strict=False), start=2)
    ]
    return write_page(path, "workflows/curate/to_label.html", result=result, table=table.name, rows=rows)
