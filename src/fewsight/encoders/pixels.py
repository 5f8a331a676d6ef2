"""TRANSITION: goes when its users have moved."""

from fewsight.encoders.baselines import PixelEncoder  # noqa: F401
