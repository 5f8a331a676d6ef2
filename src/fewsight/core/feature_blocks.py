"""How features that are joined from several layers are laid out, which encoders tell heads."""

from typing import NamedTuple


class FeatureBlock(NamedTuple):
    """Neighbouring columns that come from one layer of one network."""

    width: int
    weight: float = 1.0
    """Its share of the features' variance, once a head has scaled them. Only the ratios count."""
    is_semantic: bool = True
    """Whether it tells what an image shows, as a last layer does, more than its colour and texture."""
    channel: int | None = None
    """The one channel that it is of, if it is not of the whole image."""
