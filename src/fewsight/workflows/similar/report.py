"""The page of ``similar``: each query beside its matches."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.data.bands import preview
from fewsight.data.dataset import Dataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.reading import read_like_the_first
from fewsight.reporting.page import picture_uri, write_page
from fewsight.workflows.similar.result import SimilarResult

_SIDE = 160
_MOST_PICTURES = 600
_MOST_MATCHES = 23


def draw(
    page: Path,
    result: SimilarResult,
    gallery: Dataset,
    queries: Dataset,
    nearest: np.ndarray,
    bands: Sequence[int] | None,
) -> None:
    """Write the page for as many queries as it can hold. ``nearest`` [queries, k] has the gallery's rows."""
    top = nearest.shape[1]
    best = [row.similarity for row in result.matches[::top]]
    order = np.argsort(best, kind="stable")[: _MOST_PICTURES // (1 + min(top, _MOST_MATCHES))]
    shown = nearest[order, :_MOST_MATCHES]
    sets = read_like_the_first([gallery.subset(shown.ravel()), queries.subset(order)])
    of_gallery, of_queries = (iter(_pictures(each, bands)) for each in sets)
    lines = [
        {
            "name": queries.paths[query],
            "picture": next(of_queries),
            "matches": [
                (result.matches[query * top + rank], next(of_gallery)) for rank in range(shown.shape[1])
            ],
        }
        for query in order.tolist()
    ]
    is_cut = shown.shape != nearest.shape
    write_page(page, "workflows/similar/template.html", result=result, lines=lines, is_cut=is_cut)


def _pictures(items: Dataset, bands: Sequence[int] | None) -> list[str | None]:
    if not isinstance(items, ImageDataset):
        return [None] * len(items)
    pixels = items.resized(np.arange(len(items)), (_SIDE, _SIDE))
    return [picture_uri(picture) for picture in preview(pixels, PixelScaling.fit(items), bands)]
