"""Fitting the head of masks on a sample of the painted pixels of a few views of each image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from fewsight.core.messages import progress
from fewsight.core.seeds import numpy_generator
from fewsight.data.folds import Fold
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.transforms.resizing import scaled_size
from fewsight.data.transforms.windows import window_starts
from fewsight.encoders.patches import PatchEncoder, pooled_of
from fewsight.evaluation.outputs import MapTaker
from fewsight.evaluation.patches.mapping import Mapper
from fewsight.heads.base import LabelledFeatures
from fewsight.heads.pixel_classifier import PixelClassifier
from fewsight.targets.masks import Masks

_ROWS = 150_000
_MOST_ROWS_OF_A_VIEW = 8000
_SAMPLING_POWER = 0.4
"""A class's share of the rows goes by its pixels to this power."""
_ZOOMS = (0.6, 0.9)
_GAINS = (0.8, 1.2)
_ONE_SIDED = 0.6
"""How far off the centre a class lies on average, over the spread of its place, for its side to matter."""


class _PaintedView(NamedTuple):
    """An image as it is learned from once."""

    row: int
    number: int
    pixels: np.ndarray
    mask: np.ndarray


@dataclass(frozen=True)
class PixelSample:
    """The hypercolumns of some pixels, whose groups are the rows of their images."""

    rows: LabelledFeatures
    widths: tuple[int, ...]
    features: np.ndarray
    """[n, D] the pooled features of each image."""

    def fit(
        self, encoder: PatchEncoder, target: Masks, steps: int, seed: int, images: np.ndarray | None = None
    ) -> Mapper:
        """Return the head that is fitted on the pixels of these ``images``, or of all."""
        rows = self.rows
        if images is not None:
            kept = np.isin(rows.groups, images)
            rows = LabelledFeatures(rows.features[kept], rows.y[kept], rows.groups[kept])
        return Mapper(
            encoder, PixelClassifier(self.widths, steps, encoder.device).fit(rows, target, seed), target
        )


