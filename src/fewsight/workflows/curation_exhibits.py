"""Collecting the pictures for the report of ``curate``."""

from collections.abc import Sequence

import numpy as np

from fewsight.core.seeds import numpy_generator
from fewsight.data.bands import preview
from fewsight.data.catalogue import Catalogue
from fewsight.data.image_set import ImageSet
from fewsight.data.scaling import PixelScaling
from fewsight.reporting import curation_report, to_label_page
from fewsight.reporting.curation_record import CurateResult
from fewsight.reporting.exhibits import Strip
from fewsight.workflows.curating import Curator

_SIDE, _MEMBERS, _PAIRS = 96, 6, 6
_SIDE_TO_LABEL, _MID_TONE = 160, 0.4


def draw_report(
    result: CurateResult,
    pool: Catalogue,
    curator: Curator | None,
    kept: np.ndarray,
    bands: Sequence[int] | None,
    seed: int,
) -> None:
    assert result.report is not None
    if result.method == "to-label" and isinstance(pool, ImageSet):
        shown = pool.subset(kept[: to_label_page.MOST_SHOWN])
        pixels = shown.store(_SIDE_TO_LABEL).take(np.arange(len(shown)))
        pictures = preview(pixels, PixelScaling.fit(pool), bands)
        to_label_page.draw(
            result.report, result, list(pictures if pixels.dtype == np.uint8 else brightened(pictures))
        )
        return
    sizes, strips = None, []
    if curator is not None:
        top = curator.top_clusters()
        sizes = curation_report.ClusterSizes(
            np.bincount(top), np.bincount(top[kept], minlength=top.max() + 1)
        )
        if isinstance(pool, ImageSet):
            strips = _strips(pool, curator, top, sizes, bands, seed)
    curation_report.draw(result.report, result, sizes, strips)


def brightened(pictures: np.ndarray) -> np.ndarray:
    """A sensor's linear values look too dark to label. One curve serves all, so that they compare."""
    median = np.clip(np.median(pictures) / 255, 0.05, _MID_TONE)
    curve = 255 * np.linspace(0, 1, 256) ** (np.log(_MID_TONE) / np.log(median))
    return curve.round().astype(np.uint8)[pictures]


def _strips(
    pool: ImageSet,
    curator: Curator,
    top: np.ndarray,
    sizes: curation_report.ClusterSizes,
    bands: Sequence[int] | None,
    seed: int,
) -> list[Strip]:
    rng, scaling = numpy_generator(seed, "curation report"), PixelScaling.fit(pool)

    def strip(section: str, title: str, rows: np.ndarray) -> Strip:
        shown = pool.subset(rows)
        pictures = preview(shown.store(_SIDE).take(np.arange(len(rows))), scaling, bands)
        return Strip(section, title, pictures, list(shown.paths))

    count = len(sizes.pool)
    clusters = np.unique(np.linspace(0, count - 1, min(count, curation_report.MOST_CLUSTERS_SHOWN)).round())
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
