"""Fitting a bank of good patches, with a score for each good image that is as if it were new."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from fewsight.core.messages import progress
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.transforms.windows import window_counts
from fewsight.encoders.patches import PatchEncoder, pooled_of
from fewsight.evaluation.outputs import MapTaker, Outputs
from fewsight.evaluation.patches.mapping import ImageMaps
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.nearest_patches import NearestPatches, image_score, patches_of
from fewsight.targets.anomalies import Anomalies

_MOST_IMAGES_IN_THE_BANK = 96
_MOST_PIXELS_HELD = 2**26
"""Of the images whose patches are in memory at once. For a small ViT they take about 800 MB."""
_HIGH_SHARE = 0.01
_LEAST_USUAL_DISTANCE = 1e-3
"""Squared. It keeps rounding from being blown up where the good images are all alike."""


class _Patches(NamedTuple):
    """One image's."""

    rows: np.ndarray
    """[m, D] float16, with the layers side by side."""
    widths: tuple[int, ...]
    features: np.ndarray
    grid: tuple[int, int]


class FittedBank(NamedTuple):
    """A head, and what it makes of each good image without that image's group."""

    head: NearestPatches
    held_out: Outputs
    images_in_bank: int


def images_for_the_bank(images: ImageDataset, encoder: PatchEncoder) -> int:
    """Return how many of the first images give patches. The others only set the threshold."""
    size = encoder.preprocessing.size
    windows = (
        window_counts(images.sizes, size) if encoder.preprocessing.fit == "windows" else np.ones(len(images))
    )
    fitting = int((np.cumsum(windows) * size[0] * size[1] <= _MOST_PIXELS_HELD).sum())
    return min(len(images), max(2, min(fitting, _MOST_IMAGES_IN_THE_BANK)))


def fit_bank(
    encoder: PatchEncoder,
    images: ImageDataset,
    groups: np.ndarray,
    seed: int,
    take_map: MapTaker | None = None,
) -> FittedBank:
    """Return the head for these good images, whose ``groups`` [n] are left out in turn."""

    def patches(windows: np.ndarray) -> _Patches:
        rows = []
        pooled = []
        for maps in encoder.maps(windows):
            layers, grid = patches_of(maps)
            rows.append(torch.cat(layers, dim=1).half().cpu().numpy())
            pooled.append(pooled_of(maps))
        return _Patches(
            np.concatenate(rows),
            tuple(each.shape[1] for each in layers),
            np.concatenate(pooled).mean(axis=0),
            grid,
        )

    count = images_for_the_bank(images, encoder)
    with progress(f"Learning from good images with {encoder.name}", len(images) + count) as advance:
        banked = []
        for each in encoder.for_each(patches, encoder.windows(images.subset(np.arange(count)))):
            banked.append(each)
            advance(1)
        sizes = [len(each.rows) for each in banked]
        rows = np.concatenate([each.rows for each in banked])
        banked = [
            each._replace(rows=own)
            for each, own in zip(banked, np.split(rows, np.cumsum(sizes)[:-1]), strict=True)
        ]
        # A single group has nothing to be compared with but itself. Its upper and lower halves then stand
        # for two parts, which differ more than two good parts do, so that the threshold comes out high.
        is_alone = len(np.unique(groups[:count])) == 1
        owners = np.concatenate(
            [2 * row + (is_alone & (2 * np.arange(size) >= size)) for row, size in enumerate(sizes)]
        )
        head = NearestPatches(banked[0].widths).fit(
            LabelledFeatures(rows, np.zeros(len(rows)), owners), Anomalies(), seed
        )

        def held_out(item: tuple[int, _Patches | np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            row, given = item
            own = given if isinstance(given, _Patches) else patches(given)
            is_mate = groups[head.owners // 2] == groups[row]
            if not is_mate.all():
                return own.features, head.distances(own.rows, is_mate)
            halves = np.array_split(own.rows, 2)
            return own.features, np.concatenate(
                [head.distances(half, head.owners % 2 == side) for side, half in enumerate(halves)]
            )

        head.network_on(torch.device("cpu"))
        further = encoder.windows(images.subset(np.arange(count, len(images)))) if count < len(images) else ()
        everything: Iterator[_Patches | np.ndarray] = chain(banked, further)
        found = []
        for own in encoder.for_each(held_out, enumerate(everything)):
            found.append(own)
            advance(1)

    usual = np.mean([np.quantile(distances, 1 - _HIGH_SHARE, axis=0) for _, distances in found], axis=0)
    usual = np.maximum(usual, _LEAST_USUAL_DISTANCE)
    scores = []
    for row, (features, distances) in enumerate(found):
        maps = np.sqrt((distances / usual).mean(axis=1), dtype=np.float32).reshape(-1, 1, *banked[0].grid)
        scores.append([image_score(maps)])
        if take_map is not None:
            take_map(row, ImageMaps(features, maps, tuple(images.sizes[row].tolist()), encoder).distances())
    return FittedBank(
        head.scaled(usual), Outputs(np.stack([features for features, _ in found]), np.array(scores)), count
    )