def sample_pixels(
    encoder: PatchEncoder, images: ImageDataset, target: Masks, views: int, seed: int
) -> PixelSample:
    """Embed so many views of each image: itself, its mirror image, and then zooms with other brightness."""
    count = min(_MOST_ROWS_OF_A_VIEW, max(1, _ROWS // (views * len(images))))
    may_mirror = not has_sides([target.indices(mask) for mask in images.sample(32).labels], len(target.names))
    hashes = images.content_hashes.tolist()

    def each_view() -> Iterator[_PaintedView]:
        adapted = encoder.preprocessing.adapt(images)
        for row in range(len(images)):
            pixels, mask = adapted.read(row), target.indices(images.labels[row])
            for number in range(views):
                yield _PaintedView(row, number, pixels, mask)

    def sampled(view: _PaintedView) -> tuple[np.ndarray, np.ndarray, tuple[int, ...], np.ndarray]:
        rng = numpy_generator(seed, "pixels", hashes[view.row], view.number)
        pixels, mask = _changed(view, may_mirror, rng)
        places, y = _drawn(mask, count, rng)
        return *_hypercolumns(encoder, pixels, places), y

    found = []
    with progress(f"Learning from masks with {encoder.name}", views * len(images)) as advance:
        for each in encoder.for_each(sampled, each_view()):
            found.append(each)
            advance(1)
    columns, features, widths, y = zip(*found, strict=True)
    groups = np.repeat(np.arange(len(found)) // views, list(map(len, y)))
    return PixelSample(
        LabelledFeatures(np.concatenate(columns), np.concatenate(y), groups),
        widths[0],
        np.stack(features[::views]),
    )


def has_sides(masks: Sequence[np.ndarray], classes: int) -> bool:
    """Tell whether two classes keep to opposite sides, as lungs do. A mirror image would swap them."""
    lefts = np.array(
        [np.bincount(mask[:, : mask.shape[1] // 2].ravel() + 1, minlength=classes + 1)[1:] for mask in masks]
    )
    totals = np.array([np.bincount(mask.ravel() + 1, minlength=classes + 1)[1:] for mask in masks])
    is_there = totals > 0
    leanings = ((2 * lefts - totals) / np.maximum(totals, 1)).sum(axis=0) / np.maximum(
        is_there.sum(axis=0), 1
    )
    leanings = leanings[2 * is_there.sum(axis=0) > len(masks)]
    return bool(leanings.max(initial=0) > _ONE_SIDED and leanings.min(initial=0) < -_ONE_SIDED)


def _changed(view: _PaintedView, may_mirror: bool, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    pixels, mask = view.pixels, view.mask
    if view.number > may_mirror:
        # It is cut around a painted pixel, as a few scribbles could be missed.
        sides = np.maximum(1, np.multiply(mask.shape, rng.uniform(*_ZOOMS)).astype(int))
        painted = np.unravel_index(rng.choice(np.flatnonzero(mask >= 0)), mask.shape)
        top, left = np.clip(np.array(painted) - rng.integers(sides), 0, mask.shape - sides)
        cut = np.s_[top : top + sides[0], left : left + sides[1]]
        brighter = pixels[cut] * np.float32(rng.uniform(*_GAINS))
        # In measurements such as reflectance, the level itself may be the class.
        pixels, mask = (
            brighter.clip(0, 255).astype(np.uint8) if pixels.dtype == np.uint8 else pixels[cut],
            mask[cut],
        )
    if may_mirror and view.number % 2:
        pixels, mask = pixels[:, ::-1], mask[:, ::-1]
    return np.ascontiguousarray(pixels), mask


def _drawn(mask: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns [m, 2] of about ``count`` painted pixels, and their y [m, 2]."""
    flat = mask.ravel()
    pixels = np.bincount(flat + 1)[1:]
    shares = pixels**_SAMPLING_POWER
    quotas = np.ceil(count * shares / shares.sum()).astype(np.int64)
    chosen = np.concatenate(
        [rng.choice(np.flatnonzero(flat == index), quotas[index]) for index in np.flatnonzero(quotas)]
    )
    classes = flat[chosen]
    y = np.column_stack([classes, pixels[classes] / quotas[classes] / len(flat)])
    return np.column_stack(np.unravel_index(chosen, mask.shape)), y


def _hypercolumns(
    encoder: PatchEncoder, pixels: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """Return what all maps hold at these pixels, the image's pooled features, and the maps' widths."""
    size, fit = encoder.preprocessing.size, encoder.preprocessing.fit
    shape = pixels.shape[0], pixels.shape[1]
    if fit == "windows":
        # Each pixel is read from the window in whose middle it lies most nearly.
        starts = [window_starts(length, side) for length, side in zip(shape, size, strict=True)]
        down, across = (
            np.abs(places[:, [axis]] - starts[axis] - size[axis] / 2).argmin(axis=1) for axis in (0, 1)
        )
        windows = down * len(starts[1]) + across
        centres = places + 0.5 - np.column_stack([starts[0][down], starts[1][across]])
    else:
        scaled = np.array(scaled_size(shape, size, fit))
        windows = np.zeros(len(places), np.int64)
        centres = (places + 0.5) * scaled / shape - (scaled - size) // 2
    grid = torch.tensor((2 * centres / size - 1)[:, ::-1].copy(), dtype=torch.float32, device=encoder.device)

    columns = None
    pooled: list[np.ndarray] = []
    for maps in encoder.maps(encoder.preprocessing.windows(pixels)):
        widths = tuple(each.shape[1] for each in maps)
        columns = np.zeros((len(places), sum(widths)), np.float16) if columns is None else columns
        for window, features in enumerate(pooled_of(maps)):
            here = windows == len(pooled)
            own = grid[here][None, None]
            read = [
                functional.grid_sample(each[[window]], own, padding_mode="border", align_corners=False)
                for each in maps
            ]
            columns[here] = torch.cat(read, dim=1)[0, :, 0].T.half().cpu().numpy()
            pooled.append(features)
    assert columns is not None
    return columns, np.mean(pooled, axis=0), widths


def cross_validated_scores(
    sample: PixelSample,
    encoder: PatchEncoder,
    images: ImageDataset,
    target: Masks,
    folds: Sequence[Fold],
    steps: int,
    seed: int,
    take_map: MapTaker | None = None,
) -> np.ndarray:
    """Return each image's scores from a head that was fitted without its fold."""
    classes = len(target.names)
    scores = np.zeros((len(images), classes + 1, classes), np.int64)
    for train, test in folds:

        def take(row: int, found: np.ndarray, rows: np.ndarray = test) -> None:
            if take_map is not None:
                take_map(int(rows[row]), found)

        scores[test] = (
            sample.fit(encoder, target, steps, seed, train).outputs(images.subset(test), take).scores
        )
    return scores
