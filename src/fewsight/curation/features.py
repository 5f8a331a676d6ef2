"""The features by which a pool is curated and its diversity is measured."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import notify
from fewsight.curation.vendi import nonzero_rows, vendi
from fewsight.data.feature_dataset import EncoderStamp, FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.base import Encoder
from fewsight.encoders.cache import features_in_pieces
from fewsight.encoders.hub.released import Released
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.stamp import stamp_of

DEFAULT = "facebook/dinov2-small"
_SMALLEST_USEFUL_SIZE = 98


class PoolFeatures(NamedTuple):
    encoder: str
    matrix: np.ndarray
    stamp: EncoderStamp | None


def pool_features(
    pool: ImageDataset | FeatureDataset,
    encoder: str | Path | None,
    bands: Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
) -> PoolFeatures:
    """``None`` or ``default`` is DINOv2-small, at the least size that keeps the images' detail."""
    if isinstance(pool, FeatureDataset):
        if encoder is not None:
            notify(
                f"{pool.name} already holds features, so --encoder is not used.",
                kind="an option was not used",
            )
        return PoolFeatures("given features", pool.features, pool.encoder)
    scaling = PixelScaling.fit(pool)
    if encoder is not None and encoder != "default":
        loaded = load_encoder(encoder, scaling=scaling, seed=seed, device=device, bands=bands)
        return PoolFeatures(loaded.name, features_in_pieces(loaded, pool), stamp_of(loaded, pool))
    name, loaded = _default_encoder(pool, scaling, bands, seed, device)
    return PoolFeatures(name, features_in_pieces(loaded, pool), stamp_of(loaded, pool))


def _default_encoder(
    pool: ImageDataset, scaling: PixelScaling, bands: Sequence[int] | None, seed: int, device: str
) -> tuple[str, Encoder]:
    where = resolve_device(device)
    try:
        released = Released.open(DEFAULT)
    except MachineFault:
        raise
    except FewsightError as error:
        notify(
            f"{error} An untrained network stands in, which sees little but colour and texture.",
            kind="an untrained network stood in for the encoder",
        )
        return "random", load_encoder("random", scaling=scaling, seed=seed, device=device)
    sizes = released.sizes()
    needed = max(_SMALLEST_USEFUL_SIZE, np.median(pool.sizes.min(axis=1)))
    size = released.at(min((size for size in sizes if size >= needed), default=sizes[0])).size
    return f"{DEFAULT} at {size} px", released.encoder(size, scaling, bands, where).quick()


def diversity_of(
    images: ImageDataset, encoder: str, bands: Sequence[int] | None, device: str
) -> float | None:
    """V of a run's training images, if an encoder to measure it by was named."""
    if not encoder:
        return None
    matrix = pool_features(images, encoder, bands, device=device).matrix
    return vendi(matrix, rows) if len(rows := nonzero_rows(matrix)) else None
