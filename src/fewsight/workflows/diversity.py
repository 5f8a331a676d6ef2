"""``diversity`` gives the Vendi score of a set of images."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices, counted, notify
from fewsight.core.numbers import parse_whole
from fewsight.core.results import Result, Skipped
from fewsight.curation.features import pool_features
from fewsight.curation.vendi import sampled_vendi, vendi
from fewsight.data.bands import parse_bands
from fewsight.data.io.large_arrays import nonzero_rows
from fewsight.data.loading import Data, load_data
from fewsight.stats.intervals import mean_interval


class Diversity(Result):
    """The Vendi score of a set, and how it was taken."""

    vendi: float
    """The effective number of distinct images: 1 if all are alike, and at most ``ceiling``."""
    low: float
    high: float
    """The 95% interval of the mean over samples. The exact score of a whole set has no spread."""
    ceiling: int
    order: str
    encoder: str
    images: int
    """How many images each score is of."""
    samples: list[float]
    skipped: list[Skipped]
    summary: str


def diversity(
    data: Data,
    encoder: str | Path | None = None,
    *,
    order: float = 1.0,
    sample: int | str | None = None,
    repeats: int = 10,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    fit: str | None = None,
    precision: str | None = None,
    seed: int = 0,
    device: str = "auto",
) -> Diversity:
    """Return the Vendi score of ``data``, on the cosines of its features.

    Args:
        encoder: By default DINOv2-small. Scores under different encoders cannot be compared.
        order: From 0, which counts every direction alike, to ``inf``, which sees only the commonest.
        sample: Give the mean over ``repeats`` random samples of this size, in place of the exact score.
        precision: As in :func:`embed`. By default a named encoder runs in fp32, and DINOv2-small in bf16
            where the hardware has it.
    """
    if not order >= 0:
        raise FewsightError(f"--order cannot be {order}. Give 0 or more, or inf; 1 is usual.")
    if repeats < 2:
        raise FewsightError(f"--repeats cannot be {repeats}. An interval takes 2 or more.")
    size = None if sample is None else parse_whole("sample", sample)
    with collect_notices() as notices:
        items = load_data(data, encoding=encoding, only_passes_labels_on=True)
        if size is not None and size > len(items):
            raise _too_few(size, len(items), items.name)
        name, matrix, *_ = pool_features(items, encoder, parse_bands(bands), seed, device, fit, precision)
        rows = nonzero_rows(matrix)
        zeros = [items.paths[row] for row in np.setdiff1d(np.arange(len(items)), rows)]
        if not len(rows):
            raise FewsightError(f"Every feature of {items.name} is zero. Choose another encoder.")
        if zeros:
            notify(
                f"Left out, as zero features have no direction: {counted(len(zeros), 'row')}",
                kind="rows of zero features left out",
                examples=zeros,
            )
        if size is not None and size > len(rows):
            raise _too_few(size, len(rows), items.name)
        if size is None:
            samples = []
            value = low = high = vendi(matrix, rows, order)
        else:
            samples = sampled_vendi(matrix, rows, size, repeats, seed, order).tolist()
            value, low, high = mean_interval(np.array(samples))
    count = size or len(rows)
    ceiling = min(count, matrix.shape[1])
    how = f"exactly, for all {count:,} images"
    if samples:
        how = f"95% interval {low:.4g} to {high:.4g}, over {repeats} samples of {count:,} images"
    return Diversity(
        vendi=value,
        low=low,
        high=high,
        ceiling=ceiling,
        order="inf" if math.isinf(order) else f"{order:g}",
        encoder=name,
        images=count,
        samples=samples,
        skipped=[*items.skipped, *(Skipped(path=path, reason="its features are all zero") for path in zeros)],
        summary=f"The Vendi score of {items.name} is {value:.4g} ({how}), on a scale from 1 to {ceiling:,}, "
        f"by {name}. It grows with the number of images, so compare sets at one --sample size and encoder.",
        notices=notices,
    )


def _too_few(size: int, count: int, name: str) -> FewsightError:
    return FewsightError(
        f"--sample is {size:,}, and {name} has only {count:,} images to draw from. Lower it."
    )
