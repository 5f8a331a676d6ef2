"""The record of its encoder that a file of features carries."""

import copy
from typing import Any

from fewsight.data.feature_dataset import EncoderStamp
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.reading import reading_of
from fewsight.encoders.base import Encoder


def stamp_of(encoder: Encoder, images: ImageDataset | None = None) -> EncoderStamp:
    """Describe the features that ``encoder`` gives for ``images``, or for images like its training ones."""
    scaling = getattr(encoder, "scaling", None)
    reading = None
    if scaling is not None:
        reading = scaling.reading if images is None else reading_of(scaling.adapt(images))
    return EncoderStamp(
        name=encoder.name,
        fingerprint=_fingerprint(encoder),
        background=None if reading is None else reading.background,
        band_names=() if reading is None else reading.band_names,
    )


def _fingerprint(encoder: Any) -> str:
    scaling = getattr(encoder, "scaling", None)
    if scaling is None:
        return encoder.fingerprint() or f"{encoder.name} {getattr(encoder, 'seed', '')}"
    if hasattr(encoder, "bands") and scaling.bands == 1:
        # An encoder of colour pictures does the same to a grey image, whatever else its set holds.
        encoder = copy.copy(encoder)
        encoder.scaling = scaling.model_copy(update={"low": scaling.low * 3, "high": scaling.high * 3})
    return encoder.fingerprint() or f"{encoder.name} {scaling.low} {scaling.high}"
