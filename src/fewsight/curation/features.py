"""The features by which a pool is curated and searched, and its diversity is measured."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import launch_size, notify
from fewsight.curation.vendi import vendi
from fewsight.data.feature_dataset import EncoderStamp, FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.io.large_arrays import nonzero_rows
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.base import Encoder
from fewsight.encoders.divided import divided_features
from fewsight.encoders.fusion import FusedEncoder, size_for_texture
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.model_facts import describe_model
from fewsight.encoders.precision import at_precision, checked_precision
from fewsight.encoders.preprocessing import checked_fit

DEFAULT = "facebook/dinov2-small"
_FOR_TEXTURE = "timm/resnet18.a1_in1k"
_SMALLEST_USEFUL_SIZE = 98


class PoolFeatures(NamedTuple):
    """The features of a pool, and what made them."""

    encoder: str
    matrix: np.ndarray
    stamp: EncoderStamp | None
    image_table: ImageTable | None = None


def pool_features(
    pool: ImageDataset | FeatureDataset,
    encoder: str | Path | None,
    bands: Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    fit: str | None = None,
    precision: str | None = None,
) -> PoolFeatures:
    """Embed ``pool``, unless it already holds features.

    ``None`` or ``default`` stands for DINOv2-small, at the least size that keeps the images' detail.
    """
    checked_fit(fit)
    checked_precision(precision or "fp32")
    if isinstance(pool, FeatureDataset):
        if encoder is not None:
            notify(
                f"{pool.name} already holds features, so --encoder is not used.",
                kind="an option was not used",
            )
        return PoolFeatures("given features", pool.features, pool.encoder)
    loaded = pool_encoder(pool, encoder, bands, seed, device, fit, precision)
    return PoolFeatures(loaded.name, divided_features(loaded, pool), loaded.stamp(pool), loaded.image_table)


def pool_encoder(
    pool: ImageDataset,
    encoder: str | Path | None,
    bands: Sequence[int] | None,
    seed: int,
    device: str,
    fit: str | None,
    precision: str | None,
) -> Encoder:
    """Return the encoder by which :func:`pool_features` embeds these images."""
    scaling = PixelScaling.fit(pool)
    if encoder is None or encoder == "default":
        loaded = _default_encoder(pool, scaling, bands, device, fit)
        loaded = loaded if precision else loaded.with_precision("bf16")
    else:
        loaded = load_encoder(
            encoder, scaling=scaling, seed=seed, device=device, bands=bands, fit=fit, images=pool
        )
    if not precision:
        return loaded
    # Several processes must come to one choice, which a timing would not promise.
    return at_precision(loaded, checked_precision(precision), pool, may_time=launch_size() == 1)


def labelling_encoder(
    pool: ImageDataset,
    encoder: str | Path | None,
    bands: Sequence[int] | None,
    seed: int,
    device: str,
    fit: str | None,
    precision: str | None,
) -> Encoder:
    """Return the encoder by which images are chosen for labelling.

    By default it is the fusion that ``run`` starts from, as colour and texture often decide a class.
    """
    lead = pool_encoder(pool, encoder, bands, seed, device, fit, precision)
    if encoder not in (None, "default"):
        return lead
    assert lead.preprocessing is not None
    size = size_for_texture(describe_model(_FOR_TEXTURE).flops, lead.preprocessing.size[0])
    scaling = PixelScaling.fit(pool)
    texture = load_encoder(_FOR_TEXTURE, scaling=scaling, device=device, bands=bands, fit=fit, size=size)
    return FusedEncoder([lead, texture.renamed(f"{_FOR_TEXTURE} at {size} px")], [False, True])


def _default_encoder(
    pool: ImageDataset,
    scaling: PixelScaling,
    bands: Sequence[int] | None,
    device: str,
    fit: str | None,
) -> Encoder:
    try:
        model = describe_model(DEFAULT)
    except MachineFault:
        raise
    except FewsightError as error:
        raise FewsightError(
            f"{error} That is the default encoder. Name another with --encoder: a model on this machine, an "
            "output folder, or classical, which needs no download and sees only colour and texture. In a "
            "study, the keys are curate_by and probe.diversity."
        ) from error
    needed = max(_SMALLEST_USEFUL_SIZE, np.median(pool.sizes.min(axis=1)))
    size = min((size for size in model.flops if size >= needed), default=max(model.flops))
    encoder = load_encoder(DEFAULT, scaling=scaling, device=device, bands=bands, fit=fit, size=size)
    return encoder.renamed(f"{DEFAULT} at {size} px")


def diversity_of(
    images: ImageDataset, encoder: str, bands: Sequence[int] | None, device: str, fit: str | None = None
) -> float | None:
    """Return the Vendi score of a run's training images, if an encoder to measure it by was named."""
    if not encoder:
        return None
    matrix = pool_features(images, encoder, bands, device=device, fit=fit).matrix
    rows = nonzero_rows(matrix)
    return vendi(matrix, rows) if len(rows) else None
