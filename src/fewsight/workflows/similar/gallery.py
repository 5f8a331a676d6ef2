"""A set of images that is embedded once, and then searched exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL.Image import Image

from fewsight.core.errors import FewsightError
from fewsight.core.memory import memory_faults_explained
from fewsight.core.messages import collect_notices, counted, without_progress
from fewsight.core.numbers import parse_whole
from fewsight.curation.features import pool_encoder
from fewsight.data.bands import parse_bands
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.cache import without_cache
from fewsight.data.io.in_memory import is_one_image, with_alpha_understood
from fewsight.data.loading import Data, load_data
from fewsight.encoders.base import Encoder
from fewsight.encoders.given import GivenFeatures
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.preprocessing import EIGHT_BIT_COLOUR, batch_rows
from fewsight.workflows.similar.result import Match, SimilarResult

USUAL_TOP = 5
_COSINES_AT_ONCE = 2**24


class Nearest(NamedTuple):
    """[queries, k] each, with the nearest first."""

    rows: np.ndarray
    cosines: np.ndarray


@dataclass(frozen=True, eq=False)
class Gallery:
    """Images to search, in memory: ``Gallery.load(DATA).similar(images)``. Threads may share one."""

    images: ImageDataset | FeatureDataset
    encoder: Encoder
    features: np.ndarray
    inverse_lengths: np.ndarray
    """[n] of the features, which may be too large to copy."""

    @classmethod
    def load(
        cls,
        data: Data,
        encoder: str | Path | None = None,
        *,
        bands: str | Sequence[int] | None = None,
        fit: str | None = None,
        encoding: str | None = None,
        precision: str | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> Self:
        """Embed whatever the cache lacks of ``data``. The arguments are those of :func:`similar`."""
        chosen_bands = parse_bands(bands)
        with memory_faults_explained():
            images = load_data(data, ignore_labels=True, encoding=encoding)
            if isinstance(images, FeatureDataset):
                loaded = _encoder_of_features(images, encoder, chosen_bands, fit, seed, device)
                features = images.features
            else:
                loaded = pool_encoder(images, encoder, chosen_bands, seed, device, fit, precision)
                features = loaded.features(images)
            # These are worked out on first use, which is not to slow a query down.
            _ = images.content_hashes, images.target
        return cls(images, loaded, features, _inverse_lengths(features))

    def similar(self, images: Data | bytes | Image, *, top: int = USUAL_TOP) -> SimilarResult:
        """Return the ``top`` matches of each image, without reading or writing the cache."""
        with memory_faults_explained(), without_cache(), without_progress(), collect_notices() as notices:
            queries = self.read(images)
            result = self.result(queries, self.nearest(queries, top))
        return result.model_copy(update={"notices": notices})

    def read(self, images: Any, encoding: str | None = None) -> ImageDataset | FeatureDataset:
        """Return one query or many as a data set."""
        if self.encoder.reads_images:
            bands = self.images.bands if isinstance(self.images, ImageDataset) else 3
            images = [images] if is_one_image(images, bands) else images
            images = with_alpha_understood(images) if bands in (1, 3) else images
        return load_data(images, ignore_labels=True, encoding=encoding)

    def nearest(self, queries: ImageDataset | FeatureDataset, top: int) -> Nearest:
        """Return the gallery's rows with the highest cosines to each query. Of equals, the first leads."""
        count = min(parse_whole("top", top), len(self.images))
        if isinstance(queries, ImageDataset) and not self.encoder.reads_images:
            made_by = self.encoder.stamp()
            raise FewsightError(
                f"{self.images.name} holds features, and the queries are images. Name the encoder that made "
                f"the features with --encoder{'' if made_by is None else f' ({made_by.name})'}."
            )
        ours, theirs = self.encoder.stamp(), getattr(queries, "encoder", None)
        if ours is not None and theirs is not None and theirs.difference_from(ours):
            raise FewsightError(
                f"The queries were embedded by '{theirs.name}', and the gallery by '{ours.name}' or with "
                "other options. Embed both alike."
            )
        features = self.encoder.features(queries)
        if features.shape[1] != self.features.shape[1]:
            raise FewsightError(
                f"The queries have {features.shape[1]} features, and the gallery {self.features.shape[1]}. "
                "Embed both with the same encoder."
            )
        directions = features * _inverse_lengths(features)[:, None]
        found = Nearest(np.zeros((len(queries), count), np.int64), np.zeros((len(queries), count)))
        for rows in batch_rows(len(queries), max(1, _COSINES_AT_ONCE // len(self.images))):
            for row, cosines in zip(
                rows, (directions[rows] @ self.features.T) * self.inverse_lengths, strict=True
            ):
                close = np.flatnonzero(cosines >= np.partition(cosines, -count)[-count])
                found.rows[row] = close[np.argsort(-cosines[close], kind="stable")[:count]]
                found.cosines[row] = cosines[found.rows[row]].clip(-1, 1)
        return found

    def result(self, queries: ImageDataset | FeatureDataset, nearest: Nearest) -> SimilarResult:
        """Return the matches as rows."""
        images = self.images
        matches = [
            Match(
                query=queries.paths[query],
                rank=rank + 1,
                match=images.paths[row],
                similarity=nearest.cosines[query, rank],
                match_label=images.target.as_given([images.labels[row]])[0] if images.classes else None,
                identical=queries.content_hashes[query] == images.content_hashes[row],
            )
            for query, rows in enumerate(nearest.rows.tolist())
            for rank, row in enumerate(rows)
        ]
        return SimilarResult(
            summary=f"Found the nearest {nearest.rows.shape[1]:,} of the {counted(len(images), 'image')} in "
            f"{images.name} for {counted(len(queries), 'query', 'queries')}, by {self.encoder.name}. "
            "Some image is always nearest, so look before you trust a match.",
            matches=matches,
            encoder=self.encoder.name,
            gallery=len(images),
            skipped=list(dict.fromkeys([*queries.skipped, *images.skipped])),
        )


def _encoder_of_features(
    gallery: FeatureDataset,
    spec: str | Path | None,
    bands: Sequence[int] | None,
    fit: str | None,
    seed: int,
    device: str,
) -> Encoder:
    """Return the encoder for the queries, provided that it is the one that made the gallery's features."""
    if spec is None:
        return GivenFeatures(gallery.name, gallery.features.shape[1], gallery.encoder)
    encoder = load_encoder(spec, scaling=EIGHT_BIT_COLOUR, seed=seed, device=device, bands=bands, fit=fit)
    stamp = encoder.stamp()
    if gallery.encoder is not None and stamp is not None and gallery.encoder.difference_from(stamp):
        raise FewsightError(
            f"The features in {gallery.name} come from '{gallery.encoder.name}', and {spec} gives others "
            "with these options. Name the encoder and --fit that made them, or give the gallery's images."
        )
    # This says so where the file does not record its encoder.
    encoder.features(gallery)
    return encoder


def _inverse_lengths(features: np.ndarray) -> np.ndarray:
    """Return [n]. A row of zeros gets 0, and so is unlike everything."""
    lengths = np.sqrt(np.einsum("nd,nd->n", features, features))
    return np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
